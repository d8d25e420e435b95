"""The filters that choose sessions, and how a URL spells them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from gateway.client.connection import as_json
from gateway.queries.figures import State


class Filters(TypedDict, total=False):
    """All that are given must hold. None is the same as leaving a filter out."""

    group: str | int | None
    metadata: Mapping[str, str | float | bool | None] | None
    state: State | None
    train: bool | None
    min_reward: float | None
    max_reward: float | None
    model: str | None
    weight_version: int | None  # the rollout's newest
    min_version: int | None
    max_version: int | None
    since: float | None
    until: float | None
    has: str | Sequence[str] | None
    problem: str | None
    note: str | None
    replay_of: str | None
    search: str | None


def query_of(filters: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(filters.keys() - Filters.__annotations__.keys()):
        raise TypeError(f"There is no filter {', '.join(unknown)}.")
    query = {name: value for name, value in filters.items() if value is not None}
    # A URL's empty value counts as left out, and the caller may be about to delete whatever is found.
    if empty := [name for name, value in query.items() if value == "" and name != "search"]:
        raise ValueError(f"The filter {empty[0]} is empty, which would choose every session.")
    for key, value in query.pop("metadata", {}).items():
        query[f"metadata.{key}"] = value if isinstance(value, str) else as_json(value).decode()
    if not isinstance(has := query.pop("has", ""), str):
        has = ",".join(has)
    return query | ({"has": has} if has else {})
