"""The finished sessions, in the order that they finished. A cursor is a place in that order, and is never reused."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiosqlite

from storage.async_reading import connect
from storage.reading import SESSION_COLUMNS, STATE_BY_NAME, session_from
from storage.retention import LOSSES_FORGOTTEN
from storage.rows import LostRollout, StoredSession

_MIN_SCANNED_ROWS, _MAX_SCANNED_ROWS = 200, 5000  # for one page

_FINISHED_AFTER = """SELECT seq, group_id, train, member_number, session_id IS NOT NULL
    FROM finished WHERE seq > ? ORDER BY seq LIMIT ?"""
_FINISHED_OR_DELETED_AFTER = """SELECT seq, group_id, train, member_number, session_id IS NOT NULL
    FROM finished WHERE seq > ?1
    UNION ALL SELECT seq, group_id, 1, NULL, 0 FROM deleted_members AS deleted
    WHERE seq > ?1 AND NOT EXISTS (SELECT 1 FROM finished WHERE seq = deleted.seq) ORDER BY seq LIMIT ?2"""
_TIMES_OF_DELETED = "SELECT seq, finished_at, deleted_at FROM deleted_members WHERE seq BETWEEN ? AND ?"
_LAST_MEMBERS = """SELECT seq, session_id IS NOT NULL
    FROM finished WHERE group_id = ? AND seq <= ? ORDER BY seq DESC LIMIT ?"""
_MEMBERS_SO_FAR = "SELECT count(*) FROM finished WHERE group_id = ? AND seq <= ?"


@dataclass(slots=True)
class DeletedMember:
    """A rollout that the trainer deleted after it had finished. It still counts towards its group."""

    cursor: int
    group: str
    train: bool
    finished_at: float = 0.0  # both are 0 once they are forgotten
    deleted_at: float = 0.0


@dataclass(slots=True)
class Page:
    cursor: int
    sessions: dict[int, StoredSession] = field(default_factory=dict)  # by place in the feed
    lost: list[LostRollout] = field(default_factory=list)  # those that would be here but for retention
    deleted: list[DeletedMember] = field(default_factory=list)  # among the places that this page passes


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

    async def forgot_losses_after(self, cursor: int) -> bool:
        """Whether retention removed rollouts after this place that the store can no longer name."""
        async with self._lock:
            rows = await self._rows(STATE_BY_NAME, (LOSSES_FORGOTTEN,))
        return bool(rows) and int(rows[0][0]) > cursor

    async def finished_after(
        self, cursor: int, limit: int, group_size: int, with_deleted: bool = False
    ) -> Page:
        """A group comes whole, when its last member finishes, so a page may run over `limit` to complete one.

        Groups are for training, so a rollout with `train` off is passed over unless `group_size` is 1.
        """
        due: list[int] = []  # the places in the feed that this page hands out
        found = 0  # of those due, the sessions that still exist
        counted: dict[str, int] = {}
        gone: dict[int, DeletedMember] = {}
        query = _FINISHED_OR_DELETED_AFTER if with_deleted and group_size == 1 else _FINISHED_AFTER
        scanned = min(_MAX_SCANNED_ROWS, max(_MIN_SCANNED_ROWS, 2 * limit))
        async with self._transaction():
            for seq, group, train, number, exists in await self._rows(query, (cursor, scanned)):
                cursor = seq
                if with_deleted and group is not None and not exists:
                    gone[seq] = DeletedMember(seq, group, bool(train))
                if group_size > 1 and not train:
                    continue
                if group is None or group_size == 1:
                    members = [(seq, exists)]
                elif (number or await self._count_member(group, seq, counted)) % group_size == 0:
                    members = (await self._rows(_LAST_MEMBERS, (group, seq, group_size)))[::-1]
                else:
                    continue
                due += [place for place, _ in members]
                found += sum(member_exists for _, member_exists in members)
                if found >= limit:
                    break
            page = await self._page(cursor, due)
            for seq, *times in await self._rows(_TIMES_OF_DELETED, (min(gone), cursor)) if gone else ():
                if member := gone.get(seq):
                    member.finished_at, member.deleted_at = times
        lost = {rollout.cursor for rollout in page.lost}
        page.deleted = [member for member in gone.values() if member.cursor not in lost]
        return page

    async def _count_member(self, group: str, seq: int, counted: dict[str, int]) -> int:
        """The `member_number` that a row of schema version 1 lacks. `counted` saves asking twice for a group."""
        if group in counted:
            counted[group] += 1
        else:
            [(counted[group],)] = await self._rows(_MEMBERS_SO_FAR, (group, seq))
        return counted[group]

    async def _page(self, cursor: int, places: list[int]) -> Page:
        if not places:
            return Page(cursor)
        chosen = f"seq IN ({', '.join(map(str, places))})"
        rows = await self._rows(
            f"""SELECT seq, {SESSION_COLUMNS}
                FROM (SELECT seq, session_id FROM finished WHERE {chosen}) JOIN sessions USING (session_id)"""
        )
        sessions = {row[0]: session_from(row[1:]) for row in rows}
        lost = await self._rows(
            f"SELECT session_id, group_id, finished_at, rule, seq, train FROM lost WHERE {chosen} ORDER BY seq"
        )
        return Page(
            cursor,
            {place: sessions[place] for place in places if place in sessions},
            [
                LostRollout(name, group, at, rule, seq, bool(train))
                for name, group, at, rule, seq, train in lost
            ],
        )

    async def _rows(self, query: str, parameters: Any = ()) -> list[Any]:
        return list(await self._db.execute_fetchall(query, parameters))

    @contextlib.asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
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
