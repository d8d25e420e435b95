"""Reads every thread's stack from another process: by py-spy, or else by that process's faulthandler.

Neither is asked for local variables, which would hold prompts and keys.
"""

import contextlib
import ctypes
import faulthandler
import logging
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from typing import Literal, NamedTuple

log = logging.getLogger(__name__)

DUMP_DEADLINE_S = 3.0
MAX_STACKS_CHARS = 32_000
PTRACE_FIX = (
    "give the container the SYS_PTRACE capability (docker run --cap-add SYS_PTRACE), "
    "or set kernel.yama.ptrace_scope to 1 or less"
)
_DUMP_SIGNAL = signal.SIGUSR2
_PR_SET_PTRACER = 0x59616D61


class Dump(NamedTuple):
    stacks: str | None
    source: Literal["py-spy", "faulthandler"] | None
    note: str | None


def allow_dumps(watcher_pid: int, pipe_fd: int) -> None:
    """Called in the watched process. faulthandler's handler is C, so it runs also while the GIL is held."""
    faulthandler.register(_DUMP_SIGNAL, pipe_fd, all_threads=True)
    if sys.platform == "linux":
        # Yama lets only ancestors trace, and py-spy is a sibling. Without Yama the call fails, harmlessly.
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (watcher_pid, 0, 0, 0)))


def find_py_spy() -> str | None:
    return shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))


def is_denial(complaint: str) -> bool:
    return bool(re.search("permission denied|not permitted|requires root", complaint, re.IGNORECASE))


class Dumper:
    """Takes one dump at a time. Each watched process is given `pipe_fd`, to which its faulthandler writes."""

    def __init__(self) -> None:
        self._reading_fd, self.pipe_fd = os.pipe()
        os.set_blocking(self.pipe_fd, False)  # a full pipe must not hold up the process that is dumped
        self._py_spy = find_py_spy()
        self._unusable: str | None = None

    def dump(self, pid: int, still_stalled: Callable[[], bool]) -> Dump:
        stacks, trouble = self._by_py_spy(pid)
        source: Literal["py-spy", "faulthandler"] = "py-spy"
        if not stacks and still_stalled():
            stacks, source = self._by_faulthandler(pid), "faulthandler"
        if not stacks:
            return Dump(None, None, f"{trouble}, and faulthandler gave nothing during the stall")
        if len(stacks) > MAX_STACKS_CHARS:
            stacks = stacks[:MAX_STACKS_CHARS] + "\n(cut short)"
        late = None if still_stalled() else "the stall ended meanwhile, so they may show what came after it"
        return Dump(stacks, source, "; ".join(filter(None, (trouble, late))) or None)

    def _by_py_spy(self, pid: int) -> tuple[str, str | None]:
        if self._unusable:
            return "", self._unusable
        if self._py_spy is None:
            return "", self._give_up("py-spy was not found", "pip install py-spy")
        native = ["--native"] if sys.platform == "linux" else []
        try:
            done = subprocess.run(
                [self._py_spy, "dump", *native, "--pid", str(pid)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=DUMP_DEADLINE_S,
            )
        except subprocess.TimeoutExpired:
            _send(pid, signal.SIGCONT)  # py-spy may have been killed while it had the process stopped
            return "", f"py-spy was killed after {DUMP_DEADLINE_S:g} s"
        except OSError as error:
            return "", f"py-spy could not start: {error}"
        if done.returncode == 0 and done.stdout.strip():
            return done.stdout.strip(), None
        if done.returncode < 0:
            _send(pid, signal.SIGCONT)
        if is_denial(done.stderr):
            return "", self._give_up("py-spy is denied ptrace", PTRACE_FIX)
        return "", f"py-spy ended with status {done.returncode}: {' '.join(done.stderr.split())[:200]}"

    def _give_up(self, cause: str, fix: str) -> str:
        log.warning("%s, so stacks come from faulthandler, without native frames; to mend: %s", cause, fix)
        self._unusable = cause
        return cause

    def _by_faulthandler(self, pid: int) -> str:
        self._read_pipe(wait_s=0)  # discards what an earlier dump wrote too late
        _send(pid, _DUMP_SIGNAL)
        return self._read_pipe(wait_s=1).decode(errors="replace").strip()

    def _read_pipe(self, wait_s: float) -> bytes:
        text = b""
        # faulthandler writes no end marker, so a short silence is taken as the end.
        while select.select([self._reading_fd], [], [], 0.05 if text else wait_s)[0]:
            text += os.read(self._reading_fd, 1 << 16)
        return text


def _send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)
