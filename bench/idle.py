"""What a large fleet costs while nothing runs on it: `python -m bench.idle`.

One canned upstream plays every worker, each at a loopback address of its own, with a /metrics page of 70 KB.
The measurement begins once the self-tests are over.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from bench.client import fetch_json
from bench.contenders import Contender, Site, from_checkout, pane
from bench.errors import BenchError
from bench.processes import ProcessTree, allow_many_sockets, free_ports, serving
from bench.shard import metrics_of
from bench.upstream.launch import upstream_command, worker_urls

_KV_TOKENS = 1_000_000
_CALM_S = 5
_SETTLE_TIMEOUT_S = 240
_SELF_TEST_PATHS = ("/tokenize", "/detokenize", "/v1/chat/completions", "/v1/completions")


async def _calls(site: Site) -> Counter[str]:
    return Counter(await fetch_json(site.upstream_port, "GET", "/bench/calls"))


async def _healthy(site: Site) -> int:
    return round((await metrics_of(site.port))[0]["pane_worker_healthy"])


async def _settle(site: Site, workers: int) -> None:
    deadline = time.monotonic() + _SETTLE_TIMEOUT_S
    while time.monotonic() < deadline:
        before = await _calls(site)
        await asyncio.sleep(_CALM_S)
        if (await _calls(site) - before).keys().isdisjoint(_SELF_TEST_PATHS) and await _healthy(
            site
        ) == workers:
            return
    raise BenchError(f"after {_SETTLE_TIMEOUT_S} s, some workers were still unhealthy or under test")


async def _watch(gateway: ProcessTree, site: Site, seconds: float) -> None:
    calls_before, cpu_before, started = await _calls(site), gateway.cpu_ns(), time.monotonic()
    await asyncio.sleep(seconds)
    cpu_ns, wall_s = gateway.cpu_ns() - cpu_before, time.monotonic() - started
    calls, memory = await _calls(site) - calls_before, gateway.memory_bytes()
    rows = [(name, cpu_ns[name], memory[name]) for name in sorted(memory)]
    for name, used_ns, resident in [*rows, ("all", cpu_ns.total(), memory.total())]:
        print(f"{name:>14}: {used_ns / wall_s / 1e9:6.1%} of a core, {resident / 1e6:5.0f} MB resident")
    rates = ", ".join(f"{path} {count / wall_s:.0f}" for path, count in calls.most_common())
    print(f"calls a second: {rates}", flush=True)


async def _measure(contenders: list[Contender], workers: int, seconds: float) -> None:
    for contender in contenders:
        port, upstream_port = free_ports(2)
        upstream = upstream_command(upstream_port, workers=workers, kv_tokens=_KV_TOKENS)
        with tempfile.TemporaryDirectory() as scratch:
            site = Site(port, port, upstream_port, Path(scratch))
            more_workers = [f"--worker={url}" for url in worker_urls(upstream_port, workers)[1:]]
            async with (
                serving(upstream, upstream_port, site.scratch / "upstream.log"),
                serving(
                    contender.command(site) + more_workers, port, site.scratch / "gateway.log"
                ) as gateway,
            ):
                await _settle(site, workers)
                print(f"{contender.name}, with {workers:,} idle workers, over {seconds:g} s")
                await _watch(gateway, site, seconds)
                if (healthy := await _healthy(site)) != workers:
                    raise BenchError(f"only {healthy} of {workers} workers were healthy at the end")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.idle", description=__doc__)
    parser.add_argument("--workers", type=int, default=1000, help="size of the fleet (default: 1000)")
    parser.add_argument("--seconds", type=float, default=30, help="length of each measurement (default: 30)")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also run Pane from this checkout")
    arguments = parser.parse_args()
    if not (1 <= arguments.workers <= 5000 and 0 < arguments.seconds <= 3600):
        parser.error("--workers must be from 1 to 5000, and --seconds above 0 and at most 3600")
    contenders = [pane(), *([from_checkout(pane(), arguments.against)] if arguments.against else [])]
    allow_many_sockets()
    try:
        uvloop.run(_measure(contenders, arguments.workers, arguments.seconds))
    except (BenchError, OSError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
