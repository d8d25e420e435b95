"""Many open rollouts that take turns at a set rate, however slowly they are answered."""

import asyncio
import math
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import psutil

from bench.errors import BenchError
from bench.lag import Beats
from bench.rollout import Rollout, past_turns
from bench.shard import Shard
from bench.vocabulary import Vocabulary

CONTEXT_TOKENS = 100_000
GENERATOR, UPSTREAM = "generator", "upstream"

_STREAM_EVERY = 4
_OPENED_AT_ONCE = 25
_TURN_TIMEOUT_S = 30


@dataclass
class Stretch:
    """What happened while turns were sent at one rate."""

    rate: float
    sent: int = 0
    sent_per_s: float = 0.0
    errors: list[str] = field(default_factory=list)
    first_byte_s: list[float] = field(default_factory=list)
    backlog_s: float = 0.0
    beats: Beats = field(default_factory=Counter)
    cores: dict[str, float] = field(default_factory=dict)
    cores_of_others: float = 0.0

    def first_byte_percentile_s(self, percent: int) -> float:
        return float(np.percentile(self.first_byte_s, percent)) if self.first_byte_s else math.inf


class Crowd:
    def __init__(self, shard: Shard, vocabulary: Vocabulary, count: int) -> None:
        past = past_turns(vocabulary, CONTEXT_TOKENS)
        # The task comes first and differs, so no two share a prefix, though all share the bytes of their past.
        self.rollouts = [Rollout(vocabulary, f"load-{n}", task_tokens=100, past=past) for n in range(count)]
        self._shard = shard
        self._idle = deque(self.rollouts)
        self._turns: set[asyncio.Task[None]] = set()
        self._stretch = Stretch(0)
        self._rng = random.Random(0)

    async def open(self) -> None:
        """Each rollout's first turn brings its whole context. One goes on, so that the template has been probed."""
        for start in range(0, len(self.rollouts), _OPENED_AT_ONCE):
            await asyncio.gather(*map(self._shard.take_turn, self.rollouts[start : start + _OPENED_AT_ONCE]))
            await self._shard.flush()
        await self._shard.take_turn(self.rollouts[-1])
        await self._shard.gateway.wait_until_idle()

    async def run(self, rate: float, seconds: float) -> Stretch:
        """Turns start at random moments, the rollouts in rotation. Some are still open on return."""
        self._stretch = stretch = Stretch(rate)
        moments = sorted(self._rng.uniform(0, seconds) for _ in range(round(rate * seconds)))
        _, beats_before = await self._shard.metrics()
        psutil.cpu_percent()
        cpu_before, started = self._cpu_ns(), time.monotonic()
        for moment in moments:
            await asyncio.sleep(started + moment - time.monotonic())
            if self._idle:
                stretch.sent += 1
                turn = asyncio.create_task(
                    self._turn(self._idle.popleft(), stretch.sent % _STREAM_EVERY == 0)
                )
                self._turns.add(turn)
                turn.add_done_callback(self._turns.discard)
        await asyncio.sleep(started + seconds - time.monotonic())
        cpu, wall_s = self._cpu_ns() - cpu_before, time.monotonic() - started
        machine_cores = psutil.cpu_percent() / 100 * (psutil.cpu_count() or 1)
        totals, beats = await self._shard.metrics()
        stretch.sent_per_s = stretch.sent / wall_s
        stretch.cores = {name: ns / wall_s / 1e9 for name, ns in cpu.most_common()}
        stretch.cores_of_others = max(0, machine_cores - sum(stretch.cores.values()))
        stretch.beats = beats - beats_before
        stretch.backlog_s = totals["pane_recorder_backlog_seconds"]
        return stretch

    async def settle(self) -> None:
        """Waits until the open turns have ended and are stored. Their errors count for the last stretch."""
        await asyncio.gather(*self._turns)
        await self._shard.flush()

    async def _turn(self, rollout: Rollout, streamed: bool) -> None:
        try:
            async with asyncio.timeout(_TURN_TIMEOUT_S):
                _, reply = await self._shard.take_turn(rollout, streamed)
            self._stretch.first_byte_s.append(reply.arrived_at[0] - reply.sent_at)
        except (BenchError, OSError, ValueError, LookupError) as error:
            self._stretch.errors.append(f"{rollout.session_id}: {error!r}")
        self._idle.append(rollout)

    def _cpu_ns(self) -> Counter[str]:
        load = {GENERATOR: time.process_time_ns(), UPSTREAM: self._shard.upstream.cpu_ns().total()}
        return self._shard.gateway.cpu_ns() + Counter(load)
