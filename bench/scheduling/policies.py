"""Each policy plays one rollout on the workers. Pane's is the gateway's own gate and placement."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import cast

from xxhash import xxh3_64_intdigest

from bench.scheduling.gpu import KV_TOKENS, Gpu
from bench.scheduling.workload import Rollout
from gateway.fleet.fleet import Fleet
from gateway.fleet.placement import Need
from gateway.fleet.session import LiveSession
from gateway.fleet.state import Event
from gateway.ipc.caller import Caller
from gateway.ipc.calls import SessionFacts
from gateway.runtime.settings import Settings

Play = Callable[[Rollout], Awaitable[None]]


async def _play(rollout: Rollout, pick: Callable[[], Gpu]) -> None:
    for turn in rollout.turns:
        await pick().generate(rollout, turn)
        await asyncio.sleep(turn.environment_s)


def round_robin(gpus: list[Gpu]) -> Play:
    ring = itertools.cycle(gpus)
    return lambda rollout: _play(rollout, ring.__next__)


def hashing(gpus: list[Gpu]) -> Play:
    return lambda rollout: _play(rollout, lambda: gpus[xxh3_64_intdigest(b"%d" % rollout.number) % len(gpus)])


def sticky_least_requests(gpus: list[Gpu]) -> Play:
    async def play(rollout: Rollout) -> None:
        home = min(gpus, key=lambda gpu: len(gpu.waiting) + len(gpu.running))
        await _play(rollout, lambda: home)

    return play


def pane(gpus: list[Gpu]) -> Play:
    """With the default settings. It learns of a rollout no more than the relay would."""
    settings = Settings(workers=[f"http://gpu-{number}.invalid" for number in range(len(gpus))])
    fleet = Fleet(settings, cast(Caller, SimpleNamespace(tell=lambda call: None)), None)
    gate, gpu_of = fleet.gate, dict(zip(fleet.workers.values(), gpus, strict=True))

    def poll() -> None:
        for worker, gpu in gpu_of.items():
            worker.state.apply(Event.CHECK_PASSED)
            worker.report.kv_tokens, worker.report.queued = KV_TOKENS, len(gpu.waiting)
        asyncio.get_running_loop().call_later(settings.health_interval_s, poll)

    async def play(rollout: Rollout) -> None:
        now = time.monotonic()
        born = now + rollout.number * 1e-9  # on a real clock no two are born at once
        session = LiveSession(
            SessionFacts(str(rollout.number), str(rollout.group), created_at=born), last_seen=now
        )
        for turn in rollout.turns:
            session.open_requests = 1
            slot = await gate.admit(session, Need(None, turn.prompt_tokens))
            await gpu_of[slot.worker].generate(rollout, turn)
            gate.note_turn(slot, turn.prompt_tokens + turn.reply_tokens)
            gate.release(slot)
            session.open_requests = 0
            await asyncio.sleep(turn.environment_s)
        gate.unseat(session)

    poll()
    return play


POLICIES = {
    "Round robin": round_robin,
    "Hashing": hashing,
    "Sticky least-requests": sticky_least_requests,
    "Pane": pane,
}
