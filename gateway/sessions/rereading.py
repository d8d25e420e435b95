"""Reading a request's conversation, without parsing what the session's last request held."""

import contextlib
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.engines.limits import Heavy, is_heavy
from gateway.engines.parsing import mend, read_request
from gateway.engines.repeats import PLACEHOLDER, WORTHWHILE_BYTES, Seen, position_of, seen_in
from gateway.engines.request import Request
from gateway.sessions.conversation import Conversation, Prefix, conversation_of, extend_prefixes

LIGHT_MESSAGES = 1024


class LastRead(NamedTuple):
    seen: Seen
    bounds: "array[int]"  # of each message: its start, then its end
    prefixes: list[Prefix]


class _Messages(Sequence[msgspec.Raw]):
    """Cut from the body when they are asked for, which the earlier ones seldom are."""

    def __init__(self, body: bytes, bounds: "array[int]") -> None:
        self._body, self._bounds = memoryview(body), bounds

    def __reduce__(self) -> tuple[object, ...]:
        return _Messages, (self._body.obj, self._bounds)

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        return msgspec.Raw(self._body[self._bounds[2 * at] : self._bounds[2 * at + 1]])


def read_conversation(
    body: bytes, overrides: dict[str, Any], last: LastRead | None = None, *, only_light: bool = False
) -> tuple[Request, Conversation, LastRead | None]:
    """Also gives what to pass as `last` with the session's next request.

    With `only_light`, it raises Heavy rather than parse more than an event loop has time for.
    """
    with contextlib.suppress(ValueError):
        if last and (read := _read_what_is_new(body, overrides, last, only_light)):
            return read
    try:
        request = _read(body, overrides, only_light)
        request.text_prompts()
        conversation = conversation_of(request, request.messages)
    except ValueError:
        request = _read(mend(body), overrides, only_light)
        return request, conversation_of(request, request.messages), None
    if len(body) >= WORTHWHILE_BYTES and request.messages:
        start = position_of(request.messages[0], body)
        bounds = array("q")
        if start is not None and _locate(request.messages, body, start, bounds):
            last = LastRead(
                seen_in(body, start, bounds[-1], len(request.messages)), bounds, conversation.prefixes
            )
    return request, conversation, last


def _read(body: bytes, overrides: dict[str, Any], only_light: bool) -> Request:
    if only_light and is_heavy(body, may_hold_ids=True):
        raise Heavy
    request = read_request(body, overrides)
    if only_light and len(request.messages) > LIGHT_MESSAGES:
        raise Heavy
    return request


def _read_what_is_new(
    body: bytes, overrides: dict[str, Any], last: LastRead, only_light: bool
) -> tuple[Request, Conversation, LastRead] | None:
    if (short := last.seen.abridge(body)) is None:
        return None
    request, bounds = _read(short, overrides, only_light), last.bounds[:]
    first, *new = request.messages
    if bytes(first) != PLACEHOLDER or not _locate(new, body, last.seen.end, bounds):
        return None
    if new:
        prefixes = extend_prefixes(last.prefixes.copy(), new)
        last = LastRead(seen_in(body, last.seen.start, bounds[-1], len(bounds) // 2), bounds, prefixes)
    request.messages = _Messages(body, bounds)
    return request, conversation_of(request, request.messages, last.prefixes), last


def _locate(messages: Sequence[msgspec.Raw], body: bytes, position: int, bounds: "array[int]") -> bool:
    """Adds the bounds of messages that follow one another from `position` on. False if they do not."""
    for message in messages:
        view = memoryview(message)
        start = body.find(view[0], position)
        if start < 0 or body[position:start].strip(b", \t\r\n") or not body.startswith(view, start):
            return False
        position = start + len(view)
        bounds.extend((start, position))
    return True
