"""Which sessions retention takes, and the tombstones that they leave."""

import json
import time
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Literal, NamedTuple

from storage import scripts
from storage.reading import RECORDED_BYTES, load_state
from storage.writing import drop_empty_places, save_state

Rule = Literal["retention_s", "retention_bytes"]

# The most that one transaction deletes. New turns wait behind that transaction, and all of it goes into the WAL.
BATCH_BYTES = 2 << 20
BATCH_SESSIONS = 100
# A name in `state`. Its value is the last place in the feed whose row in `lost` has been dropped for room.
LOSSES_FORGOTTEN = "losses_forgotten"
_ROW_BYTES = 200  # a session's own row and its index entries, roughly
_LAST_USE = "max(created_at, ifnull(last_turn_at, 0), ifnull(finished_at, 0))"


class Tombstone(NamedTuple):
    removed_at: float
    rule: Rule


def removable(db: Connection, unused_since: float, limit: int) -> list[str]:
    """In the order that they should go: handed out by the feed, then unfinished, then finished and unread."""
    query = f"""SELECT session_id FROM sessions LEFT JOIN finished USING (session_id)
                WHERE NOT live AND {_LAST_USE} < ?
                ORDER BY ifnull(unread, 0), finished_at IS NULL, {_LAST_USE} LIMIT ?"""
    return [session_id for (session_id,) in db.execute(query, (unused_since, limit)).fetchall()]


def first_batch(db: Connection, session_ids: Sequence[str], enough_bytes: int = BATCH_BYTES) -> list[str]:
    """The leading sessions that one short transaction can delete; at least one."""
    query = f"""SELECT {RECORDED_BYTES} + {scripts.HELD_BYTES}
        + (SELECT total(length(metadata)) FROM sessions WHERE session_id = ?1)"""
    batch, left = [], min(enough_bytes, BATCH_BYTES)
    for session_id in session_ids[:BATCH_SESSIONS]:
        batch.append(session_id)
        left -= db.execute(query, (session_id,)).fetchall()[0][0] + _ROW_BYTES
        if left <= 0:
            break
    return batch


def leave_tombstones(db: Connection, session_ids: Sequence[str], rule: Rule, keep: int) -> None:
    """Notes that retention removed these sessions and their traces. Each table keeps its newest `keep` rows."""
    for table, columns, values, source in (
        ("removed_sessions", "id, may_go_on, train", "session_id, finished_at IS NULL, train", "sessions"),
        ("removed_traces", "id", "trace_id", "turns"),
    ):
        db.execute(
            f"""INSERT OR REPLACE INTO {table} ({columns}, removed_at, rule) SELECT {values}, ?, ? FROM {source}
                WHERE session_id IN (SELECT value FROM json_each(?))""",
            (time.time(), rule, json.dumps(session_ids)),
        )
        db.execute(f"DELETE FROM {table} WHERE seq <= (SELECT max(seq) FROM {table}) - ?", (keep,))
    # Even a rollout that one reader was given may be news to another, whose cursor is further back.
    db.execute(
        """INSERT OR IGNORE INTO lost (seq, session_id, group_id, train, finished_at, rule)
           SELECT seq, session_id, ifnull(finished.group_id, sessions.group_id), finished.train, finished_at, ?
           FROM finished JOIN sessions USING (session_id)
           WHERE session_id IN (SELECT value FROM json_each(?)) ORDER BY seq""",
        (rule, json.dumps(session_ids)),
    )
    if places := _forget_losses(db, "number <= (SELECT max(number) FROM lost) - ?", keep):
        save_state(db, LOSSES_FORGOTTEN, str(max(*places, int(load_state(db, LOSSES_FORGOTTEN) or 0))))


def _forget_losses(db: Connection, condition: str, parameter: object) -> list[int]:
    """Drops the rows of `lost` that meet the condition, and returns their places in the feed."""
    rows = db.execute(f"SELECT seq, group_id FROM lost WHERE {condition}", (parameter,)).fetchall()
    db.execute(f"DELETE FROM lost WHERE {condition}", (parameter,))
    drop_empty_places(db, [(seq,) for seq, _ in rows], {(group,) for _, group in rows})
    return [seq for seq, _ in rows]


def close_tombstones(db: Connection, session_ids: Sequence[str], keep: int) -> None:
    """The trainer has deleted these sessions, so a later turn under one of their ids begins a new rollout."""
    query = "UPDATE removed_sessions SET may_go_on = 0 WHERE id IN (SELECT value FROM json_each(?))"
    db.execute(query, (json.dumps(session_ids),))
    _note_deleted_members(db, session_ids, keep)
    _forget_losses(db, "session_id IN (SELECT value FROM json_each(?))", json.dumps(session_ids))


def _note_deleted_members(db: Connection, session_ids: Sequence[str], keep: int) -> None:
    """Remembers deleted members of groups. The rest of a group may be on other shards, and still needs them counted."""
    db.execute(
        """INSERT OR IGNORE INTO deleted_members (seq, group_id, finished_at, deleted_at)
           SELECT seq, finished.group_id, finished_at, ?2 FROM finished JOIN sessions USING (session_id)
               WHERE session_id IN (SELECT value FROM json_each(?1)) AND finished.group_id IS NOT NULL
           UNION ALL SELECT seq, group_id, finished_at, ?2 FROM lost
               WHERE session_id IN (SELECT value FROM json_each(?1)) AND group_id IS NOT NULL AND train""",
        (json.dumps(session_ids), time.time()),
    )
    db.execute(
        "DELETE FROM deleted_members WHERE number <= (SELECT max(number) FROM deleted_members) - ?", (keep,)
    )


def find_tombstone(db: Connection, kind: Literal["session", "trace"], name: str) -> Tombstone | None:
    rows = db.execute(f"SELECT removed_at, rule FROM removed_{kind}s WHERE id = ?", (name,)).fetchall()
    return Tombstone(*rows[0]) if rows else None
