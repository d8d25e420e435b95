"""A whole chat or completions reply, as the events that a stream would have given."""

from collections.abc import Iterator
from typing import Any

import msgspec

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_HEAD_KEYS = ("id", "object", "created", "model")
_TEXT_KEYS = ("reasoning", "reasoning_content", "content")


def as_events(whole: bytes, *, with_usage: bool) -> bytes:
    reply: Json = msgspec.json.decode(whole)
    head = {key: reply.pop(key) for key in _HEAD_KEYS if key in reply}
    if head.get("object") == "chat.completion":
        head["object"] = "chat.completion.chunk"
    choices, usage = reply.pop("choices", None) or [], reply.pop("usage", None)
    events = [head | {"choices": [part]} for choice in choices for part in _parts(choice)]
    if events:  # whatever else the harness has asked the engine for
        events[0] |= {key: value for key, value in reply.items() if value is not None}
    if with_usage:
        events.append(head | {"choices": [], "usage": usage})
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events) + DONE


def _parts(choice: Json) -> Iterator[Json]:
    if (message := choice.pop("message", None)) is None:
        yield choice
        return
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{key: message[key]} for key in _TEXT_KEYS if message.get(key)]
    going_on = {"index": choice.get("index", 0), "logprobs": None, "finish_reason": None}
    yield from (going_on | {"delta": delta} for delta in deltas)
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield going_on | {"delta": {"tool_calls": [call | {"index": index}]}}
    yield choice | {"delta": {}}
