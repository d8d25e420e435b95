"""vLLM's chat replies and errors in OpenAI's own terms, for the dialects to translate."""

import re
from collections.abc import Sequence

import msgspec

from gateway.dialects.chat import ChatChoice, ChatEvent, Failure
from gateway.engines.overflow import overflow_error, overflow_message
from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.finish import ending_of

_OVERFLOW = re.compile(rb"Input length \((\d+)\) exceeds model's maximum context length \((\d+)\)")
_NO_ROOM = re.compile(rb"However, you requested [1-9]\d* output tokens")


class _Choice(ChatChoice):
    stop: str | int | None = msgspec.field(default=None, name="stop_reason")


class _Event(ChatEvent):
    choices: Sequence[_Choice] | None = None


_decode = msgspec.json.Decoder(_Event).decode


class VllmChatReader:
    def __init__(self, limits: TokenLimits) -> None:
        self._limits = limits
        self._finished: list[ChatChoice] = []

    def read(self, payload: bytes) -> ChatEvent:
        event = _decode(payload)
        if event.failure and (reworded := _overflow_message(event.failure.message.encode())):
            event.error = Failure(reworded, 400)
        finished = [choice for choice in event.choices or () if choice.finish_reason is not None]
        self._finished += finished
        # A stream's usage comes after the finish reason, and may show that the turn hit its limit. Correcting
        # the earlier choice is still in time, because the dialects read its finish reason only at [DONE].
        for choice in self._finished if event.usage else finished:
            self._correct_finish(choice, event)
        return event

    def _correct_finish(self, choice: ChatChoice, event: ChatEvent) -> None:
        usage = event.usage
        ending = ending_of(
            choice.finish_reason,
            choice.stop,
            at_limit=usage is not None and self._limits.reached(usage.prompt_tokens, usage.completion_tokens),
        )
        choice.finish_reason = {"complete": choice.finish_reason, "truncated": "length"}.get(ending)


def reword_overflow(error_body: bytes) -> bytes:
    """vLLM refuses overlong ids in other words than overlong messages, and harnesses compact only on the latter."""
    reworded = _overflow_message(error_body)
    return overflow_error(reworded) if reworded else error_body


def limit_leaves_no_room(error_body: bytes) -> bool:
    """Up to 0.31. Later releases lower the limit themselves."""
    return _NO_ROOM.search(error_body) is not None


def _overflow_message(text: bytes) -> str | None:
    overflow = _OVERFLOW.search(text)
    return overflow_message(int(overflow[2])) if overflow else None
