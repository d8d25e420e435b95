"""The load: small requests, sessions that grow long, and many paced streams."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from bench.client import Connection, Reply, connect, fetch_json
from bench.dialects import CHAT, DIALECTS, Dialect, ToolRollout
from bench.errors import BenchError
from bench.rollout import Rollout
from bench.target import Phase, Target
from bench.vocabulary import Vocabulary


@dataclass(frozen=True)
class Scale:
    # Small requests stop at whichever limit comes first, as gateways differ a hundredfold in speed.
    small_sessions: int = 1000
    small_limit_s: float = 3.0
    long_sessions: int = 8
    long_turns: int = 50
    long_context_tokens: int = 100_000
    streams: int = 500
    stream_tokens: int = 300


FULL = Scale()
# Fewer sessions, but each as long as in FULL, so that its figures for one request or event mean the same.
HEADLINE = Scale(small_limit_s=1.5, long_sessions=4)
QUICK = Scale(small_sessions=128, small_limit_s=1.0, long_sessions=3, stream_tokens=100)

_SMALL_TURNS = 3
_SMALL_REPLY_TOKENS = 48
_LONG_REPLY_TOKENS = 200
_LAST_TURNS = 5
_STREAM_RAMP_S = 1.0
# Pane hides two of SGLang's events, which other gateways pass on: the ids, and the logprob of the last token, which
# has no text. They are not counted for any gateway, and the finish event is counted in the last token's place.
_HIDDEN_BY_PANE = re.compile(rb'"sglext":|"delta":\{"reasoning_content":null\},"logprobs":\{')
_TOOL_TURNS, _UNMEASURED_TOOL_TURNS, _MEASURED_TOOL_TURNS = 200, 2, 10


async def warm_up(target: Target, vocabulary: Vocabulary) -> None:
    async with target.measuring("warm-up") as phase, connect(target.port) as connection:
        await _small_session(target, connection, vocabulary, "warm-up", phase)


async def small(target: Target, vocabulary: Vocabulary, scale: Scale) -> list[Phase]:
    return [await _small_phase(target, vocabulary, scale, clients) for clients in (1, 16)]


async def _small_phase(target: Target, vocabulary: Vocabulary, scale: Scale, clients: int) -> Phase:
    numbers = iter(range(scale.small_sessions))
    deadline = time.monotonic() + scale.small_limit_s

    async def client(phase: Phase) -> None:
        async with connect(target.port) as connection:
            for number in numbers:
                await _small_session(target, connection, vocabulary, f"small-{clients}-{number}", phase)
                if time.monotonic() > deadline:
                    return

    async with target.measuring(f"small requests, {clients} at a time") as phase:
        await asyncio.gather(*(client(phase) for _ in range(clients)))
    return phase


async def _small_session(
    target: Target, connection: Connection, vocabulary: Vocabulary, session_id: str, phase: Phase
) -> None:
    rollout = Rollout(vocabulary, session_id, task_tokens=300)
    for _ in range(_SMALL_TURNS):
        await _take_turn(target, connection, rollout, _SMALL_REPLY_TOKENS, phase)
        rollout.add_random_tool_output(30)


async def _take_turn(
    target: Target, connection: Connection, rollout: Rollout, max_tokens: int, phase: Phase
) -> None:
    body = rollout.request(max_tokens)
    reply = await target.chat(connection, rollout.session_id, body)
    phase.add_request(body, reply)
    rollout.add_reply(reply.body)


async def long(target: Target, vocabulary: Vocabulary, scale: Scale) -> list[Phase]:
    """The sessions take turns, with one request in flight, so that latency holds no queueing."""
    growth = scale.long_context_tokens // scale.long_turns
    rollouts = [Rollout(vocabulary, f"long-{n}", task_tokens=growth) for n in range(scale.long_sessions)]

    async def grow(title: str, turns: range) -> Phase:
        async with target.measuring(title) as phase, connect(target.port) as connection:
            for turn in turns:
                for rollout in rollouts:
                    if turn > 1:
                        rollout.add_random_tool_output(turn * growth - rollout.total_tokens)
                    await _take_turn(target, connection, rollout, _LONG_REPLY_TOKENS, phase)
        return phase

    first, last = scale.long_turns - _LAST_TURNS + 1, scale.long_turns
    early = await grow("early turns", range(1, first))
    span = f"{first * growth // 1000}k to {last * growth // 1000}k tokens"
    late = await grow(f"long sessions, turns {first} to {last} ({span})", range(first, last + 1))
    return [early.joined(late, f"long sessions, all {last} turns"), late]


async def dialects(target: Target, vocabulary: Vocabulary, scale: Scale) -> list[Phase]:
    """Only Pane translates, so a peer gets the same conversation in chat each time."""
    phases = [
        await _tool_turns(target, vocabulary, scale, name, dialect if target.is_pane else CHAT)
        for name, dialect in DIALECTS.items()
    ]
    for phase in phases[1:]:
        phase.in_chat = 0
    return phases


async def _tool_turns(
    target: Target, vocabulary: Vocabulary, scale: Scale, name: str, dialect: Dialect
) -> Phase:
    past_turns = _TOOL_TURNS - _UNMEASURED_TOOL_TURNS - _MEASURED_TOOL_TURNS + 1
    rollouts = [
        ToolRollout(vocabulary, f"{name}-{n}", dialect, past_turns, scale.long_context_tokens // _TOOL_TURNS)
        for n in range(scale.long_sessions)
    ]

    async def grow(turns: int) -> Phase:
        title = f"{name}, {_TOOL_TURNS} tool turns ({scale.long_context_tokens // 1000}k tokens)"
        async with target.measuring(title) as phase, connect(target.port) as connection:
            for rollout in rollouts * turns:
                body = rollout.request()
                reply = await target.chat(connection, rollout.session_id, body, dialect.route)
                phase.add_request(body, reply)
                rollout.add_reply(reply.body)
        return phase

    await grow(_UNMEASURED_TOOL_TURNS)  # the first brings the whole past at once, as no harness does
    return await grow(_MEASURED_TOOL_TURNS)


async def streams(target: Target, vocabulary: Vocabulary, scale: Scale) -> list[Phase]:
    """An event's latency runs from the upstream's write to the client's read."""

    async def stream(number: int) -> Reply:
        await asyncio.sleep(_STREAM_RAMP_S * number / scale.streams)
        rollout = Rollout(vocabulary, f"stream-{number}", task_tokens=480)
        body = rollout.streamed_request_without_tools(scale.stream_tokens)
        phase.request_bytes.append(len(body))
        async with connect(target.port) as connection:
            return await target.chat(connection, rollout.session_id, body)

    title = f"{scale.streams} streams of {scale.stream_tokens} tokens at 50 events a second"
    async with target.measuring(title, unit="event") as phase:
        replies = await asyncio.gather(*map(stream, range(scale.streams)))
    sent_at = await fetch_json(target.upstream_port, "GET", "/bench/sent_at")
    for reply in replies:
        opening = msgspec.json.decode(reply.body.partition(b"\n\n")[0].removeprefix(b"data:"))
        shown = [moment for event, moment in reply.timed_events() if not _HIDDEN_BY_PANE.search(event)]
        arrivals = shown[1:-2]  # around the tokens stand the opening event, the usage and [DONE]
        if len(arrivals) != scale.stream_tokens:
            raise BenchError(f"a stream delivered {len(arrivals)} of {scale.stream_tokens} token events")
        phase.latencies_s += [got - sent for got, sent in zip(arrivals, sent_at[opening["id"]], strict=True)]
    return [phase]


Workload = Callable[[Target, Vocabulary, Scale], Awaitable[list[Phase]]]
WORKLOADS: dict[str, Workload] = {"small": small, "long": long, "dialects": dialects, "streams": streams}
