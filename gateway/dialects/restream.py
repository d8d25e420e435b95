"""A whole chat or completions reply, as the events that a stream would have given.

If the harness has had the start of the turn from a stream that was cut, it gets only the rest:

    shown    content "I will"   call look {"path": "a
    whole    content "I will"   call look {"path": "a.py"}
    events                      arguments .py"}
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gateway.dialects.chat import merge_deltas

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
_HEAD_KEYS = ("id", "object", "created", "model")
_TEXT_KEYS = ("reasoning", "reasoning_content", "content")


class Shown(NamedTuple):
    """What a harness has had of a stream with one choice."""

    reply_id: str | None
    message: Json


def shown_in(stream: bytes) -> Shown:
    """A last event that is incomplete does not count."""
    lines = stream[: stream.rfind(b"\n\n") + 1].splitlines()
    events = [msgspec.json.decode(line[5:]) for line in lines if line.startswith(b"data: {")]
    deltas = [choice.get("delta") or {} for event in events for choice in event.get("choices") or ()]
    return Shown(events[0].get("id") if events else None, merge_deltas(deltas))


def extending(shown: Json, whole: Json) -> Json | None:
    """The whole message, written so that each of its parts begins with what was shown. None if it cannot be."""
    message = dict(whole)
    for key in _TEXT_KEYS:
        if shown.get(key):
            message[key] = _extended(shown[key], whole.get(key) or "")
            if message[key] is None:
                return None
    begun, calls = shown.get("tool_calls") or [], list(whole.get("tool_calls") or ())
    if len(begun) > len(calls):
        return None
    for index, call in enumerate(begun):
        start, function = call["function"], calls[index]["function"]
        arguments = _extended(start["arguments"], function["arguments"])
        if (
            start["name"] != function["name"]
            or arguments is None
            or not _mean_the_same(arguments, function["arguments"])
        ):
            return None
        calls[index] = calls[index] | {"id": call["id"], "function": function | {"arguments": arguments}}
    return message | {"tool_calls": calls} if calls else message


def _extended(start: str, whole: str) -> str | None:
    """`whole`, made to begin with `start`. The two may differ in whitespace, as streaming parsers treat it apart."""
    if whole.startswith(start):
        return whole
    letters, position = "".join(start.split()), 0
    if not "".join(whole.split()).startswith(letters):
        return None
    for letter in letters:
        position = whole.index(letter, position) + 1
    return start + whole[position:].removeprefix(start[len(start.rstrip()) :])


def _mean_the_same(arguments: str, others: str) -> bool:
    try:
        return arguments == others or bool(msgspec.json.decode(arguments) == msgspec.json.decode(others))
    except (ValueError, RecursionError):
        return False


def as_events(whole: bytes, *, with_usage: bool, after: Shown | None = None) -> bytes:
    reply: Json = msgspec.json.decode(whole)
    head = {key: reply.pop(key) for key in _HEAD_KEYS if key in reply}
    if head.get("object") == "chat.completion":
        head["object"] = "chat.completion.chunk"
    if after and after.reply_id:
        head["id"] = after.reply_id
    choices, usage = reply.pop("choices", None) or [], reply.pop("usage", None)
    events = [
        head | {"choices": [part]}
        for choice in choices
        for part in _parts(choice, after.message if after else {})
    ]
    if events:  # whatever else the harness has asked the engine for
        events[0] |= {key: value for key, value in reply.items() if value is not None}
    if with_usage:
        events.append(head | {"choices": [], "usage": usage})
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events) + DONE


def _parts(choice: Json, shown: Json) -> Iterator[Json]:
    if (message := choice.pop("message", None)) is None:
        yield choice
        return
    deltas: list[Json] = [] if shown else [{"role": "assistant", "content": ""}]
    deltas += [
        {key: rest} for key in _TEXT_KEYS if (rest := (message.get(key) or "")[len(shown.get(key) or "") :])
    ]
    begun = shown.get("tool_calls") or []
    for index, call in enumerate(message.get("tool_calls") or ()):
        if index >= len(begun):
            deltas.append({"tool_calls": [call | {"index": index}]})
        elif rest := call["function"]["arguments"][len(begun[index]["function"]["arguments"]) :]:
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
    going_on = {"index": choice.get("index", 0), "logprobs": None, "finish_reason": None}
    yield from (going_on | {"delta": delta} for delta in deltas)
    yield choice | {"delta": {}}
