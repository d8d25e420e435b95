"""Queries. Each statement is read to its end at once: an open cursor would keep the WAL from resetting."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

import msgspec

from storage.codec import decode_facts
from storage.rows import StoredSession, Turn

PAGE_ROWS = 500

_SESSION_COLUMNS = ", ".join(
    "group_id" if name == "group" else name for name in StoredSession.__struct_fields__
)


def select_sessions(db: Connection, clause: str, *parameters: object) -> list[StoredSession]:
    rows = db.execute(f"SELECT {_SESSION_COLUMNS} FROM sessions {clause}", parameters).fetchall()
    return [_session_from(row) for row in rows]


def find_session(db: Connection, session_id: str) -> StoredSession | None:
    found = select_sessions(db, "WHERE session_id = ?", session_id)
    return found[0] if found else None


def newest_sessions(db: Connection, since: float | None = None) -> Iterator[StoredSession]:
    """Sessions created at or after `since`, newest first."""
    before: tuple[float, str] = (float("inf"), "")
    while page := select_sessions(
        db,
        """WHERE created_at >= ? AND (created_at, session_id) < (?, ?)
           ORDER BY created_at DESC, session_id DESC LIMIT ?""",
        since or 0,
        *before,
        PAGE_ROWS,
    ):
        yield from page
        before = (page[-1].created_at, page[-1].session_id)


def live_sessions(db: Connection) -> list[StoredSession]:
    return select_sessions(db, "WHERE live")


def session_ids(db: Connection) -> Iterator[str]:
    after = ""
    query = "SELECT session_id FROM sessions WHERE session_id > ? ORDER BY session_id LIMIT 10000"
    while page := db.execute(query, (after,)).fetchall():
        yield from (session_id for (session_id,) in page)
        after = page[-1][0]


def turns_of(db: Connection, session_id: str) -> list[Turn]:
    """Their facts alone."""
    rows = db.execute("SELECT facts FROM turns WHERE session_id = ? ORDER BY seq", (session_id,)).fetchall()
    return [decode_facts(facts) for (facts,) in rows]


def session_of_trace(db: Connection, trace_id: str) -> str | None:
    rows = db.execute("SELECT session_id FROM turns WHERE trace_id = ?", (trace_id,)).fetchall()
    return rows[0][0] if rows else None


def sessions_with_continuation(db: Connection, continuation: int, limit: int) -> list[str]:
    query = "SELECT DISTINCT session_id FROM turns WHERE continuation = ? LIMIT ?"
    return [session_id for (session_id,) in db.execute(query, (continuation, limit)).fetchall()]


def load_state(db: Connection, name: str) -> str | None:
    rows = db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchall()
    return rows[0][0] if rows else None


def _session_from(row: tuple[Any, ...]) -> StoredSession:
    session = StoredSession(**dict(zip(StoredSession.__struct_fields__, row, strict=True)))
    session.metadata = msgspec.json.decode(str(session.metadata))
    session.sampling_params = msgspec.json.decode(str(session.sampling_params))
    session.turn_rewards = msgspec.json.decode(str(session.turn_rewards))
    session.may_lack_turns = bool(session.may_lack_turns)
    session.live = bool(session.live)
    return session
