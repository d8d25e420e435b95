"""Writes and deletes ten times the live data under a slow reader and random kills: `python -m bench.soak`.

The load is the same for any length, so the live data grows with `--minutes`. Hostile neighbours and a sick worker
take turns beside it. They and the kills stop at half time: a restart would hide a leak, so memory is judged on the
second half.
"""

import argparse
import asyncio
import itertools
import sqlite3
import statistics
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.checks import Check, report
from bench.churn import PROMISE_S, SESSIONS_PER_S, Churn, Tally, digest_of
from bench.client import fetch_json
from bench.disturbances.process import prepared
from bench.errors import BenchError
from bench.lag import lag_check
from bench.processes import allow_many_sockets
from bench.shard import Shard, start_shard
from bench.vocabulary import Vocabulary
from storage.history import History

MB = 1e6
MIN_TURNOVER = 10
MAX_FILE_RATIO = 1.3
MAX_WAL_BYTES = 64 * MB
MAX_MEMORY_GROWTH = 0.05

_GENERATIONS = 13  # sessions written over sessions kept, with room above the turnover asked for
# Those that store little. The others would outweigh the live data, by which the file's size is judged.
_NEIGHBOURS = (
    "sick-worker",
    "odd-request",
    "million-messages",
    "huge-stop",
    "silent-sockets",
    "unfinished-bodies",
    "many-choices",
    "unread-stream",
)
_NEIGHBOUR_S = 3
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


class Gauges:
    """Reads the gateway from outside: its files and its processes."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._started = time.monotonic()
        self.samples: list[Sample] = []
        self._supervisor = next(p for p in psutil.Process().children() if "gateway" in p.cmdline())

    def stored_bytes(self, session_id: str | None = None) -> int:
        """The turns' own bytes, so that indexes and half-empty pages count against the file."""
        with self._reading() as db:
            if session_id is None:
                return int(db.execute(_STORED_BYTES).fetchone()[0])
            return int(db.execute(f"{_STORED_BYTES} WHERE session_id = ?", [session_id]).fetchone()[0])

    def stored_digests(self, session_id: str) -> dict[str, int]:
        """By trace id. Read from the file, so that checking them adds nothing to the gateway's load."""
        with self._reading() as db:
            history = History.read(db, session_id, with_text=False)
        return {
            trace_id: digest_of(history.sequence(turn), history.tokens(turn).logprobs)
            for trace_id, turn in history.turns.items()
        }

    def _reading(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True))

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


async def soak(seconds: float) -> list[Check]:
    vocabulary = Vocabulary()
    async with start_shard(vocabulary, for_neighbours=True) as shard:
        gauges = Gauges(shard.database)
        churn = Churn(shard.target.port, vocabulary, gauges.stored_bytes, gauges.stored_digests)
        try:
            async with asyncio.TaskGroup() as tasks:
                endless = [gauges.keep_sampling(), churn.read_slowly(), _keep_upstream_small(shard)]
                background = [tasks.create_task(work) for work in endless]
                tasks.create_task(churn.kill(gauges.children, seconds / 2))
                visits = tasks.create_task(_host_neighbours(shard, seconds / 2))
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
        _, beats = await shard.metrics()  # kept by the supervisor, so they cover every relay of the run
    steady = [sample for sample in gauges.samples if 2 * seconds / _GENERATIONS < sample.at_s < seconds]
    return [
        _load_check(churn.tally, turned_over_bytes, steady),
        _neighbours_check(visits.result()),
        _loss_check(churn.tally),
        _file_check("at its worst under load", max(steady, key=lambda sample: sample.file_ratio)),
        _file_check(f"within {_SHRINK_WAIT_S} s of deleting half", shrunk),
        _wal_check(gauges.samples),
        _memory_check(steady, seconds),
        lag_check(beats),
    ]


async def _keep_upstream_small(shard: Shard) -> None:
    while True:
        await asyncio.sleep(10)
        await fetch_json(shard.target.upstream_port, "POST", "/reset_prefix_cache")


async def _host_neighbours(shard: Shard, seconds: float) -> Counter[str]:
    """How often each one acted. A kill may cut its calls short, so their answers are not judged."""
    acts: Counter[str] = Counter()
    names, end = itertools.cycle(_NEIGHBOURS), time.monotonic() + seconds
    while time.monotonic() + _NEIGHBOUR_S < end:
        name = next(names)
        async with prepared(name, shard.target, _NEIGHBOUR_S) as disturb:
            acts[name] += (await disturb()).total()
    return acts


def _neighbours_check(acts: Counter[str]) -> Check:
    counts = ", ".join(f"{name} {acts[name]}" for name in _NEIGHBOURS)
    return Check(
        all(acts[name] for name in _NEIGHBOURS), f"neighbours' calls (at least one of each): {counts}"
    )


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
        f"turns: of {tally.answered} answered, {len(tally.faults)} lost beyond the promise, doubled or altered; "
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="length of the run (default: 10)")
    seconds = parser.parse_args().minutes * 60
    if not 10 <= seconds < float("inf"):
        parser.error("--minutes must come to at least 10 seconds")
    allow_many_sockets()
    try:
        return 0 if report(*asyncio.run(soak(seconds))) else 1
    except BenchError as error:
        print(f"The soak broke off: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
