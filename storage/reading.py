"""Queries. Each statement is read to its end at once: an open cursor would keep the WAL from resetting."""

from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection
from typing import Any

import msgspec

from storage import media
from storage.codec import decode_facts
from storage.rows import Replay, StoredSession, Turn

PAGE_ROWS = 500

SESSION_COLUMNS = ", ".join(
    "group_id" if name == "group" else name for name in StoredSession.__struct_fields__
)
SELECT_SESSIONS = f"SELECT {SESSION_COLUMNS} FROM sessions"
SESSION_IDS_AFTER = "SELECT session_id FROM sessions WHERE session_id > ? ORDER BY session_id LIMIT 10000"
STATE_BY_NAME = "SELECT value FROM state WHERE name = ?"

TURN_BYTES = "length(facts) + length(tokens) + length(text) + ifnull(length(signals), 0)"
# The size of all that was recorded of the session ?1: its images, its turns and its exchanges that were set aside.
RECORDED_BYTES = f"""{media.HELD_BYTES}
    + (SELECT total({TURN_BYTES}) FROM turns WHERE session_id = ?1)
    + (SELECT total(length(request) + length(reply)) FROM set_aside WHERE session_id = ?1)"""


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """All reads inside the block see the database as it was at the first of them."""
    with db:
        db.execute("BEGIN")
        yield


def select_sessions(db: Connection, clause: str, *parameters: object) -> list[StoredSession]:
    rows = db.execute(f"{SELECT_SESSIONS} {clause}", parameters).fetchall()
    return [session_from(row) for row in rows]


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


def newest_in_group(db: Connection, group: str, since: float | None = None) -> Iterator[StoredSession]:
    """As `newest_sessions`. It reads only the group's rows, and sorts them once."""
    query = """SELECT session_id FROM sessions INDEXED BY sessions_by_group
               WHERE group_id = ? AND created_at >= ? ORDER BY created_at DESC, session_id DESC"""
    for (session_id,) in db.execute(query, (group, since or 0)).fetchall():
        if session := find_session(db, session_id):
            yield session


def session_ids(db: Connection) -> Iterator[str]:
    after = ""
    while page := db.execute(SESSION_IDS_AFTER, (after,)).fetchall():
        yield from (session_id for (session_id,) in page)
        after = page[-1][0]


def turns_of(db: Connection, session_id: str) -> list[Turn]:
    """The session's turns in the order recorded, without their tokens and text."""
    rows = db.execute("SELECT facts FROM turns WHERE session_id = ? ORDER BY seq", (session_id,)).fetchall()
    return [decode_facts(facts) for (facts,) in rows]


def session_of_trace(db: Connection, trace_id: str) -> str | None:
    rows = db.execute("SELECT session_id FROM turns WHERE trace_id = ?", (trace_id,)).fetchall()
    return rows[0][0] if rows else None


def load_state(db: Connection, name: str) -> str | None:
    rows = db.execute(STATE_BY_NAME, (name,)).fetchall()
    return rows[0][0] if rows else None


def session_from(row: tuple[Any, ...]) -> StoredSession:
    session = StoredSession(**dict(zip(StoredSession.__struct_fields__, row, strict=True)))
    session.metadata = msgspec.json.decode(str(session.metadata))
    session.sampling_params = msgspec.json.decode(str(session.sampling_params))
    session.turn_rewards = msgspec.json.decode(str(session.turn_rewards))
    session.policy = msgspec.json.decode(str(session.policy))
    session.limits = msgspec.json.decode(str(session.limits))
    session.record = msgspec.json.decode(str(session.record or "null"))
    session.replay = msgspec.json.decode(str(session.replay or "null"), type=Replay | None)
    session.models = msgspec.json.decode(str(session.models or "null"))
    session.problems = msgspec.json.decode(str(session.problems or "null"))
    session.notes = msgspec.json.decode(str(session.notes or "null"))
    session.cancelled = bool(session.cancelled)
    session.train = bool(session.train)
    session.may_lack_turns = bool(session.may_lack_turns)
    session.live = bool(session.live)
    return session
