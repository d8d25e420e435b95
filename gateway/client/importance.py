"""Correcting for the gap between the policy that sampled and the one that is trained."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gateway.client.sample import Sample, checked_logprobs


def importance_weights(
    samples: Sequence[Sample],
    logprobs: Sequence[ArrayLike],
    *,
    rollout_clip: tuple[float, float] = (0.8, 1.25),
    token_cap: float = 2.0,
) -> list[NDArray[np.float64]]:
    """For each token, the trainer's probability over the sampler's; 0 where masked.

    A rollout's ratios, in all of its samples, are scaled together until their geometric mean lies within
    `rollout_clip`. Each is then capped at `token_cap`.
    """
    low, high = rollout_clip
    if not (0 <= low <= 1 <= high and token_cap > 0):
        raise ValueError("rollout_clip needs 0 <= low <= 1 <= high, and token_cap must be positive.")
    gaps = [
        np.where(sample.loss_mask, values - sample.logprobs, 0.0)
        for sample, values in zip(samples, checked_logprobs(samples, logprobs), strict=True)
    ]
    totals: dict[str, float] = defaultdict(float)
    tokens: dict[str, int] = defaultdict(int)
    for sample, gap in zip(samples, gaps, strict=True):
        totals[sample.session_id] += float(gap.sum())
        tokens[sample.session_id] += int(sample.loss_mask.sum())
    weights = []
    for sample, gap in zip(samples, gaps, strict=True):
        mean = totals[sample.session_id] / max(tokens[sample.session_id], 1)
        clipped = min(max(mean, math.log(low) if low else -math.inf), math.log(high))
        with np.errstate(over="ignore"):  # the cap takes care of it
            ratios = np.minimum(np.exp(gap - mean + clipped), token_cap)
        weights.append(np.where(sample.loss_mask, ratios, 0.0))
    return weights
