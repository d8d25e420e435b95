"""What the recorder does for each call. A session's calls are taken in order, and none waits for the disk."""

import asyncio
import contextlib
import logging
import time
from sqlite3 import Connection
from typing import Any

import msgspec

from gateway.engines.vllm.report import report_of
from gateway.exact.prompts import Prompts
from gateway.http.refusal import Refusal
from gateway.ipc import calls
from gateway.ipc.answerer import WithBlob
from gateway.ipc.known_ids import KnownIds
from gateway.recorder import bodies
from gateway.recorder.followups import Followups
from gateway.recorder.inbox import Inbox
from gateway.recorder.locator import Locator
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.retention import Retention
from gateway.recorder.tree_cache import TreeCache
from gateway.recorder.turns import TraceMaker
from gateway.runtime.settings import Settings
from gateway.sessions.rereading import read_conversation
from gateway.sessions.tree import Node
from storage import reading, snapshots, writing
from storage.codec import EncodedTurn, to_json
from storage.rows import StoredSession
from storage.writer import Writer

log = logging.getLogger(__name__)

# These concern a body or a worker, and need not wait for the inbox.
_APART_FROM_TURNS = (calls.ReadBody, calls.CountTokens, calls.PollWorker, calls.TestWorker)


class Recorder:
    def __init__(self, settings: Settings, db: Connection, writer: Writer) -> None:
        self._settings = settings
        self._db = db
        self._writer = writer
        self._forest = TreeCache(db, settings.tree_cache_bytes)
        self._traces = TraceMaker()
        self._prompts = Prompts(settings)
        self._metrics = RecorderMetrics(lambda: self._forest.size_bytes)
        self._followups = Followups(self._forest, writer, self._metrics)
        writer.on_checkpoint = self._metrics.checkpoints.observe
        self._locator = Locator(db, self._forest)
        self._inbox = Inbox(self._record, writer.hurry)
        self._upkeep = Retention(settings, db, writer, self._inbox, self._metrics, self._delete)
        self._tending = asyncio.create_task(self._upkeep.run())

    def close(self) -> None:
        self._tending.cancel()
        self._inbox.empty()

    def handle(self, call: calls.AnyCall, first: bytes, second: bytes) -> Any:
        if session_id := getattr(call, "session_id", None):
            self._upkeep.spare(session_id)
        if isinstance(call, calls.Record):
            return self._inbox.add(call, first, second)
        if not isinstance(call, _APART_FROM_TURNS):
            self._inbox.empty(session_id)
        submit = self._writer.submit
        match call:
            case calls.Prepare():
                tree = self._forest.tree(call.session_id)
                request, conversation, tree.last_read = read_conversation(
                    first, call.overrides, tree.last_read
                )
                return self._prompts.prepare(call.worker, tree, request, conversation)
            case calls.Locate():
                return self._locator.locate(read_conversation(first, call.overrides)[1])
            case calls.TestWorker():
                return self._prompts.test_worker(call)
            case calls.PollWorker():
                return report_of(self._prompts.template(call.worker).engine, call.rank)
            case calls.LastTokens():
                return self._last_tokens(call.session_id)
            case calls.FinishSession():
                return self._finish(call)
            case calls.PlaceSession():
                return submit(
                    lambda db: writing.place_session(db, call.session_id, call.worker_id, call.created_at)
                )
            case calls.ReleaseSession():
                return submit(lambda db: writing.release_session(db, call.session_id))
            case calls.Flush():
                return self._flush(call.session_id)
            case calls.FindSession():
                session = reading.find_session(self._db, call.session_id)
                return session and _facts_of(session)
            case calls.SaveSession():
                new = StoredSession(created_at=time.time(), **msgspec.structs.asdict(call))
                return _within_limits(submit(lambda db: writing.save_session(db, new), hurry=True))
            case calls.DeleteSessions():
                if len(call.session_ids) == 1:
                    return self._delete(call.session_ids)
                return self._upkeep.delete_in_batches(call.session_ids)
            case calls.PinSnapshot():
                names = (call.snapshot_id, call.sample_id, call.of_session, call.cause)
                pinned = submit(lambda db: snapshots.pin(db, *names, first), hurry=True)
                return _within_limits(pinned)
            case calls.DeleteSnapshot():
                return submit(lambda db: snapshots.delete(db, call.snapshot_id), hurry=True)
            case calls.ReadBody():
                return bodies.read_body(call, first, self._settings.max_body_bytes)
            case calls.CountTokens():
                return bodies.count_tokens(self._prompts.template(call.worker).engine, first)
            case calls.SaveFleet():
                return submit(lambda db: writing.save_state(db, "fleet", call.fleet), hurry=True)
            case calls.Scrape():
                return self._scrape()
            case calls.Reclaim():
                return self._upkeep.reclaim()
            case calls.Hello():
                return self._welcome(call.run_id)
            case calls.Goodbye():
                return submit(writing.end_run, hurry=True)

    def _record(self, record: calls.Record, body: bytes, reply: bytes) -> "asyncio.Future[None]":
        nodes: list[Node] = []
        rows: list[EncodedTurn] = []
        unread: tuple[str, str, bytes, bytes] | None = None

        def add(exchange: calls.Record, raw_reply: bytes) -> None:
            tree = self._forest.tree(record.session_id)
            for node, row in self._traces.add_exchange(tree, exchange, body, raw_reply):
                nodes.append(node)
                rows.append(row)
                extended = tree.nodes.get(node.turn.extends_id or "")
                self._metrics.count_turn(node.turn, extended.turn if extended else None)

        try:
            add(record, reply)
        except Exception as error:  # one bad record must neither stop the others nor vanish
            cause = self._note_set_aside(record, error)
            unread = (cause, to_json(record), body, reply)
            with contextlib.suppress(Exception):  # if only the reply was at fault, a trace says so
                add(
                    msgspec.structs.replace(record, ending="broken", error=f"unreadable, set aside: {cause}"),
                    b"",
                )

        def store(db: Connection) -> None:
            for row in rows:
                writing.add_turn(db, row)
            if unread:
                writing.set_aside(db, record.exchange_id, record.session_id, *unread)

        committed = self._writer.submit(store)
        self._forest.changed(record.session_id, committed)
        self._locator.expect(record.session_id, [row.continuation for row in rows], committed)
        if nodes and record.worker:
            self._followups.start(self._prompts.template(record.worker), record, body, nodes)
        return asyncio.ensure_future(self._stored_or_set_aside(committed, record, body, reply))

    async def _stored_or_set_aside(
        self, committed: "asyncio.Future[None]", record: calls.Record, body: bytes, reply: bytes
    ) -> None:
        try:
            await committed
        except Exception as error:
            refused = (self._note_set_aside(record, error), to_json(record), body, reply)
            await self._writer.submit(
                lambda db: writing.set_aside(db, record.exchange_id, record.session_id, *refused), hurry=True
            )

    def _note_set_aside(self, record: calls.Record, error: Exception) -> str:
        log.error("exchange %s is set aside (%s)", record.exchange_id, type(error).__name__)
        self._metrics.set_aside.inc()
        return f"{type(error).__name__}: {error}"[:300]

    async def _flush(self, session_id: str | None) -> None:
        await self._followups.wait(session_id)
        await self._writer.flush()

    async def _finish(self, call: calls.FinishSession) -> None:
        await self._followups.wait(call.session_id)
        committed = self._writer.submit(
            lambda db: writing.finish_session(
                db, call.session_id, call.reward, call.turn_rewards, call.metadata
            ),
            hurry=True,
        )
        self._forest.retire(call.session_id, committed)
        await _within_limits(committed)

    def _last_tokens(self, session_id: str) -> WithBlob:
        for node in self._forest.tree(session_id).recent(1):
            if not node.context.has_media:
                return WithBlob(node.turn.model or None, b"[%s]" % node.sequence()[:-1])
        return WithBlob(None, b"")

    def _delete(self, session_ids: list[str]) -> "asyncio.Future[int]":
        committed = self._writer.submit(lambda db: writing.delete_sessions(db, session_ids), hurry=True)
        for session_id in session_ids:
            self._forest.clear(session_id, committed)
        return committed

    async def _scrape(self) -> WithBlob:
        return WithBlob(None, await self._metrics.text())

    async def _welcome(self, run_id: str) -> WithBlob:
        if marked := await self._writer.submit(lambda db: writing.begin_run(db, run_id), hurry=True):
            log.warning("the relay did not stop cleanly; %d open sessions are marked may_lack_turns", marked)
        known = KnownIds()
        for session_id in reading.session_ids(self._db):
            known.add(session_id)
        live = reading.live_sessions(self._db)
        welcome = calls.Welcome(
            reading.load_state(self._db, "fleet"), [_facts_of(session) for session in live]
        )
        return WithBlob(welcome, bytes(known.bits))


async def _within_limits(committed: "asyncio.Future[Any]") -> Any:
    try:
        return await committed
    except writing.TooLarge as error:
        raise Refusal(413, "body_too_large", str(error)) from error
    except writing.Rejected as error:
        raise Refusal(400, "bad_request", str(error)) from error


def _facts_of(session: StoredSession) -> calls.SessionFacts:
    return msgspec.convert(session, calls.SessionFacts, from_attributes=True)
