"""Helper processes, for parsing that would hold an event loop. A thread would not do, since parsers keep the GIL.

    reply = await in_helper(session_id, read_reply, raw)

The function, its arguments and its outcome are pickled. Each helper has a thread here that writes and reads them,
and pickle moves large bytes without a copy and without the GIL. Helpers start when they are first needed.
"""

import asyncio
import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from gateway.http.refusal import Refusal

HELPERS = 2
JOB_TIMEOUT_S = 60
MAX_MEMORY_BYTES = 8 << 30
_SEND_BUFFER_BYTES = 4 << 20

P = ParamSpec("P")
T = TypeVar("T")


class _Helper(threading.local):
    """The calling thread's helper process."""

    _process: "subprocess.Popen[bytes] | None" = None

    def run(self, job: Callable[[], T]) -> T:
        for _ in range(2):  # the first death may have had nothing to do with this job
            process = self._process = self._process or self._start()
            try:
                pickle.dump(job, self._stream)
                self._stream.flush()
                result: T
                result, error = pickle.load(self._stream)
            except Exception:  # whatever it was, half a job may be left in the stream
                process.kill()
                process.wait()
                self._process = None
                with contextlib.suppress(OSError):
                    self._stream.close()
                continue
            if error:
                raise error
            return result
        message = "The request or its reply is too large or too deeply nested to read; two tries failed."
        raise Refusal(400, "request_too_complex", message)

    def _start(self) -> "subprocess.Popen[bytes]":
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            self._stream = ours.makefile("rwb")
            return subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=theirs.fileno())


_helper = _Helper()
_threads = ThreadPoolExecutor(HELPERS, "helper")
_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def in_helper(session_id: str, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A session has one job in line at a time, so it cannot keep the helpers from the others."""
    async with _turns.setdefault(session_id, asyncio.Lock()):
        job = partial(work, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(_threads, _helper.run, job)


def _outcome_of(job: Callable[[], Any]) -> tuple[Any, Exception | None]:
    signal.alarm(JOB_TIMEOUT_S)  # which ends the process, also inside a parser
    try:
        return job(), None
    except Exception as error:
        return None, error
    finally:
        signal.alarm(0)


def _serve() -> None:
    """Ends when the parent does, since that closes the socket."""
    os.nice(19)  # where cores are short, one session's heavy job waits for the other sessions' turns
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with (
        contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
        socket.socket(fileno=sys.stdin.fileno()) as link,
        link.makefile("rwb") as stream,
    ):
        while True:
            pickle.dump(_outcome_of(pickle.load(stream)), stream)
            stream.flush()


if __name__ == "__main__":
    _serve()
