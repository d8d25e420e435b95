"""Sums over the sessions that a query chooses, for each value of a key. Those of several stores can be added up."""

import math
import statistics
from collections import Counter
from sqlite3 import Connection
from typing import Any

import msgspec

from storage.queries import STATES, Filters, metadata_path, metadata_value
from storage.summaries import SELECT_WITH_TURNS, SessionWithTurns

_LEAST_RELATIVE_VARIANCE = 1e-9

METADATA = "metadata."
KEYS = {
    "weight_version": "newest_version",
    "group": "group_id",
    "time": "CAST(created_at / :bucket_s AS INTEGER) * :bucket_s",
}
_SUMS: dict[str, str] = {
    "rollouts": "count(*)",
    "rewarded": "count(reward)",
    "reward": "total(reward)",
    "reward_squares": "total(reward * reward)",
    "turns": "sum(trace_count)",
    "untrainable_turns": "sum(untrainable_turns)",
    "untrainable_rollouts": "count(nullif(untrainable_turns, 0))",
    "completion_tokens": "sum(completion_tokens)",
    "context_tokens": "sum(context_tokens)",
    "packed_tokens": "sum(packed_tokens)",
    "unpacked_tokens": "sum(unpacked_tokens)",
    "breaks": "sum(prefix_breaks)",
    "gaps": "count(logprob_gap)",
    "gap": "total(logprob_gap)",
    **{str(state): f"sum({condition})" for state, condition in STATES.items()},
}


def totals(
    db: Connection, filters: Filters, by: str | None, bucket_s: float, limit: int, *, with_groups: bool
) -> list[dict[str, Any]]:
    """The sums for the first `limit` keys. The inner query sums by key and group, and the outer one by key."""
    key, where, values = _clauses(filters, by, bucket_s)
    value = "json_extract(key, '$[0]')" if _is_metadata(by) else "key"
    # group_concat passes over nulls, so rollouts without a group or without problems add nothing.
    rewards = """json_quote(group_id) || ':[' || rewarded || ',' ||
        CASE WHEN rewarded THEN quote(least) || ',' || quote(most) ELSE 'null,null' END || ']'"""
    # Sorting by group first is quicker, since it settles most comparisons.
    rows = db.execute(
        f"""SELECT key, min(least), max(most), group_concat(problems, ' '), count(group_id),
                   count(CASE WHEN rewarded > 1 AND least = most THEN group_id END),
                   group_concat(CASE WHEN :with_groups AND group_id IS NOT NULL THEN {rewards} END),
                   {", ".join(f"sum({name})" for name in _SUMS)}
            FROM (SELECT {key} AS key, group_id, min(reward) AS least, max(reward) AS most,
                         group_concat(nullif(problems, '{{}}'), ' ') AS problems,
                         {", ".join(f"{total} AS {name}" for name, total in _SUMS.items())}
                  FROM sessions WHERE {where} GROUP BY {"2, 1" if by not in (None, "group") else "2"})
            GROUP BY key ORDER BY {value} IS NULL, {value}, key LIMIT :limit""",
        values | {"limit": limit, "with_groups": with_groups},
    ).fetchall()
    parts: list[dict[str, Any]] = [
        {
            "key": _key_from(key, by),
            "sums": {name: total or 0 for name, total in zip(_SUMS, sums, strict=True)},
            "min_reward": least,
            "max_reward": most,
            "problems": _added(problems or ""),
            "groups": groups,
            "equal_reward_groups": equal,
            "rewards_by_group": msgspec.json.decode(f"{{{by_group or ''}}}"),
        }
        for key, least, most, problems, groups, equal, by_group, *sums in rows
    ]
    by_key = {row[0]: part for row, part in zip(rows, parts, strict=True)}
    for part in parts:
        part["reward_std"] = _std_from_sums(part)
    # Where the sums are too coarse to give the spread, read the rewards themselves.
    if unsure := {name: list[float]() for name, part in by_key.items() if part["reward_std"] is None}:
        query = f"SELECT {key}, reward FROM sessions WHERE reward IS NOT NULL AND {where}"
        for name, reward in db.execute(query, values):
            if name in unsure:
                unsure[name].append(reward)
        for name, found in unsure.items():
            by_key[name]["reward_std"] = statistics.pstdev(found)
    return parts


def _std_from_sums(part: dict[str, Any]) -> float | None:
    """None if the squares overflow, or if rounding eats the difference, as it does for 1e9 and 1e9 + 1."""
    sums = part["sums"]
    squares = sums.pop("reward_squares")
    if part["min_reward"] == part["max_reward"]:
        return 0.0
    mean, mean_square = sums["reward"] / sums["rewarded"], squares / sums["rewarded"]
    variance = mean_square - mean * mean
    return math.sqrt(variance) if variance > _LEAST_RELATIVE_VARIANCE * mean_square else None


def changed_sessions(
    db: Connection, filters: Filters, by: str | None, bucket_s: float
) -> list[tuple[Any, int]]:
    """The chosen sessions whose packed size is not measured yet, each as its key and the number of its last change."""
    key, where, values = _clauses(filters, by, bucket_s)
    query = f"SELECT {key}, number FROM changed_sessions CROSS JOIN sessions USING (session_id) WHERE {where}"
    return [(_key_from(key, by), change) for key, change in db.execute(query, values).fetchall()]


def changed_session(db: Connection, change: int) -> SessionWithTurns:
    query = f"{SELECT_WITH_TURNS} changed_sessions CROSS JOIN sessions USING (session_id) WHERE number = ?"
    return SessionWithTurns.of(db.execute(query, (change,)).fetchall()[0])


def _clauses(filters: Filters, by: str | None, bucket_s: float) -> tuple[str, str, dict[str, Any]]:
    where, values = filters.where()
    if by and _is_metadata(by):
        return metadata_value("by"), where, values | {"by": metadata_path(by.removeprefix(METADATA))}
    return KEYS[by] if by else "NULL", where, values | {"bucket_s": bucket_s}


def _is_metadata(by: str | None) -> bool:
    return by is not None and by.startswith(METADATA)


def _key_from(column: Any, by: str | None) -> Any:
    return msgspec.json.decode(column)[0] if _is_metadata(by) else column


def _added(objects: str) -> dict[str, int]:
    """Adds up JSON objects that have spaces between them. Most are alike, so each kind is parsed once."""
    total: Counter[str] = Counter()
    for text, times in Counter(objects.split()).items():
        total.update({name: times * count for name, count in msgspec.json.decode(text).items()})
    return dict(total)
