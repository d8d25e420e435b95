"""slime's hooks for a whole group or batch. Each counts a rollout once, however many samples it has."""

import copy
from argparse import Namespace
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

from slime.observability.rollout_metrics import log_rollout_data
from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.utils.types import Sample

from gateway.client.errors import PaneError
from gateway.client.trainers.common import mean_figures
from gateway.client.trainers.slime.engines import engines_of

_SCALED = ("grpo", "gspo", "cispo")
_CENTRED = (*_SCALED, "reinforce_plus_plus_baseline")
_EPSILON = 1e-6  # slime's own


def advantages(args: Namespace, samples: list[Sample]) -> tuple[list[float], list[float]]:
    """For `--custom-reward-post-process-path`: the rewards, and the same normalised within each group.

    rollout      a   a   b   c (failed)
    reward       1   1   0   -
    centred     .5  .5  -.5  0
    """
    if all(sample.loss_mask is not None and not any(sample.loss_mask) for sample in samples):
        raise PaneError(
            "No rollout of this batch has a token to train on. The warnings above, or `pane show SESSION`, say why. "
            "A gateway at PANE_URL must run with --weight-versions engine.",
            "rollouts_failed",
        )
    raw = [sample.get_reward_value(args) for sample in samples]
    if args.advantage_estimator not in _CENTRED or not args.rewards_normalization:
        return raw, raw
    groups: dict[int, list[float]] = defaultdict(list)
    for sample in filter(_is_graded, _one_of_each_rollout(samples)):
        groups[sample.group_index].append(sample.get_reward_value(args))
    scales = args.advantage_estimator in _SCALED and args.grpo_std_normalization
    means = {group: fmean(rewards) for group, rewards in groups.items()}
    spreads = {
        group: stdev(rewards) + _EPSILON for group, rewards in groups.items() if scales and rewards[1:]
    }
    return raw, [
        (reward - means[sample.group_index]) / spreads.get(sample.group_index, 1.0)
        if _is_graded(sample)
        else 0.0
        for sample, reward in zip(samples, raw, strict=True)
    ]


def rewards_differ(args: Namespace, group: list[list[Sample]], **_: Any) -> Any:
    """For `--dynamic-sampling-filter-path`: keeps a group whose graded rollouts differ in reward."""
    rewards = {rollout[0].get_reward_value(args) for rollout in group if _is_graded(rollout[0])}
    if not rewards:
        return DynamicFilterOutput(keep=False, reason="failed")
    return DynamicFilterOutput(keep=len(rewards) > 1, reason=None if len(rewards) > 1 else "zero_std")


def end_round(
    rollout_id: int, args: Namespace, samples: list[Sample], metrics: dict[str, Any] | None, seconds: float
) -> bool:
    """For `--custom-rollout-log-function-path`: logs Pane's figures with slime's, and pauses Pane for an offload."""
    if args.offload_rollout:
        engines_of(args).pause()
    rollouts = _one_of_each_rollout(samples)
    means = mean_figures(sample.metadata.get("pane", {}).get("figures", {}) for sample in rollouts)
    figures = {f"rollout/{name}": mean for name, mean in means.items()}
    without_hook = copy.copy(args)
    without_hook.custom_rollout_log_function_path = None
    log_rollout_data(rollout_id, without_hook, samples, (metrics or {}) | figures, seconds)
    return True  # tells slime that the round is logged


def _one_of_each_rollout(samples: list[Sample]) -> list[Sample]:
    return list({sample.index: sample for sample in samples}.values())


def _is_graded(sample: Sample) -> bool:
    """Whether its rollout got a reward. A sample that did not come through Pane counts as graded."""
    return bool(sample.metadata.get("pane", {}).get("graded", True))
