"""A harness's request once it has been read, and the keys that are laid over it."""

from typing import Any, NamedTuple

from gateway.dialects.dialect import Dialect
from gateway.engines.splice import Route
from gateway.fleet.worker import Worker
from gateway.ipc.calls import BodyRead
from gateway.relay.harness_headers import AgentHeaders
from storage.vocabulary import Note


class ModelCall(NamedTuple):
    dialect: Dialect
    route: Route  # the worker's
    body: bytes  # for that route
    read: BodyRead
    marks: AgentHeaders
    arrived: float

    def fitted_to(self, worker: Worker, overrides: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The overrides that make a translated request fit this worker, and a note on each edit.

        Such a harness asks for another maker's models and limits. The others get the worker's own answer.
        """
        if self.dialect.to_chat is None:
            return dict(overrides), []
        fitted, notes = dict(overrides), []
        model = fitted.get("model", self.read.asked.model)
        if not worker.serves(model) and "model" not in fitted:
            model = fitted["model"] = worker.served_model
        if model != self.read.asked.model:
            notes.append(Note.MODEL_MAPPED.because(f"{str(self.read.asked.model)[:200]} to {model}"))
        length = worker.report.models.get(model or "") or worker.report.models.get(worker.served_model or "")
        if length and "max_tokens" not in fitted and (self.read.max_tokens or 0) > length:
            fitted["max_tokens"] = length  # vLLM lowers it further to what the prompt leaves
            notes.append(Note.MAX_TOKENS_CLAMPED.because(f"{self.read.max_tokens} to {length}"))
        return fitted, notes
