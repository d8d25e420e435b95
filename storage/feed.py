"""The finished sessions, in the order that they finished. A cursor is a place in that order, and is never reused."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiosqlite

from storage.async_reading import connect
from storage.reading import SESSION_COLUMNS, session_from
from storage.rows import StoredSession

_SCANNED_ROWS = 5000  # in one snapshot

_FINISHED_AFTER = (
    "SELECT seq, session_id, group_id, train FROM finished WHERE seq > :cursor ORDER BY seq LIMIT :rows"
)
_EARLIER_MEMBERS = f"""SELECT group_id, count(*) FROM finished
    WHERE seq <= :cursor AND group_id IN (SELECT group_id FROM ({_FINISHED_AFTER})) GROUP BY group_id"""


class Feed:
    """Reads for an event loop. Each statement is a trip to aiosqlite's thread, so rows are read in batches."""

    def __init__(self, db: aiosqlite.Connection) -> None:
        self._db = db
        # Polls share the connection, and must not see each other's older snapshot.
        self._lock = asyncio.Lock()

    async def latest_cursor(self) -> int:
        async with self._lock:
            rows = await self._rows("SELECT seq FROM sqlite_sequence WHERE name = 'finished'")
        return rows[0][0] if rows else 0

    async def finished_after(
        self, cursor: int, limit: int, group_size: int
    ) -> tuple[list[StoredSession], int]:
        """A group comes whole, when its last member finishes, so a page may run over `limit` to complete one.

        Groups are for training, so a rollout with `train` off is passed over unless `group_size` is 1.
        """
        sessions: list[StoredSession] = []
        due: list[str] = []
        async with self._snapshot():
            page = {"cursor": cursor, "rows": _SCANNED_ROWS}
            members = Counter(dict(await self._rows(_EARLIER_MEMBERS, page)) if group_size > 1 else {})
            for seq, session_id, group, train in await self._rows(_FINISHED_AFTER, page):
                cursor = seq
                if group_size > 1 and not train:
                    continue
                members[group] += 1
                if group is None or group_size == 1:
                    due.append(session_id)
                elif members[group] % group_size == 0:
                    due += await self._last_members(group, seq, group_size)
                if len(sessions) + len(due) >= limit:
                    sessions += await self._sessions(due)
                    due = []
                    if len(sessions) >= limit:  # it is less if some have been deleted
                        break
            return sessions + await self._sessions(due), cursor

    async def _last_members(self, group: str, seq: int, count: int) -> list[str]:
        query = "SELECT session_id FROM finished WHERE group_id = ? AND seq <= ? ORDER BY seq DESC LIMIT ?"
        return [session_id for (session_id,) in reversed(await self._rows(query, (group, seq, count)))]

    async def _sessions(self, ids: list[str]) -> list[StoredSession]:
        """Those that still exist, in the order of `ids`."""
        if not ids:
            return []
        query = f"SELECT {SESSION_COLUMNS} FROM sessions WHERE session_id IN ({', '.join('?' * len(ids))})"
        found = {session.session_id: session for session in map(session_from, await self._rows(query, ids))}
        return [found[session_id] for session_id in ids if session_id in found]

    async def _rows(self, query: str, parameters: Any = ()) -> list[Any]:
        return list(await self._db.execute_fetchall(query, parameters))

    @contextlib.asynccontextmanager
    async def _snapshot(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                await self._rows("BEGIN")
                yield
            finally:
                await self._db.rollback()


@contextlib.asynccontextmanager
async def open_feed(path: Path) -> AsyncIterator[Feed]:
    async with connect(path) as db:
        yield Feed(db)
