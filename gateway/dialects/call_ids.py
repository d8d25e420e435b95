"""Unique tool-call ids for the harness, when the worker repeats its own.

Some tool parsers number the calls of every turn from zero, and Claude Code drops a call whose id it has seen before.

             the worker gives   the harness gets and sends back   the worker is sent
    turn 1   call_0             call_0                            call_0
    turn 2   call_0             call_0_pane_5f0c9a1be277          call_0

The suffix comes off again because some chat templates print ids, and others insist on their form.
"""

import re
from collections.abc import Iterable
from secrets import token_hex

from gateway.dialects.chat import ToolCall, ToolCallPiece

# A request's ids cross the relay's loop, so they are limited. A parser that repeats ids does so within a few turns.
MAX_REMEMBERED_IDS = 256
MAX_REMEMBERED_ID_CHARS = 128

SUFFIX_MARK = "_pane_"
COUNTED_ID = re.compile(r"(?:call_?|functions\..*:)?\d{0,6}")  # made by counting, and so liable to recur

_SUFFIX = re.compile(rf"{SUFFIX_MARK}[0-9a-f]{{12}}\Z")
# A quote inside a JSON string is escaped, so this matches no message's text.
_SUFFIXED_KEY = re.compile(
    rb'("(?:id|tool_call_id)"\s*:\s*"[^"]{0,%d}?)%s[0-9a-f]{12}"'
    % (MAX_REMEMBERED_ID_CHARS, SUFFIX_MARK.encode())
)


def new_suffix() -> str:
    return SUFFIX_MARK + token_hex(6)


def worker_id(harness_id: str) -> str:
    return _SUFFIX.sub("", harness_id)


def has_suffixes(chat_body: bytes) -> bool:
    return SUFFIX_MARK.encode() in chat_body


def with_worker_ids(chat_body: bytes) -> bytes:
    return _SUFFIXED_KEY.sub(rb'\1"', chat_body) if has_suffixes(chat_body) else chat_body


def ids_to_avoid(harness_ids: Iterable[str]) -> list[str]:
    """The worker's ids for a conversation's latest calls."""
    ids = list(harness_ids)
    # There may be hundreds, and usually none has a suffix or is too long. This check avoids a Python loop.
    if SUFFIX_MARK in " ".join(ids) or max(map(len, ids), default=0) > MAX_REMEMBERED_ID_CHARS:
        ids = [call_id for call_id in map(worker_id, ids) if len(call_id) <= MAX_REMEMBERED_ID_CHARS]
    return ids[-MAX_REMEMBERED_IDS:]


class ReplyCalls:
    """The tool calls of one reply, by index."""

    def __init__(self, used_ids: Iterable[str]) -> None:
        self.by_index: dict[int, ToolCall] = {}
        self._used = {"", *used_ids}  # a call without an id needs one too
        self._suffixes: dict[int, str] = {}

    def add(self, piece: ToolCallPiece) -> None:
        self.by_index.setdefault(piece.index or 0, ToolCall()).add(piece)

    def harness_id(self, index: int) -> str:
        call_id = self.by_index[index].id
        if index not in self._suffixes:
            self._suffixes[index] = new_suffix() if call_id in self._used else ""
            self._used.add(call_id)
        return call_id + self._suffixes[index]
