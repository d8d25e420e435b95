"""Rollouts of a coding agent. Every size and time is log-normal, so a few are many times the usual."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

GROUP_SIZE = 8
REPLY_TOKENS = 150
MAX_CONTEXT_TOKENS = 65_536


class Turn(NamedTuple):
    prompt_tokens: int
    reply_tokens: int
    environment_s: float  # after the reply


class Rollout(NamedTuple):
    number: int
    group: int
    turns: list[Turn]  # the first one's prompt is the same throughout the group


def rollouts(seed: int, reply_tokens: int = REPLY_TOKENS) -> Iterator[Rollout]:
    rng = random.Random(seed)

    def about(median: float, sigma: float) -> float:
        return rng.lognormvariate(math.log(median), sigma)

    for group in itertools.count():
        task_tokens, usual_turns = math.ceil(about(4000, 0.3)), about(20, 0.5)
        for member in range(GROUP_SIZE):
            turns, context = [], task_tokens
            for _ in range(math.ceil(about(usual_turns, 0.5))):
                reply = math.ceil(about(reply_tokens, 0.8))
                if context + reply > MAX_CONTEXT_TOKENS:
                    break
                turns.append(Turn(context, reply, about(2.0, 1.0)))
                context += reply + math.ceil(about(500, 1.0))
            yield Rollout(group * GROUP_SIZE + member, group, turns)


def batch(seed: int, tokens: float) -> tuple[list[Rollout], int]:
    """Whole groups that start together. If they kept in step, their contexts would peak at `tokens`."""
    chosen: list[Rollout] = []
    by_turn: dict[int, int] = {}
    for rollout in rollouts(seed):
        if len(chosen) % GROUP_SIZE == 0 and max(by_turn.values(), default=0) >= tokens:
            break
        chosen.append(rollout)
        for at, turn in enumerate(rollout.turns):
            by_turn[at] = by_turn.get(at, 0) + turn.prompt_tokens
    return chosen, len(chosen)


def steady(seed: int, tokens: float, reply_tokens: int = REPLY_TOKENS) -> tuple[list[Rollout], int]:
    """As many at once as hold `tokens` on average. Each that ends is replaced, until four times as many have run."""
    sizes = [
        turn.prompt_tokens
        for rollout in itertools.islice(rollouts(seed, reply_tokens), 1000)
        for turn in rollout.turns
    ]
    at_once = round(tokens * len(sizes) / sum(sizes))
    return list(itertools.islice(rollouts(seed, reply_tokens), 4 * at_once)), at_once
