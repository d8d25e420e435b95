"""Runs several whole gateways on one host, each with a port and a database of its own."""

import contextlib
import json
import logging
import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from gateway.runtime.errors import UsageError
from gateway.runtime.logs import configure_logging
from gateway.runtime.settings import Settings
from gateway.runtime.supervisor import announce, catch_signals, harness_host_of, listen, supervise, url_of
from storage.schema import StoreError, open_for_inspection, open_for_writing

log = logging.getLogger(__name__)

RESTART_INTERVAL_S = 2.0
_POLL_S = 0.05
_FIRST_PORTS = range(20_000, 32_000)  # below those that the kernel gives to outgoing connections


class Shard:
    """One gateway. Its processes share one pipe as standard output, so the pipe closes when the last has exited."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.has_listened = False
        self._start()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self.gone = False
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gateway.runtime.shards", self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(msgspec.json.encode(self.settings) + b"\n")

    def look(self) -> None:
        output = self.process.stdout
        assert output is not None
        if self.gone or not select.select([output], [], [], 0)[0]:
            return
        if output.read(4096):
            self.has_listened = True
            return
        output.close()
        self.ask_to_stop()
        self.process.wait()
        self.gone = True

    def restart_if_gone(self) -> None:
        """A shard that has run before is retried without limit, so that its failure does not stop the other shards."""
        self.look()
        if self.gone and not self.has_listened:
            raise UsageError(f"{self.name} did not start; its errors are logged above")
        if self.gone and time.monotonic() > self._started_at + RESTART_INTERVAL_S:
            log.error("%s ended with status %d; starting it again", self.name, self.process.returncode)
            self._start()

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()


def supervise_shards(settings: Settings, on_listening: Callable[[Settings], None] | None = None) -> None:
    """`on_listening` gets the settings of the front."""
    signals = catch_signals()
    own, front = _plan(settings)
    try:
        _count_path(settings).write_text(f"{settings.shards}\n")
    except OSError as error:
        raise UsageError(f"cannot write beside the database {settings.db}: {error}") from error
    fronts: list[Shard] = []
    shards: list[Shard] = []
    try:
        if front:
            _hand_fleet_over(Path(own[0].db), Path(front.db))
            fronts.append(Shard("front", front))
        for number, each in enumerate(own):
            shards.append(Shard(f"shard {number}", each))
        announced = False
        while not signals:
            for shard in fronts + shards:
                shard.restart_if_gone()
            if not announced and all(shard.has_listened for shard in fronts + shards):
                announced = True
                announce(own, front)
                if front and on_listening:
                    on_listening(front)
            time.sleep(_POLL_S)
    finally:
        _stop(shards, settings.shutdown_timeout_s)
        _stop(fronts, settings.shutdown_timeout_s)
    if unclean := [shard.name for shard in shards if shard.process.returncode]:
        raise UsageError(f"{' and '.join(unclean)} did not stop cleanly; the last turns may be missing")


def _plan(settings: Settings) -> tuple[list[Settings], Settings | None]:
    """The settings of each shard, and of their front.

    The ports are not kept open. Each shard binds its own, so that a dead shard refuses connections at once.
    """
    replace, count = msgspec.structs.replace, settings.shards
    one, front, first_harness_port = replace(settings, shards=1, front_port=None), None, None
    with contextlib.ExitStack() as held:  # until all runs of ports are found, so that they cannot overlap
        first_port = _hold_ports(held, settings.host, settings.port, count)
        if settings.harness_port is not None:
            first_harness_port = _hold_ports(held, harness_host_of(settings), settings.harness_port, count)
        if settings.front_port is not None:
            port, db = (
                _hold_ports(held, settings.host, settings.front_port, 1),
                str(_database_of(settings, "front")),
            )
            front = replace(one, role="front", port=port, db=db, harness_port=None, harness_host=None)
            one = replace(one, workers=[], join=url_of(front))
    own = [
        replace(
            one,
            port=first_port + number,
            harness_port=None if first_harness_port is None else first_harness_port + number,
            db=str(_database_of(settings, number)),
            kv_share=settings.kv_share / count,
        )
        for number in range(count)
    ]
    return own, front


def _hand_fleet_over(shard_db: Path, front_db: Path) -> None:
    """Shards that have run without a front know the workers and their versions, and a new front begins from that."""
    if front_db.exists() or not shard_db.exists():
        return
    try:
        with contextlib.closing(open_for_inspection(shard_db)) as db:
            row = db.execute("SELECT value FROM state WHERE name = 'fleet'").fetchone()
        fleet = json.loads(row[0]) if row else {}
        for own in ("salt_prefix", "follows"):
            fleet.pop(own, None)
        with contextlib.closing(open_for_writing(front_db)) as db:
            db.execute("INSERT INTO state (name, value) VALUES ('fleet', ?)", (json.dumps(fleet),))
    except StoreError as error:
        raise UsageError(str(error)) from error


def check_shard_count(settings: Settings) -> None:
    """Refuses a --shards that differs from the one the databases were recorded with.

    Session ids would map to other shards than those that store them, and new shards would not know the weight version.
    """
    before = 1 if Path(settings.db).is_file() else settings.shards
    try:
        if _count_path(settings).exists() and _database_of(settings, 0).exists():
            before = int(_count_path(settings).read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the number of shards in {_count_path(settings)}: {error}") from error
    may_grow = settings.front_port is not None or settings.join  # a front finds a session on any shard
    if before != settings.shards and not (may_grow and 1 < before < settings.shards):
        raise UsageError(
            f"the sessions at {settings.db} were recorded with --shards {before}, not {settings.shards}; "
            "keep that number, or give another --db"
        )


def _count_path(settings: Settings) -> Path:
    return Path(f"{settings.db}.shards")


def _database_of(settings: Settings, number: int | str) -> Path:
    path = Path(settings.db)
    return path.parent / f"{path.stem}-{number}{path.suffix}"


def _hold_ports(held: contextlib.ExitStack, host: str, wanted: int, count: int) -> int:
    def checked(first: int) -> int:
        if first + count > 1 << 16:
            raise UsageError(f"there are not {count} ports from {first} up")
        with contextlib.ExitStack() as run:
            for port in range(first, first + count):
                run.enter_context(listen(host, port))
            held.push(run.pop_all())
        return first

    for _ in range(0 if wanted else 20):
        with contextlib.suppress(UsageError):
            return checked(random.choice(_FIRST_PORTS))
    return checked(wanted or random.choice(_FIRST_PORTS))


def _stop(shards: list[Shard], shutdown_timeout_s: float) -> None:
    for shard in shards:
        shard.ask_to_stop()
    deadline = time.monotonic() + 3 * (shutdown_timeout_s + 7)  # a shard stops three processes in turn
    while running := [shard for shard in shards if not shard.gone]:
        time.sleep(_POLL_S)
        for shard in running:
            if time.monotonic() > deadline:
                log.error("%s did not stop in time and was killed", shard.name)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shard.process.pid, signal.SIGKILL)
            shard.look()


def _run_shard(name: str) -> None:
    """Stops when its standard input closes, which it also does if the parent is killed."""
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)

    log_prefix = name.replace(" ", "-") + "/"
    configure_logging(f"{log_prefix}supervisor", settings)

    def report_in(_: Settings) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, b"\n")
        threading.Thread(target=stop_with_parent, daemon=True).start()

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        supervise(settings, log_prefix, report_in)
    except UsageError as error:
        log.error("%s", error)
        sys.exit(2)


if __name__ == "__main__":
    _run_shard(sys.argv[1])
