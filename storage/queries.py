"""Choosing and ordering sessions. Every piece of SQL is written here, and a caller's text is only ever a parameter."""

import contextlib
import re
import sys
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Annotated, Any

import msgspec

from storage.codec import to_json
from storage.reading import select_sessions
from storage.rows import StoredSession
from storage.vocabulary import Note, Problem, State

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Version = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]
Place = tuple[float | None, str]  # in a sorted list: the value that it is sorted by, and the session's id

# gateway/queries/ordering.py has the same table for the client, which may not import the store.
SORT_COLUMNS = {
    "created_at": "created_at",
    "reward": "reward",
    "turns": "trace_count",
    "tokens": "completion_tokens",
    "untrainable": "untrainable_turns",
    "breaks": "prefix_breaks",
    "weight_version": "newest_version",
}
STATES: dict[State, str] = {
    "open": "ended_by IS NULL AND finished_at IS NULL",
    "finished": "ended_by IS NULL AND finished_at IS NOT NULL",
    "cancelled": "ended_by = 'cancelled'",
    "budget_exhausted": "ended_by != 'cancelled'",
}
_HAS = {
    "untrainable": "untrainable_turns > 0",
    "breaks": "prefix_breaks > 0",
    "reward": "reward IS NOT NULL",
    "turns": "trace_count > 0",
    "media": "session_id IN (SELECT session_id FROM session_media)",
    "replay": "replay IS NOT NULL",
    "check": "checked",
}
# Each takes its filter's value under the filter's name. `instr` spares most rows the parsing of their JSON.
_CONDITIONS = {
    "group": "group_id = :group",
    "train": "train = :train",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "model": """models = json_array(:model) OR instr(models, json_quote(:model))
                AND EXISTS (SELECT 1 FROM json_each(models) WHERE value = :model)""",
    "weight_version": "newest_version = :weight_version",
    "min_version": "oldest_version >= :min_version",
    "max_version": "newest_version <= :max_version",
    "since": "created_at >= :since",
    "until": "created_at < :until",
    "problem": "instr(problems, json_quote(:problem))",
    "note": "instr(notes, json_quote(:note))",
    "replay_of": "replay IS NOT NULL AND json_extract(replay, '$.session_id') = :replay_of",
    "search": "session_id LIKE :search ESCAPE '!' OR group_id LIKE :search ESCAPE '!' "
    "OR metadata LIKE :search ESCAPE '!'",
}


class Filters(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    group: str | None = None
    metadata: dict[str, str] = {}  # a URL gives each as metadata.KEY=VALUE
    state: State | None = None
    train: bool | None = None
    min_reward: Finite | None = None
    max_reward: Finite | None = None
    model: str | None = None
    weight_version: Version | None = None  # the rollout's newest
    min_version: Version | None = None
    max_version: Version | None = None
    since: Finite | None = None
    until: Finite | None = None
    has: str = ""  # names with commas between
    problem: Problem | None = None
    note: Note | None = None
    replay_of: str | None = None
    search: Annotated[str, msgspec.Meta(max_length=1000, pattern=r"^[^\x00]*$")] | None = None

    def __post_init__(self) -> None:
        if unknown := self.traits() - _HAS.keys():
            raise ValueError(f"has names {min(unknown)!r}, but it takes {', '.join(_HAS)}")
        for key in self.metadata:
            metadata_path(key)

    def traits(self) -> set[str]:
        return set(filter(None, self.has.split(",")))

    def needs_summaries(self) -> bool:
        on_turns = (
            self.model,
            self.weight_version,
            self.min_version,
            self.max_version,
            self.problem,
            self.note,
        )
        return "untrainable" in self.traits() or any(value is not None for value in on_turns)

    def where(self) -> tuple[str, dict[str, Any]]:
        """A condition on `sessions`, and its parameters."""
        values = {name: value for name in _CONDITIONS if (value := getattr(self, name)) is not None}
        conditions = [_HAS[name] for name in sorted(self.traits())] + [_CONDITIONS[name] for name in values]
        if self.search is not None:
            values["search"] = "%" + re.sub("[%_!]", r"!\g<0>", self.search) + "%"
        if self.state:
            conditions.insert(0, STATES[self.state])
        for number, (key, text) in enumerate(self.metadata.items()):
            values[f"path{number}"] = metadata_path(key)
            options = []
            for place, spelling in enumerate(_spellings(text)):
                name = f"value{number}_{place}"
                values[name], values[f"pair_{name}"] = spelling, f"{to_json(key)}:{spelling}"
                is_equal = f"{metadata_value(f'path{number}')} = '[' || :{name} || ',' || :{name} || ']'"
                options.append(
                    is_equal if spelling == "null" else f"instr(metadata, :pair_{name}) AND {is_equal}"
                )
            conditions.append(" OR ".join(options))
        return " AND ".join(f"({condition})" for condition in conditions) or "1", values


def metadata_path(key: str) -> str:
    if not key or '"' in key:  # the JSON paths of older SQLite cannot spell these
        raise ValueError(f"metadata.{key} needs a key that is not empty and has no double quote")
    return f"$.{to_json(key)}"


def metadata_value(parameter: str) -> str:
    """SQL that gives a value twice in a JSON array, as in [7,7], and [null,null] for a missing key.

    With a single path SQLite would convert the value: true to 1, and a large integer to a float.
    """
    return f"json_extract(metadata, :{parameter}, :{parameter})"


def _spellings(text: str) -> list[str]:
    """The JSON values that a URL's text may mean: metadata.step=7 finds both the string "7" and the number 7."""
    spellings = [to_json(text)]
    with contextlib.suppress(ValueError, RecursionError):
        value = msgspec.json.decode(text)
        if not isinstance(value, str):
            spellings.append(to_json(value))
    return spellings


def places(
    db: Connection, filters: Filters, sort: str, after: Place | None, limit: int | None
) -> list[Place]:
    """The sessions that pass the filters, in order, from the place `after` on.

    `sort` is a key of `SORT_COLUMNS`, after a minus if the largest come first. Nulls come last either way.
    """
    column, (where, values) = SORT_COLUMNS[sort.removeprefix("-")], filters.where()
    direction, beyond = ("DESC", "<") if sort.startswith("-") else ("ASC", ">")
    is_nullable = column != "created_at"  # asking about nulls would keep its index from being used
    if after:
        values["after_value"], values["after_id"] = after
        later = f"({column}, session_id) {beyond} (:after_value, :after_id)"
        if after[0] is None:
            later = f"{column} IS NULL AND session_id {beyond} :after_id"
        elif is_nullable:
            later += f" OR {column} IS NULL"
        where += f" AND ({later})"
    nulls_last = f"{column} IS NULL," if is_nullable else ""
    return db.execute(
        f"""SELECT {column}, session_id FROM sessions WHERE {where}
            ORDER BY {nulls_last} {column} {direction}, session_id {direction} LIMIT :limit""",
        values | {"limit": -1 if limit is None else limit},
    ).fetchall()


def sessions_at(db: Connection, chosen: Sequence[Place]) -> list[StoredSession]:
    """The sessions at these places, in the same order. Any that have been deleted since are left out."""
    ids = [session_id for _, session_id in chosen]
    found = select_sessions(db, f"WHERE session_id IN ({', '.join('?' * len(ids))})", *ids)
    by_id = {session.session_id: session for session in found}
    return [by_id[session_id] for session_id in ids if session_id in by_id]
