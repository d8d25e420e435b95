"""A database's sizes and counts, and the exchanges that were set aside."""

import sqlite3
from typing import Any

from storage.upkeep import pragma, sizes


def statistics(db: sqlite3.Connection) -> dict[str, Any]:
    counts = "SELECT count(*), total(live), count(finished_at), total(may_lack_turns), total(trace_count)"
    names = ("sessions", "open_sessions", "finished_sessions", "sessions_that_may_lack_turns", "turns")
    [totals] = db.execute(f"{counts} FROM sessions").fetchall()
    columns = ("exchange_id", "session_id", "received_at", "cause")
    set_aside = db.execute(f"SELECT {', '.join(columns)} FROM set_aside ORDER BY received_at").fetchall()
    return {
        "schema_version": pragma(db, "user_version"),
        **sizes(db)._asdict(),
        **dict(zip(names, map(int, totals), strict=True)),
        "set_aside": [dict(zip(columns, row, strict=True)) for row in set_aside],
    }
