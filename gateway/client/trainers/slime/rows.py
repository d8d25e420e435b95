"""A rollout as slime's samples."""

import copy
import math
from argparse import Namespace
from typing import Any

import numpy as np
from slime.utils.types import Sample

from gateway.client.converters import to_slime
from gateway.client.driver import Outcome, Outcomes
from gateway.client.trainers.slime.options import top_logprobs_of


def rows_of(args: Namespace, prompt: Sample, outcome: Outcome, *, evaluation: bool) -> list[Sample]:
    """slime counts on a sample from every rollout, so a rollout with none gets a masked one."""
    samples = list(outcome.samples)
    if evaluation:  # slime's score is a mean over samples, which would count a rollout once for each
        samples = sorted(samples, key=lambda each: int(each.loss_mask.sum()))[-1:]
    shared = _shared_fields(args, prompt, outcome, evaluation=evaluation)
    pane = {
        "session_id": outcome.session_id,
        "graded": outcome.reward is not None,
        "figures": Outcomes([outcome]).metrics(),
    }
    rows = []
    for sample in samples:
        fields = to_slime(sample)
        fields["weight_versions"] = list(map(str, np.unique(sample.weight_versions[sample.loss_mask == 1])))
        if sample.routed_experts is not None:
            fields["rollout_routed_experts"] = sample.routed_experts.astype(np.int32)
        rows.append(fields)
    return [
        _with(prompt, fields | shared | {"metadata": {**prompt.metadata, "pane": pane}})
        for fields in rows or [_masked_fields(args)]
    ]


def _shared_fields(args: Namespace, prompt: Sample, outcome: Outcome, *, evaluation: bool) -> dict[str, Any]:
    # slime's logs need a number even from a failed rollout. `advantages` leaves that 0 out of every baseline.
    reward = outcome.reward or 0.0
    keys = [key for key in (args.reward_key, evaluation and args.eval_reward_key) if key]
    if outcome.reward is None:
        status = Sample.Status.FAILED
    else:
        status = Sample.Status.TRUNCATED if outcome.session.ended_by else Sample.Status.COMPLETED
    return {
        "rollout_id": prompt.index,
        "reward": dict.fromkeys(keys, reward) if keys else reward,
        "status": status,
        "response": outcome.result if isinstance(outcome.result, str) else "",
    }


def _masked_fields(args: Namespace) -> dict[str, Any]:
    """One untrained token. slime decides from a batch's first sample which fields it has, so none may be missing."""
    fields: dict[str, Any] = {
        "tokens": [0, 0],
        "response_length": 1,
        "loss_mask": [0],
        "rollout_log_probs": [0.0],
        "remove_sample": True,
    }
    if args.use_rollout_routing_replay:
        experts = np.arange(args.moe_router_topk, dtype=np.int32)
        fields["rollout_routed_experts"] = np.tile(experts, (1, args.num_layers, 1))
    if args.rollout_top_p != 1.0:
        fields |= {"rollout_top_p_token_ids": [], "rollout_top_p_token_offsets": [0, 0]}
    if count := top_logprobs_of(args):
        fields["rollout_topk_token_ids"] = [list(range(count))]
        fields["rollout_topk_log_probs"] = [[-math.log(count)] * count]
    return fields


def _with(prompt: Sample, fields: dict[str, Any]) -> Sample:
    """A copy keeps what slime has hung on the sample beside its fields, such as its trace."""
    row = copy.copy(prompt)
    vars(row).update(fields)
    return row
