"""A session's life in the store: created, placed, released, finished and deleted."""

import asyncio
import time

import msgspec

from gateway.ipc import calls
from gateway.recorder.followups import Followups
from gateway.recorder.inbox import Inbox
from gateway.recorder.retention import Retention
from gateway.recorder.store import facts_of, within_limits
from gateway.recorder.tree_cache import TreeCache
from storage import writing
from storage.async_reading import AsyncReader
from storage.rows import StoredSession
from storage.writer import Writer


def stored_from(call: calls.SaveSession) -> StoredSession:
    fields = msgspec.structs.asdict(call) | {"limits": msgspec.to_builtins(call.limits)}
    del fields["train"]
    return StoredSession(created_at=time.time(), **fields)


class SessionService:
    def __init__(
        self,
        reader: AsyncReader,
        writer: Writer,
        trees: TreeCache,
        inbox: Inbox,
        followups: Followups,
        retention: Retention,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._trees = trees
        self._inbox = inbox
        self._followups = followups
        self._retention = retention
        self._finishes: dict[asyncio.Task[None], str] = {}  # those under way, and the session of each

    async def catch_up(self, session_id: str) -> None:
        """Comes first in each call on a session, so that the call follows the session's earlier turns."""
        self._retention.spare(session_id)
        await self._inbox.empty(session_id)

    async def find(self, call: calls.FindSession) -> calls.SessionFacts | None:
        await self.catch_up(call.session_id)
        session = await self._reader.find_session(call.session_id)
        # A session that was released just after it began may not be committed yet, and nor may its last spending.
        if session is None or session.limits:
            await self._writer.flush()
            session = await self._reader.find_session(call.session_id)
        return facts_of(session) if session else None

    async def save(self, call: calls.SaveSession) -> None:
        await self.catch_up(call.session_id)
        new = stored_from(call)
        await within_limits(
            self._writer.submit(lambda db: writing.save_session(db, new, call.train), hurry=True)
        )

    def save_budget(self, call: calls.SaveBudget) -> "asyncio.Future[None]":
        """Submitted at once, so that it is stored before a finish or a deletion that was sent after it."""
        self._retention.spare(call.session_id)
        return self._writer.submit(
            lambda db: writing.save_budget(
                db,
                call.session_id,
                call.spent_turns,
                call.spent_tokens,
                call.ended_by,
                cancelled=call.cancelled,
            ),
            hurry=call.cancelled,
        )

    async def place(self, call: calls.PlaceSession) -> None:
        await self.catch_up(call.session_id)
        await self._writer.submit(
            lambda db: writing.place_session(db, call.session_id, call.worker_id, call.created_at)
        )

    async def release(self, call: calls.ReleaseSession) -> None:
        await self.catch_up(call.session_id)
        await self._writer.submit(lambda db: writing.release_session(db, call.session_id))

    def finish(self, call: calls.FinishSession) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._finish(call))
        self._finishes[task] = call.session_id
        task.add_done_callback(self._finishes.pop)
        return task

    async def _finish(self, call: calls.FinishSession) -> None:
        await self.catch_up(call.session_id)
        await self._followups.wait(call.session_id)
        committed = self._writer.submit(
            lambda db: writing.finish_session(
                db, call.session_id, call.reward, call.turn_rewards, call.metadata
            ),
            hurry=True,
        )
        self._trees.retire(call.session_id, committed)
        await within_limits(committed)

    async def delete(self, call: calls.DeleteSessions) -> int:
        """An earlier record or finish goes first. Written or sent again later, it would bring the session back."""
        doomed = set(call.session_ids)
        await self._inbox.wait_until_stored(doomed)
        if finishes := [task for task, owner in self._finishes.items() if owner in doomed]:
            await asyncio.wait(finishes)
        return await self._retention.delete_in_batches(call.session_ids)

    async def flush(self, call: calls.Flush) -> None:
        await (self._inbox.empty_all() if call.session_id is None else self.catch_up(call.session_id))
        await self._followups.wait(call.session_id)
        await self._writer.flush()

    async def last_tokens(self, call: calls.LastTokens) -> calls.TurnTokens:
        await self.catch_up(call.session_id)
        for node in (await self._trees.tree(call.session_id)).recent(1):
            if not node.context.has_media:
                return calls.TurnTokens(node.turn.model or None, b"[%s]" % node.sequence()[:-1])
        return calls.TurnTokens()
