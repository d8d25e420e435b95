"""Runs on a watched event loop: measures how late a timer fires, and says when the next is due."""

import asyncio
import gc
import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import msgspec

from probes.board import LAG_BUCKETS_S, LATE_BEATS_KEPT, LateBeat, ProcessSlot
from probes.kernel import CpuWait

BEAT_S = 0.1  # waking the loop is nearly all of the probe's cost, so a shorter interval costs more

Load = Callable[[], Mapping[str, float]]


class _Heartbeat:
    def __init__(self, slot: ProcessSlot, threshold_s: float, load: Load, cpu_wait: CpuWait) -> None:
        self._slot = slot
        self._threshold_s = threshold_s
        self._load = load
        self._cpu_wait = cpu_wait
        self._gc_s = self._gc_began = self._cpu_total_s = 0.0
        self._loop = asyncio.get_running_loop()
        # The first beat only sets a deadline: the time that a process takes to start is no stall.
        self.timer = self._loop.call_later(BEAT_S, self._beat)

    def time_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._gc_began = time.monotonic()
        else:
            self._gc_s += time.monotonic() - self._gc_began

    def _beat(self) -> None:
        slot, now = self._slot, time.monotonic()
        cpu_total_s, wait_total_s = time.thread_time(), self._cpu_wait.total_s()
        if due := slot.due:
            lag_s = max(0.0, now - due)
            slot.lag_counts[bisect_left(LAG_BUCKETS_S, lag_s)] += 1
            slot.lag_sum_s += lag_s
            if lag_s > self._threshold_s:
                cpu_s, wait_s = cpu_total_s - self._cpu_total_s, wait_total_s - slot.cpu_wait_total_s
                late = LateBeat(due, lag_s, self._gc_s, cpu_s, wait_s, slot.load)
                slot.late[slot.late_count % LATE_BEATS_KEPT] = late
                slot.late_count += 1
        slot.due = now + BEAT_S
        self._gc_s, self._cpu_total_s, slot.cpu_wait_total_s = 0.0, cpu_total_s, wait_total_s
        self.timer = self._loop.call_later(max(0.0, slot.due - time.monotonic()), self._beat)
        slot.load = msgspec.json.encode(self._load())


@contextmanager
def beating(slot: ProcessSlot, threshold_s: float, load: Load) -> Iterator[None]:
    with closing(CpuWait(os.getpid())) as cpu_wait:
        heartbeat = _Heartbeat(slot, threshold_s, load, cpu_wait)
        gc.callbacks.append(heartbeat.time_collection)
        try:
            yield
        finally:
            slot.due = 0
            heartbeat.timer.cancel()
            gc.callbacks.remove(heartbeat.time_collection)
