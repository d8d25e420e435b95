"""A harness's request once it has been read, and the keys that are laid over it."""

from typing import Any, NamedTuple

from gateway.dialects.dialect import Dialect, Translator
from gateway.dialects.openai import WithUniqueCallIds
from gateway.fleet.worker import Worker
from gateway.ipc.calls import BodyRead
from gateway.relay.harness_headers import AgentHeaders
from gateway.relay.images import Images
from storage.vocabulary import Note, Route


class ModelCall(NamedTuple):
    dialect: Dialect
    route: Route  # the worker's
    body: bytes  # for that route
    read: BodyRead
    images: Images  # which the body only names
    agent_headers: AgentHeaders
    arrived: float

    def translator(self) -> Translator:
        if self.dialect.to_chat is None and self.read.head.has_replies:
            return WithUniqueCallIds(self.body)
        return self.dialect.translator(self.read.context)

    def fitted_to(self, worker: Worker, overrides: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The overrides that make a translated request fit this worker, and a note on each edit.

        A harness that speaks Messages or Responses asks for another maker's models and limits. A chat request
        is left as it is, so that it gets the answer that the worker would give it directly.
        """
        if self.dialect.to_chat is None:
            return dict(overrides), []
        fitted, notes = dict(overrides), []
        model = fitted.get("model", self.read.head.model)
        if not worker.serves(model) and "model" not in fitted:
            model = fitted["model"] = worker.served_model
        if model != self.read.head.model:
            notes.append(self.mapping_note(model))
        length = worker.context_length(model)
        if length and "max_tokens" not in fitted and (self.read.head.max_tokens or 0) > length:
            fitted["max_tokens"] = length  # the engine lowers it further to what the prompt leaves
            notes.append(Note.MAX_TOKENS_CLAMPED.because(f"{self.read.head.max_tokens} to {length}"))
        if self.read.prefill:
            fitted |= worker.engine.prefill_keys()
        return fitted, notes

    def mapping_note(self, model: object) -> str:
        return Note.MODEL_MAPPED.because(f"{str(self.read.head.model)[:200]} to {model}")
