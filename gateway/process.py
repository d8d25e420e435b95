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
from gateway.logs import configure_logging
from probes.board import Board
from probes.heartbeat import beating
from probes.stacks import allow_dumps

BACKLOG = 8192  # connections that wait to be accepted
CHILDREN = ("recorder", "api", "relay")  # in the order that they start


class Launch(msgspec.Struct):
    """One line on the child's standard input, where keys are out of sight of `ps`."""

    name: str
    log_name: str
    settings: Settings
    run_dir: str
    listener_fd: int
    board_fd: int
    stacks_fd: int
    claim_fd: int  # keeps the database claimed while a child outlives the supervisor

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.listener_fd, self.board_fd, self.stacks_fd, self.claim_fd

    def socket_path(self, name: str) -> str:
        return os.path.join(self.run_dir, f"{name}.sock")

    def listener(self) -> socket.socket:
        return socket.socket(fileno=self.listener_fd)

    def board(self) -> Board:
        return Board(self.board_fd, CHILDREN)


_load: Callable[[], Mapping[str, float]] = dict


def report_load(measure: Callable[[], Mapping[str, float]]) -> None:
    """Has a few figures kept with each stall of this process. `measure` runs on the loop at every beat."""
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
    os._exit(0)  # all is closed, and freeing a gigabyte of trees one by one would only delay a restart
