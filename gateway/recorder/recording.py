"""Recording an exchange: its turns go into their session's tree and into the store, or it is set aside."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from sqlite3 import Connection

import msgspec

from gateway.ipc.calls import Record, SetAsideFault
from gateway.ipc.messages import pack
from gateway.ipc.suspects import Suspects
from gateway.recorder.followups import Followups
from gateway.recorder.locator import Locator
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.reading import read_in_session, read_reply
from gateway.recorder.tree_cache import TreeCache
from gateway.recorder.turns import add_exchange
from gateway.recorder.workers import Workers
from gateway.sessions.tree import Node, Tree
from storage import writing
from storage.codec import EncodedTurn
from storage.rows import Turn
from storage.writer import Writer

log = logging.getLogger(__name__)

SET_ASIDES_THAT_FAIL = 3  # in a row
SET_ASIDE_FAULT_S = 60.0  # a failing gateway may be sent no more turns, so the fault must also pass by itself


class Deadly(Exception):
    """The recorder died twice while it worked on this record."""


class Recording:
    def __init__(
        self,
        trees: TreeCache,
        writer: Writer,
        workers: Workers,
        locator: Locator,
        followups: Followups,
        metrics: RecorderMetrics,
        suspects: Suspects,
        on_growth: Callable[[str, int], None],
    ) -> None:
        """`on_growth` is given a session's id, and the bytes that the session takes in the store."""
        self._suspects = suspects
        self._on_growth = on_growth
        self._trees = trees
        self._writer = writer
        self._workers = workers
        self._locator = locator
        self._followups = followups
        self._metrics = metrics
        self._set_aside_in_a_row: set[str] = set()  # since an exchange was last stored whole
        self._last_set_aside_at = 0.0

    def fault(self, call: SetAsideFault) -> str | None:
        recent = time.monotonic() < self._last_set_aside_at + SET_ASIDE_FAULT_S
        if recent and len(self._set_aside_in_a_row) >= SET_ASIDES_THAT_FAIL:
            return "one exchange after another is being set aside; `pane db stats` gives the cause"
        return None

    async def record(self, record: Record) -> "asyncio.Future[None]":
        """Returns once the turns are in the tree. The future resolves once they are in the store."""
        return await self._suspects.follow(record.exchange_id.encode(), self._record(record))

    async def _record(self, record: Record) -> "asyncio.Future[None]":
        deadly = self._suspects.is_deadly(record.exchange_id.encode())
        tree: Tree | None = None
        nodes: list[Node] = []
        rows: list[EncodedTurn] = []
        unreadable: str | None = None

        async def add(exchange: Record) -> None:
            nonlocal tree
            tree = await self._trees.tree(record.session_id)
            engine = self._workers.get(record.attempt.worker).engine if record.attempt else None
            _, request, conversation = await read_in_session(
                self._trees, record.session_id, exchange.body, exchange.overrides
            )
            reply = await read_reply(exchange, request, engine)
            tree = await self._trees.tree(
                record.session_id
            )  # nothing is awaited from here until it is submitted
            for node, row in add_exchange(tree, exchange, engine, request, conversation, reply):
                tree.stored_bytes += row.size_bytes
                nodes.append(node)
                rows.append(row)
                self._metrics.count_turn(node.turn, _joined_by(tree, node.turn))

        try:
            if deadly:
                raise Deadly("the recorder died twice while it worked on this exchange")
            await add(record)
        except Exception as error:  # one bad record must neither stop the others nor vanish
            unreadable = self._note_set_aside(record, error)
            self._count_in_a_row(record.session_id)  # one rollout's odd requests must not fail the gateway
            cause = f"unreadable, set aside: {unreadable}"
            stub = msgspec.structs.replace(record, ending="broken", error=cause, reply=b"")
            if deadly:
                stub.body, stub.overrides = b"{}", {}
            if (
                tree and nodes
            ):  # the store lacks these turns, so the tree must not be evicted and loaded again
                self._trees.changed(record.session_id, asyncio.get_running_loop().create_future())
            if not self._suspects.is_deadly(stub_name := b"stub " + record.exchange_id.encode()):
                with contextlib.suppress(Exception):  # if only the reply was at fault, a trace says so
                    await self._suspects.follow(stub_name, add(stub))
        if tree:
            tree.stored_bytes += len(record.body) + len(record.reply) if unreadable else 0
            self._on_growth(record.session_id, tree.stored_bytes)

        def store(db: Connection) -> None:
            for row in rows:
                writing.add_turn(db, row)
            if unreadable:
                _set_aside(db, record, unreadable)

        committed = self._writer.submit(store)
        self._trees.changed(record.session_id, committed)
        self._locator.expect(record.session_id, [row.continuation for row in rows], committed)
        if nodes:
            self._followups.start(record, nodes)
        return asyncio.ensure_future(self._stored_or_set_aside(committed, record, whole=not unreadable))

    async def _stored_or_set_aside(
        self, committed: "asyncio.Future[None]", record: Record, *, whole: bool
    ) -> None:
        try:
            await committed
        except Exception as error:
            cause = self._note_set_aside(record, error)
            self._count_in_a_row(record.exchange_id)
            await self._writer.submit(lambda db: _set_aside(db, record, cause), hurry=True)
        else:
            if whole:
                self._set_aside_in_a_row.clear()

    def _count_in_a_row(self, name: str) -> None:
        """The same name counts only once."""
        self._last_set_aside_at = time.monotonic()
        if len(self._set_aside_in_a_row) < SET_ASIDES_THAT_FAIL:
            self._set_aside_in_a_row.add(name)

    def _note_set_aside(self, record: Record, error: Exception) -> str:
        log.error("exchange %s is set aside (%s)", record.exchange_id, type(error).__name__)
        self._metrics.set_aside.inc()
        return f"{type(error).__name__}: {error}"[:300]


def _joined_by(tree: Tree, turn: Turn) -> Turn | None:
    """The turn whose sample this one lengthens. A second turn that extends it begins a sample of its own."""
    node = tree.nodes.get(turn.extends_id or "") if turn.trainable else None
    while node and not node.is_extended:
        node.is_extended = True
        if node.turn.trainable:
            return node.turn
        node = tree.nodes.get(node.turn.extends_id or "")
    return None


def _set_aside(db: Connection, record: Record, cause: str) -> None:
    facts, body, reply = pack(record)
    writing.set_aside(db, record.exchange_id, record.session_id, cause, facts.decode(), body, reply)
