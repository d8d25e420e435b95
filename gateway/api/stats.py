"""A run's figures. Each store gives parts that can be added up, and `rows_of` makes the answer from them."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from gateway.api.store import Store, store_of
from gateway.http.routes import RouteTable
from gateway.training.packing import sizes_of
from storage import totals
from storage.codec import to_json
from storage.queries import STATES, Filters, metadata_path
from storage.totals import GroupRewards, Totals

MAX_REMEMBERED_SIZES = 65_536

ROUTES = RouteTable("api")


class StatsQuery(Filters, kw_only=True):
    by: str | None = None
    bucket_s: Annotated[float, msgspec.Meta(ge=0.001, le=1e9)] = 60.0
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by and self.by.startswith(totals.METADATA):
            metadata_path(self.by.removeprefix(totals.METADATA))
        elif self.by not in (None, *totals.KEYS):
            raise ValueError(f"by is {self.by!r}, but it takes {', '.join(totals.KEYS)} or metadata.KEY")


class StatsRow(msgspec.Struct, kw_only=True):
    key: Any
    rollouts: int
    rewarded: int
    mean_reward: float | None
    reward_std: float | None  # of these rewards themselves, so one reward gives 0
    min_reward: float | None
    max_reward: float | None
    groups: int
    equal_reward_groups: int  # those with two or more rewards, which are all equal
    turns: int
    untrainable_turns: int
    untrainable_rollouts: int
    completion_tokens: int
    mean_completion_tokens: float | None  # of a rollout
    mean_context_tokens: float | None
    packed_tokens: int  # in the samples that the default options give
    unpacked_tokens: int  # in the turns that those samples train
    packing: float | None
    breaks: int
    logprob_gap: float | None  # the mean over the rollouts that were checked
    problems: dict[str, int]
    ended: dict[str, int]


class Stats(msgspec.Struct):
    rows: list[StatsRow]
    more: bool


@ROUTES.get("/stats", "Sum up the sessions that the filters choose")
def get_stats(request: Request, query: StatsQuery) -> Stats:
    return rows_of([_parts(store_of(request), query, with_groups=False)], query)


@ROUTES.get("/stats/parts")
def get_parts(request: Request, query: StatsQuery) -> list[Totals]:
    """For a front that merges shards. A group may span shards, so each group's rewards come too."""
    return _parts(store_of(request), query, with_groups=True)


def _parts(store: Store, query: StatsQuery, *, with_groups: bool) -> list[Totals]:
    store.wait_for_summaries()
    with store.db as db:
        db.execute("BEGIN")
        parts = totals.totals(db, query, query.by, query.bucket_s, query.limit + 1, with_groups=with_groups)
        by_key = {to_json(part.key): part for part in parts}
        for key, change in totals.changed_sessions(db, query, query.by, query.bucket_s):
            if part := by_key.get(to_json(key)):
                packed, unpacked = _sizes_after(store, change)
                part.sums["packed_tokens"] += packed
                part.sums["unpacked_tokens"] += unpacked
    return parts


@functools.lru_cache(MAX_REMEMBERED_SIZES)
def _sizes_after(store: Store, change: int) -> tuple[int, int]:
    """A change's number is never used again, so a live session is measured anew only once it has changed."""
    read = totals.changed_session(store.db, change)
    return sizes_of(read.session, read.turns())


def rows_of(parts_of_each_shard: Iterable[Sequence[Totals]], query: StatsQuery) -> Stats:
    by_key: dict[tuple[Any, ...], list[Totals]] = {}
    for parts in parts_of_each_shard:
        for part in parts:
            by_key.setdefault(_order_of(part.key), []).append(part)
    if not by_key and query.by is None:
        return Stats([_row_of([Totals(None, {}, None, None, {}, 0, 0, {})])], more=False)
    return Stats([_row_of(by_key[key]) for key in sorted(by_key)[: query.limit]], len(by_key) > query.limit)


def _order_of(key: Any) -> tuple[Any, ...]:
    """SQLite's order: numbers, then text, and here null last. The spelling keeps 1, 1.0 and true apart."""
    spelling = to_json(key)
    if isinstance(key, int | float):
        return 0, key, spelling
    return 2 if key is None else 1, key if isinstance(key, str) else spelling, spelling


def _row_of(parts: list[Totals]) -> StatsRow:
    sums: Counter[str] = Counter()
    problems: Counter[str] = Counter()
    for part in parts:
        sums.update(part.sums)
        problems.update(part.problems)
    least, most = _range_of(bound for part in parts for bound in (part.min_reward, part.max_reward))
    mean, spread = least, None if least is None else 0.0
    if least != most:  # sums would leave equal rewards with a little spread, from rounding
        mean = sums["reward"] / sums["rewarded"]
        spread = math.sqrt(max(sums["reward_squares"] / sums["rewarded"] - mean * mean, 0))
    groups, equal_groups = _count_groups(parts)
    counts = """rollouts rewarded turns untrainable_turns untrainable_rollouts completion_tokens packed_tokens
        unpacked_tokens breaks""".split()

    def ratio(dividend: str, divisor: str) -> float | None:
        return sums[dividend] / sums[divisor] if sums[divisor] else None

    return StatsRow(
        key=parts[0].key,
        mean_reward=mean,
        reward_std=spread,
        min_reward=least,
        max_reward=most,
        groups=groups,
        equal_reward_groups=equal_groups,
        mean_completion_tokens=ratio("completion_tokens", "rollouts"),
        mean_context_tokens=ratio("context_tokens", "rollouts"),
        packing=ratio("unpacked_tokens", "packed_tokens"),
        logprob_gap=ratio("gap", "gaps"),
        problems=dict(sorted(problems.items())),
        ended={state: sums[state] for state in STATES if sums[state]},
        **{name: sums[name] for name in counts},
    )


def _count_groups(parts: list[Totals]) -> tuple[int, int]:
    """All of them, and those whose rewards are equal."""
    if len(parts) == 1:
        return parts[0].groups, parts[0].equal_reward_groups
    merged: dict[str, GroupRewards] = {}
    for part in parts:
        for name, own in part.rewards_by_group.items():
            if seen := merged.get(name):
                own = GroupRewards(
                    seen.count + own.count, *_range_of((seen.least, seen.most, own.least, own.most))
                )
            merged[name] = own
    return len(merged), sum(group.count > 1 and group.least == group.most for group in merged.values())


def _range_of(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return min(known, default=None), max(known, default=None)
