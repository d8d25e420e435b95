"""Calls on the store as a whole: a run's start and end, the fleet's state, and snapshots."""

import asyncio
import logging
from typing import TypeVar

import msgspec

from gateway.http.refusal import Refusal
from gateway.ipc import calls
from gateway.ipc.known_ids import KnownIds
from gateway.recorder.inbox import Inbox
from storage import snapshots, summaries, writing
from storage.async_reading import AsyncReader
from storage.rows import StoredSession
from storage.writer import Writer

log = logging.getLogger(__name__)

T = TypeVar("T")


class StoreService:
    def __init__(self, reader: AsyncReader, writer: Writer, inbox: Inbox) -> None:
        self._reader = reader
        self._writer = writer
        self._inbox = inbox

    async def welcome(self, call: calls.Hello) -> calls.Welcome:
        await self._inbox.empty_all()
        if marked := await self._writer.submit(lambda db: writing.begin_run(db, call.run_id), hurry=True):
            log.warning("the relay did not stop cleanly; %d open sessions are marked may_lack_turns", marked)
        known = KnownIds()
        async for page in self._reader.session_ids():
            for session_id in page:
                known.add(session_id)
        open_sessions = [facts_of(session) for session in await self._reader.live_sessions()]
        return calls.Welcome(await self._reader.load_state("fleet"), open_sessions, bytes(known.bits))

    async def goodbye(self, call: calls.Goodbye) -> None:
        await self._inbox.empty_all()
        await self._writer.submit(writing.end_run, hurry=True)

    async def save_fleet(self, call: calls.SaveFleet) -> None:
        await self._writer.submit(lambda db: writing.save_state(db, "fleet", call.fleet), hurry=True)

    async def mark_handed_out(self, call: calls.MarkHandedOut) -> None:
        await self._writer.submit(lambda db: writing.mark_handed_out(db, call.places))

    async def save_gap(self, call: calls.SaveGap) -> None:
        await self._writer.submit(lambda db: summaries.save_gap(db, call.session_id, call.gap), hurry=True)

    async def pin_snapshot(self, call: calls.PinSnapshot) -> None:
        names = (call.snapshot_id, call.sample_id, call.session_id, call.cause)
        await within_limits(
            self._writer.submit(lambda db: snapshots.pin(db, *names, call.packed), hurry=True)
        )

    async def delete_snapshot(self, call: calls.DeleteSnapshot) -> int:
        return await self._writer.submit(lambda db: snapshots.delete(db, call.snapshot_id), hurry=True)

    async def reclaim(self, call: calls.Reclaim) -> calls.Reclaimed:
        await self._inbox.empty_all()
        before = await self._reader.sizes()
        truncated = await self._writer.reclaim()
        return calls.Reclaimed(before._asdict(), (await self._reader.sizes())._asdict(), truncated)


async def within_limits(committed: "asyncio.Future[T]") -> T:
    """Turns the store's rejection of a change into a refusal for the trainer."""
    try:
        return await committed
    except writing.TooLarge as error:
        raise Refusal(413, "body_too_large", str(error)) from error
    except writing.Rejected as error:
        raise Refusal(400, "bad_request", str(error)) from error


def facts_of(session: StoredSession) -> calls.SessionFacts:
    return msgspec.convert(session, calls.SessionFacts, from_attributes=True)
