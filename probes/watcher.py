"""Watches heartbeats from another process, since no thread of a stalled one runs while C code holds the GIL."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import msgspec

from probes.board import LATE_BEATS_KEPT, Board, LateBeat, ProcessSlot
from probes.kernel import CpuWait, status_of
from probes.stacks import Dump, Dumper
from probes.stalls import KINDS, Stall, StallHistory

log = logging.getLogger(__name__)

MAX_SLEEP_S = 0.1
_REFRESH_S = 1.0  # how often the length of a stall that goes on is published


@dataclass(slots=True)
class _Watched:
    name: str
    slot: ProcessSlot
    stall: Stall | None = None  # the stall in progress
    stall_due: float = 0.0  # when the beat that the latest stall delayed was due
    stopped_s: float = 0.0  # how much of that stall the process spent stopped by a signal or a debugger
    late_seen: int = 0
    dumped: Stall | None = None
    dumped_at: float = -math.inf


class Watcher:
    def __init__(
        self, board: Board, history: StallHistory, dumper: Dumper, threshold_s: float, cooldown_s: float
    ) -> None:
        self._history = history
        self._dumper = dumper
        self._threshold_s = threshold_s
        self._cooldown_s = cooldown_s
        self._watched = {name: _Watched(name, slot) for name, slot in board.slots.items()}
        self._dump_thread = ThreadPoolExecutor(1, "stack-dump")
        self._dumping: tuple[Stall, Future[Dump]] | None = None
        self._next_look = math.inf
        self._absence = (0.0, 0.0)  # the last span in which the watcher itself did not run
        self._was_absent = False  # whether such a span ended just before the current `look`
        self._changed = False
        self._published_at = 0.0

    def look(self) -> float:
        """Checks every process once, without blocking. Returns the seconds until a late beat could become a stall."""
        now = time.monotonic()
        self._was_absent = now - self._next_look > self._threshold_s / 2
        if self._was_absent:
            self._absence = (self._next_look, now)
        self._next_look = now + MAX_SLEEP_S
        self._collect_dump()
        for watched in self._watched.values():
            self._look_at(watched, now)
        if self._changed:
            self._history.publish()
            self._changed, self._published_at = False, now
        return max(0.001, self._next_look - time.monotonic())

    def process_died(self, name: str) -> None:
        watched = self._watched[name]
        watched.slot.due = 0
        watched.slot.restarts += 1
        self._collect_late_beats(watched)
        if watched.stall:
            watched.stall.outcome = "died"
            self._end(watched, watched.stall)

    def close(self) -> None:
        self._dump_thread.shutdown()
        self._collect_dump()
        for watched in self._watched.values():
            self._collect_late_beats(watched)
        self._history.close()

    def _look_at(self, watched: _Watched, now: float) -> None:
        # A heartbeat reports a late beat before it updates `due`. Reading in the opposite order misses no report.
        due = watched.slot.due
        self._collect_late_beats(watched)
        if watched.stall and due != watched.stall_due:  # it ended with no report, as when the loop stops
            watched.stall.outcome = "recovered"
            self._end(watched, watched.stall)
        if not due:
            return
        if now - due <= self._threshold_s:
            self._next_look = min(self._next_look, due + self._threshold_s)
            return
        if due > watched.stall_due:
            watched.stall = self._begin(watched, due, watched.slot.load)
            log.warning("the %s process has not run its event loop for %.2f s", watched.name, now - due)
        if watched.stall:
            self._follow(watched, watched.stall, now)

    def _begin(self, watched: _Watched, due: float, load: bytes) -> Stall:
        stall = Stall(process=watched.name, pid=watched.slot.pid, time=time.time() - time.monotonic() + due)
        stall.stacks_note = "the stall ended before the watcher could take them"
        try:
            stall.load = msgspec.json.decode(load or b"{}", type=dict[str, float | None])
        except msgspec.DecodeError:  # read while the process was writing it
            log.warning("the load of the %s process could not be read", watched.name)
        watched.stall_due, watched.stopped_s = due, 0.0
        self._history.add(stall)
        self._changed = True
        return stall

    def _follow(self, watched: _Watched, stall: Stall, now: float) -> None:
        since_last_look_s = now - watched.stall_due - stall.lag_s
        stall.lag_s = now - watched.stall_due
        self._changed |= now - self._published_at > _REFRESH_S
        if self._dumping and self._dumping[0].pid == stall.pid:
            return  # py-spy stops the process for a dump, which must not count as being frozen
        with closing(CpuWait(stall.pid)) as cpu_wait:
            stall.cpu_wait_s = max(0.0, cpu_wait.total_s() - watched.slot.cpu_wait_total_s)
        if (status := status_of(stall.pid)) and status.stopped:
            watched.stopped_s += since_last_look_s
        self._classify(watched, stall)
        # If the watcher was frozen too, the process has probably just resumed, and a dump would show nothing.
        if watched.dumped is stall or self._was_absent:
            return
        if status and status.stopped:
            stall.stacks_note = "the process was stopped by a signal or a debugger"
        elif now - watched.dumped_at < self._cooldown_s:
            stall.stacks_note = "this process was dumped less than the cool-down ago"
        elif self._dumping:
            stall.stacks_note = "another process was being dumped"
        else:
            stall.stacks_note = "they are being taken"
            watched.dumped, watched.dumped_at = stall, now
            slot, due = watched.slot, watched.stall_due
            dump = self._dump_thread.submit(self._dumper.dump, stall.pid, lambda: slot.due == due)
            self._dumping = stall, dump
            self._changed = True

    def _collect_dump(self) -> None:
        if self._dumping and self._dumping[1].done():
            stall, dump = self._dumping
            self._dumping, self._changed = None, True
            if error := dump.exception():
                stall.stacks_note = f"taking them failed: {error!r}"
            else:
                stall.stacks, stall.stacks_from, stall.stacks_note = dump.result()

    def _collect_late_beats(self, watched: _Watched) -> None:
        count = watched.slot.late_count
        if (lost := count - watched.late_seen - LATE_BEATS_KEPT) > 0:
            log.error("%d stalls of the %s process passed while the watcher did not run", lost, watched.name)
            watched.late_seen += lost
        for number in range(watched.late_seen, count):
            late: LateBeat = watched.slot.late[number % LATE_BEATS_KEPT]
            if watched.stall and watched.stall_due != late.due:
                watched.stall.outcome = "recovered"
                self._end(watched, watched.stall)
            stall = watched.stall or self._begin(watched, late.due, late.load)
            stall.lag_s, stall.outcome = late.lag_s, "recovered"
            stall.gc_s, stall.cpu_s, stall.cpu_wait_s = late.gc_s, late.cpu_s, late.cpu_wait_s
            self._classify(watched, stall)
            self._end(watched, stall)
        watched.late_seen = count

    def _classify(self, watched: _Watched, stall: Stall) -> None:
        """Sets the stall's kind to the cause that accounts for over half of the lag."""
        half_s, due = stall.lag_s / 2, watched.stall_due
        absent_s = min(self._absence[1], due + stall.lag_s) - max(self._absence[0], due)
        if watched.stopped_s > half_s:
            stall.kind = "frozen"
        elif stall.cpu_wait_s > half_s:
            stall.kind = "starved"
        elif absent_s > half_s and stall.cpu_s is not None and stall.cpu_s < half_s:
            stall.kind = "frozen"  # together with the watcher: a paused container or machine
            stall.stacks_note = "the supervisor was not running either, so the kind is inferred"
        else:
            stall.kind = "blocked"

    def _end(self, watched: _Watched, stall: Stall) -> None:
        watched.stall, self._changed = None, True
        watched.slot.stall_counts[KINDS.index(stall.kind)] += 1
        log.warning(
            "stall: the %s process was %s for %.2f s and %s; see `pane stalls`",
            *(stall.process, stall.kind, stall.lag_s, stall.outcome),
        )
