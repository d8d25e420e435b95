"""Images, each stored once under the SHA-256 of its bytes, for as long as a session holds it."""

import json
from collections.abc import Sequence
from sqlite3 import Connection

IMAGE_BY_NAME = "SELECT data FROM media WHERE sha256 = ?"
# The size of the images of the session ?1. An image counts in full for each session that holds it.
HELD_BYTES = "(SELECT total(length(data)) FROM session_media JOIN media USING (sha256) WHERE session_id = ?1)"


def add(db: Connection, session_id: str, sha256: str, data: bytes) -> bool:
    """Returns whether the image is new to the session."""
    db.execute("INSERT OR IGNORE INTO media VALUES (?, ?)", (sha256, data))
    return db.execute("INSERT OR IGNORE INTO session_media VALUES (?, ?)", (session_id, sha256)).rowcount > 0


def share(db: Connection, from_session_id: str, to_session_id: str) -> None:
    """The second session holds the first one's images too, so they outlast the first."""
    query = "INSERT OR IGNORE INTO session_media SELECT ?, sha256 FROM session_media WHERE session_id = ?"
    db.execute(query, (to_session_id, from_session_id))


def let_go(db: Connection, session_ids: Sequence[str]) -> None:
    """Deletes the images that no other session holds."""
    chosen, ids = "session_id IN (SELECT value FROM json_each(?))", (json.dumps(session_ids),)
    names = db.execute(f"SELECT DISTINCT sha256 FROM session_media WHERE {chosen}", ids).fetchall()
    db.execute(f"DELETE FROM session_media WHERE {chosen}", ids)
    db.executemany(
        "DELETE FROM media WHERE sha256 = ?1 AND NOT EXISTS (SELECT 1 FROM session_media WHERE sha256 = ?1)",
        names,
    )


def find(db: Connection, sha256: str) -> bytes | None:
    rows = db.execute(IMAGE_BY_NAME, (sha256,)).fetchall()
    return rows[0][0] if rows else None


def is_held(db: Connection, session_id: str, sha256: str) -> bool:
    query = "SELECT 1 FROM session_media JOIN media USING (sha256) WHERE session_id = ? AND sha256 = ?"
    return bool(db.execute(query, (session_id, sha256)).fetchall())
