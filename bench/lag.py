"""How late a process's heartbeats were, by its own histogram."""

import math
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from bench.checks import Check

MAX_LAG_S = 0.01

Beats = Counter[float]  # for each bound in seconds, the beats that were at most that late


def beats_of(metrics_text: str, process: str = "relay") -> Beats:
    return Counter(
        {
            float(sample.labels["le"]): int(sample.value)
            for family in text_string_to_metric_families(metrics_text)
            for sample in family.samples
            if sample.name == "pane_event_loop_lag_seconds_bucket" and sample.labels["process"] == process
        }
    )


def lag_check(beats: Beats) -> Check:
    """The p99 is the upper bound of the bucket that holds it. With no beats, it fails."""
    enough = max(1, 0.99 * beats[math.inf])
    p99_s = min((bound for bound, count in beats.items() if count >= enough), default=math.inf)
    return Check(
        p99_s <= MAX_LAG_S,
        f"relay lag p99: under {p99_s * 1e3:g} ms over {beats[math.inf]} beats (at most {MAX_LAG_S * 1e3:g})",
    )
