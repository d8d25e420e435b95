"""Starts the gateway's processes, watches them, restarts one that dies, and stops them in order."""

import contextlib
import errno
import ipaddress
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from gateway.http.url import http_url
from gateway.runtime.errors import UsageError
from gateway.runtime.launch import BACKLOG, CHILDREN, Launch
from gateway.runtime.settings import Settings
from probes.board import Board, ProcessSlot, create_memory
from probes.stacks import Dumper
from probes.stalls import StallHistory, history_path
from probes.watcher import Watcher
from storage.schema import StoreError, claimed, open_for_writing

log = logging.getLogger(__name__)

MAX_QUICK_DEATHS = 5
QUICK_DEATH_S = 5.0

_CHILD_ENVIRONMENT = {
    # By default glibc maps and unmaps every large body afresh, and the page faults cost more than the copy.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}


class Child:
    def __init__(self, launch: Launch, slot: ProcessSlot, watcher: Watcher) -> None:
        self.name = launch.name
        self._launch = launch
        self._slot = slot
        self._watcher = watcher
        self._quick_deaths = 0
        self._start()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self.process = subprocess.Popen(
            # -P: a folder named `gateway` or `storage` in the working directory must not shadow ours.
            [sys.executable, "-P", "-m", f"gateway.{self.name}"],
            stdin=subprocess.PIPE,
            pass_fds=self._launch.descriptors,
            env=_CHILD_ENVIRONMENT | dict(os.environ),
            bufsize=0,
        )
        self._slot.pid = self.process.pid
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(msgspec.json.encode(self._launch) + b"\n")

    def restart_if_dead(self) -> None:
        status = self.process.poll()
        if status is None:
            return
        self._watcher.process_died(self.name)
        failed_quickly = status >= 0 and time.monotonic() - self._started_at < QUICK_DEATH_S
        self._quick_deaths = self._quick_deaths + 1 if failed_quickly else 0
        if self._quick_deaths >= MAX_QUICK_DEATHS:
            raise UsageError(f"the {self.name} process keeps failing at start; its errors are logged above")
        log.error("the %s process ended with status %d; starting another", self.name, status)
        self._close_input()
        self._start()

    def stop(self, still_needed: "list[Child]") -> None:
        """Asks the child to stop, and waits for it.

        Meanwhile the children in `still_needed` are restarted if they die, since a draining relay needs a recorder.
        The watcher keeps running too, so that a stall during the drain is recorded.
        """
        self._close_input()
        deadline = time.monotonic() + self._launch.settings.shutdown_timeout_s + 6
        while self.process.poll() is None:
            if time.monotonic() > deadline:
                log.error("the %s process did not stop in time and was killed", self.name)
                self.process.kill()
                self.process.wait()
            for child in still_needed:
                try:
                    child.restart_if_dead()
                except UsageError:  # the needed child cannot restart, so the drain could never finish
                    log.error("the %s process was killed: the %s process cannot start", self.name, child.name)
                    self.process.kill()
                    self.process.wait()
                    break
            time.sleep(min(0.01, self._watcher.look()))
        if self.process.returncode:
            self._watcher.process_died(self.name)

    def _close_input(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()


def supervise(
    settings: Settings, log_prefix: str = "", on_listening: Callable[[Settings], None] | None = None
) -> None:
    signals = catch_signals()
    _raise_file_limit()
    with contextlib.ExitStack() as stack:
        # The sockets outlive the children, so a connection made during a restart waits instead of failing.
        front = stack.enter_context(listen(settings.host, settings.port))
        if not (
            ipaddress.ip_address(front.getsockname()[0]).is_loopback
            or settings.admin_key
            or settings.insecure
        ):
            raise UsageError(
                f"other machines could reach {settings.host!r}; set PANE_ADMIN_KEY, or give --insecure"
            )
        harness_front = None
        if settings.harness_port is not None:
            harness_front = stack.enter_context(listen(harness_host_of(settings), settings.harness_port))
            settings = msgspec.structs.replace(settings, harness_port=harness_front.getsockname()[1])
        try:
            claim_fd = stack.enter_context(claimed(Path(settings.db)))
            open_for_writing(Path(settings.db)).close()
        except StoreError as error:
            raise UsageError(str(error)) from error
        run_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="pane-"))
        board_fd, dumper = create_memory(), Dumper()
        board = Board(board_fd, CHILDREN)
        history = StallHistory(history_path(settings.db), board.post_history)
        watcher = Watcher(board, history, dumper, settings.stall_threshold_s, settings.stall_cooldown_s)
        stack.callback(watcher.close)
        children: list[Child] = []
        for name in CHILDREN:
            listener = front if name == "relay" else stack.enter_context(_listen_unix(run_dir, name))
            launch = Launch(
                name,
                log_prefix + name,
                settings,
                run_dir,
                listener.fileno(),
                board_fd,
                dumper.pipe_fd,
                claim_fd,
                harness_front.fileno() if harness_front and name == "relay" else None,
            )
            child = Child(launch, board.slots[name], watcher)
            stack.callback(child.stop, still_needed=children.copy())
            children.append(child)
        stack.callback(front.close)
        if harness_front:
            stack.callback(harness_front.close)
        host, port = front.getsockname()[:2]
        listening = msgspec.structs.replace(settings, host=host, port=port)
        if on_listening:
            on_listening(listening)
        else:
            announce([listening])
        while not signals:
            for child in children:
                child.restart_if_dead()
            time.sleep(watcher.look())
    if unclean := [child.name for child in children if child.process.returncode]:
        raise UsageError(
            f"the {' and the '.join(unclean)} did not stop cleanly; the last turns may be missing"
        )


def catch_signals() -> list[int]:
    """Returns a list to which each SIGINT and SIGTERM is appended."""
    # A threading.Event would not do: setting it in a handler that has interrupted its `wait` can deadlock.
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda received, _: signals.append(received))
    return signals


def harness_host_of(settings: Settings) -> str:
    return settings.host if settings.harness_host is None else settings.harness_host


def url_of(settings: Settings) -> str:
    """As this host reaches it."""
    return http_url(
        {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host),
        settings.port,
    )


def announce(gateways: list[Settings], front: Settings | None = None) -> None:
    # These lines are logged at every log level, because with a port of 0 they are the only way to learn it.
    level = max(logging.INFO, log.getEffectiveLevel())
    if front:
        log.log(level, "the front of all shards is at %s", http_url(front.host, front.port))
    if gateways[0].harness_port is not None:
        urls = ",".join(http_url(harness_host_of(each), each.harness_port) for each in gateways)
        log.log(level, "serving only model routes on %s, to callers with a key", urls)
    log.log(
        level,
        "listening on %s, recording to %s",
        ",".join(http_url(each.host, each.port) for each in gateways),
        ", ".join(each.db for each in gateways),
    )
    if not ((front or gateways[0]).workers or (gateways[0].join and not front)):
        log.warning("no --worker was given; add one with POST /admin/workers")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise UsageError(f"cannot listen on {host}:{port}: {cause}") from error


def _listen_unix(run_dir: str, name: str) -> socket.socket:
    return socket.create_server(os.path.join(run_dir, f"{name}.sock"), family=socket.AF_UNIX, backlog=BACKLOG)


def _raise_file_limit() -> None:
    """Each running request holds two sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
