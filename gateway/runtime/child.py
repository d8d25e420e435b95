"""How each of the supervisor's child processes starts, sends heartbeats and stops."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec
import uvloop

from gateway.runtime.launch import Launch
from gateway.runtime.logs import configure_logging
from probes.heartbeat import beating
from probes.stacks import allow_dumps

_load: Callable[[], Mapping[str, float]] = dict


def report_load(measure: Callable[[], Mapping[str, float]]) -> None:
    """Sets the figures that are recorded with each stall of this process. `measure` runs at every heartbeat."""
    global _load
    _load = measure


def run_child(main: Callable[[Launch, asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    configure_logging(launch.log_name, launch.settings)
    # A terminal or an init system signals the whole group, but the children must stop in order.
    # They stop when their standard input closes, which it also does if the supervisor is killed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    allow_dumps(os.getppid(), launch.stacks_fd)
    slot = launch.board().slots[launch.name]
    gc.freeze()

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_end_of_input() -> None:
            loop.remove_reader(sys.stdin)
            stop.set()
            signal.alarm(int(launch.settings.shutdown_timeout_s) + 5)  # ends a child that cannot finish

        loop.add_reader(sys.stdin, on_end_of_input)
        with beating(slot, launch.settings.stall_threshold_s, lambda: _load()):
            await main(launch, stop)

    uvloop.run(run())
    logging.shutdown()
    # Everything is closed. A normal exit would free up to a gigabyte of objects one by one, and delay a restart.
    os._exit(0)
