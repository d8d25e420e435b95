"""A worker as a cost model: continuous batching, chunked prefill, and an LRU prefix cache."""

import asyncio
import contextlib
import math
import time
from collections import deque
from dataclasses import dataclass, field

from bench.scheduling.workload import Rollout, Turn
from gateway.simulator.cache import PrefixCache

# Worked out, not measured, for an 8B model (144 KB of KV a token) on an 80 GB GPU at 2.5 TB/s and 400 TFLOP/s.
KV_TOKENS = 400_000
STEP_S = 7e-3  # reading the weights
READ_S_PER_TOKEN = 58e-9  # reading a decoding request's context, at every step
PREFILL_S_PER_TOKEN = 40e-6
ATTENTION_S_PER_PAIR = 1.5e-9
CHUNK_TOKENS = 8192
SYNC_S = 2.0  # loading new weights
BLOCK_TOKENS = 512  # far coarser than vLLM's, to keep the simulation quick


@dataclass(eq=False)
class _Request:
    turn: Turn
    blocks: list[int]
    computed: int = 0  # tokens of prompt and reply
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Gpu:
    def __init__(self, *, continues: bool = False) -> None:
        self._continues = continues  # a cut turn keeps its tokens
        self._must_sync = False
        self.waiting: deque[_Request] = deque()
        self.running: list[_Request] = []
        self.prompt_tokens = self.cached_tokens = self.sampled_tokens = 0
        self._cache = PrefixCache(BLOCK_TOKENS, KV_TOKENS // BLOCK_TOKENS)
        self._arrival = asyncio.Event()

    async def generate(self, rollout: Rollout, turn: Turn) -> None:
        shared = rollout.turns[0].prompt_tokens // BLOCK_TOKENS
        total = (turn.prompt_tokens + turn.reply_tokens) // BLOCK_TOKENS
        groups, own = ~rollout.group << 16, rollout.number << 16
        request = _Request(turn, [*range(groups, groups + shared), *range(own + shared, own + total)])
        self.waiting.append(request)
        self._arrival.set()
        await request.done.wait()

    def sync(self) -> None:
        """After the current step, cuts every turn and loads weights, for which the cache is of no use."""
        self._must_sync = True
        self._arrival.set()

    async def run(self) -> None:
        while True:
            while self._must_sync:
                self._must_sync = False
                self._cut()
                await asyncio.sleep(SYNC_S)
            self._arrival.clear()
            prefills = self._schedule()
            if not self.running:
                await self._arrival.wait()
                continue
            decoding = [each for each in self.running if each.computed >= each.turn.prompt_tokens]
            step_s = STEP_S + READ_S_PER_TOKEN * sum(each.computed for each in decoding)
            if prefills:
                for request, tokens in prefills:
                    before = request.computed + tokens / 2
                    step_s += tokens * (PREFILL_S_PER_TOKEN + ATTENTION_S_PER_PAIR * before)
                    request.computed += tokens
                await asyncio.sleep(step_s)
                steps = 1
            else:
                steps = await self._decode(step_s, min(map(_tokens_left, decoding)))
            self.sampled_tokens += steps * len(decoding)
            for request in decoding:
                request.computed += steps
                if not _tokens_left(request):
                    self.running.remove(request)
                    self._cache.unpin(request.blocks)
                    request.done.set()

    def _cut(self) -> None:
        while self.running:
            request = self.running.pop()
            prompt, reply, environment_s = request.turn
            kept = max(0, request.computed - prompt) if self._continues else 0
            request.turn = Turn(prompt + kept, reply - kept, environment_s)
            self._cache.unpin(request.blocks)
            self.waiting.appendleft(request)
        self._cache.clear()

    def _schedule(self) -> list[tuple[_Request, int]]:
        """First come, first served. A reply's room is reserved at once, so nothing is ever preempted."""
        prefills, budget = [], CHUNK_TOKENS
        unfinished = [each for each in self.running if each.computed < each.turn.prompt_tokens]
        while budget and (request := unfinished.pop() if unfinished else self._start_next()):
            tokens = min(budget, request.turn.prompt_tokens - request.computed)
            prefills.append((request, tokens))
            budget -= tokens
        return prefills

    def _start_next(self) -> _Request | None:
        if not self.waiting or not self._cache.has_room_for(self.waiting[0].blocks):
            return None
        request = self.waiting.popleft()
        reusable = request.blocks[: (request.turn.prompt_tokens - 1) // BLOCK_TOKENS]
        request.computed = len(self._cache.hits(reusable)) * BLOCK_TOKENS
        self._cache.pin(request.blocks, "")
        self.running.append(request)
        self.prompt_tokens += request.turn.prompt_tokens
        self.cached_tokens += request.computed
        return request

    async def _decode(self, step_s: float, most: int) -> int:
        """Takes steps until a reply ends or a request arrives, and returns how many."""
        began = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(step_s * most):
                await self._arrival.wait()
        steps = min(most, math.ceil((time.monotonic() - began) / step_s))
        await asyncio.sleep(began + steps * step_s - time.monotonic())
        return steps


def _tokens_left(request: _Request) -> int:
    return request.turn.prompt_tokens + request.turn.reply_tokens - request.computed
