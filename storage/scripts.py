"""The script of a replayed session: its own copy of the source's turns, which outlives the source."""

import json
from collections.abc import Collection
from sqlite3 import Connection

from storage.codec import to_json
from storage.reading import TURN_BYTES
from storage.rows import Replay

TURNS = "SELECT trace_id, facts, tokens, text, replayable FROM scripts WHERE session_id = ? ORDER BY seq"
SIGNALS = "SELECT signals FROM scripts WHERE session_id = ? AND trace_id = ?"
HELD_BYTES = f"(SELECT total({TURN_BYTES}) FROM scripts WHERE session_id = ?1)"


def copy(db: Connection, session_id: str, source_id: str, last_id: str, replayable: Collection[str]) -> None:
    """Takes every turn up to `last_id`, since a replayable one may be stored against any earlier one."""
    db.execute(
        """INSERT OR IGNORE INTO scripts (session_id, trace_id, replayable, facts, tokens, text, signals)
           SELECT ?1, trace_id, trace_id IN (SELECT value FROM json_each(?4)), facts, tokens, text, signals FROM turns
           WHERE session_id = ?2 AND seq <= (SELECT seq FROM turns WHERE trace_id = ?3) ORDER BY seq""",
        (session_id, source_id, last_id, json.dumps(list(replayable))),
    )


def set_problems(db: Connection, session_id: str, trace_id: str, problems: list[str]) -> None:
    query = "UPDATE scripts SET facts = json_set(facts, '$.problems', json(?)) WHERE session_id = ? AND trace_id = ?"
    db.execute(query, (json.dumps(problems), session_id, trace_id))


def save_progress(db: Connection, session_id: str, replay: Replay) -> None:
    db.execute("UPDATE sessions SET replay = ? WHERE session_id = ?", (to_json(replay), session_id))
    if replay.live:
        delete(db, session_id)


def delete(db: Connection, session_id: str) -> None:
    db.execute("DELETE FROM scripts WHERE session_id = ?", (session_id,))
