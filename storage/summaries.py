"""What queries know of a session's turns without reading them.

Counts and versions change in the same transaction as a turn, at a cost that does not depend on the other turns.
The size of the packed samples cannot be kept up that way, since one new turn may supersede earlier ones. So a change
zeroes that size and lists the session in `changed_sessions`. The recorder measures the session once it is no longer
live. A reader that needs the size sooner measures it for itself.
"""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from storage.reading import SESSION_COLUMNS, session_from
from storage.rows import StoredSession, Turn
from storage.vocabulary import cause_of

# In `state`, while sessions of schema version 1 still lack their summary: the rowid of the last of them.
LAST_UNSUMMARISED = "last_unsummarised"
BATCH_SESSIONS = 32

EMPTY_COLUMNS = "untrainable_turns, completion_tokens, models, problems, notes"
EMPTY_VALUES = "0, 0, '[]', '{}', '{}'"
_COLUMNS = f"oldest_version, newest_version, {EMPTY_COLUMNS}"
_ASSIGNMENTS = ", ".join(f"{name} = ?" for name in _COLUMNS.split(", "))

# A session with its turns and the number of its last change. One statement reads all three, so that they agree.
SELECT_WITH_TURNS = f"""SELECT sessions.rowid, number,
    (SELECT group_concat(facts, ',')
     FROM (SELECT facts FROM turns WHERE session_id = sessions.session_id ORDER BY seq)),
    {SESSION_COLUMNS} FROM"""
UNSUMMARISED = f"""{SELECT_WITH_TURNS} sessions LEFT JOIN changed_sessions USING (session_id)
    WHERE sessions.rowid <= ? AND untrainable_turns IS NULL ORDER BY sessions.rowid DESC LIMIT {BATCH_SESSIONS}"""
CHANGED_AND_AT_REST = f"""{SELECT_WITH_TURNS} changed_sessions CROSS JOIN sessions USING (session_id)
    WHERE NOT live ORDER BY number LIMIT {BATCH_SESSIONS}"""

_turns_decoder = msgspec.json.Decoder(list[Turn])


class Summary(msgspec.Struct):
    oldest_version: int | None = None
    newest_version: int | None = None
    untrainable_turns: int = 0
    completion_tokens: int = 0
    models: list[str] = []
    problems: dict[str, int] = {}
    notes: dict[str, int] = {}

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> "Summary":
        summary = cls()
        for turn in turns:
            summary.add(turn)
        return summary

    def add(self, turn: Turn) -> None:
        self.count(turn, 1)
        if turn.prompt_tokens and turn.answering_model not in ("", *self.models):
            self.models = sorted([*self.models, turn.answering_model])
        if not turn.outside_rollout:  # another model's version says nothing of the policy's
            known = (self.oldest_version, self.newest_version, turn.weight_version, turn.final_version)
            versions = [version for version in known if version is not None]
            versions += [span.version for span in turn.version_spans]
            if versions:
                self.oldest_version, self.newest_version = min(versions), max(versions)

    def count(self, turn: Turn, times: int) -> None:
        """Adds the turn to the counts if `times` is 1, and takes it out again if `times` is -1."""
        self.untrainable_turns += times * (not turn.trainable)
        self.completion_tokens += times * turn.completion_tokens
        for counts, remarks in ((self.problems, turn.problems), (self.notes, turn.notes)):
            for cause in set(map(cause_of, remarks)):
                counts[cause] = counts.get(cause, 0) + times
                if not counts[cause]:
                    del counts[cause]

    def row(self) -> tuple[Any, ...]:
        fields = msgspec.structs.astuple(self)
        return (*fields[:4], *(msgspec.json.encode(field, order="sorted").decode() for field in fields[4:]))


class SessionWithTurns(NamedTuple):
    """A row of `SELECT_WITH_TURNS`."""

    rowid: int
    change: int | None  # its number in `changed_sessions`; each change gives it a new one
    facts: str | None  # the JSON of its turns, with commas between
    session: StoredSession

    @classmethod
    def of(cls, row: tuple[Any, ...]) -> "SessionWithTurns":
        return cls(row[0], row[1], row[2], session_from(row[3:]))

    def turns(self) -> dict[str, Turn]:
        return {turn.trace_id: turn for turn in _turns_decoder.decode(f"[{self.facts or ''}]")}


def count_turn(db: Connection, turn: Turn, replaced: Turn | None = None) -> None:
    """Adds the turn to its session's summary. `replaced` is the same turn, as it was before its facts changed."""
    [row] = db.execute(f"SELECT {_COLUMNS} FROM sessions WHERE session_id = ?", (turn.session_id,)).fetchall()
    if row[2] is not None:  # null in a session of schema version 1 that has no summary yet
        summary = Summary(*row[:4], *map(msgspec.json.decode, row[4:]))
        if replaced:
            summary.count(replaced, -1)
        summary.add(turn)
        _save(db, turn.session_id, summary, (0, 0))
    _list_as_changed(db, turn.session_id)


def forget_packing(db: Connection, session_id: str) -> None:
    db.execute(
        "UPDATE sessions SET packed_tokens = 0, unpacked_tokens = 0 WHERE session_id = ?", (session_id,)
    )
    _list_as_changed(db, session_id)


def save_measured(
    db: Connection, read: SessionWithTurns, summary: Summary | None, packing: tuple[int, int]
) -> bool:
    """Stores the summary and sizes that were computed from `read`. Returns False if the session has changed since.

    `summary` is None if the session's turns are damaged. It is then only taken off the list of changed sessions.
    """
    session_id = read.session.session_id
    query = "SELECT number, created_at FROM sessions LEFT JOIN changed_sessions USING (session_id) WHERE session_id = ?"
    if db.execute(query, (session_id,)).fetchall() != [(read.change, read.session.created_at)]:
        return False
    if summary:
        _save(db, session_id, summary, packing)
    db.execute("DELETE FROM changed_sessions WHERE session_id = ?", (session_id,))
    return True


def save_last_unsummarised(db: Connection, rowid: int | None) -> None:
    if rowid is None:
        db.execute("DELETE FROM state WHERE name = ?", (LAST_UNSUMMARISED,))
    else:
        db.execute("UPDATE state SET value = ? WHERE name = ?", (rowid, LAST_UNSUMMARISED))


def save_gap(db: Connection, session_id: str, gap: float | None) -> None:
    db.execute("UPDATE sessions SET checked = 1, logprob_gap = ? WHERE session_id = ?", (gap, session_id))


def _save(db: Connection, session_id: str, summary: Summary, packing: tuple[int, int]) -> None:
    db.execute(
        f"UPDATE sessions SET {_ASSIGNMENTS}, packed_tokens = ?, unpacked_tokens = ? WHERE session_id = ?",
        (*summary.row(), *packing, session_id),
    )


def _list_as_changed(db: Connection, session_id: str) -> None:
    db.execute("INSERT OR REPLACE INTO changed_sessions (session_id) VALUES (?)", (session_id,))
