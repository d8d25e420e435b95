"""The order of a list of sessions, so that the lists of several shards can be merged into one."""

from collections.abc import Mapping
from typing import Any

SORT_FIELDS = {
    "created_at": "created_at",
    "reward": "reward",
    "turns": "trace_count",
    "tokens": "completion_tokens",
    "untrainable": "untrainable_turns",
    "breaks": "prefix_breaks",
    "weight_version": "newest_version",
}


def sort_key(session: Mapping[str, Any], sort: str) -> tuple[Any, ...]:
    """Sorting sessions' JSON by this key gives the order of GET /sessions."""
    value, session_id = place_of(session, sort)
    if sort.startswith("-"):  # the final 1 puts "a" after "ab"
        return value is None, -(value or 0), (*(-ord(character) for character in session_id), 1)
    return value is None, value or 0, session_id


def place_of(session: Mapping[str, Any], sort: str) -> tuple[float | None, str]:
    return session[SORT_FIELDS[sort.removeprefix("-")]], session["session_id"]
