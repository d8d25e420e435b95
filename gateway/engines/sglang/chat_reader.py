"""SGLang's chat replies and errors in OpenAI's own terms."""

import re
from collections.abc import Sequence

import msgspec

from gateway.dialects.chat import ChatChoice, ChatEvent, Failure
from gateway.engines.overflow import overflow_error, overflow_message
from gateway.engines.sglang.reply import ENDINGS

_TOO_LONG = re.compile(
    rb"(?:is longer than the model's context length|exceeds the maximum allowed length) \((\d+) tokens\)"
)
_NO_ROOM = re.compile(
    rb"Requested token count exceeds the model's maximum context length of (\d+) tokens\. ([^\"]*)"
)


class _Choice(ChatChoice):
    stop: str | int | None = msgspec.field(default=None, name="matched_stop")


class _Event(ChatEvent):
    choices: Sequence[_Choice] | None = None


_decode = msgspec.json.Decoder(_Event).decode


class SglangChatReader:
    def read(self, payload: bytes) -> ChatEvent:
        event = _decode(payload)
        if event.failure and (reworded := _overflow_message(event.failure.message.encode())):
            event.error = Failure(reworded, 400)
        for choice in event.choices or ():
            if choice.finish_reason is not None:
                ending = ENDINGS.get(choice.finish_reason, "truncated")
                choice.finish_reason = {"complete": choice.finish_reason, "truncated": "length"}.get(ending)
        return event


def reword_overflow(error_body: bytes) -> bytes:
    reworded = _overflow_message(error_body)
    return overflow_error(reworded) if reworded else error_body


def limit_leaves_no_room(error_body: bytes) -> bool:
    return _NO_ROOM.search(error_body) is not None or b"max_completion_tokens is too large" in error_body


def _overflow_message(text: bytes) -> str | None:
    if overflow := _TOO_LONG.search(text):
        return overflow_message(int(overflow[1]))
    if overflow := _NO_ROOM.search(text):
        return f"This model's maximum context length is {int(overflow[1])} tokens. {overflow[2].decode()}"
    return None
