"""Pane's CPU at ten times the context, and with ten times the stored sessions: `python -m bench.scale`.

The two sides of a comparison are measured in alternate rounds, so that drift falls on both alike.
"""

import argparse
import asyncio
import statistics
import sys
from dataclasses import dataclass, field

import uvloop

from bench.checks import Check, report
from bench.errors import BenchError
from bench.rollout import Rollout, past_turns
from bench.shard import Shard, start_shard
from bench.target import Phase
from bench.vocabulary import Vocabulary

MAX_RATIO = 1.5
CONTEXT_TOKENS = 100_000

_ROUNDS = 5
_STORED_AT_ONCE = 20


@dataclass
class Side:
    """Each of its rollouts takes `turns` turns in a round."""

    name: str
    shard: Shard
    rollouts: list[Rollout]
    turns: int
    rounds: list[Phase] = field(default_factory=list)

    async def play_round(self) -> None:
        async with self.shard.target.measuring(self.name) as phase:
            for rollout in self.rollouts * self.turns:
                phase.add_request(*await self.shard.take_turn(rollout))
        self.rounds.append(phase)

    def cost_ns(self, per_byte: bool, process: str | None = None) -> float:
        return statistics.median(
            (phase.cpu_ns[process] if process else phase.cpu_ns.total())
            / (sum(phase.request_bytes) if per_byte else len(phase.request_bytes))
            for phase in self.rounds
        )


async def _compare(title: str, base: Side, tenfold: Side, per_byte: bool) -> bool:
    sides = (base, tenfold)
    for side in sides:
        for rollout in side.rollouts * 2:  # the opening turn, and the first bridge with its audit
            await side.shard.take_turn(rollout)
        await side.shard.flush()
        await side.shard.gateway.wait_until_idle()
    for side in sides * _ROUNDS:
        await side.play_round()
    ratio = tenfold.cost_ns(per_byte) / base.cost_ns(per_byte)
    passed = report(Check(ratio <= MAX_RATIO, f"{title}: {ratio:.2f} times (at most {MAX_RATIO})"))
    unit, unit_ns = ("ns a request byte", 1) if per_byte else ("ms a turn", 1e6)
    for side in sides:
        total, relay, recorder = (
            side.cost_ns(per_byte, name) / unit_ns for name in (None, "relay", "recorder")
        )
        print(f"{side.name:>22}: {total:.2f} {unit} (relay {relay:.2f}, recorder {recorder:.2f})", flush=True)
    return passed


async def _store_sessions(shard: Shard, vocabulary: Vocabulary, count: int) -> None:
    numbers = iter(range(count))

    async def client() -> None:
        for number in numbers:
            await shard.take_turn(Rollout(vocabulary, f"stored-{number}", task_tokens=300))

    await asyncio.gather(*(client() for _ in range(_STORED_AT_ONCE)))
    await shard.flush()


async def _check_recording(shard: Shard) -> None:
    sent, recorded = shard.target.turns_sent, await shard.target.turns_recorded()
    bridged = (await shard.metrics())[0]["pane_bridged_turns_total"]
    if (recorded, bridged) != (sent.total(), sent.total() - len(sent)):
        raise BenchError(
            f"of {sent.total()} turns in {len(sent)} sessions, {recorded} were recorded and {bridged:.0f} bridged"
        )


async def _measure(sessions: int) -> bool:
    vocabulary = Vocabulary()
    past = past_turns(vocabulary, 10 * CONTEXT_TOKENS)

    def rollouts(name: str, count: int, messages: int) -> list[Rollout]:
        return [Rollout(vocabulary, f"{name}-{n}", 100, past[:messages]) for n in range(count)]

    async with start_shard(vocabulary) as few, start_shard(vocabulary) as many:
        usual = Side("100k tokens", few, rollouts("usual", 15, len(past) // 10), turns=2)
        longest = Side("1M tokens", few, rollouts("longest", 3, len(past)), turns=2)
        passed = [await _compare("CPU per byte at ten times the context", usual, longest, per_byte=True)]
        stores = [(few, sessions), (many, 10 * sessions)]
        for shard, count in stores:
            await _store_sessions(shard, vocabulary, count - len(shard.target.turns_sent))
        for kind, messages in [("short", 0), ("100k-token", len(past) // 10)]:
            base, tenfold = (
                Side(f"{count:,} sessions", shard, rollouts(kind, 15, messages), turns=2)
                for shard, count in stores
            )
            title = f"CPU per {kind} turn with ten times the stored sessions"
            passed.append(await _compare(title, base, tenfold, per_byte=False))
        for shard, _ in stores:
            await _check_recording(shard)
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--sessions", type=int, default=300, help="in the smaller store (default: 300)")
    sessions = parser.parse_args().sessions
    if sessions < 20:
        parser.error("--sessions must be at least 20")
    try:
        return 0 if uvloop.run(_measure(sessions)) else 1
    except (BenchError, OSError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
