"""What the supervisor's children share: how they learn their settings, and how they learn to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec
import uvloop

from gateway.config import Settings


class Launch(msgspec.Struct):
    """One line on the child's standard input, where keys are out of sight of `ps`."""

    name: str
    settings: Settings
    run_dir: str
    listener_fd: int

    def socket_path(self, name: str) -> str:
        return os.path.join(self.run_dir, f"{name}.sock")

    def listener(self) -> socket.socket:
        return socket.socket(fileno=self.listener_fd)


def configure_logging(name: str, settings: Settings) -> None:
    logging.basicConfig(
        level=settings.log_level.upper(), format=f"%(asctime)s %(levelname)s {name} %(message)s"
    )


_load: Callable[[], Mapping[str, float]] = dict


def report_load(measure: Callable[[], Mapping[str, float]]) -> None:
    """Has a few figures kept with each stall of this process. `measure` runs on the loop at every beat."""
    global _load
    _load = measure


def run_child(main: Callable[[Launch, asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    configure_logging(launch.name, launch.settings)
    # A terminal or an init system signals the whole group, but the children must stop in order.
    # They stop when their standard input closes, which it also does if the supervisor is killed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.freeze()

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_end_of_input() -> None:
            loop.remove_reader(sys.stdin)
            stop.set()
            signal.alarm(int(launch.settings.shutdown_timeout_s) + 5)  # ends a child that cannot finish

        loop.add_reader(sys.stdin, on_end_of_input)
        await main(launch, stop)

    uvloop.run(run())
