"""Ordinary rollouts, alone and then beside each hostile or oversized neighbour: `python -m bench.neighbours`.

Every stretch has new rollouts of the same size on the same timetable, so that only the neighbour differs.
A turn's latency is the time to the first byte of its reply. A trainer reads twice a second throughout.
"""

import argparse
import asyncio
import gc
import math
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import numpy as np
import uvloop

from bench.checks import Check, report
from bench.client import connect, fetch_json
from bench.disturbances.kinds import KINDS
from bench.disturbances.process import prepared
from bench.errors import BenchError
from bench.processes import allow_many_sockets
from bench.rollout import Rollout, past_turns
from bench.shard import Shard, start_shard
from bench.vocabulary import Vocabulary

MAX_RATIO = 2

_TURNS = 3
_PERIOD_S = 2.0  # between a rollout's turns
_STRETCH_S = _TURNS * _PERIOD_S
_PAST_TOKENS = 4000
_REPLY_TOKENS = 40  # a stream of them takes 0.8 s
_STREAM_EVERY = 4
_TIMEOUT_S = 5
_RUN_TIMEOUT_S = 600
_TRAINER_PATHS = ("/health", "/admin/workers", "/sessions?limit=1")
_TRAINER_PERIOD_S = 0.5


@dataclass
class Result:
    first_byte_s: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    lost_bridges: int = 0

    @property
    def p99_s(self) -> float:
        return float(np.percentile(self.first_byte_s, 99)) if self.first_byte_s else math.inf


class Ordinary:
    def __init__(self, shard: Shard, vocabulary: Vocabulary, count: int) -> None:
        self._shard = shard
        self._port = shard.target.port
        self._vocabulary = vocabulary
        self._count = count
        self._past = past_turns(vocabulary, _PAST_TOKENS)

    async def run(self, name: str, result: Result) -> None:
        rollouts = [
            Rollout(self._vocabulary, f"beside-{name}-{n}", 100, self._past) for n in range(self._count)
        ]
        rng, started = random.Random(0), time.monotonic()
        playing = [
            self._play(rollout, started + rng.uniform(0, _PERIOD_S), number % _STREAM_EVERY == 0, result)
            for number, rollout in enumerate(rollouts)
        ]
        await asyncio.gather(self._read_as_trainer(started + _STRETCH_S, result), *playing)
        ids = [rollout.session_id for rollout in rollouts if rollout.total_tokens]
        for session_id in ids:
            await self._inspect(session_id, result)
        async with connect(self._port) as connection:
            await connection.send("POST", "/sessions/batch_delete", msgspec.json.encode({"session_ids": ids}))

    async def _play(self, rollout: Rollout, first_at: float, streamed: bool, result: Result) -> None:
        for number in range(_TURNS):
            await asyncio.sleep(first_at + number * _PERIOD_S - time.monotonic())
            began = time.monotonic()  # before connecting, which a neighbour can delay too
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    _, reply = await self._shard.take_turn(rollout, streamed, _REPLY_TOKENS)
            except (BenchError, OSError, ValueError, LookupError) as error:
                result.errors.append(f"{rollout.session_id}: {error!r}")
                return
            result.first_byte_s.append(reply.arrived_at[0] - began)

    async def _read_as_trainer(self, until: float, result: Result) -> None:
        while time.monotonic() < until:
            for path in _TRAINER_PATHS:
                try:
                    await asyncio.wait_for(fetch_json(self._port, "GET", path), _TIMEOUT_S)
                except (BenchError, OSError) as error:
                    result.errors.append(f"GET {path}: {error!r}")
            await asyncio.sleep(_TRAINER_PERIOD_S)

    async def _inspect(self, session_id: str, result: Result) -> None:
        nodes = (await fetch_json(self._port, "GET", f"/sessions/{session_id}/tree"))["nodes"]
        result.lost_bridges += sum(not node["bridged"] for node in nodes[1:])
        if (trainable := sum(node["trainable"] for node in nodes)) != _TURNS:
            result.errors.append(f"{session_id} has {trainable} trainable turns of {_TURNS}")


def _check(name: str, result: Result, quiet: Result) -> Check:
    ratio = result.p99_s / quiet.p99_s
    return Check(
        not result.errors and not result.lost_bridges and ratio <= MAX_RATIO,
        f"{name}: {len(result.errors)} errors, {result.lost_bridges} lost bridges, "
        f"p99 {result.p99_s * 1e3:.1f} ms over {len(result.first_byte_s)} turns, "
        f"{ratio:.2f} times quiet (at most {MAX_RATIO})"
        + "".join(f"\n        {error}" for error in result.errors[:3]),
    )


def _neighbour_check(name: str, outcomes: Counter[str]) -> Check:
    kind, answers = KINDS[name], ", ".join(f"{outcome} x{count}" for outcome, count in outcomes.items())
    return Check(
        bool(outcomes) and outcomes.keys() <= set(kind.outcomes),
        f"    {kind.act}, at most every {kind.period_s:g} s: {answers or 'it never acted'}",
    )


async def _calm(shard: Shard) -> None:
    await shard.flush()
    await shard.gateway.wait_until_idle()


async def _beside(name: str, shard: Shard, ordinary: Ordinary, quiet: Result) -> list[Check]:
    result = Result()
    try:
        async with prepared(name, shard.target, _STRETCH_S) as disturb:
            await _calm(shard)
            outcomes, _ = await asyncio.gather(disturb(), ordinary.run(name, result))
    except (BenchError, OSError) as error:
        return [Check(False, f"{name}: the stretch broke off: {error!r}")]
    return [_check(name, result, quiet), _neighbour_check(name, outcomes)]


async def _measure(names: list[str], rollouts: int) -> bool:
    vocabulary = Vocabulary()
    async with start_shard(vocabulary, for_neighbours=True) as shard:
        ordinary, quiet = Ordinary(shard, vocabulary, rollouts), Result()
        # So that the quiet run pays for no self-test, first audit or tokenizing of a tool's output.
        warming = Rollout(vocabulary, "warming", 100)
        for _ in range(64):
            await shard.take_turn(warming)
        gc.freeze()
        for name in ("nobody", "nobody-again"):
            await _calm(shard)
            await ordinary.run(name, quiet)
        passed = [report(_check("quiet", quiet, quiet))]
        for name in names:
            passed.append(report(*await _beside(name, shard, ordinary, quiet)))
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.neighbours", description=__doc__)
    parser.add_argument("--only", action="append", choices=KINDS, help="run this neighbour; may be repeated")
    parser.add_argument("--rollouts", type=int, default=200, help="ordinary ones (default: 200)")
    arguments = parser.parse_args()
    if not 1 <= arguments.rollouts <= 500:
        parser.error("--rollouts must be from 1 to 500")
    allow_many_sockets()
    names = arguments.only or list(KINDS)
    try:
        return 0 if uvloop.run(asyncio.wait_for(_measure(names, arguments.rollouts), _RUN_TIMEOUT_S)) else 1
    except (BenchError, OSError) as error:
        print(f"FAILED {str(error) or 'a step timed out'}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
