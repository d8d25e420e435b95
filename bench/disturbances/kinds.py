"""What each neighbour does. A function makes its bodies and sessions, and returns the act that is then repeated."""

import asyncio
import base64
import gzip
import itertools
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import msgspec

from bench.client import KEY_HEADERS, connect, fetch_json, request_head
from bench.disturbances.caller import Caller
from bench.rollout import Rollout, past_turns
from bench.shard import HEAVY_MODEL, MAX_CONNECTIONS
from bench.upstream.launch import MODEL

Act = Callable[[], Awaitable[object]]

_GREETING = [{"role": "user", "content": "Hello"}]


def _greeting(model: str, **settings: object) -> bytes:
    return msgspec.json.encode({"model": model, "messages": _GREETING, **settings})


def _long_rollout(caller: Caller) -> Rollout:
    return Rollout(caller.vocabulary, "long", 100, past_turns(caller.vocabulary, 100_000))


async def _odd_request(caller: Caller) -> Act:
    numbers = itertools.count()

    async def act() -> None:
        rollout = Rollout(caller.vocabulary, str(next(numbers)), 100)
        await caller.take_turn(rollout)
        await caller.chat(rollout.session_id, rollout.request(40, add_generation_prompt="false"))

    return act


async def _unread_stream(caller: Caller) -> Act:
    """The streams differ in length, so that the buffers fill at different distances from the end."""
    path = f"{caller.session_path('unread')}/v1/chat/completions"
    bodies = [_greeting(HEAVY_MODEL, stream=True, max_tokens=count) for count in range(12_000, 28_000, 4000)]
    requests = itertools.cycle([request_head("POST", path, len(body), KEY_HEADERS) + body for body in bodies])
    return lambda: caller.hold(next(requests))


async def _million_messages(caller: Caller) -> Act:
    body = gzip.compress(msgspec.json.encode({"model": HEAVY_MODEL, "messages": [{}] * 1_000_000}))
    return partial(caller.chat, "gzip", body, headers="content-encoding: gzip\r\n")


async def _huge_stop(caller: Caller) -> Act:
    return partial(caller.chat, "stop", _greeting(HEAVY_MODEL, stop=_noise(30_000_000, seed=0)))


async def _without_key(sent: bytes, caller: Caller) -> Act:
    async def hold(count: int) -> None:
        for _ in range(count):
            await caller.hold(sent)

    await hold(MAX_CONNECTIONS)
    return partial(hold, 10)


async def _many_choices(caller: Caller) -> Act:
    """It shares the ordinary rollouts' workers, since their cache room is what it could take."""
    body = _long_rollout(caller).request(40, model=MODEL, n=64)
    async with connect(caller.upstream_port) as connection:  # so that the upstream has tokenized it
        await connection.send("POST", "/v1/chat/completions", body)
    return partial(caller.chat, "choices", body)


def _noise(length: int, seed: int) -> str:
    return base64.b64encode(random.Random(seed).randbytes(length * 3 // 4)).decode()


async def _screenshots(caller: Caller) -> Act:
    urls = (f"data:image/png;base64,{_noise(1_000_000, seed)}" for seed in range(50))
    shown = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]} for url in urls]
    opening = msgspec.json.encode({"model": HEAVY_MODEL, "messages": shown}).removesuffix(b"]}")
    later = dict.fromkeys(map(str, range(8)), b"")

    async def take_turn(name: str) -> None:
        reply = await caller.chat(name, opening, later[name], b"]}")
        said = msgspec.json.decode(reply.body)["choices"][0]["message"]["content"]
        messages = [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on"}]
        later[name] += b"," + msgspec.json.encode(messages)[1:-1]

    for name in later:
        await take_turn(name)
    return lambda: asyncio.gather(*map(take_turn, later))


async def _top_logprobs(caller: Caller) -> Act:
    body = _greeting(HEAVY_MODEL, max_tokens=64_000, logprobs=True, top_logprobs=20)
    return partial(caller.chat, "logprobs", body)


async def _tree_layout(caller: Caller) -> Act:
    rollout = Rollout(caller.vocabulary, "linear", 100)
    for _ in range(2000):
        await caller.take_turn(rollout, model=HEAVY_MODEL)
    return partial(caller.call, "GET", f"{caller.session_path(rollout.session_id)}/samples?layout=tree")


async def _siblings(caller: Caller) -> Act:
    rollout = _long_rollout(caller)
    await caller.take_turn(rollout, model=HEAVY_MODEL, n=1024)
    return partial(caller.chat, rollout.session_id, rollout.request(40, model=HEAVY_MODEL))


async def _sick_worker(caller: Caller) -> Act:
    async def act() -> None:
        await fetch_json(caller.upstream_port, "POST", "/bench/fall_sick")
        caller.outcomes["sick"] += 1

    return act


class Kind(NamedTuple):
    prepare: Callable[[Caller], Awaitable[Act]]
    period_s: float  # an act begins at most this often, and never before the last one has ended
    act: str
    # Any other outcome means that the neighbour was not what it claims to be, or was refused though it is valid.
    outcomes: tuple[str, ...] = ("200",)


_REFUSED = ("400", "413")
_HELD = ("held", "closed")
_UNFINISHED = request_head("POST", "/v1/chat/completions", 100_000_000, "") + b'{"messages":['

# Those that can leave a worker in a bad state come last, so that no other neighbour is blamed for it.
KINDS = {
    "unread-stream": Kind(_unread_stream, 1, "a stream of 12k to 24k tokens that is never read", ("held",)),
    "million-messages": Kind(_million_messages, 0.5, "a gzip of a million messages", _REFUSED),
    "huge-stop": Kind(_huge_stop, 2, "a refused request with a stop of 30 MB", _REFUSED),
    "silent-sockets": Kind(partial(_without_key, b""), 0.1, "10 more silent sockets", _HELD),
    "unfinished-bodies": Kind(partial(_without_key, _UNFINISHED), 0.1, "10 more bodies with no key", _HELD),
    "many-choices": Kind(_many_choices, 2, "n=64 on 100k tokens"),
    "screenshots": Kind(_screenshots, 5, "a turn of eight rollouts with 50 screenshots of 1 MB"),
    "top-logprobs": Kind(_top_logprobs, 5, "a whole reply of 64k tokens with top_logprobs 20"),
    "tree-layout": Kind(_tree_layout, 1, "layout=tree on 2,000 linear turns"),
    "siblings": Kind(_siblings, 0.5, "a turn after 1,024 identical siblings of 100k tokens"),
    "odd-request": Kind(
        _odd_request, 0.5, 'a second turn with add_generation_prompt "false"', ("200", "400")
    ),
    "sick-worker": Kind(_sick_worker, 60, "one of two workers passes /health and answers 503", ("sick",)),
}
