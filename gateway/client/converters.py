"""Samples as other trainers take them. What a format cannot hold is refused, not dropped.

Everything comes as plain lists, except the routed experts: they are so many that they stay an array.
"""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gateway.client.errors import PaneWarning
from gateway.client.results import Rollout
from gateway.client.sample import Sample, Samples

__all__ = ["to_slime", "to_tinker", "to_trl", "to_verl"]

_MASK_FIELDS = ("sampling_mask_ids", "sampling_mask_offsets")
_TOP_FIELDS = ("top_token_ids", "top_logprobs")


def to_verl(sample: Sample, images: Sequence[Any] = ()) -> dict[str, Any]:
    """Fields of verl's `AgentLoopOutput`. `images` has one decoded image for each of `sample.media`."""
    start = _response_start(sample, "verl", takes_images=True)
    if len(images) != len(sample.media):
        raise ValueError(
            f"Sample {sample.sample_id} has {len(sample.media)} images, but {len(images)} were given. "
            "Decode what client.media(sample) returns, and pass that as `images`."
        )
    fields: dict[str, Any] = {
        "prompt_ids": sample.token_ids[:start].tolist(),
        "response_ids": sample.token_ids[start:].tolist(),
        "response_mask": sample.loss_mask[start:].tolist(),
        "response_logprobs": sample.logprobs[start:].tolist(),
        "metrics": {},
    }
    if sample.media:
        fields["multi_modal_data"] = {"images": list(images)}
    if sample.routed_experts is not None:
        fields["routed_experts"] = sample.routed_experts
    if extra := _recorded(sample, *_MASK_FIELDS, *_TOP_FIELDS):
        fields["extra_fields"] = {name: getattr(sample, name).tolist() for name in extra}
    return fields


def to_slime(sample: Sample) -> dict[str, Any]:
    """Fields of slime's `Sample`. All but the tokens and the experts cover the response alone.

    Only a slime with score centering has the fields for top logprobs.
    """
    start = _response_start(sample, "slime")
    fields: dict[str, Any] = {
        "tokens": sample.token_ids.tolist(),
        "response_length": len(sample.token_ids) - start,
        "loss_mask": sample.loss_mask[start:].tolist(),
        "rollout_log_probs": sample.logprobs[start:].tolist(),
        # slime counts samples with the same `rollout_id` as one rollout, and wants a number for it.
        "rollout_id": int.from_bytes(hashlib.sha256(sample.session_id.encode()).digest()[:7]),
    }
    if sample.routed_experts is not None:
        fields["rollout_routed_experts"] = sample.routed_experts
    if sample.sampling_mask_ids is not None and sample.sampling_mask_offsets is not None:
        trained_so_far = sample.loss_mask[start - 1 :].cumsum(dtype=np.int64)
        fields["rollout_top_p_token_ids"] = sample.sampling_mask_ids.tolist()
        fields["rollout_top_p_token_offsets"] = sample.sampling_mask_offsets[trained_so_far].tolist()
    if sample.top_token_ids is not None and sample.top_logprobs is not None:
        # The format has a row for each masked token too. An even distribution keeps a loss finite there.
        count = sample.top_token_ids.shape[1]
        ids, logprobs = sample.top_token_ids.tolist(), sample.top_logprobs.tolist()
        fields["rollout_topk_token_ids"] = _spread(sample, start, ids, list(range(count)))
        fields["rollout_topk_log_probs"] = _spread(sample, start, logprobs, [-math.log(count)] * count)
    return fields


def to_trl(
    samples: Iterable[Sample], session_ids: Iterable[str | Rollout] | None = None, *, pad_token_id: int = 0
) -> dict[str, Any]:
    """What the `rollout_func` of TRL's `GRPOTrainer` returns, which must have exactly one row for each rollout.

    Given `session_ids`, there is one row for each id, and also the columns `session_id`, `reward` and `dropped_tokens`.
    A rollout with no sample gets a masked row. Of several samples, the main agent's with the most trained tokens is
    kept.

    Without `session_ids` there is one row for each sample, and a warning if that is not one for each rollout.
    """
    known = samples if isinstance(samples, Samples) else Samples(samples)
    by_session: dict[str, list[Sample]] = {}
    for sample in known:
        by_session.setdefault(sample.session_id, []).append(sample)
    if session_ids is None:
        if known.empty_sessions or len(by_session) < len(known):
            rollouts = len(by_session) + len(known.empty_sessions)
            _warn(
                f"These {len(known)} rows are not one for each of the {rollouts} rollouts, so TRL would give them "
                "the wrong rewards and groups. Pass session_ids to to_trl."
            )
        return _trl_rows(known)
    chosen = [session_ids] if isinstance(session_ids, str | Rollout) else list(session_ids)
    names = [each if isinstance(each, str) else each.session_id for each in chosen]
    rewards = {each.session_id: each.reward for each in chosen if isinstance(each, Rollout)}
    rewards |= known.rewards | {sample.session_id: sample.reward for sample in known}
    is_repeated = len(set(names)) < len(names)
    unnamed = by_session.keys() - names
    unfetched = known.rewards and names - known.rewards.keys()
    if is_repeated or unnamed or unfetched:
        raise ValueError("session_ids must name each session whose samples were fetched once, and no other.")
    kept = {
        name: max(own, key=lambda each: (each.label == "main", _trained(each)))
        for name, own in by_session.items()
    }
    dropped = [
        sum(map(_trained, by_session[name])) - _trained(kept[name]) if name in kept else 0 for name in names
    ]
    if any(dropped):
        _warn(
            f"TRL takes one sample for each rollout, so {sum(dropped)} of {sum(map(_trained, known))} sampled tokens "
            f"are dropped, in {sum(map(bool, dropped))} of {len(names)} rollouts."
        )
    masked = {
        "prompt_ids": [pad_token_id],
        "completion_ids": [pad_token_id],
        "logprobs": [0.0],
        "env_mask": [0],
    }
    places = {name: place for place, name in enumerate(kept)}
    fields = {
        key: [rows[places[name]] if name in kept else copy.copy(masked.get(key)) for name in names]
        for key, rows in _trl_rows(kept.values()).items()
    }
    return fields | {
        "session_id": names,
        "reward": [rewards.get(name) for name in names],
        "dropped_tokens": dropped,
    }


def _trained(sample: Sample) -> int:
    return int(sample.loss_mask.sum())


def _warn(message: str) -> None:
    warnings.warn(message, PaneWarning, stacklevel=3)


def _trl_rows(samples: Iterable[Sample]) -> dict[str, Any]:
    rows = [(sample, _response_start(sample, "TRL")) for sample in samples]
    for sample, _ in rows:
        _refuse_signals(sample, "TRL", "routed_experts")
    fields: dict[str, Any] = {
        "prompt_ids": [sample.token_ids[:start].tolist() for sample, start in rows],
        "completion_ids": [sample.token_ids[start:].tolist() for sample, start in rows],
        "logprobs": [sample.logprobs[start:].tolist() for sample, start in rows],
        "env_mask": [sample.loss_mask[start:].tolist() for sample, start in rows],
    }
    for name, signal_of in (("output_sampling_mask", _masks), ("output_sampler_logprobs", _candidates)):
        if any(column := [signal_of(sample, start) for sample, start in rows]):
            fields[name] = column
    return fields


def to_tinker(sample: Sample, advantage: ArrayLike) -> dict[str, Any]:
    """The parts of a Tinker `Datum`, shifted so that input i predicts target i.

    `advantage` is one number, or one for each token. It is multiplied by `loss_weights`, which also masks it.
    """
    _check_linear(sample, "Tinker")
    _check_media(sample, "Tinker", takes_images=False)
    _refuse_signals(sample, "Tinker", "routed_experts", *_MASK_FIELDS, *_TOP_FIELDS)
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


def _masks(sample: Sample, start: int) -> list[list[int]] | None:
    if sample.sampling_mask_ids is None or sample.sampling_mask_offsets is None:
        return None
    masks = np.split(sample.sampling_mask_ids, sample.sampling_mask_offsets[1:-1])
    return _spread(sample, start, [mask.tolist() for mask in masks], [])


def _candidates(sample: Sample, start: int) -> list[dict[int, float]] | None:
    if sample.top_token_ids is None or sample.top_logprobs is None:
        return None
    rows = zip(sample.top_token_ids.tolist(), sample.top_logprobs.tolist(), strict=True)
    return _spread(sample, start, [dict(zip(*row, strict=True)) for row in rows], {})


def _spread(sample: Sample, start: int, rows: list[Any], masked: list[Any] | dict[int, float]) -> list[Any]:
    """From a row for each trained token to a row for each token of the response."""
    remaining = iter(rows)
    return [next(remaining) if trained else masked.copy() for trained in sample.loss_mask[start:].tolist()]


def _recorded(sample: Sample, *names: str) -> list[str]:
    return [name for name in names if getattr(sample, name) is not None]


def _refuse_signals(sample: Sample, trainer: str, *names: str) -> None:
    if found := _recorded(sample, *names):
        raise ValueError(
            f"{trainer}'s format has no place for {', '.join(found)}. "
            "To train without them, do not record them, or set those fields of the sample to None."
        )


def _check_media(sample: Sample, trainer: str, *, takes_images: bool) -> None:
    for media in sample.media:
        if not (takes_images and media["mime"].startswith("image/")):
            raise ValueError(
                f"Sample {sample.sample_id} holds {media['mime']}, which cannot be passed to {trainer}. "
                "Its tokens alone would train on another prompt than the model saw."
            )


def _response_start(sample: Sample, trainer: str, *, takes_images: bool = False) -> int:
    _check_linear(sample, trainer)
    _check_media(sample, trainer, takes_images=takes_images)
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
