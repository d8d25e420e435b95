"""What shards and their front cost in CPU time: `python -m bench.front`.

Shards join one front until there are 1, 2 and then 4, and every shard takes turns at the same pace. Whole rollouts
then pass the front. Another front checks 64 busy workers. Last, this process makes and takes views of 1,000.
"""

import asyncio
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import uvloop

from bench.client import connect, fetch_json
from bench.errors import BenchError
from bench.processes import ProcessTree, allow_many_sockets, free_ports, serving
from bench.rollout import Rollout, past_turns
from bench.shard import REPLY_TOKENS, RESULT_TOKENS
from bench.upstream.launch import MODEL, upstream_command, worker_urls
from bench.vocabulary import Vocabulary
from gateway.engines.protocol import WorkerReport
from gateway.fleet.fleet import Fleet
from gateway.fleet.shards.adoption import adopt
from gateway.fleet.shards.messages import VIEW_PATH, FleetView, Load, WorkerView
from gateway.fleet.shards.roster import Roster
from gateway.http.json import encode
from gateway.ipc.caller import Caller
from gateway.runtime.settings import Settings

ROLLOUTS_PER_SHARD, TURNS, TURN_INTERVAL_S, CONTEXT_TOKENS = 8, 6, 0.6, 20_000
GROUPS, GROUP_SIZE, SAMPLE_TOKENS = 8, 8, 100_000
POLLED_WORKERS, VIEWED_WORKERS, VIEWS = 64, 1000, 10
_JOIN_TIMEOUT_S = 30


class Server(NamedTuple):
    port: int
    processes: ProcessTree

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@asynccontextmanager
async def _gateway(*flags: str) -> AsyncIterator[Server]:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "gateway", "serve", f"--port={port}", f"--db={scratch}/pane.db"]
        # A front fails /health until a shard has joined.
        async with serving(
            [*command, *flags], port, Path(scratch, "gateway.log"), "/admin/shards"
        ) as processes:
            yield Server(port, processes)


@asynccontextmanager
async def _upstream(workers: int) -> AsyncIterator[Server]:
    [port] = free_ports(1)
    command = upstream_command(port, workers=workers, kv_tokens=100_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        async with serving(command, port, Path(scratch, "upstream.log")) as processes:
            yield Server(port, processes)


@asynccontextmanager
async def _spending(*servers: Server) -> AsyncIterator[Counter[str]]:
    """Once the block ends, this holds the nanoseconds that the servers spent in it, by the name of the process."""
    used: Counter[str] = Counter()
    for server in servers:
        used.subtract(server.processes.cpu_ns())
    yield used
    for server in servers:
        used.update(server.processes.cpu_ns())


async def _post(port: int, path: str, body: object) -> bytes:
    async with connect(port) as connection:
        return (await connection.send("POST", path, msgspec.json.encode(body))).body


async def _wait_for_worker(shard: Server) -> None:
    async with asyncio.timeout(_JOIN_TIMEOUT_S):
        while True:
            if any(each["in_service"] for each in await fetch_json(shard.port, "GET", "/admin/workers")):
                return
            await asyncio.sleep(0.1)


async def _create(front: Server, **fields: Any) -> tuple[str, int]:
    """A new session's id, and the port of its shard."""
    created = msgspec.json.decode(await _post(front.port, "/sessions", fields))
    return created["session_id"], urlsplit(created["base_url"]).port


async def _take_turn(rollout: Rollout, port: int) -> None:
    async with connect(port) as connection:
        path = f"/sessions/{rollout.session_id}/v1/chat/completions"
        rollout.add_reply((await connection.send("POST", path, rollout.request(REPLY_TOKENS))).body)
    rollout.add_random_tool_output(RESULT_TOKENS)


async def _turn_ns(front: Server, shards: list[Server], vocabulary: Vocabulary) -> float:
    """The pace is fixed, so that what a shard spends while it waits is the same for any number of shards."""
    ids: defaultdict[int, list[str]] = defaultdict(list)
    while any(len(ids[shard.port]) < ROLLOUTS_PER_SHARD for shard in shards):
        session_id, port = await _create(front)
        ids[port].append(session_id)
    past = past_turns(vocabulary, CONTEXT_TOKENS)
    rollouts = [
        (Rollout(vocabulary, ids[shard.port][number], 100, past), shard.port)
        for number in range(ROLLOUTS_PER_SHARD)
        for shard in shards
    ]
    for _ in range(2):  # a first turn stores the whole history, and a second is audited
        await asyncio.gather(*(_take_turn(*each) for each in rollouts))
    await fetch_json(front.port, "POST", "/admin/flush")

    async def run(number: int, started: float) -> None:
        for turn in range(TURNS):
            await asyncio.sleep(
                started + (turn + number / len(rollouts)) * TURN_INTERVAL_S - time.monotonic()
            )
            await _take_turn(*rollouts[number])

    async with _spending(*shards) as used:
        await asyncio.gather(*(run(number, time.monotonic()) for number in range(len(rollouts))))
        await fetch_json(front.port, "POST", "/admin/flush")
    return used.total() / (len(rollouts) * TURNS)


async def _rollout_ns(front: Server, vocabulary: Vocabulary) -> dict[str, float]:
    """The front's time for each step of one rollout. The feed is read whenever one more group is whole."""
    count, past = GROUPS * GROUP_SIZE, past_turns(vocabulary, SAMPLE_TOKENS)
    steps: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @asynccontextmanager
    async def step(name: str) -> AsyncIterator[None]:
        async with _spending(front) as used:
            yield
        steps[name].update(used)

    async with step("create"):
        homes = [await _create(front, group=str(number // GROUP_SIZE)) for number in range(count)]
    for session_id, port in homes:
        await _take_turn(Rollout(vocabulary, session_id, 100, past), port)
    cursor = "0"
    for start in range(0, count, GROUP_SIZE):
        ids = [session_id for session_id, _ in homes[start : start + GROUP_SIZE]]
        async with step("finish"):
            for session_id in ids:
                await _post(front.port, f"/sessions/{session_id}/finish", {"reward": 1.0})
        async with step("feed by group"):
            page = await fetch_json(front.port, "GET", f"/finished?group_size={GROUP_SIZE}&after={cursor}")
        if {each["session_id"] for each in page["sessions"]} != set(ids):
            raise BenchError("the feed did not give the group that had just finished")
        cursor = page["cursor"]
        async with step("samples"):
            await _post(front.port, "/samples", {"session_ids": ids})
        async with step("delete"):
            await _post(front.port, "/sessions/batch_delete", {"session_ids": ids})
    return {name: used.total() / count for name, used in steps.items()}


def _show(title: str, cost_ns: float, turn_ns: float) -> None:
    print(f"{title:<52} {cost_ns / 1e3:9,.0f} µs {cost_ns / turn_ns:7.2f} turns", flush=True)


async def _measure_rollouts() -> float:
    """Returns the cost of a turn on a lone shard, which is the unit of all ratios."""
    vocabulary, costs = Vocabulary(), []
    shards: list[Server] = []
    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(_upstream(1))
        front = await stack.enter_async_context(_gateway("--role=front", f"--worker={upstream.url}"))
        for count in (1, 2, 4):
            while len(shards) < count:
                shards.append(await stack.enter_async_context(_gateway(f"--join={front.url}")))
                await _wait_for_worker(shards[-1])
            costs.append(await _turn_ns(front, shards, vocabulary))
            _show(f"a shard, for a turn, as one of {count}", costs[-1], costs[0])
        steps = await _rollout_ns(front, vocabulary)
    for name, cost_ns in (steps | {"all": sum(steps.values())}).items():
        _show(f"the front, for a rollout: {name}", cost_ns, costs[0])
    return costs[0]


def _load(url: str, turns: dict[str, int]) -> Load:
    return Load(
        shard_id="bench", url=url, port=0, fleet_id=None, weight_version=0, wanted_tokens=0, turns=turns
    )


async def _measure_polls(turn_ns: float) -> None:
    """Only workers in use are polled in every round, so this process joins as a shard that uses them all."""
    async with (
        _upstream(POLLED_WORKERS) as upstream,
        _gateway("--role=front", "--worker", *worker_urls(upstream.port, POLLED_WORKERS)) as front,
    ):

        async def polls_so_far() -> int:
            return int((await fetch_json(upstream.port, "GET", "/bench/calls"))["/metrics"])

        async def use_workers(polls: int) -> int:
            first = await polls_so_far()
            async with asyncio.timeout(_JOIN_TIMEOUT_S):
                while (made := await polls_so_far() - first) < polls:
                    await _post(front.port, VIEW_PATH, load)
                    await asyncio.sleep(1)
            return made

        workers = await fetch_json(front.port, "GET", "/admin/workers")
        load = _load(upstream.url, {each["worker_id"]: 1 for each in workers})
        load.only = []
        await use_workers(POLLED_WORKERS)  # lets the first fingerprints and self-tests end
        async with _spending(front) as used:
            polls = await use_workers(3 * POLLED_WORKERS)
    for name in ("relay", "recorder"):
        _show(f"the front's {name}, for checking a worker", used[name] / polls, turn_ns)


async def _measure_views(turn_ns: float, shards: int) -> None:
    """In this process, with no socket. Every shard has turns on every worker."""
    settings = Settings(workers=worker_urls(8000, VIEWED_WORKERS))
    given, taken = (Fleet(settings, Caller("unconnected", 1.0, 1), None) for _ in range(2))
    for worker in given.workers.values():
        worker.mark_up()
        worker.report = WorkerReport(
            {MODEL: 131_072}, kv_tokens=10**6, tokens_computed=1e9, started_at=time.time()
        )
    load = _load("http://127.0.0.1:8090", dict.fromkeys(given.workers, 1))
    given.saved.shards = dict.fromkeys([load.shard_id, *map(str, range(1, shards))], str(load.url))
    roster, request = Roster(settings, given), encode(load)
    for shard in roster.shards.values():
        shard.load = load
    giving_ns = taking_ns = 0
    for _ in range(VIEWS):
        for shard in roster.shards.values():
            shard.heard_at = time.monotonic()
        started = time.process_time_ns()
        answer = encode(await roster.view_for(msgspec.json.decode(request, type=Load), "127.0.0.1"))
        answered = time.process_time_ns()
        for name, entry in msgspec.json.decode(answer, type=FleetView).workers.items():
            adopt(taken.workers[name], msgspec.json.decode(entry.view, type=WorkerView))
        giving_ns += answered - started
        taking_ns += time.process_time_ns() - answered
    _show(
        f"the front, for a view of {len(answer) // 1000} KB, with {shards} shards", giving_ns / VIEWS, turn_ns
    )
    _show("a shard, for reading and adopting that view", taking_ns / VIEWS, turn_ns)


async def _measure() -> None:
    turn_ns = await _measure_rollouts()
    await _measure_polls(turn_ns)
    for shards in (4, 32):
        await _measure_views(turn_ns, shards)


def main() -> int:
    allow_many_sockets()
    try:
        uvloop.run(_measure())
    except (BenchError, OSError) as error:
        print(f"FAILED {error!r}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
