"""A run's figures, made from the sums of one store or of many. A gateway and a client of shards both use this."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import msgspec

State = Literal["open", "finished", "cancelled", "budget_exhausted"]  # as in storage/vocabulary.py

DEFAULT_ROWS = 1000
_PLAIN_SUMS = """rollouts rewarded turns untrainable_turns untrainable_rollouts completion_tokens packed_tokens
    unpacked_tokens breaks""".split()


class GroupRewards(msgspec.Struct, array_like=True):
    count: int
    least: float | None
    most: float | None


class Totals(msgspec.Struct):
    """One store's sums for one value of `by`. Those of several stores add up to one row."""

    key: Any
    sums: dict[str, int | float]
    min_reward: float | None
    max_reward: float | None
    problems: dict[str, int]
    groups: int
    equal_reward_groups: int
    rewards_by_group: dict[str, GroupRewards]  # only on request, since there may be very many
    reward_std: float = 0.0


class StatsRow(msgspec.Struct, kw_only=True):
    key: Any
    rollouts: int
    rewarded: int
    mean_reward: float | None
    reward_std: float | None  # the population's standard deviation, so a single reward gives 0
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


def rows_of(parts_of_each_shard: Iterable[Sequence[Totals]], by: str | None, limit: int) -> Stats:
    by_key: dict[tuple[Any, ...], list[Totals]] = {}
    for parts in parts_of_each_shard:
        for part in parts:
            by_key.setdefault(_order_of(part.key), []).append(part)
    if not by_key and by is None:
        return Stats([_row_of([Totals(None, {}, None, None, {}, 0, 0, {})])], more=False)
    return Stats([_row_of(by_key[key]) for key in sorted(by_key)[:limit]], len(by_key) > limit)


def _order_of(key: Any) -> tuple[Any, ...]:
    """Sorts numbers before text, as SQLite does, and null last. The key's JSON keeps 1, 1.0 and true apart."""
    spelling = msgspec.json.encode(key).decode()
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
        spread = _pooled_std(parts, mean, sums["rewarded"])
    groups, equal_groups = _count_groups(parts)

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
        ended={state: sums[state] for state in get_args(State) if sums[state]},
        **{name: sums[name] for name in _PLAIN_SUMS},
    )


def _pooled_std(parts: list[Totals], mean: float, count: int) -> float:
    """From the spread within each part, and the distance of that part's mean from the mean of all."""
    return math.hypot(
        *(
            math.sqrt(rewarded / count) * math.hypot(part.reward_std, part.sums["reward"] / rewarded - mean)
            for part in parts
            if (rewarded := part.sums["rewarded"])
        )
    )


def _count_groups(parts: list[Totals]) -> tuple[int, int]:
    """How many groups there are, and how many of them have equal rewards. A group may span several stores."""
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
