"""One Pane with default settings on the canned upstream, and long rollouts that take turns on it."""

import itertools
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from bench.client import ADMIN_KEY, API_KEY, Reply, connect, fetch_json
from bench.contenders import Site, pane
from bench.install import CACHE
from bench.lag import Beats, beats_of
from bench.processes import ProcessTree, free_ports, serving
from bench.rollout import Rollout
from bench.target import Target
from bench.upstream.launch import upstream_command, worker_urls
from bench.vocabulary import Vocabulary

REPLY_TOKENS, RESULT_TOKENS = 200, 800
HEAVY_MODEL = "canned-heavy"
MAX_CONNECTIONS = 2000  # beside neighbours; low, so that a neighbour can reach it in a moment
_KV_TOKENS = 3_000_000
_OUTPUTS = 61  # few enough for the upstream to remember their tokens


@dataclass
class Shard:
    target: Target
    gateway: ProcessTree
    upstream: ProcessTree
    database: Path
    tool_outputs: Iterator[str]

    async def take_turn(
        self, rollout: Rollout, streamed: bool = False, reply_tokens: int = REPLY_TOKENS
    ) -> tuple[bytes, Reply]:
        """On a new connection, as an SDK drops one that was idle for a few seconds."""
        body = rollout.request(reply_tokens, streamed)
        async with connect(self.target.port) as connection:
            reply = await self.target.chat(connection, rollout.session_id, body)
        (rollout.add_streamed_reply if streamed else rollout.add_reply)(reply.body)
        rollout.add_tool_output(next(self.tool_outputs))
        return body, reply

    async def flush(self) -> None:
        await fetch_json(self.target.port, "POST", "/admin/flush")

    async def metrics(self) -> tuple[dict[str, float], Beats]:
        return await metrics_of(self.target.port)


async def metrics_of(port: int) -> tuple[dict[str, float], Beats]:
    """Each metric summed over its labels, and the relay's beats."""
    async with connect(port) as connection:
        text = (await connection.send("GET", "/metrics")).body.decode()
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals, beats_of(text)


@asynccontextmanager
async def start_shard(vocabulary: Vocabulary, *, for_neighbours: bool = False) -> AsyncIterator[Shard]:
    """For neighbours, the gateway demands keys and has two ordinary workers with a limited cache. A third
    worker, in a process of its own, serves `HEAVY_MODEL`, so that huge requests never hold up the other two.
    """
    CACHE.mkdir(parents=True, exist_ok=True)
    port, upstream_port, heavy_port = free_ports(3)
    contender, rng = pane(), np.random.default_rng(1)
    outputs = itertools.cycle(
        [vocabulary.decode(vocabulary.draw(rng, RESULT_TOKENS)) for _ in range(_OUTPUTS)]
    )
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE, prefix="run-")))
        site = Site(port, port, upstream_port, scratch)
        canned, command = upstream_command(upstream_port), contender.command(site)
        if for_neighbours:
            heavy = ["nice", "-n", "19", *upstream_command(heavy_port, model=HEAVY_MODEL)]
            await stack.enter_async_context(serving(heavy, heavy_port, scratch / "heavy.log"))
            canned = upstream_command(upstream_port, workers=2, kv_tokens=_KV_TOKENS)
            urls = [worker_urls(upstream_port, 2)[1], *worker_urls(heavy_port, 1)]
            command = ["env", f"PANE_ADMIN_KEY={ADMIN_KEY}", f"PANE_API_KEY={API_KEY}", *command]
            command += [f"--max-connections={MAX_CONNECTIONS}", "--worker", *urls]
        upstream = await stack.enter_async_context(serving(canned, upstream_port, scratch / "upstream.log"))
        gateway = await stack.enter_async_context(serving(command, port, scratch / "gateway.log"))
        yield Shard(
            Target(port, upstream_port, contender, gateway), gateway, upstream, site.database, outputs
        )
