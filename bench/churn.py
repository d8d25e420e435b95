"""The soak's load: harnesses that write sessions, a trainer that audits and deletes them, and kills."""

import asyncio
import itertools
import random
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import psutil
import xxhash
from numpy.typing import ArrayLike

from bench.client import KEY_HEADERS, connect, request_head
from bench.errors import BenchError
from bench.rollout import Rollout
from bench.upstream.engine import Engine
from bench.vocabulary import Vocabulary

SESSIONS_PER_S = 5
PROMISE_S = 0.1  # a killed relay may take with it the turns that it answered this recently

_TURNS = 4
_TOKENS_PER_TURN = 5000
_REPLY_TOKENS = 200
_THINKING_S = 0.25
_RETRY_S = 0.1
_GIVE_UP_S = 30
_KILL_GAPS_S = (4, 12)  # the promise is for one death at a time, so each process has time to come back
_SLOW_READ_BYTES_PER_S = 100_000
_SLOW_READ_S = 60


@dataclass
class Told:
    """One turn as its harness saw it."""

    digest: int
    asked_at: float
    answered_at: float
    attempts: int


@dataclass
class Tally:
    answered: int = 0
    lost_within_promise: int = 0
    deleted_bytes: int = 0
    slowly_read_bytes: int = 0
    kills: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def digest_of(token_ids: ArrayLike, logprobs: ArrayLike) -> int:
    """Of a turn's prompt and completion ids, and its completion's logprobs."""
    return xxhash.xxh3_64_intdigest(
        np.asarray(token_ids, np.int32).tobytes() + np.asarray(logprobs, np.float64).tobytes()
    )


def _digest_of_answer(twin: Engine, request: bytes) -> int:
    """A harness is shown no ids. But the upstream's follow from the request, so its twin gives the same."""
    _, body = twin.answer("/v1/chat/completions", request, always_capture=True)
    assert isinstance(body, bytes)
    reply = msgspec.json.decode(body)
    [choice] = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return digest_of(reply["prompt_token_ids"] + choice["token_ids"], logprobs)


class Churn:
    def __init__(
        self,
        port: int,
        vocabulary: Vocabulary,
        stored_bytes: Callable[[str], int],
        stored_digests: Callable[[str], dict[str, int]],
    ) -> None:
        self.tally = Tally()
        self.live: deque[tuple[str, list[Told]]] = deque()
        self._port = port
        self._stored_bytes = stored_bytes
        self._stored_digests = stored_digests
        self._vocabulary = vocabulary
        self._relay_kills: list[float] = []

    async def write(self, seconds: float) -> None:
        started = time.monotonic()
        async with asyncio.TaskGroup() as sessions:
            for number in range(round(seconds * SESSIONS_PER_S)):
                await asyncio.sleep(started + number / SESSIONS_PER_S - time.monotonic())
                sessions.create_task(self._session(f"soak-{number}"))

    async def _session(self, session_id: str) -> None:
        rollout, told = Rollout(self._vocabulary, session_id, _TOKENS_PER_TURN), []
        twin = Engine(self._vocabulary)
        for _ in range(_TURNS):
            asked_at = time.monotonic()
            path = f"/sessions/{session_id}/v1/chat/completions"
            request = rollout.request(_REPLY_TOKENS)
            body, answered_at, attempts = await self._insist("POST", path, request)
            rollout.add_reply(body)
            told.append(Told(_digest_of_answer(twin, request), asked_at, answered_at, attempts))
            await asyncio.sleep(answered_at + _THINKING_S - time.monotonic())
            rollout.add_random_tool_output(_TOKENS_PER_TURN)
        self.live.append((session_id, told))

    async def _insist(self, method: str, path: str, body: bytes = b"") -> tuple[bytes, float, int]:
        """Tries again after a kill, as an SDK would. Gives the reply, when it ended and the attempts made."""
        deadline, attempts = time.monotonic() + _GIVE_UP_S, 0
        while True:
            attempts += 1
            try:
                async with asyncio.timeout(_GIVE_UP_S), connect(self._port) as connection:
                    reply = await connection.send(method, path, body)
                return reply.body, reply.arrived_at[-1], attempts
            except (BenchError, OSError) as error:
                if time.monotonic() > deadline:
                    raise BenchError(f"{method} {path} failed for {_GIVE_UP_S} s: {error!r}") from None
            await asyncio.sleep(_RETRY_S)

    async def _get(self, path: str) -> Any:
        return msgspec.json.decode((await self._insist("GET", path))[0])

    async def keep_live(self, sessions: int, writing: "asyncio.Task[None]") -> None:
        batch = max(1, sessions // 10)
        while not writing.done():
            if len(self.live) >= sessions + batch:
                await self.retire(batch)
            await asyncio.sleep(0.05)

    async def retire(self, count: int) -> None:
        """Audits the oldest sessions, then deletes them in one call."""
        chosen = [self.live.popleft() for _ in range(count)]
        for session_id, told in chosen:
            await self._audit(session_id, told)
            self.tally.deleted_bytes += self._stored_bytes(session_id)
        body = msgspec.json.encode({"session_ids": [session_id for session_id, _ in chosen]})
        await self._insist("POST", "/sessions/batch_delete", body)

    async def _audit(self, session_id: str, told: list[Told]) -> None:
        nodes = (await self._get(f"/sessions/{session_id}/tree"))["nodes"]
        digests = self._stored_digests(session_id)
        kept = Counter(digests[node["trace_id"]] for node in nodes if node["trainable"])
        if kept.keys() - {turn.digest for turn in told}:
            self.tally.faults.append(f"{session_id} holds ids or logprobs that the upstream never gave")
        for number, turn in enumerate(told, 1):
            self.tally.answered += 1
            copies, name = kept[turn.digest], f"turn {number} of {session_id}"
            if copies > turn.attempts:
                self.tally.faults.append(f"{name} was asked {turn.attempts} times and is kept {copies} times")
            elif copies:
                continue
            elif not any(turn.asked_at <= at <= turn.answered_at + PROMISE_S for at in self._relay_kills):
                self.tally.faults.append(f"{name} is lost")
            elif not (await self._get(f"/sessions/{session_id}"))["may_lack_turns"]:
                self.tally.faults.append(f"{name} died with the relay, and its session does not say so")
            else:
                self.tally.lost_within_promise += 1

    async def kill(self, children: Callable[[], dict[str, psutil.Process]], seconds: float) -> None:
        """Shuffles the three processes anew each round, so that none is spared by chance."""
        rng, end = random.Random(), time.monotonic() + seconds
        rounds = (rng.sample(["relay", "recorder", "api"], 3) for _ in itertools.count())
        for name in itertools.chain.from_iterable(rounds):
            gap_s = rng.uniform(*_KILL_GAPS_S)
            if time.monotonic() + gap_s > end:
                return
            await asyncio.sleep(gap_s)
            if (victim := children().get(name)) is None:
                raise BenchError(f"the {name} process is not running")
            if name == "relay":
                self._relay_kills.append(time.monotonic())
            victim.kill()
            self.tally.kills[name] += 1

    async def read_slowly(self) -> None:
        """Asks for every live trace and sips the answer, which would pin the WAL under a long snapshot."""
        while True:
            await asyncio.sleep(0.5)
            body = msgspec.json.encode({"session_ids": [session_id for session_id, _ in reversed(self.live)]})
            head = request_head("POST", "/traces/query", len(body), f"{KEY_HEADERS}connection: close\r\n")
            with suppress(OSError):  # a kill, or the time is up
                reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
                with closing(writer):
                    writer.write(head + body)
                    async with asyncio.timeout(_SLOW_READ_S):
                        while piece := await reader.read(16_384):
                            self.tally.slowly_read_bytes += len(piece)
                            await asyncio.sleep(len(piece) / _SLOW_READ_BYTES_PER_S)
