"""The worker's state, and the life of a generation: queue, prefill, decode, finish."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.simulator.cache import PrefixCache
from gateway.simulator.images import IMAGE_TOKENS, with_pixels
from gateway.simulator.options import Options
from gateway.simulator.policy import Scorer, Step
from gateway.simulator.protocol import GenerationRequest, Json, Script
from gateway.simulator.signals import renormalised, rivals_of
from gateway.simulator.tokenizer import Tokenizer

_COUNTERS = ("requests", "cancelled", "prompt_tokens", "cached_tokens", "stale_hits", "health_calls")
_FIXED_OPTIONS = frozenset(
    {"port", "engine", "chat_template", "bos_token", "eos_token", "stop_tokens", "special_tokens"}
    | {"block_size", "kv_blocks", "keep_alive_s", "vision"}
)


@dataclass
class SimulatedChoice:
    index: int
    prompt: list[int]
    plan: list[Step]
    steps: list[Step] = field(default_factory=list)
    weight_versions: list[Json] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return [step.token for step in self.steps if step.token is not None]

    @property
    def context(self) -> list[int]:
        """All that the model has been fed."""
        return with_pixels(self.prompt) + self.token_ids[:-1]

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def finish_reason(self) -> str | None:
        return self.steps[-1].finish_reason if self.steps else None


@dataclass(eq=False)
class Generation:
    call: GenerationRequest
    script: Script
    prompts: list[list[int]]
    choices: list[SimulatedChoice]
    weights: str
    weight_version: str
    rank: int
    named_model: str | None  # as the request had it
    cached_tokens: int = 0
    stale: bool = False  # whether it hit cache entries of other weights
    created_cache_tokens: int = 0
    aborted: bool = False
    pinned: list[list[int]] = field(default_factory=list)
    cache_resets: int = 0  # how many there had been at its prefill


class SimulatedEngine:
    def __init__(self, options: Options) -> None:
        self.options = self._first_options = options
        self.tokenizer = Tokenizer(
            (*options.special_tokens, *options.stop_tokens, options.bos_token, options.eos_token)
            + (IMAGE_TOKENS if options.vision else ())
        )
        self.cache = PrefixCache(options.block_size, options.kv_blocks)
        self.counts: Counter[str] = Counter()
        self.scripts: list[Script] = []
        self.running: set[Generation] = set()
        self.waiting: dict[Generation, None] = {}  # oldest first
        self.pause_mode: str | None = None
        self._held: Counter[str] = Counter()
        self._released: set[str] = set()
        self._cache_resets = 0
        self._prefilling = False
        self._watchers: dict[asyncio.Future[None], Callable[[], bool]] = {}

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            future = asyncio.get_running_loop().create_future()
            self._watchers[future] = condition
            try:
                await future
            finally:
                del self._watchers[future]

    def notify(self) -> None:
        for future, condition in self._watchers.items():
            if not future.done() and condition():
                future.set_result(None)

    def state(self) -> Json:
        return {
            "running": len(self.running),
            "waiting": len(self.waiting),
            "held": dict(+self._held),
            "paused": self.pause_mode is not None,
            "healthy": self.options.healthy,
            "weights": self.options.weights,
            "weight_version": self.options.weight_version,
            "kv_usage": self.cache.usage,
            "scripts": len(self.scripts),
        } | {name: self.counts[name] for name in _COUNTERS}

    def configure(self, **changes: Any) -> None:
        if fixed := _FIXED_OPTIONS & changes.keys():
            raise ValueError(f"{', '.join(sorted(fixed))} cannot change while the simulator runs")
        self.options = replace(self.options, **changes)

    def reset(self) -> None:
        self.options = self._first_options
        self.abort_all()
        self._released.clear()
        self.scripts.clear()
        self.counts.clear()
        self.clear_cache()
        self.resume()

    def queue_script(self, script: Script) -> None:
        self.scripts.append(script)
        if script.hold is not None:
            self._released.discard(script.hold)

    def take_script(self, call: GenerationRequest, prompts: list[list[int]]) -> Script:
        if call.sim is not None:
            return call.sim
        if self.scripts and call.token_limit != 1:
            text = "\n".join(map(self.tokenizer.decode, prompts))
            for at, script in enumerate(self.scripts):
                if script.match in text:
                    script.times -= 1
                    return script if script.times else self.scripts.pop(at)
        return Script()

    def release(self, name: str | None) -> None:
        self._released.update(+self._held if name is None else [name])
        self.notify()

    async def wait_for(
        self,
        hold: str | None = None,
        count: int = 1,
        running: int | None = None,
        waiting: int | None = None,
        requests: int = 0,
        timeout_s: float = 10,
    ) -> None:
        def reached() -> bool:
            return (
                (hold is None or self._held[hold] >= count)
                and running in (None, len(self.running))
                and waiting in (None, len(self.waiting))
                and self.counts["requests"] >= requests
            )

        try:
            await asyncio.wait_for(self.until(reached), timeout_s)
        except TimeoutError:
            raise TimeoutError(f"after {timeout_s} s the simulator is still at {self.state()}") from None

    async def pause(self, mode: str, clear_cache: bool) -> None:
        self.pause_mode = mode
        if mode == "abort":
            self.abort_all()
        self.notify()
        await self.until(lambda: not self.running or self.pause_mode in (None, "keep"))
        if clear_cache:
            self.clear_cache()

    def resume(self) -> None:
        self.pause_mode = None
        self.notify()

    def clear_cache(self) -> None:
        self.cache.clear()
        self._cache_resets += 1

    def abort_all(self) -> None:
        for generation in (*self.running, *self.waiting):
            generation.aborted = True

    async def generate(self, generation: Generation) -> AsyncGenerator[SimulatedChoice, None]:
        """Takes one step of each unfinished choice in turn. Closing it frees the generation's place."""
        script = generation.script
        scorers = [Scorer(with_pixels(choice.prompt)) for choice in generation.choices]
        length = max(len(choice.plan) for choice in generation.choices)
        delay_s = self.options.token_delay_s if script.token_delay_s is None else script.token_delay_s
        try:
            await self._prefill(generation)
            for position in range(length):
                if script.hold is not None and position == min(script.hold_at or 0, length - 1):
                    await self._hold(generation, script.hold)
                if delay_s or position % 64 == 63:  # without a delay, still let other requests run
                    await asyncio.sleep(delay_s)
                if self.pause_mode == "keep":
                    await self.until(lambda: self.pause_mode != "keep" or generation.aborted)
                if script.fault == "abort" and position == min(script.after, length - 1):
                    generation.aborted = True
                aborted = generation.aborted
                for choice, scorer in zip(generation.choices, scorers, strict=True):
                    if not choice.finish_reason:
                        step = (
                            Step(None, finish_reason="abort")
                            if aborted
                            else self._sample(generation, choice, scorer)
                        )
                        choice.steps.append(step)
                        yield choice
                if aborted:
                    break
        finally:
            self._finish(generation)

    async def _prefill(self, generation: Generation) -> None:
        prompts = [
            self.cache.blocks(with_pixels(ids), self._cache_key(generation)) for ids in generation.prompts
        ]

        def its_turn() -> bool:
            return (
                next(iter(self.waiting)) is generation
                and not (self.pause_mode or self._prefilling)
                and self.cache.has_room_for(block for blocks in prompts for block in blocks)
            )

        self.waiting[generation] = None
        self.notify()
        await self.until(lambda: generation.aborted or its_turn())
        if generation.aborted:
            return
        del self.waiting[generation]
        self.running.add(generation)
        generation.weights = self.options.weights_of(generation.call.model)
        generation.weight_version = self.options.weight_version
        generation.cache_resets = self._cache_resets
        for ids, blocks in zip(generation.prompts, prompts, strict=True):
            self._claim_blocks(generation, len(ids), blocks)
        uncached = sum(map(len, generation.prompts)) - generation.cached_tokens
        self._prefilling = True
        try:
            if self.options.prefill_s_per_token:
                self.notify()
                await asyncio.sleep(uncached * self.options.prefill_s_per_token)
        finally:
            self._prefilling = False
            self.notify()

    def _cache_key(self, generation: Generation) -> str:
        """As in vLLM, an adapter's entries go by its name and path, and not by what its files hold."""
        call = generation.call
        path = self.options.adapter_path(call.model)
        return repr((call.cache_salt, path and (call.model, path)))

    def _claim_blocks(self, generation: Generation, length: int, blocks: list[int]) -> None:
        size = self.cache.block_size
        # The last token is always computed, and so is a prompt whose logprobs are asked for.
        reusable = (length - 1) // size if generation.call.prompt_logprobs is None else 0
        hits = self.cache.hits(blocks[:reusable])
        generation.cached_tokens += len(hits) * size
        generation.created_cache_tokens += (len(blocks) - len(hits)) * size
        stale = any(weights != generation.weights for weights in hits)
        generation.stale |= stale
        self.counts.update(prompt_tokens=length, cached_tokens=len(hits) * size, stale_hits=int(stale))
        self.cache.pin(blocks, generation.weights)
        generation.pinned.append(blocks)

    async def _hold(self, generation: Generation, name: str) -> None:
        if name in self._released:
            return
        self._held[name] += 1
        self.notify()
        try:
            await self.until(lambda: name in self._released or generation.aborted)
        finally:
            self._held[name] -= 1

    def _sample(self, generation: Generation, choice: SimulatedChoice, scorer: Scorer) -> Step:
        position, version = len(choice.steps), self.options.weight_version
        step = choice.plan[position]
        assert step.token is not None
        self.counts["sampled_tokens"] += 1
        step.logprob = scorer.score(step.token, self.options.weights_of(generation.call.model))
        if generation.stale and self.options.stale_cache_spoils:
            step.logprob -= 1
        self._add_candidates(generation.call, step, step.token)
        if not choice.weight_versions or choice.weight_versions[-1]["version"] != version:
            choice.weight_versions.append({"version": version, "start": position})
        choice.weight_versions[-1]["end"] = position + 1
        return step

    def _add_candidates(self, call: GenerationRequest, step: Step, token: int) -> None:
        is_sglang = self.options.is_sglang
        has_mask = call.return_sampling_mask if is_sglang else self.options.sampling_masks
        kept = (call.top_k or 0) if has_mask else 0
        if count := max(kept, call.top_count, 0):
            step.candidates = [(token, step.logprob), *rivals_of(token, step.logprob, count)]
        if kept > 0:
            processed = renormalised(step.candidates, kept)
            step.mask = processed[:kept]
            if not is_sglang:
                step.candidates, step.logprob = processed, processed[0][1]

    def _finish(self, generation: Generation) -> None:
        if generation.pinned and generation.cache_resets == self._cache_resets:
            for choice in generation.choices:
                blocks = self.cache.blocks(choice.context, self._cache_key(generation))
                sampled = blocks[len(choice.prompt) // self.cache.block_size :]
                self.cache.pin(sampled, generation.weights)
                self.cache.unpin(sampled)
        for blocks in generation.pinned:
            self.cache.unpin(blocks)
        self.waiting.pop(generation, None)
        self.running.discard(generation)
        self.notify()
