"""Checking, measuring and copying a database, whether or not a gateway is writing to it."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from storage import reading
from storage.history import History
from storage.rows import Turn
from storage.upkeep import pragma, sizes


def problems(db: sqlite3.Connection) -> Iterator[str]:
    yield from (line for (line,) in db.execute("PRAGMA integrity_check").fetchall() if line != "ok")
    orphans = "SELECT session_id FROM turns EXCEPT SELECT session_id FROM sessions"
    for (session_id,) in db.execute(orphans).fetchall():
        yield f"session {session_id!r} is missing, but has turns"
    for session_id in reading.session_ids(db):  # one short read each, so that the WAL can start over
        try:
            history = History(db, session_id)
        except (ValueError, TypeError, sqlite3.DatabaseError) as error:
            yield f"session {session_id!r} cannot be read: {error}"
            continue
        earlier: dict[str, int] = {}
        for turn in history.turns.values():
            try:
                problem = _problem_of(turn, history, earlier)
            except Exception as error:  # damaged bytes can fail in any of the decoders
                problem = f"cannot be decoded: {error}"
                earlier[turn.trace_id] = 1 << 62  # its length is unknown, which is no fault of later turns
            if problem:
                yield f"trace {turn.trace_id} of session {session_id!r} {problem}"


def _problem_of(turn: Turn, history: History, message_counts: dict[str, int]) -> str | None:
    tokens, text = history.tokens(turn), history.text(turn)
    bases = (turn.token_base_id, turn.message_base_id, turn.preamble_base_id)
    missing = [base for base in bases if base and base != turn.trace_id and base not in message_counts]
    message_counts[turn.trace_id] = turn.shared_messages + len(text.new_messages)
    if missing:
        return f"lacks its base {missing[0]}"
    base_tokens = history.turns[turn.token_base_id].total_tokens if turn.token_base_id else 0
    base_messages = message_counts[turn.message_base_id] if turn.message_base_id else 0
    if turn.shared_tokens > base_tokens or turn.shared_messages > base_messages:
        return "shares more than its base holds"
    stored = (turn.shared_tokens + len(tokens.new_prompt_ids), len(tokens.completion_ids))
    if stored != (turn.prompt_tokens, turn.completion_tokens):
        return "holds another number of tokens than it states"
    return None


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


def back_up(db: sqlite3.Connection, target: Path) -> None:
    """`target` appears whole or not at all, and FileExistsError is raised rather than replace a file."""
    for taken in (target, Path(f"{target}-wal")):  # SQLite would apply a stray WAL to the copy
        if os.path.lexists(taken):
            raise FileExistsError(f"{taken} already exists")
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with closing(sqlite3.connect(draft)) as copy:
            copy.execute("PRAGMA synchronous = OFF")  # synced below, once the snapshot has been let go
            db.backup(copy)  # in one step: in several, each commit of the gateway would start it again
            copy.execute("PRAGMA journal_mode = DELETE")  # one file, readable on read-only media
        _sync(draft)
        os.link(draft, target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
