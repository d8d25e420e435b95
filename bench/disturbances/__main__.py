"""Runs one neighbour: `python -m bench.disturbances NAME PORT UPSTREAM_PORT SECONDS`.

It prepares, writes a line, and waits for a line. Then it acts for that long, and writes its outcomes as JSON.
"""

import asyncio
import math
import os
import sys
import time
from contextlib import suppress

import msgspec
import uvloop

from bench.client import fetch_json
from bench.disturbances.caller import Caller
from bench.disturbances.kinds import KINDS
from bench.errors import BenchError

_ACT_TIMEOUT_S = 20


async def _disturb(name: str, port: int, upstream_port: int, seconds: float) -> None:
    kind, caller = KINDS[name], Caller(port, upstream_port, f"{name}-{os.getpid()}")
    act = await kind.prepare(caller)
    caller.outcomes.clear()
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    started = time.monotonic()
    for number in range(math.ceil(seconds / kind.period_s)):
        await asyncio.sleep(started + number * kind.period_s - time.monotonic())
        if time.monotonic() > started + seconds:
            break
        try:
            async with asyncio.timeout(_ACT_TIMEOUT_S):
                await act()
        except (BenchError, OSError, ValueError, LookupError) as error:
            caller.outcomes[type(error).__name__] += 1
    await asyncio.sleep(started + seconds - time.monotonic())
    print(msgspec.json.encode(caller.outcomes).decode(), flush=True)
    await fetch_json(upstream_port, "POST", "/bench/recover")
    with suppress(BenchError, OSError):  # the soak may have just killed the relay
        await caller.leave()


if __name__ == "__main__":
    uvloop.run(_disturb(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
