"""Where a rollout's time goes, and what that costs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from storage.rows import StoredSession, Turn

Span = tuple[float, float]


class Timing(NamedTuple):
    """The three parts add up to the rollout's length, however many of its calls overlap."""

    span: Span
    model_s: float
    held_s: float
    environment_s: float


def timing_of(session: StoredSession, turns: Sequence[Turn]) -> Timing:
    """A rollout lasts from its creation to its finish or its last turn. Time outside calls is the environment's."""
    calls = [(turn.timestamp, turn.timestamp + turn.latency_ms / 1000) for turn in turns]
    running = [
        (min(start + turn.held_ms / 1000, end), end) for turn, (start, end) in zip(turns, calls, strict=True)
    ]
    start = min(session.created_at, *(start for start, _ in calls))
    end = max(session.finished_at or 0, *(end for _, end in calls))
    waiting_s, model_s = _covered(calls), _covered(running)
    return Timing((start, end), model_s, max(0.0, waiting_s - model_s), max(0.0, end - start - waiting_s))


def summary_of(
    timings: Sequence[Timing], gpus: float, gpu_hour: float | None, env_hour: float | None
) -> dict[str, Any]:
    """GPUs are paid for while any rollout is open, and each environment while its own rollout is."""
    parts = {
        "model": [timing.model_s for timing in timings],
        "held": [timing.held_s for timing in timings],
        "environment": [timing.environment_s for timing in timings],
    }
    parts["rollout"] = [sum(each) for each in zip(*parts.values(), strict=True)]
    total_s, wall_s = sum(parts["rollout"]), _covered(timing.span for timing in timings)
    cost = None
    if gpu_hour is not None and env_hour is not None:
        bills = {"gpu": gpu_hour * gpus * wall_s / 3600, "environment": env_hour * total_s / 3600}
        cost = {
            name: {"cost": bill, "share": _share(bill, sum(bills.values()))} for name, bill in bills.items()
        }
    time = {name: _spread(seconds, total_s) for name, seconds in parts.items()}
    return {"rollouts": len(timings), "wall_s": wall_s, "gpus": gpus, "time": time, "cost": cost}


def _spread(seconds: list[float], total_s: float) -> dict[str, float]:
    tails = np.percentile(seconds or [0.0], [50, 90, 99, 100]).tolist()
    spread = dict(zip(("p50_s", "p90_s", "p99_s", "max_s"), tails, strict=True))
    return {"total_s": sum(seconds), "share": _share(sum(seconds), total_s), **spread}


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _covered(spans: Iterable[Span]) -> float:
    """The seconds that lie in at least one of the spans."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
