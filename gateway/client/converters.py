"""Samples as other trainers take them, in plain lists. What a format cannot hold is refused, not dropped."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gateway.client.sample import Sample

__all__ = ["to_slime", "to_tinker", "to_trl", "to_verl"]


def to_verl(sample: Sample) -> dict[str, Any]:
    """Fields of verl's `AgentLoopOutput`."""
    start = _response_start(sample, "verl")
    return {
        "prompt_ids": sample.token_ids[:start].tolist(),
        "response_ids": sample.token_ids[start:].tolist(),
        "response_mask": sample.loss_mask[start:].tolist(),
        "response_logprobs": sample.logprobs[start:].tolist(),
    }


def to_slime(sample: Sample) -> dict[str, Any]:
    """Fields of slime's `Sample`. The mask and the logprobs cover the response alone."""
    start = _response_start(sample, "slime")
    return {
        "tokens": sample.token_ids.tolist(),
        "response_length": len(sample.token_ids) - start,
        "loss_mask": sample.loss_mask[start:].tolist(),
        "rollout_log_probs": sample.logprobs[start:].tolist(),
    }


def to_trl(samples: Iterable[Sample]) -> dict[str, Any]:
    """What the `rollout_func` of TRL's `GRPOTrainer` returns: in each list, a row for each sample."""
    rows = [(sample, _response_start(sample, "TRL")) for sample in samples]
    return {
        "prompt_ids": [sample.token_ids[:start].tolist() for sample, start in rows],
        "completion_ids": [sample.token_ids[start:].tolist() for sample, start in rows],
        "logprobs": [sample.logprobs[start:].tolist() for sample, start in rows],
        "env_mask": [sample.loss_mask[start:].tolist() for sample, start in rows],
    }


def to_tinker(sample: Sample, advantage: ArrayLike) -> dict[str, Any]:
    """The parts of a Tinker `Datum`, shifted so that input i predicts target i.

    `advantage` is one number, or one for each token. It is multiplied by `loss_weights`, which also masks it.
    """
    _check_linear(sample, "Tinker")
    values = np.asarray(advantage, np.float64)
    if values.shape not in ((), sample.token_ids.shape):
        raise ValueError(
            f"advantage must be one number or {len(sample.token_ids)}, not of shape {values.shape}."
        )
    advantages = np.where(sample.loss_mask, values, 0.0) * sample.loss_weights
    if not np.isfinite(advantages).all():
        raise ValueError(f"The advantage of sample {sample.sample_id} is not finite.")
    return {
        "model_input": sample.token_ids[:-1].tolist(),
        "loss_fn_inputs": {
            "target_tokens": sample.token_ids[1:].tolist(),
            "logprobs": sample.logprobs[1:].tolist(),
            "advantages": advantages[1:].tolist(),
        },
    }


def _response_start(sample: Sample, trainer: str) -> int:
    _check_linear(sample, trainer)
    if not np.array_equal(sample.loss_weights, sample.loss_mask):
        raise ValueError(f"{trainer}'s format has no place for loss weights; ask for weights='uniform'.")
    return int(sample.loss_mask.argmax())


def _check_linear(sample: Sample, trainer: str) -> None:
    if sample.segments is not None:
        raise ValueError(f"{trainer}'s format cannot hold a tree; ask for layout='packed' or 'turns'.")
    if not sample.loss_mask.any() or sample.loss_mask[0]:
        raise ValueError(
            f"{trainer} needs a prompt and then a trained token, unlike sample {sample.sample_id}."
        )
