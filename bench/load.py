"""Thousands of open rollouts at 100k tokens on one shard, and the most turns it takes: `python -m bench.load`.

Every fourth turn is streamed, at 50 events a second. A turn adds 200 sampled tokens and 800 of tool output.
"""

import argparse
import gc
import math
import os
import statistics
import sys
import time

import uvloop

from bench.checks import Check, report
from bench.crowd import GENERATOR, UPSTREAM, Crowd, Stretch
from bench.errors import BenchError
from bench.lag import lag_check
from bench.processes import allow_many_sockets
from bench.shard import Shard, start_shard
from bench.vocabulary import Vocabulary

MAX_MEMORY_BYTES = 2e9
MAX_BEHIND_S = 1.0
MIN_RATE_SHARE = 0.97

_STEP_S, _STEP_FACTOR, _MOST_STEPS = 8, 1.25, 6
_SATURATED = 0.85


def _pace_checks(stretch: Stretch) -> list[Check]:
    p50_s, p99_s = (stretch.first_byte_percentile_s(percent) for percent in (50, 99))
    return [
        Check(
            not stretch.errors,
            f"errors: {len(stretch.errors)}" + "".join(f"; {e}" for e in stretch.errors[:3]),
        ),
        Check(
            stretch.sent_per_s >= MIN_RATE_SHARE * stretch.rate,
            f"turns a second: {stretch.sent_per_s:.1f} of {stretch.rate:.1f}",
        ),
        Check(
            # A turn waits for the recorder to build its prompt, so a queue there shows in the first byte.
            max(stretch.backlog_s, p99_s) <= MAX_BEHIND_S,
            f"keeping up: first byte p50 {p50_s * 1e3:.0f} ms, p99 {p99_s * 1e3:.0f} ms; the recorder ends "
            f"{stretch.backlog_s * 1e3:.0f} ms behind (each at most {MAX_BEHIND_S * 1e3:g})",
        ),
        lag_check(stretch.beats),
    ]


def _faults(stretch: Stretch) -> list[str]:
    return [check.text for check in _pace_checks(stretch) if not check.passed]


async def _recording_check(shard: Shard, rollouts: int) -> Check:
    sent, recorded = shard.target.turns_sent.total(), await shard.target.turns_recorded()
    totals, _ = await shard.metrics()
    bridged, untrainable = totals["pane_bridged_turns_total"], totals.get("pane_untrainable_turns_total", 0)
    return Check(
        (recorded, bridged, untrainable) == (sent, sent - rollouts, 0),
        f"recorded: {recorded} of {sent} turns, {untrainable:.0f} untrainable; "
        f"exact tokens for {bridged:.0f} of the {sent - rollouts} that continue one",
    )


def _memory_check(shard: Shard) -> Check:
    peak = shard.gateway.peak_memory_bytes()
    text = f"memory: {peak / 1e6:,.0f} MB, the sum of each process's peak (at most {MAX_MEMORY_BYTES / 1e6:,.0f})"
    return Check(peak <= MAX_MEMORY_BYTES, text)


def _cpu_shares(stretch: Stretch) -> str:
    own = {name: share for name, share in stretch.cores.items() if name not in (GENERATOR, UPSTREAM)}
    parts = ", ".join(f"{name} {share:.0%}" for name, share in own.items())
    load = ", ".join(f"{name} {stretch.cores[name]:.0%}" for name in (GENERATOR, UPSTREAM))
    return f"Pane {sum(own.values()):.0%} of a core ({parts}); {load}; other programs {stretch.cores_of_others:.0%}"


def _what_ran_out(stretch: Stretch) -> str:
    busiest, cores = max(stretch.cores, key=stretch.cores.__getitem__), len(os.sched_getaffinity(0))
    load, used = stretch.cores[GENERATOR] + stretch.cores[UPSTREAM], sum(stretch.cores.values())
    if stretch.cores[busiest] >= _SATURATED:
        side = "the load" if busiest in (GENERATOR, UPSTREAM) else "the gateway"
        return f"{side} ran out of CPU first: its {busiest} filled a core"
    if used >= _SATURATED * cores:
        return f"the {cores} cores ran out before any one process did; the load took {load / used:.0%} of the CPU"
    if used + stretch.cores_of_others >= _SATURATED * cores:
        return "other programs filled the cores; measure again on a quiet machine"
    return f"neither the gateway nor the load ran out of CPU: together they used {used:.2f} of {cores} cores"


async def _find_ceiling(crowd: Crowd, first: Stretch) -> None:
    """Steps up from a rate that held, or down from one that did not, until the outcome changes."""
    stretches, rising = [first], not _faults(first)
    for _ in range(_MOST_STEPS):
        step = await crowd.run(stretches[-1].rate * _STEP_FACTOR ** (1 if rising else -1), _STEP_S)
        if faults := _faults(step):
            await crowd.settle()
        stretches.append(step)
        print(f"{step.rate:5.0f} turns/s {'broke' if faults else 'held '} {_cpu_shares(step)}", flush=True)
        for text in faults:
            print(f"{'':20}{text}")
        if bool(faults) == rising:
            break
    await crowd.settle()
    held = [stretch.rate for stretch in stretches if not _faults(stretch)]
    broke = min(filter(_faults, stretches), key=lambda stretch: stretch.rate, default=None)
    if held:
        period_s = len(crowd.rollouts) / max(held)
        print(
            f"ceiling: {'' if broke else 'above '}{max(held):.0f} turns a second, a period of {period_s:.1f} s"
        )
    else:
        print("ceiling: no rate that was tried held")
    if broke:
        print(f"at {broke.rate:.0f} turns a second, {_what_ran_out(broke)}")


async def _measure(rollouts: int, period_s: float, seconds: float, ceiling: bool) -> bool:
    vocabulary = Vocabulary()
    async with start_shard(vocabulary) as shard:
        crowd, started = Crowd(shard, vocabulary, rollouts), time.monotonic()
        await crowd.open()
        gc.freeze()
        opening_s, cpu_s = time.monotonic() - started, shard.gateway.cpu_ns().total() / 1e9
        print(
            f"opened {rollouts:,} rollouts in {opening_s:.0f} s; Pane's CPU so far: {cpu_s:.1f} s", flush=True
        )
        stretch = await crowd.run(rollouts / period_s, seconds)
        await crowd.settle()
        context = statistics.mean(rollout.prompt_tokens for rollout in crowd.rollouts)
        print(f"{stretch.sent:,} turns in {seconds:g} s, up to a mean prompt of {context:,.0f} tokens")
        print(_cpu_shares(stretch))
        passed = report(*_pace_checks(stretch), await _recording_check(shard, rollouts), _memory_check(shard))
        if ceiling:
            await _find_ceiling(crowd, stretch)
            print(
                f"after all steps, {(await _recording_check(shard, rollouts)).text}; {_memory_check(shard).text}"
            )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.load", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=2500, help="open at once (default: 2500)")
    parser.add_argument("--period-s", type=float, default=20, help="between a rollout's turns (default: 20)")
    parser.add_argument("--seconds", type=float, default=40, help="length of the measurement (default: 40)")
    parser.add_argument("--ceiling", action="store_true", help="then find the highest rate that holds")
    given = parser.parse_args()
    if not all(0 < value < math.inf for value in (given.rollouts, given.period_s, given.seconds)):
        parser.error("--rollouts, --period-s and --seconds must be above 0")
    allow_many_sockets()
    try:
        return 0 if uvloop.run(_measure(given.rollouts, given.period_s, given.seconds, given.ceiling)) else 1
    except (BenchError, OSError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
