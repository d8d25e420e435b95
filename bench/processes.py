"""Starts a server, reads what its processes use, and stops it."""

import asyncio
import os
import re
import resource
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from bench.client import connect
from bench.errors import BenchError

ROOT = Path(__file__).resolve().parent.parent
_START_TIMEOUT_S = 30
_STOP_TIMEOUT_S = 10


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def allow_many_sockets() -> None:
    """A gateway holds two sockets a stream and some for each worker, and inherits this limit."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def cpu_ns(self) -> Counter[str]:
        """CPU time so far, user and kernel, by process name. Ended children count for their parent."""
        used: Counter[str] = Counter()
        for process in self._members():
            with suppress(psutil.NoSuchProcess, OSError):
                times = process.cpu_times()
                ended_ns = round((times.children_user + times.children_system) * 1e9)
                used[_name(process)] += time.clock_gettime_ns(_cpu_clock(process.pid)) + ended_ns
        return used

    def memory_bytes(self) -> Counter[str]:
        """Resident size, by process name."""
        resident: Counter[str] = Counter()
        for process in self._members():
            with suppress(psutil.NoSuchProcess):
                resident[_name(process)] += process.memory_info().rss
        return resident

    def peak_memory_bytes(self) -> int:
        """The sum of each process's peak resident size, so shared pages count more than once."""
        total = 0
        for process in self._members():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += sum(int(kib) * 1024 for kib in re.findall(r"VmHWM:\s+(\d+)", status))
        return total

    async def wait_until_idle(self) -> None:
        interval_s, idle_share = 0.05, 0.05
        while True:
            before = self.cpu_ns().total()
            await asyncio.sleep(interval_s)
            if self.cpu_ns().total() - before < interval_s * idle_share * 1e9:
                return

    def _members(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            raise BenchError("the server ended during the run") from None


def _cpu_clock(pid: int) -> int:
    """What clock_getcpuclockid(3) gives on Linux: nanoseconds, with threads that have ended included."""
    return (~pid << 3) | 2


def _name(process: psutil.Process) -> str:
    module = re.search(r" -m (gateway\S*)", " ".join(process.cmdline()))
    if module is None:
        return process.name()
    return module[1].partition(".")[2] or "supervisor"


@asynccontextmanager
async def serving(
    command: Sequence[str], port: int, log: Path, path: str = "/health"
) -> AsyncIterator[ProcessTree]:
    """Runs the command from when `path` answers until the block ends, free of the caller's PANE_* settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PANE_")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,  # not a session, inside which `nice` would count for nothing
        )
    try:
        await _wait_until_healthy(process, port, path)
        yield ProcessTree(process.pid)
    except BenchError as error:
        tail = log.read_text(errors="replace")[-1500:].strip()
        if not tail:
            raise
        raise BenchError(f"{error}\nThe end of {log.name}:\n{tail}") from None
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def _wait_until_healthy(process: subprocess.Popen[bytes], port: int, path: str) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise BenchError(f"the server exited with status {process.returncode} while starting")
        with suppress(OSError, BenchError):
            async with asyncio.timeout(5), connect(port) as connection:
                await connection.send("GET", path)
                return
        await asyncio.sleep(0.05)
    raise BenchError(f"the server was not healthy within {_START_TIMEOUT_S} s")
