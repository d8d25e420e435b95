"""Starts a neighbour's process, at the lowest priority so that it takes no core from what is measured."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import msgspec

from bench.errors import BenchError
from bench.processes import ROOT
from bench.target import Target

_PREPARE_TIMEOUT_S = 120
_LEAVE_TIMEOUT_S = 60


@asynccontextmanager
async def prepared(
    name: str, target: Target, seconds: float
) -> AsyncIterator[Callable[[], Awaitable[Counter[str]]]]:
    """Gives a function that lets the neighbour act for that long, and returns how its calls were answered."""
    arguments = [name, str(target.port), str(target.upstream_port), str(seconds)]
    command = ["nice", "-n", "19", sys.executable, "-m", "bench.disturbances", *arguments]
    process = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=PIPE, stdout=PIPE)

    async def disturb() -> Counter[str]:
        output, _ = await asyncio.wait_for(process.communicate(b"go\n"), seconds + _LEAVE_TIMEOUT_S)
        if process.returncode:
            raise BenchError(f"the neighbour {name} exited with status {process.returncode}")
        return Counter(msgspec.json.decode(output, type=dict[str, int]))

    try:
        assert process.stdout
        if not await asyncio.wait_for(process.stdout.readline(), _PREPARE_TIMEOUT_S):
            raise BenchError(f"the neighbour {name} could not prepare")
        yield disturb
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
