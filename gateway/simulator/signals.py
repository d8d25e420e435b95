"""The simulated model's routed experts, and the tokens that it might have sampled instead."""

import math
from random import Random

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Candidate = tuple[int, float]  # a token and its logprob

MAX_RIVALS = 64
MISSING_LOGPROB = -9999.0  # vLLM's word for minus infinity
_EXPERTS = 256


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def routed_experts(
    weights: str, context: list[int], layers: int, per_token: int, start: int = 0
) -> NDArray[np.uint8]:
    """A row for each position from `start` on. It depends on the weights and the tokens up to that position."""
    placed = np.array(context, np.uint64) + (np.arange(len(context), dtype=np.uint64) << np.uint64(32))
    prefixes = np.cumsum(_mixed(placed))[start:] ^ np.uint64(xxh3_64_intdigest(weights.encode()))
    drawn = _mixed(prefixes[:, None] + np.arange(layers * per_token, dtype=np.uint64))
    band = _EXPERTS // per_token  # each place draws from a band of its own, so a token's experts differ
    within = (drawn % np.uint64(band)).astype(np.uint8).reshape(-1, layers, per_token)
    return within + np.array([place * band for place in range(per_token)], np.uint8)


def rivals_of(token: int, logprob: float, count: int) -> list[Candidate]:
    """Single bytes that share the probability which the token leaves, each with half as much as the one before."""
    others = [id_ for id_ in Random(logprob).sample(range(128), MAX_RIVALS + 1) if id_ != token]
    left = math.log(-math.expm1(logprob))
    return [
        (id_, float(np.float32(left - place * math.log(2))))
        for place, id_ in enumerate(others[: min(count, MAX_RIVALS)], 1)
    ]


def renormalised(candidates: list[Candidate], kept: int) -> list[Candidate]:
    """The logprobs among the first `kept` candidates."""
    total = math.log(sum(math.exp(logprob) for _, logprob in candidates[:kept]))
    return [
        (id_, min(float(np.float32(logprob - total)), 0.0) if at < kept else MISSING_LOGPROB)
        for at, (id_, logprob) in enumerate(candidates)
    ]


def likeliest(candidates: list[Candidate], count: int) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate[1])[:count]
