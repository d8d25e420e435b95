"""Shared memory in which processes post their heartbeats, and the watcher posts the stalls that it has seen.

Nobody takes a lock, since a stalled process could hold it. Instead, no field has two writers at once: the
watcher clears a heartbeat's `due` only after its process has died. A number is one machine word, so it is read
whole. Anything longer can be caught half written: a late beat is counted only once it is complete, the history
has a checksum, and the reader of `load` must tolerate broken JSON.
Times are `time.monotonic()`, which all processes of a host share.
"""

import ctypes
import mmap
import os
import tempfile
import zlib
from collections.abc import Sequence
from ctypes import c_char, c_double, c_int64

from probes.memory import memory_file
from probes.stalls import KINDS, MAX_HISTORY_BYTES

LAG_BUCKETS_S = (
    *(0.0005, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01),
    *(0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, float("inf")),
)
MAX_LOAD_BYTES = 512
LATE_BEATS_KEPT = 64


class LateBeat(ctypes.Structure):
    """A stall that is over, as the process itself measured it."""

    _fields_ = [
        ("due", c_double),
        ("lag_s", c_double),
        ("gc_s", c_double),
        ("cpu_s", c_double),
        ("cpu_wait_s", c_double),
        ("load", c_char * MAX_LOAD_BYTES),
    ]


class ProcessSlot(ctypes.Structure):
    """One process's part of the board. Its counts carry on when the process is restarted."""

    _fields_ = [
        # Written by the heartbeat.
        ("due", c_double),  # when the next beat is due; 0 while no loop is running
        ("load", c_char * MAX_LOAD_BYTES),  # JSON
        ("cpu_wait_total_s", c_double),
        ("lag_counts", c_int64 * len(LAG_BUCKETS_S)),
        ("lag_sum_s", c_double),
        ("late_count", c_int64),
        ("late", LateBeat * LATE_BEATS_KEPT),
        # Written by the watcher.
        ("pid", c_int64),
        ("restarts", c_int64),
        ("stall_counts", c_int64 * len(KINDS)),
    ]


class _HistoryHeader(ctypes.Structure):
    _fields_ = [("length", c_int64), ("checksum", c_int64)]


def create_memory() -> int:
    """The descriptor of the board's file, to hand to each process. On Linux the file lives only in memory."""
    if (descriptor := memory_file("pane-heartbeats")) is not None:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Board:
    def __init__(self, fd: int, names: Sequence[str]) -> None:
        slots_end = ctypes.sizeof(ProcessSlot) * len(names)
        self._history_at = slots_end + ctypes.sizeof(_HistoryHeader)
        size = self._history_at + MAX_HISTORY_BYTES
        if os.fstat(fd).st_size < size:
            os.ftruncate(fd, size)
        self._memory = mmap.mmap(fd, size)
        self._header = _HistoryHeader.from_buffer(self._memory, slots_end)
        self.slots = {
            name: ProcessSlot.from_buffer(self._memory, ctypes.sizeof(ProcessSlot) * n)
            for n, name in enumerate(names)
        }

    def post_history(self, text: bytes) -> None:
        self._memory[self._history_at : self._history_at + len(text)] = text
        self._header.length, self._header.checksum = len(text), zlib.crc32(text)

    def history(self) -> bytes | None:
        """The stall history as JSON, or None if the watcher was rewriting it during the read."""
        text = self._memory[self._history_at : self._history_at + self._header.length]
        return text if text and zlib.crc32(text) == self._header.checksum else None
