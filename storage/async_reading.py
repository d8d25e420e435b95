"""The queries that an event loop makes. aiosqlite runs them on a thread of its own, so the loop never waits."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiosqlite

from storage import media, reading, scripts, summaries
from storage.history import History
from storage.rows import StoredSession
from storage.schema import open_for_reading
from storage.upkeep import PAGE_COUNTS, Sizes, sizes_from


def connect(path: Path) -> aiosqlite.Connection:
    """To be awaited, or used in `async with`."""
    return aiosqlite.Connection(lambda: open_for_reading(path), iter_chunk_size=reading.PAGE_ROWS)


class AsyncReader:
    def __init__(self, db: aiosqlite.Connection, path: Path) -> None:
        self._db = db
        self._path = path

    async def history(self, session_id: str) -> History:
        return History(await self._rows(History.query(with_text=True), session_id))

    async def script(self, session_id: str) -> tuple[History, set[str]]:
        """The turns that the session copied from its source, and the ids of those among them that it replays."""
        rows = await self._rows(scripts.TURNS, session_id)
        return History([row[:-1] for row in rows]), {row[0] for row in rows if row[-1]}

    async def script_signals(self, session_id: str, trace_id: str) -> bytes:
        [(blob,)] = await self._rows(scripts.SIGNALS, session_id, trace_id)
        return bytes(blob)

    async def stored_bytes(self, session_id: str) -> int:
        [(size,)] = await self._rows(f"SELECT {reading.RECORDED_BYTES}", session_id)
        return int(size)

    async def image(self, sha256: str) -> bytes | None:
        rows = await self._rows(media.IMAGE_BY_NAME, sha256)
        return rows[0][0] if rows else None

    async def find_session(self, session_id: str) -> StoredSession | None:
        rows = await self._rows(f"{reading.SELECT_SESSIONS} WHERE session_id = ?", session_id)
        return reading.session_from(rows[0]) if rows else None

    async def live_sessions(self) -> list[StoredSession]:
        return list(map(reading.session_from, await self._rows(f"{reading.SELECT_SESSIONS} WHERE live")))

    async def unsummarised(self, last_rowid: int) -> list[summaries.SessionWithTurns]:
        return list(map(summaries.SessionWithTurns.of, await self._rows(summaries.UNSUMMARISED, last_rowid)))

    async def changed_and_at_rest(self) -> list[summaries.SessionWithTurns]:
        return list(map(summaries.SessionWithTurns.of, await self._rows(summaries.CHANGED_AND_AT_REST)))

    async def session_ids(self) -> AsyncIterator[list[str]]:
        """All of them, a page at a time."""
        after = ""
        while page := await self._rows(reading.SESSION_IDS_AFTER, after):
            yield [session_id for (session_id,) in page]
            after = page[-1][0]

    async def sessions_with_continuation(self, continuation: int, limit: int) -> list[str]:
        query = "SELECT DISTINCT session_id FROM turns WHERE continuation = ? LIMIT ?"
        return [session_id for (session_id,) in await self._rows(query, continuation, limit)]

    async def load_state(self, name: str) -> str | None:
        rows = await self._rows(reading.STATE_BY_NAME, name)
        return rows[0][0] if rows else None

    async def sizes(self) -> Sizes:
        [counts] = await self._rows(PAGE_COUNTS)
        return sizes_from(str(self._path.resolve()), *counts)

    async def _rows(self, query: str, *parameters: object) -> list[Any]:
        return list(await self._db.execute_fetchall(query, parameters))
