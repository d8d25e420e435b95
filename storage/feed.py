"""The finished sessions, in the order that they finished. A cursor is a place in that order, and is never reused."""

from sqlite3 import Connection

from storage.reading import find_session
from storage.rows import StoredSession

_SCANNED_ROWS = 5000  # in one snapshot


def latest_cursor(db: Connection) -> int:
    rows = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'finished'").fetchall()
    return rows[0][0] if rows else 0


def finished_after(
    db: Connection, cursor: int, limit: int, group_size: int
) -> tuple[list[StoredSession], int]:
    """A group comes whole, when its last member finishes, so a page may run over `limit` to complete one."""
    sessions: list[StoredSession] = []
    with db:
        db.execute("BEGIN")
        query = "SELECT seq, session_id, group_id FROM finished WHERE seq > ? ORDER BY seq LIMIT ?"
        for seq, session_id, group in db.execute(query, (cursor, _SCANNED_ROWS)).fetchall():
            if len(sessions) >= limit:
                break
            due = [session_id] if group is None or group_size == 1 else _completed(db, group, seq, group_size)
            sessions += filter(None, (find_session(db, member) for member in due))
            cursor = seq
    return sessions, cursor


def _completed(db: Connection, group: str, seq: int, size: int) -> list[str]:
    so_far = "FROM finished WHERE group_id = ? AND seq <= ?"
    if db.execute(f"SELECT count(*) {so_far}", (group, seq)).fetchall()[0][0] % size:
        return []
    rows = db.execute(f"SELECT session_id {so_far} ORDER BY seq DESC LIMIT ?", (group, seq, size)).fetchall()
    return [session_id for (session_id,) in reversed(rows)]
