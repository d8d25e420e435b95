"""Deleting sessions, by retention or on request, in steps short enough for records to pass between."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from gateway.recorder.inbox import Inbox
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.tree_cache import TreeCache
from gateway.runtime.settings import Settings
from storage import retention, writing
from storage.async_reading import AsyncReader
from storage.schema import explain, open_for_reading
from storage.writer import Writer

log = logging.getLogger(__name__)

T = TypeVar("T")

SIZE_LOOK_S = 1.0  # reads the file's header only
AGE_LOOK_S = 60.0  # scans the sessions
CANDIDATES = 2000  # per scan
MAX_TOMBSTONES = 100_000
BYTES_PER_TOMBSTONE = 4000  # of retention_bytes, so that tombstones take about a twentieth of it


class Retention:
    def __init__(
        self,
        settings: Settings,
        reader: AsyncReader,
        writer: Writer,
        trees: TreeCache,
        inbox: Inbox,
        metrics: RecorderMetrics,
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._writer = writer
        self._inbox = inbox
        self._metrics = metrics
        self._trees = trees
        self._spared: set[str] | None = None
        self._unmet_bytes = 0
        affordable = (settings.retention_bytes or math.inf) / BYTES_PER_TOMBSTONE
        self._tombstones = int(max(retention.BATCH_SESSIONS, min(MAX_TOMBSTONES, affordable)))
        metrics.gauge(
            "pane_retention_unmet_bytes",
            "Data over retention_bytes that retention may not remove.",
            lambda: self._unmet_bytes,
        )

    async def run(self) -> None:
        age_s, size = self._settings.retention_s, self._settings.retention_bytes
        age_look_s = min(AGE_LOOK_S, max(0.1, age_s / 4)) if age_s else math.inf
        age_due = 0.0
        while age_s or size:
            await asyncio.sleep(min(age_look_s, SIZE_LOOK_S if size else math.inf))
            try:
                if age_s and time.monotonic() >= age_due:
                    age_due = time.monotonic() + age_look_s / 2
                    await self._remove("retention_s", time.time() - age_s, None)
                if size:
                    await self._meet_size(size)
            except sqlite3.Error as error:
                log.error("retention failed, and will try again: %s", explain(error, self._settings.db))

    def spare(self, session_id: str) -> None:
        """The relay is using this session, which the store may not show yet."""
        if self._spared is not None:
            self._spared.add(session_id)

    async def delete_in_batches(self, session_ids: list[str]) -> int:
        close = partial(retention.close_tombstones, session_ids=session_ids, keep=self._tombstones)
        closed = self._writer.submit(close, hurry=True)
        if len(session_ids) == 1:
            return (await asyncio.gather(closed, self._delete(session_ids)))[1]
        await closed
        turns = 0
        while session_ids:
            batch = await self._read(partial(retention.first_batch, session_ids=session_ids))
            turns += await self._delete(batch)
            session_ids = session_ids[len(batch) :]
        return turns

    def _delete(self, session_ids: list[str]) -> "asyncio.Future[int]":
        committed = self._writer.submit(lambda db: writing.delete_sessions(db, session_ids), hurry=True)
        for session_id in session_ids:
            self._trees.clear(session_id, committed)
        return committed

    async def _bytes_wanted(self, size: int | None) -> int:
        if size is None:
            return retention.BATCH_BYTES
        return max(0, (await self._reader.sizes()).live_bytes - size)

    async def _meet_size(self, size: int) -> None:
        unmet = 0 if await self._remove("retention_bytes", math.inf, size) else await self._bytes_wanted(size)
        if unmet and not self._unmet_bytes:
            log.warning("retention_bytes cannot be met: open sessions keep the data %d bytes over", unmet)
        self._unmet_bytes = unmet

    async def _remove(self, rule: retention.Rule, unused_since: float, size: int | None) -> bool:
        """Removes sessions until the data is under `size`, if given. False if it ran out of sessions first."""
        try:
            while await self._bytes_wanted(size):
                spared = self._spared = set[str]()
                await self._inbox.empty_all()
                await self._writer.flush()  # from here on, a session in use is in the store or is spared
                ids = await self._read(
                    partial(retention.removable, unused_since=unused_since, limit=CANDIDATES)
                )
                if spared.issuperset(ids):
                    return False
                while ids and (enough := await self._bytes_wanted(size)):
                    batch = await self._read(
                        partial(retention.first_batch, session_ids=ids, enough_bytes=enough)
                    )
                    ids = ids[len(batch) :]
                    if unused := [session_id for session_id in batch if session_id not in spared]:
                        await self._remove_batch(rule, unused)
            return True
        finally:
            self._spared = None

    async def _remove_batch(self, rule: retention.Rule, session_ids: list[str]) -> None:
        mark = partial(retention.leave_tombstones, session_ids=session_ids, rule=rule, keep=self._tombstones)
        _, turns = await asyncio.gather(self._writer.submit(mark), self._delete(session_ids))
        self._metrics.retired.labels(rule).inc(len(session_ids))
        log.info("%s removed %d sessions with %d turns: %r", rule, len(session_ids), turns, session_ids)

    async def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """On a connection of its own, since a scan of the sessions would keep the turns' reads waiting."""

        def read() -> T:
            with closing(open_for_reading(Path(self._settings.db))) as db:
                return query(db)

        return await asyncio.to_thread(read)
