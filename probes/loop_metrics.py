"""The heartbeats of all processes, as metrics."""

import itertools
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from probes.board import LAG_BUCKETS_S, Board
from probes.stalls import KINDS


def loop_metrics(board: Board) -> Iterator[Metric]:
    lag = HistogramMetricFamily("pane_event_loop_lag_seconds", "How late a timer fired", labels=["process"])
    overdue = GaugeMetricFamily(
        "pane_event_loop_overdue_seconds", "How late the loop is right now", labels=["process"]
    )
    stalls = CounterMetricFamily("pane_stalls", "Stalls that have ended", labels=["process", "kind"])
    for name, slot in board.slots.items():
        buckets = zip(map(floatToGoString, LAG_BUCKETS_S), itertools.accumulate(slot.lag_counts), strict=True)
        lag.add_metric([name], list(buckets), slot.lag_sum_s)
        due = slot.due
        overdue.add_metric([name], max(0.0, time.monotonic() - due) if due else 0.0)
        for kind, count in zip(KINDS, slot.stall_counts, strict=True):
            stalls.add_metric([name, kind], count)
    yield from (lag, overdue, stalls)
