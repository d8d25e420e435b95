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

_SUFFIX = re.compile(r"_pane_[0-9a-f]{12}\Z")


def worker_id(harness_id: str) -> str:
    return _SUFFIX.sub("", harness_id)


def ids_to_avoid(harness_ids: Iterable[str]) -> list[str]:
    """The worker's ids for a conversation's latest calls."""
    ids = [call_id for call_id in map(worker_id, harness_ids) if len(call_id) <= MAX_REMEMBERED_ID_CHARS]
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
            self._suffixes[index] = f"_pane_{token_hex(6)}" if call_id in self._used else ""
            self._used.add(call_id)
        return call_id + self._suffixes[index]
