"""One Pane with default settings on the canned upstream, and long rollouts that take turns on it."""

import itertools
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from bench.client import Reply, connect, fetch_json
from bench.contenders import Site, pane
from bench.install import CACHE
from bench.lag import Beats, relay_beats
from bench.processes import ProcessTree, free_ports, serving
from bench.rollout import Rollout
from bench.target import Target
from bench.vocabulary import Vocabulary

REPLY_TOKENS, RESULT_TOKENS = 200, 800
_OUTPUTS = 61  # few enough for the upstream to remember their tokens


@dataclass
class Shard:
    target: Target
    gateway: ProcessTree
    upstream: ProcessTree
    database: Path
    tool_outputs: Iterator[str]

    async def take_turn(self, rollout: Rollout, streamed: bool = False) -> tuple[bytes, Reply]:
        """On a new connection, as an SDK drops one that was idle for a few seconds."""
        body = rollout.request(REPLY_TOKENS, streamed)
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
    return totals, relay_beats(text)


@asynccontextmanager
async def start_shard(vocabulary: Vocabulary) -> AsyncIterator[Shard]:
    CACHE.mkdir(parents=True, exist_ok=True)
    port, upstream_port, spare_port = free_ports(3)
    canned = [sys.executable, "-m", "bench.upstream", str(upstream_port), str(spare_port)]
    contender, rng = pane(), np.random.default_rng(1)
    outputs = itertools.cycle(
        [vocabulary.decode(vocabulary.draw(rng, RESULT_TOKENS)) for _ in range(_OUTPUTS)]
    )
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="run-") as scratch:
        site = Site(port, port, upstream_port, Path(scratch))
        async with (
            serving(canned, upstream_port, site.scratch / "upstream.log") as upstream,
            serving(contender.command(site), port, site.scratch / "gateway.log") as gateway,
        ):
            target = Target(port, upstream_port, contender, gateway)
            yield Shard(target, gateway, upstream, site.database, outputs)
