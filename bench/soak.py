"""Writes and deletes ten times the live data under a slow reader and random kills: `python -m bench.soak`.

The load is the same for any length, so the live data grows with `--minutes`. Kills stop at half time:
a restart would hide a leak, so memory is judged on the second half.
"""

import argparse
import asyncio
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.churn import PROMISE_S, SESSIONS_PER_S, Churn, Tally
from bench.client import connect, fetch_json
from bench.errors import BenchError
from bench.processes import free_ports, serving

MB = 1e6
MIN_TURNOVER = 10
MAX_FILE_RATIO = 1.3
MAX_WAL_BYTES = 64 * MB
MAX_MEMORY_GROWTH = 0.05
MAX_LAG_S = 0.01

_GENERATIONS = 13  # sessions written over sessions kept, with room above the turnover asked for
_SHRINK_WAIT_S = 15
_SAMPLE_INTERVAL_S = 0.5
_STORED_BYTES = "SELECT total(length(facts) + length(tokens) + length(text)) FROM turns"


class Sample(NamedTuple):
    at_s: float
    live_bytes: int
    file_bytes: int
    wal_bytes: int
    memory_bytes: int

    @property
    def file_ratio(self) -> float:
        return self.file_bytes / max(1, self.live_bytes)


class Check(NamedTuple):
    passed: bool
    text: str


class Gauges:
    """Reads the gateway from outside: its files and its processes."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._started = time.monotonic()
        self.samples: list[Sample] = []
        self._supervisor = next(p for p in psutil.Process().children() if "gateway" in p.cmdline())

    def stored_bytes(self, session_id: str | None = None) -> int:
        """The turns' own bytes, so that indexes and half-empty pages count against the file."""
        with closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as db:
            if session_id is None:
                return int(db.execute(_STORED_BYTES).fetchone()[0])
            return int(db.execute(f"{_STORED_BYTES} WHERE session_id = ?", [session_id]).fetchone()[0])

    def children(self) -> dict[str, psutil.Process]:
        found = {}
        for child in self._supervisor.children():
            with suppress(psutil.Error, IndexError):
                if (module := child.cmdline()[-1]).startswith("gateway."):
                    found[module.removeprefix("gateway.")] = child
        return found

    def sample(self) -> Sample:
        memory = wal = 0
        for process in (self._supervisor, *self.children().values()):
            with suppress(psutil.Error):
                memory += process.memory_info().rss
        with suppress(FileNotFoundError):
            wal = Path(f"{self._database}-wal").stat().st_size
        at_s = time.monotonic() - self._started
        self.samples.append(Sample(at_s, self.stored_bytes(), self._database.stat().st_size, wal, memory))
        return self.samples[-1]

    async def keep_sampling(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(_SAMPLE_INTERVAL_S)

    async def once_shrunk(self) -> Sample:
        deadline = time.monotonic() + _SHRINK_WAIT_S
        while (sample := self.sample()).file_ratio > MAX_FILE_RATIO and time.monotonic() < deadline:
            await asyncio.sleep(_SAMPLE_INTERVAL_S)
        return sample


async def soak(seconds: float, scratch: Path) -> list[Check]:
    port, upstream_port, capturing_port = free_ports(3)
    database = scratch / "pane.db"
    upstream = [sys.executable, "-m", "bench.upstream", str(upstream_port), str(capturing_port)]
    gateway = [sys.executable, "-m", "gateway", "serve", f"--port={port}", f"--db={database}"]
    gateway.append(f"--worker=http://127.0.0.1:{upstream_port}")
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(serving(upstream, upstream_port, scratch / "upstream.log"))
        await stack.enter_async_context(serving(gateway, port, scratch / "gateway.log"))
        gauges = Gauges(database)
        churn = Churn(port, gauges.stored_bytes)
        try:
            async with asyncio.TaskGroup() as tasks:
                endless = [gauges.keep_sampling(), churn.read_slowly(), _keep_upstream_small(upstream_port)]
                background = [tasks.create_task(work) for work in endless]
                tasks.create_task(churn.kill(gauges.children, seconds / 2))
                writing = tasks.create_task(churn.write(seconds))
                await churn.keep_live(max(2, round(seconds * SESSIONS_PER_S / _GENERATIONS)), writing)
                turned_over_bytes = churn.tally.deleted_bytes
                # Steady churn reuses its free pages, so only a drop shows that the file shrinks.
                await churn.retire(len(churn.live) // 2)
                shrunk = await gauges.once_shrunk()
                await churn.retire(len(churn.live))
                for task in background:
                    task.cancel()
        except* BenchError as failures:
            raise failures.exceptions[0] from None
        lag = await _lag_check(port)
    steady = [sample for sample in gauges.samples if 2 * seconds / _GENERATIONS < sample.at_s < seconds]
    return [
        _load_check(churn.tally, turned_over_bytes, steady),
        _loss_check(churn.tally),
        _file_check("at its worst under load", max(steady, key=lambda sample: sample.file_ratio)),
        _file_check(f"within {_SHRINK_WAIT_S} s of deleting half", shrunk),
        _wal_check(gauges.samples),
        _memory_check(steady, seconds),
        lag,
    ]


async def _keep_upstream_small(port: int) -> None:
    while True:
        await asyncio.sleep(10)
        await fetch_json(port, "POST", "/reset_prefix_cache")


def _load_check(tally: Tally, deleted_bytes: int, steady: list[Sample]) -> Check:
    live_bytes = statistics.median(sample.live_bytes for sample in steady)
    kills = ", ".join(f"{name} {count}" for name, count in sorted(tally.kills.items())) or "none"
    return Check(
        deleted_bytes >= MIN_TURNOVER * live_bytes and len(tally.kills) == 3 and tally.slowly_read_bytes > 0,
        f"load: wrote and deleted {deleted_bytes / MB:.0f} MB, {deleted_bytes / live_bytes:.1f} times the live "
        f"{live_bytes / MB:.1f} MB (at least {MIN_TURNOVER}); read {tally.slowly_read_bytes / MB:.1f} MB slowly; "
        f"kills (at least one of each process): {kills}",
    )


def _loss_check(tally: Tally) -> Check:
    return Check(
        not tally.faults,
        f"turns: of {tally.answered} answered, {len(tally.faults)} lost beyond the promise or doubled; "
        f"{tally.lost_within_promise} lost within {PROMISE_S * 1000:.0f} ms of a relay's death and marked"
        + "".join(f"\n        {fault}" for fault in tally.faults[:10]),
    )


def _file_check(when: str, sample: Sample) -> Check:
    return Check(
        sample.file_ratio <= MAX_FILE_RATIO,
        f"file {when}: {sample.file_bytes / MB:.1f} MB, {sample.file_ratio:.2f} times its live data "
        f"(at most {MAX_FILE_RATIO})",
    )


def _wal_check(samples: list[Sample]) -> Check:
    largest = max(sample.wal_bytes for sample in samples)
    return Check(
        largest < MAX_WAL_BYTES, f"largest WAL: {largest / MB:.1f} MB (under {MAX_WAL_BYTES / MB:.0f})"
    )


def _memory_check(samples: list[Sample], seconds: float) -> Check:
    """Starts well after the last kill, once a new recorder holds a full set of live sessions."""
    early, late = (
        statistics.median(s.memory_bytes for s in samples if start <= s.at_s / seconds <= start + 0.1)
        for start in (0.65, 0.9)
    )
    return Check(
        late <= early * (1 + MAX_MEMORY_GROWTH),
        f"resident memory of all processes: {early / MB:.0f} MB at 70% of the run, {late / MB:.0f} MB at 95%, "
        f"{late / early - 1:+.1%} (at most {MAX_MEMORY_GROWTH:+.0%})",
    )


async def _lag_check(port: int) -> Check:
    """The counts are kept in the supervisor's shared memory, so they cover every relay of the run."""
    async with connect(port) as connection:
        text = (await connection.send("GET", "/metrics")).body.decode()
    buckets = sorted(
        (float(sample.labels["le"]), sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "pane_event_loop_lag_seconds_bucket" and sample.labels["process"] == "relay"
    )
    beats = buckets[-1][1]
    p99_s = next(bound for bound, count in buckets if count >= 0.99 * beats)
    return Check(
        beats > 0 and p99_s <= MAX_LAG_S,
        f"relay lag p99: under {p99_s * 1000:g} ms over {beats:.0f} beats (under {MAX_LAG_S * 1000:g})",
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="length of the run (default: 10)")
    seconds = parser.parse_args().minutes * 60
    if not 10 <= seconds < float("inf"):
        parser.error("--minutes must come to at least 10 seconds")
    with tempfile.TemporaryDirectory(prefix="pane-soak-") as scratch:
        try:
            checks = asyncio.run(soak(seconds, Path(scratch)))
        except BenchError as error:
            print(f"The soak broke off: {error}", file=sys.stderr)
            return 1
    for check in checks:
        print("pass " if check.passed else "FAIL ", check.text)
    return 0 if all(check.passed for check in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
