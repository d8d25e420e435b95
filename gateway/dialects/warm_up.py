"""A request that only fills the prompt cache: `max_tokens: 0` in Messages, `prewarm` in Responses.

An engine samples at least one token. The harness is not shown that token, so it must not be trained on.
"""

from gateway.dialects.chat import ChatEvent, ChatReader
from storage.vocabulary import Note

WARM_UP_TOKENS = 1
WARM_UP = Note.EDITED.because("the request asks for no output, so what the worker samples is withheld")


class WithoutOutput:
    """Reads a reply as if the model had said nothing."""

    def __init__(self, reader: ChatReader, finish_reason: str) -> None:
        self._reader = reader
        self._finish_reason = finish_reason

    def read(self, payload: bytes) -> ChatEvent:
        event = self._reader.read(payload)
        for choice in event.choices or ():
            choice.delta = choice.message = None
            if choice.is_finished:
                choice.finish_reason = self._finish_reason
        if event.usage:
            event.usage.completion_tokens, event.usage.completion_tokens_details = 0, None
        return event
