"""Reading a request's conversation, without parsing what the session's last request held."""

import contextlib
from array import array
from typing import Any, NamedTuple

import msgspec

from gateway.engine.repeats import PLACEHOLDER, WORTHWHILE_BYTES, Seen, position_of, seen_in
from gateway.engine.request import Request, mend, read_request
from gateway.recorder.conversation import Conversation, Prefix, conversation_of, extend_prefixes, setting_of


class LastRead(NamedTuple):
    seen: Seen
    bounds: "array[int]"  # of each message: its start, then its end
    prefixes: list[Prefix]


def read_conversation(
    body: bytes, overrides: dict[str, Any], last: LastRead | None = None
) -> tuple[Request, Conversation, LastRead | None]:
    """Also gives what to pass as `last` with the session's next request."""
    if last and (short := last.seen.abridge(body)):
        with contextlib.suppress(ValueError):
            request = read_request(short, overrides)
            if request.messages and bytes(request.messages[0]) == PLACEHOLDER:
                return _with_earlier_messages(request, body, last)
    try:
        request = read_request(body, overrides)
        request.text_prompts()
        conversation = conversation_of(request, request.messages)
    except ValueError:
        request = read_request(mend(body), overrides)
        return request, conversation_of(request, request.messages), None
    if len(body) >= WORTHWHILE_BYTES and request.messages:
        start = position_of(request.messages[0], body)
        bounds = array("q")
        if start is not None and _locate(request.messages, body, start, bounds):
            last = LastRead(seen_in(body, start, bounds[-1]), bounds, conversation.prefixes)
    return request, conversation, last


def _with_earlier_messages(
    request: Request, body: bytes, last: LastRead
) -> tuple[Request, Conversation, LastRead]:
    view, new, bounds = memoryview(body), request.messages[1:], last.bounds
    earlier = [msgspec.Raw(view[start:end]) for start, end in zip(bounds[::2], bounds[1::2], strict=True)]
    request.messages = earlier + new
    prefixes = extend_prefixes(last.prefixes.copy(), new)
    setting = setting_of(request.model, request.tools, request.template_arguments)
    if new and _locate(new, body, last.seen.end, bounds := bounds[:]):
        last = LastRead(seen_in(body, last.seen.start, bounds[-1]), bounds, prefixes)
    return request, Conversation(request.messages, prefixes, setting), last


def _locate(messages: list[msgspec.Raw], body: bytes, position: int, bounds: "array[int]") -> bool:
    """Adds the bounds of messages that follow one another from `position` on. False if they do not."""
    for message in messages:
        view = memoryview(message)
        start = body.find(view[0], position)
        if start < 0 or body[position:start].strip(b", \t\r\n") or not body.startswith(view, start):
            return False
        position = start + len(view)
        bounds.extend((start, position))
    return True
