"""A made-up training run, so that the kept demo has curves to show and rollouts worth finding.

Nothing learns here. Each step makes the simulated model briefer, and the rewards are drawn at random around a
rising mean. Everything else is what Pane itself records of these rollouts.
"""

from collections.abc import Callable, Sequence
from random import Random

import httpx

from gateway.client import Client, Sample
from gateway.commands.demo_agent import Json, turns
from gateway.simulator import Simulator
from gateway.simulator.policy import Scorer

STEPS, GROUP_SIZE = 5, 4
DIFFICULTIES = {"easy": 0.5, "medium": 0.15, "hard": -0.25}  # one task each, with its mean reward at step 0

# What goes wrong in which rollout, by step, task and member. The rollout's metadata names it too.
INCIDENTS = {
    (0, 0, 1): "edits_history",
    (0, 1, 2): "edits_history",
    (0, 2, 0): "runs_out_of_budget",
    (0, 2, 3): "biases_logits",
    (1, 1, 0): "edits_history",
    (1, 2, 1): "biases_logits",
    (1, 2, 2): "is_cancelled",
    (2, 0, 3): "sets_a_penalty",
    (2, 1, 1): "is_scored_by_wrong_weights",
    (3, 2, 0): "biases_logits",
    (4, 1, 3): "edits_history",
}


def fill(url: str, workers: Sequence[Simulator], model: str, between_rollouts: Callable[[], None]) -> None:
    with (
        Client(url, "", front_url="") as client,
        httpx.Client(base_url=url, timeout=30, trust_env=False, verify=False) as http,
    ):
        run = _Run(client, http, model)
        # This rollout takes one turn in each step, so it spans the versions, and is still open at the end.
        slow = turns(http, "slow", model, task=0, seed=0)
        next(slow)
        for step in range(STEPS):
            if step:
                with client.weight_sync(step):
                    for worker in workers:
                        worker.configure(weights=_weights(step))
            for worker in workers:
                worker.configure(tool_turns=STEPS + 1)
            next(slow)
            for worker in workers:
                worker.configure(tool_turns=4 - step // 2, reply_words=12 - step)
            for task in range(len(DIFFICULTIES)):
                for member in range(GROUP_SIZE):
                    between_rollouts()
                    run.roll_out(step, task, member)
        run.fork(STEPS - 1, task=2, member=0)


class _Run:
    def __init__(self, client: Client, http: httpx.Client, model: str) -> None:
        self._client = client
        self._http = http
        self._model = model
        self._random = Random(0)

    def roll_out(self, step: int, task: int, member: int) -> None:
        difficulty, incident = list(DIFFICULTIES)[task], INCIDENTS.get((step, task, member))
        with self._client.session(
            _session_id(step, task, member),
            group=f"step-{step}-task-{task}",
            metadata={"step": step, "task": task, "difficulty": difficulty}
            | ({"incident": incident} if incident else {}),
            sampling_params={"temperature": 1.0},
            limits={"max_turns": 2} if incident == "runs_out_of_budget" else None,
        ) as session:
            requests = turns(self._http, session.id, self._model, task=task, seed=_seed(step, member))
            for number, request in enumerate(requests):
                if number == 2 and incident == "is_cancelled":
                    session.cancel()
                    break
                if number == 2:
                    _meddle(request, incident)
            reward = DIFFICULTIES[difficulty] + 0.17 * step + self._random.uniform(-0.2, 0.2)
            samples = self._client.samples(session.id)
            session.finish(
                round(min(max(reward, 0.0), 1.0), 2),
                turn_rewards={samples[0].trace_ids[0]: 0.1} if member == 0 else None,
            )
        if member == 1:
            weights = _weights(step - 1 if incident == "is_scored_by_wrong_weights" else step)
            logprobs = [self._score(sample, weights) for sample in samples]
            self._client.logprob_check(samples, logprobs, weight_version=step)

    def fork(self, step: int, task: int, member: int) -> None:
        """Replays the first turn of a rollout, and goes on from there with another tool result."""
        source = _session_id(step, task, member)
        session_id = f"{source}-fork"
        order = {"session_id": source, "turns": 1}
        body = {"session_id": session_id, "sampling_params": {"temperature": 1.0}, "replay": order}
        self._http.post("/sessions", json=body).raise_for_status()
        for number, request in enumerate(
            turns(self._http, session_id, self._model, task=task, seed=_seed(step, member))
        ):
            if number == 1:
                request["messages"][-1]["content"] = "All tests passed."
        self._client.finish(session_id, 1.0)

    def _score(self, sample: Sample, weights: str) -> list[float]:
        """The simulated model's logprobs, a little off, as those of a trainer's kernels are."""
        scorer = Scorer([])
        return [
            scorer.score(token, weights) - self._random.uniform(0, 0.004)
            for token in sample.token_ids.tolist()
        ]


def _meddle(request: Json, incident: str | None) -> None:
    if incident == "edits_history":
        request["messages"][2]["content"] = "(An old tool result, removed to save room.)"
    elif incident == "biases_logits":
        request["logit_bias"] = {"5": 100}
    elif incident == "sets_a_penalty":
        request["presence_penalty"] = 1.5


def _session_id(step: int, task: int, member: int) -> str:
    return f"step-{step}-task-{task}-{member}"


def _seed(step: int, member: int) -> int:
    return step * GROUP_SIZE + member


def _weights(step: int) -> str:
    return f"step-{step}" if step else "base"
