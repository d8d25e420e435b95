"""vLLM's chat replies and errors in OpenAI's own terms, for the dialects to translate."""

import re
from collections.abc import Sequence

import msgspec

from gateway.dialects.chat import ChatChoice, ChatEvent, Failure
from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.finish import ending_of

_OVERFLOW = re.compile(rb"Input length \((\d+)\) exceeds model's maximum context length \((\d+)\)")


class _Choice(ChatChoice):
    stop: str | int | None = msgspec.field(default=None, name="stop_reason")


class _Event(ChatEvent):
    choices: Sequence[_Choice] | None = None


_decode = msgspec.json.Decoder(_Event).decode


class VllmChatReader:
    def __init__(self, limits: TokenLimits) -> None:
        self._limits = limits

    def read(self, payload: bytes) -> ChatEvent:
        event = _decode(payload)
        if event.failure and (reworded := _overflow_message(event.failure.message.encode())):
            event.error = Failure(reworded, 400)
        for choice in event.choices or ():
            if choice.finish_reason is not None:
                self._correct_finish(choice, event)
        return event

    def _correct_finish(self, choice: ChatChoice, event: ChatEvent) -> None:
        usage = event.usage
        ending = ending_of(
            choice.finish_reason,
            choice.stop,
            at_limit=usage is not None and self._limits.reached(usage.prompt_tokens, usage.completion_tokens),
        )
        choice.finish_reason = {"complete": choice.finish_reason, "truncated": "length", "failed": None}[
            ending
        ]


def in_usual_words(error_body: bytes) -> bytes:
    """vLLM refuses overlong ids in other words than overlong messages, and harnesses compact only on the latter."""
    if (reworded := _overflow_message(error_body)) is None:
        return error_body
    error = {"message": reworded, "type": "BadRequestError", "param": "input_tokens", "code": 400}
    return msgspec.json.encode({"error": error})


def _overflow_message(text: bytes) -> str | None:
    if (overflow := _OVERFLOW.search(text)) is None:
        return None
    limit = int(overflow[2])
    return (
        f"This model's maximum context length is {limit} tokens. However, your prompt contains at least "
        f"{limit + 1} input tokens, which exceeds this limit even without any output tokens. "
        f"Please reduce the length of the input prompt. (parameter=input_tokens, value={limit + 1})"
    )
