"""What Linux's /proc says of a process. Elsewhere, and for a process that is gone, it says nothing."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Status:
    stopped: bool
    cpu_s: float
    resident_bytes: int
    start_ticks: int


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def status_of(pid: int) -> Status | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return Status(
        stopped=fields[0] in (b"T", b"t"),
        cpu_s=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        resident_bytes=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
        start_ticks=int(fields[19]),
    )


def identity_of(pid: int) -> str | None:
    """A unique name for a process. A pid alone repeats across hosts, across containers and over time."""
    status = status_of(pid)
    boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
    return f"{boot}/{pid}/{status.start_ticks}" if status else None


def command_of(pid: int) -> list[str]:
    return os.fsdecode(_read(f"/proc/{pid}/cmdline")).split("\0")[:-1]


class CpuWait:
    """How long a process's main thread has been ready to run without getting a core."""

    def __init__(self, pid: int) -> None:
        try:
            self._fd: int | None = os.open(f"/proc/{pid}/schedstat", os.O_RDONLY)
        except OSError:
            self._fd = None

    def total_s(self) -> float:
        try:
            return 0.0 if self._fd is None else int(os.pread(self._fd, 128, 0).split()[1]) / 1e9
        except OSError:
            return 0.0

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
