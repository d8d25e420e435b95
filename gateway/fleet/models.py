"""The fleet's models by name: which one a request goes to, which are being trained, and where each is served."""

from collections.abc import Iterable, Mapping, Sequence

from gateway.fleet.served_model import ServedModel
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal

MAX_NAMES_SHOWN = 20


class Models:
    def __init__(
        self, workers: Mapping[str, Worker], policy: Sequence[str], session_policies: set[str]
    ) -> None:
        self._workers = workers
        self._policy = list(policy)
        self._session_policies = session_policies  # every name that a session has declared
        # An alias maps to its model's first name, and any other name to itself.
        self._first_names: dict[str, str] = {}
        self._bases: set[str] = set()
        self._defaults: set[str] = set()  # what each worker gives a request that names no model

    def refresh(self) -> None:
        """To be called whenever the workers, or what they serve, have changed."""
        self._first_names, self._bases = {}, set()
        self._defaults = {name for worker in self._workers.values() if (name := worker.base_model(None))}
        for worker in self._workers.values():
            for name in (*worker.report.models, *worker.adapters, *filter(None, [worker.spec.model_name])):
                if name in worker.report.parents or name in worker.adapters:
                    self._first_names[name] = name
                else:
                    self._bases.add(self._first_names.setdefault(name, worker.base_model(name) or name))

    def knows(self, model: str | None) -> bool:
        return model in self._first_names

    def choose(self, asked: str | None, session_policy: Sequence[str], *, translated: bool) -> str | None:
        """The model that answers a request for `asked`. Raises a Refusal where that would be a guess.

        A harness that speaks Messages or Responses is `translated`, and asks for another maker's models.
        """
        policy = session_policy or self._policy
        if self.knows(asked) or asked in policy:
            return asked
        if len(policy) == 1:
            return policy[0]
        if translated:
            choices: Iterable[str] = policy or set(self._first_names.values())
        else:  # an engine refuses an unknown name itself, and gives a request without one to its base model
            choices = policy or (() if asked else self._defaults)
        if len(names := sorted(choices)) > 1:
            fault = f"No worker serves the model {asked[:200]!r}" if asked else "The request names no model"
            remedy = f"name one of {', '.join(names[:MAX_NAMES_SHOWN])}, or give the session one policy"
            raise Refusal(400, "unknown_model", f"{fault}; {remedy}.")
        return asked

    def in_policy(self, model: str | None, session_policy: Sequence[str]) -> bool | None:
        """None if no policy was declared."""
        if not (policy := session_policy or self._policy):
            return None
        return self.first_name(model or "") in map(self.first_name, policy)

    def is_adapter(self, model: str | None) -> bool:
        return self.knows(model) and self.first_name(model or "") not in self._bases

    def synced(
        self, model: str | None, workers: Iterable[Worker], *, named: bool = False
    ) -> list[ServedModel]:
        """The models on these workers that a change of weights applies to: `model`, or else the policy, or else all.

        If the caller has `named` the workers, it applies even to a worker that serves none of the policy.
        """
        if model is not None and not self.knows(model):
            raise Refusal(404, "unknown_model", f"No worker serves the model {model!r}.")
        names = {self.first_name(model)} if model else self._trained()
        served: list[ServedModel] = []
        for worker in workers:
            listed = {*worker.report.models, *worker.adapters}
            adapters = sorted(names & {*worker.report.parents, *worker.adapters})
            # A worker that has not said what it serves may serve the policy.
            if not (names and listed) or (names & listed).difference(adapters):
                served.append(ServedModel(worker))
            elif adapters:
                served += map(worker.track_adapter, adapters)
            elif named and model is None:
                served.append(ServedModel(worker))
        return served

    def adapters_on(self, worker: Worker) -> list[ServedModel]:
        """The worker's adapters that have a state of their own. First gives one to each adapter in a policy."""
        for name in sorted(self._session_policies.union(self._policy) & worker.report.parents.keys()):
            worker.track_adapter(name)
        return worker.served_models()[1:]

    def _trained(self) -> set[str]:
        """The names of the models in training. Empty means that any model may be in training.

        That is also the answer for a misspelt policy, which must not leave the real one running through a pause.
        """
        if not (self._policy and all(map(self.knows, self._policy))):
            return set()
        return set(map(self.first_name, (*self._policy, *self._session_policies)))

    def first_name(self, model: str) -> str:
        return self._first_names.get(model, model)
