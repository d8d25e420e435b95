"""Changes to the store. Each runs inside the writer's transaction and may safely be repeated."""

import json
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any

from storage import media, scripts, summaries
from storage.codec import EncodedTurn, decode_facts, to_json
from storage.reading import find_session, load_state, session_of_trace
from storage.rows import StoredSession
from storage.vocabulary import EndedBy

MAX_METADATA_BYTES = 256 << 10


class Rejected(Exception):
    """The caller asked for a change that cannot be. The message says why."""


class TooLarge(Rejected):
    pass


def save_session(db: Connection, new: StoredSession, train: bool | None = None) -> None:
    """Creates the session. If it exists, what the caller leaves out is kept and metadata is merged."""
    old = find_session(db, new.session_id) or new
    if old.finished_at is not None and train not in (None, old.train):
        raise Rejected(
            "train cannot change once the session is finished, since it has its place in the feed."
        )
    db.execute(
        f"""INSERT INTO sessions
               (session_id, created_at, group_id, metadata, sampling_params, key_nonce, policy, train, limits, record,
                live, {summaries.EMPTY_COLUMNS})
           VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, 1, {summaries.EMPTY_VALUES})
           ON CONFLICT (session_id) DO UPDATE SET
               group_id = ?3, metadata = ?4, sampling_params = ?5, key_nonce = ?6, policy = ?7, train = ?8,
               limits = ?9, record = ?10, live = 1""",
        (
            new.session_id,
            new.created_at,
            old.group if new.group is None else new.group,
            _merged(old.metadata, new.metadata),
            to_json(new.sampling_params or old.sampling_params),
            new.key_nonce or old.key_nonce,
            to_json(new.policy or old.policy),
            old.train if train is None else train,
            to_json(new.limits or old.limits),
            to_json(old.record if new.record is None else new.record),
        ),
    )
    if old.trace_count and train not in (None, old.train):
        summaries.forget_packing(db, new.session_id)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> str:
    merged = to_json(old | new)
    if len(merged.encode()) > MAX_METADATA_BYTES:
        raise TooLarge(f"The session's metadata would be over the limit of {MAX_METADATA_BYTES} bytes.")
    return merged


def _create_if_missing(db: Connection, session_id: str, at: float) -> None:
    """Creates a session that the trainer never opened.

    If retention removed an unfinished session with this id, this may be the rest of that rollout. It is then marked
    `may_lack_turns`, and keeps the `train` that it had.
    """
    db.execute(
        f"""INSERT OR IGNORE INTO sessions (session_id, created_at, may_lack_turns, train, {summaries.EMPTY_COLUMNS})
           SELECT ?1, ?2, count(*), ifnull(min(train), 1), {summaries.EMPTY_VALUES}
           FROM removed_sessions WHERE id = ?1 AND may_go_on""",
        (session_id, at),
    )


def place_session(db: Connection, session_id: str, worker_id: str, at: float) -> None:
    _create_if_missing(db, session_id, at)
    db.execute("UPDATE sessions SET worker_id = ?, live = 1 WHERE session_id = ?", (worker_id, session_id))


def release_session(db: Connection, session_id: str) -> None:
    db.execute("UPDATE sessions SET live = 0 WHERE session_id = ?", (session_id,))


def save_budget(
    db: Connection, session_id: str, turns: int, tokens: int, ended_by: EndedBy | None, *, cancelled: bool
) -> None:
    """A finish settles how the rollout ended, so what stops a harness after it is not stored as `ended_by`."""
    _create_if_missing(db, session_id, time.time())
    db.execute(
        """UPDATE sessions SET
               spent_turns = max(spent_turns, ?2), spent_tokens = max(spent_tokens, ?3),
               ended_by = ifnull(ended_by, CASE WHEN finished_at IS NULL THEN ?4 END),
               cancelled = max(cancelled, ?5)
           WHERE session_id = ?1""",
        (session_id, turns, tokens, ended_by, cancelled),
    )


def finish_session(
    db: Connection,
    session_id: str,
    reward: float | None,
    turn_rewards: dict[str, float],
    metadata: dict[str, Any],
) -> None:
    """A second finish keeps the time and the place in the feed of the first, and changes only what it names."""
    for trace_id in turn_rewards:
        if session_of_trace(db, trace_id) != session_id:
            raise Rejected(f"turn_rewards names {trace_id!r}, which is no trace of this session.")
    _create_if_missing(db, session_id, time.time())
    old = find_session(db, session_id)
    assert old is not None
    db.execute(
        """UPDATE sessions SET finished_at = ?2, reward = ?3, turn_rewards = ?4, metadata = ?5, live = 0
           WHERE session_id = ?1""",
        (
            session_id,
            old.finished_at or time.time(),
            old.reward if reward is None else reward,
            to_json(old.turn_rewards | turn_rewards),
            _merged(old.metadata, metadata),
        ),
    )
    if old.replay:
        scripts.delete(db, session_id)
    if old.finished_at is None:
        group = old.group if old.train else None  # only a rollout that is trained counts towards its group
        db.execute(
            "INSERT INTO finished (session_id, group_id, train, member_number, unread) VALUES (?, ?, ?, ?, 1)",
            (session_id, group, old.train, None if group is None else _finished_members(db, group) + 1),
        )


def _finished_members(db: Connection, group: str) -> int:
    """How many of the group have finished. Its last row says so, but rows of schema version 1 must be counted."""
    query = """SELECT ifnull(
        (SELECT member_number FROM finished WHERE group_id = ?1 ORDER BY seq DESC LIMIT 1),
        (SELECT count(*) FROM finished WHERE group_id = ?1))"""
    count: int = db.execute(query, (group,)).fetchall()[0][0]
    return count


def mark_handed_out(db: Connection, places: Sequence[int]) -> None:
    query = "UPDATE finished SET unread = 0 WHERE unread AND seq IN (SELECT value FROM json_each(?))"
    db.execute(query, (json.dumps(places),))


def begin_run(db: Connection, run_id: str) -> int:
    """If the gateway's last run crashed, marks its live sessions `may_lack_turns`. Returns how many it marked."""
    crashed = load_state(db, "run") not in (None, "", run_id)
    save_state(db, "run", run_id)
    return db.execute("UPDATE sessions SET may_lack_turns = 1 WHERE live").rowcount if crashed else 0


def end_run(db: Connection) -> None:
    save_state(db, "run", "")


def add_turn(db: Connection, row: EncodedTurn) -> None:
    turn = row.turn
    for base in {turn.token_base_id, turn.message_base_id, turn.preamble_base_id, turn.parent_id} - {None}:
        if not db.execute("SELECT 1 FROM turns WHERE trace_id = ?", (base,)).fetchall():
            raise LookupError(f"the turn {base}, on which this one leans, is not stored")
    added = db.execute(
        """INSERT OR IGNORE INTO turns (trace_id, session_id, continuation, facts, tokens, text, signals)
           VALUES (?, ?, ?, ?, ?, ?, ?)""",
        (turn.trace_id, turn.session_id, row.continuation, row.facts, row.tokens, row.text, row.signals),
    ).rowcount
    if added:
        _create_if_missing(db, turn.session_id, turn.timestamp)
        db.execute(
            """UPDATE sessions SET
                   last_turn_at = max(?2, ifnull(last_turn_at, 0)), trace_count = trace_count + 1,
                   prefix_breaks = prefix_breaks + ?3, context_tokens = ifnull(nullif(?4, 0), context_tokens)
               WHERE session_id = ?1""",
            (
                turn.session_id,
                turn.timestamp + turn.latency_ms / 1000,
                turn.prefix_break is not None,
                turn.total_tokens,
            ),
        )
        # `turn` is the tree's own object, which an audit may have changed since the row was made.
        summaries.count_turn(db, decode_facts(row.facts))


def add_image(db: Connection, session_id: str, at: float, sha256: str, data: bytes, *, live: bool) -> bool:
    """Returns whether it is new to the session. `live` keeps retention away while the turn waits for a worker."""
    _create_if_missing(db, session_id, at)
    if live:
        db.execute("UPDATE sessions SET live = 1 WHERE session_id = ?", (session_id,))
    return media.add(db, session_id, sha256, data)


def update_facts(db: Connection, trace_id: str, facts: str) -> None:
    for (old,) in db.execute("SELECT facts FROM turns WHERE trace_id = ?", (trace_id,)).fetchall():
        db.execute("UPDATE turns SET facts = ? WHERE trace_id = ?", (facts, trace_id))
        summaries.count_turn(db, decode_facts(facts), decode_facts(old))


def set_aside(
    db: Connection, exchange_id: str, session_id: str, cause: str, record: str, request: bytes, reply: bytes
) -> None:
    """Keeps the raw bytes of an exchange that could not be turned into traces."""
    now = time.time()
    db.execute(
        "INSERT OR IGNORE INTO set_aside VALUES (?, ?, ?, ?, ?, ?, ?)",
        (exchange_id, session_id, now, cause, record, request, reply),
    )
    _create_if_missing(db, session_id, now)
    db.execute("UPDATE sessions SET may_lack_turns = 1 WHERE session_id = ?", (session_id,))


def delete_sessions(db: Connection, session_ids: Sequence[str]) -> int:
    """Returns how many turns went with them."""
    chosen = "session_id IN (SELECT value FROM json_each(?))"
    ids = (json.dumps(session_ids),)
    groups = db.execute(f"SELECT DISTINCT group_id FROM sessions WHERE {chosen}", ids).fetchall()
    places = db.execute(f"SELECT seq FROM finished WHERE {chosen}", ids).fetchall()
    db.execute(f"DELETE FROM sessions WHERE {chosen}", ids)
    db.execute(f"UPDATE finished SET session_id = NULL WHERE {chosen}", ids)
    drop_empty_places(db, places, groups)
    db.execute(f"DELETE FROM set_aside WHERE {chosen}", ids)
    db.execute(f"DELETE FROM scripts WHERE {chosen}", ids)
    db.execute(f"DELETE FROM changed_sessions WHERE {chosen}", ids)
    media.let_go(db, session_ids)
    return db.execute(f"DELETE FROM turns WHERE {chosen}", ids).rowcount


def drop_empty_places(
    db: Connection, places: Iterable[tuple[int]], groups: Iterable[tuple[str | None]]
) -> None:
    """Removes these places and groups from the feed, unless they still have a session or a lost rollout.

    A deleted member keeps its place while its group lasts, or the others would be counted wrongly.
    """
    db.executemany(
        """DELETE FROM finished WHERE seq = ?1 AND group_id IS NULL
           AND NOT EXISTS (SELECT 1 FROM lost WHERE seq = ?1)""",
        places,
    )
    db.executemany(
        """DELETE FROM finished WHERE group_id = ?1 AND session_id IS NULL
           AND NOT EXISTS (SELECT 1 FROM sessions WHERE group_id = ?1)
           AND NOT EXISTS (SELECT 1 FROM lost WHERE group_id = ?1)""",
        groups,
    )


def save_state(db: Connection, name: str, value: str) -> None:
    db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (name, value))
