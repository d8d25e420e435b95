"""Plays a workload on the modelled workers."""

import asyncio
import time

from bench.scheduling.gpu import Gpu
from bench.scheduling.policies import Play
from bench.scheduling.workload import Rollout

WORKERS = 4


async def play_all(gpus: list[Gpu], play: Play, rollouts: list[Rollout], at_once: int) -> float:
    """The seconds until the last rollout has ended."""
    remaining = iter(rollouts)

    async def lane() -> None:
        for rollout in remaining:
            await play(rollout)

    async with asyncio.TaskGroup() as tasks:
        engines = [tasks.create_task(gpu.run()) for gpu in gpus]
        await asyncio.gather(*(lane() for _ in range(at_once)))
        for engine in engines:
            engine.cancel()
    return time.monotonic()
