"""The trees of recently used sessions, within a memory budget. The rest are rebuilt from the store.

Past half the budget, trees have their ids compressed. Unpacking them for a turn costs far less than a rebuild.
"""

import asyncio
import logging
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec

from gateway.ipc.known_ids import KnownIds
from gateway.sessions import id_text
from gateway.sessions.conversation import EMPTY, Prefix, extend_prefixes, setting_of
from gateway.sessions.deltas import preamble_digest
from gateway.sessions.tree import Tree, text_mark
from storage.async_reading import AsyncReader
from storage.history import History

log = logging.getLogger(__name__)

REBUILD_STEP_S = 0.002
WARNING_INTERVAL_S = 60.0
_MESSAGES_A_STEP = 256
_REMEMBERED_EVICTIONS = 100_000


class TreeCache:
    def __init__(self, reader: AsyncReader, budget_bytes: int) -> None:
        self.size_bytes = 0
        self.on_reload: Callable[[], None] = lambda: None  # of a tree that was evicted for lack of room
        self._evicted: OrderedDict[str, None] = OrderedDict()
        self._warned_at = -math.inf
        self._reader = reader
        self._budget_bytes = budget_bytes
        self._trees: OrderedDict[str, Tree] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._uncompressed: OrderedDict[str, None] = OrderedDict()  # the trees that have grown, oldest first
        self._last_writes: dict[str, asyncio.Future[Any]] = {}
        self._loads: dict[str, object] = {}  # a ticket for each read under way, withdrawn if it goes stale
        # The sessions that may have stored turns. A new session is not among them, so it costs no query.
        self._maybe_stored = KnownIds()
        self._knows_all_stored = False

    async def learn_stored_ids(self) -> None:
        async for page in self._reader.session_ids():
            for session_id in page:
                self._maybe_stored.add(session_id)
        self._knows_all_stored = True

    async def tree(self, session_id: str) -> Tree:
        """Change the tree, and say so with `changed`, before the next await: after it the tree may be evicted."""
        while session_id not in self._trees:
            if self._knows_all_stored and not self._maybe_stored.may_hold(session_id):
                self._trees[session_id] = Tree()
            else:
                await self._load(session_id)
            self._maybe_stored.add(session_id)
        self._trees.move_to_end(session_id)
        self._account(session_id)
        return self._trees[session_id]

    def cached(self, session_id: str) -> Tree | None:
        return self._trees.get(session_id)

    def changed(self, session_id: str, committed: "asyncio.Future[Any]") -> None:
        """Until the change is committed the store is behind, so the tree must stay."""
        self._last_writes[session_id] = committed
        # A later turn must not be stored as a delta on one that the store refused.
        committed.add_done_callback(lambda done: self._drop(session_id) if done.exception() else None)
        if session_id in self._trees:
            self._account(session_id)

    def clear(self, session_id: str, committed: "asyncio.Future[Any]") -> None:
        self._loads.pop(session_id, None)
        self._maybe_stored.add(session_id)
        self._trees[session_id] = Tree()
        self.retire(session_id, committed)

    def retire(self, session_id: str, committed: "asyncio.Future[Any]") -> None:
        """Lets a tree go once `committed` is, unless it has changed again by then."""
        self.changed(session_id, committed)

        def drop(_: object) -> None:
            if self._last_writes.get(session_id) is committed:
                self._drop(session_id)

        committed.add_done_callback(drop)

    async def _load(self, session_id: str) -> None:
        ticket = self._loads.setdefault(session_id, object())
        tree = await rebuild(await self._reader.history(session_id))
        tree.stored_bytes = await self._reader.stored_bytes(session_id)
        if self._loads.get(session_id) is ticket:
            del self._loads[session_id]
            self._trees[session_id] = tree
            if session_id in self._evicted:
                del self._evicted[session_id]
                self._note_reload()

    def _note_reload(self) -> None:
        self.on_reload()
        if time.monotonic() > self._warned_at + WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning(
                "sessions in use do not fit in tree_cache_bytes (%d), and reloading them slows their turns; raise it",
                self._budget_bytes,
            )

    def _account(self, session_id: str) -> None:
        if self._measure(session_id) > 0:
            self._uncompressed[session_id] = None
        while self.size_bytes > self._budget_bytes // 2 and self._uncompressed:
            oldest, _ = self._uncompressed.popitem(last=False)
            self._trees[oldest].compress_ids()
            self._measure(oldest)
        while self.size_bytes > self._budget_bytes:
            oldest = next(iter(self._trees))
            write = self._last_writes.get(oldest)
            if oldest == session_id or (write is not None and not write.done()):
                break
            self._drop(oldest)
            self._evicted[oldest] = None
            if len(self._evicted) > _REMEMBERED_EVICTIONS:
                self._evicted.popitem(last=False)

    def _measure(self, session_id: str) -> int:
        """Returns by how much the tree has grown."""
        size = self._trees[session_id].size_bytes
        growth = size - self._sizes.get(session_id, 0)
        self.size_bytes += growth
        self._sizes[session_id] = size
        return growth

    def _drop(self, session_id: str) -> None:
        self._trees.pop(session_id, None)
        self._uncompressed.pop(session_id, None)
        self._last_writes.pop(session_id, None)
        self.size_bytes -= self._sizes.pop(session_id, 0)


async def rebuild(history: History) -> Tree:
    tree = Tree()
    prefixes: dict[str | None, list[Prefix]] = {None: [EMPTY]}
    settings: dict[tuple[str, str], int] = {}
    # A turn's prefixes are kept only while a later turn needs them. All together would take quadratic space.
    uses = Counter(turn.message_base_id for turn in history.turns.values())
    step_ends = time.monotonic() + REBUILD_STEP_S
    for turn in history.turns.values():
        if time.monotonic() > step_ends:
            await asyncio.sleep(0)
            step_ends = time.monotonic() + REBUILD_STEP_S
        text, tokens = history.text(turn), history.tokens(turn)
        own = prefixes[turn.message_base_id][: turn.shared_messages + 1]
        for start in range(0, len(text.new_messages), _MESSAGES_A_STEP):
            if start:
                await asyncio.sleep(0)
            extend_prefixes(own, text.new_messages[start : start + _MESSAGES_A_STEP])
        uses[turn.message_base_id] -= 1
        if not uses[turn.message_base_id]:
            del prefixes[turn.message_base_id]
        if uses[turn.trace_id]:
            prefixes[turn.trace_id] = own

        setting_key = (turn.model, turn.preamble_base_id or turn.trace_id)
        if setting_key not in settings:
            arguments = dict(history.preamble(turn))
            tools = msgspec.Raw(msgspec.json.encode(arguments.pop("tools", None)))
            settings[setting_key] = setting_of(turn.model, tools, arguments)

        shared_bytes = 0
        if base := tree.nodes.get(turn.token_base_id or ""):
            shared_bytes = base.total_bytes
            if turn.shared_tokens < base.turn.total_tokens:
                shared_bytes = id_text.offset_of(base.sequence(), turn.shared_tokens)
        own_text = id_text.to_text(tokens.new_prompt_ids.tolist() + tokens.completion_ids.tolist())

        node = tree.add(turn, settings[setting_key], own, text.response, shared_bytes, own_text)
        if text.preamble:
            tree.preamble_owners[preamble_digest(text.preamble)] = turn.trace_id
        if turn.route == "completions" and (prompt := history.prompt_text(turn)):
            node.text_mark = text_mark(prompt + (text.response.get("content") or ""))
    return tree
