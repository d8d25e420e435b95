"""From slime's arguments to the options of a session."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from gateway.client.driver.driver import SessionOptions
from gateway.client.trainers.common import pins_for

_HOOKS = "gateway.client.trainers.slime"


def check(args: Namespace) -> None:
    """Refuses a run that would train on wrong data, or fail later with a less plain cause."""
    if not (args.custom_reward_post_process_path or args.custom_convert_samples_to_train_data_path):
        raise ValueError(
            f"Pass --custom-reward-post-process-path {_HOOKS}.advantages. slime's own baseline would count failed "
            "rollouts, and mixes up the groups once a rollout has several samples."
        )
    if args.offload_rollout and not args.custom_rollout_log_function_path:
        raise ValueError(
            f"Pass --custom-rollout-log-function-path {_HOOKS}.end_round. It pauses Pane while slime has the "
            "engines' memory."
        )
    if args.partial_rollout or args.group_rm:
        raise ValueError("--partial-rollout and --group-rm cannot take a rollout that is a list of samples.")
    if (args.dynamic_sampling_filter_path or "").startswith("slime.rollout.filter_hub."):
        raise ValueError(f"slime's own filters cannot take a list of samples; use {_HOOKS}.rewards_differ.")
    if args.rollout_top_p != 1.0 and args.rollout_top_k < 1:
        raise ValueError(
            "With --rollout-top-p slime needs sampling masks, and SGLang gives those only with --rollout-top-k."
        )
    if args.rollout_top_p != 1.0 and top_logprobs_of(args):
        raise ValueError(
            "Score centering with --rollout-top-p needs the logprobs of each mask, which Pane lacks."
        )


def top_logprobs_of(args: Namespace) -> int:
    """How many slime wants for each token. Its older commits have no score centering."""
    return int(args.score_centering_top_k) if getattr(args, "use_score_centering", False) else 0


def session_options(args: Namespace, sampling: Mapping[str, Any], *, evaluation: bool) -> SessionOptions:
    pins = pins_for(
        sampling["temperature"],
        sampling["top_p"],
        sampling["top_k"],
        repetition_penalty=sampling.get("repetition_penalty"),
    )
    pins |= {name: sampling[name] for name in ("stop", "stop_token_ids") if sampling.get(name)}
    if "sampling_seed" in sampling:
        pins["seed"] = sampling["sampling_seed"]
    record = []
    if args.use_rollout_routing_replay:
        record.append(f"routed_experts={args.moe_router_topk}")
    if args.rollout_top_p != 1.0:
        record.append("sampling_mask")
    if count := top_logprobs_of(args):
        record.append(f"top_logprobs={count}")
    budget = sampling["max_new_tokens"]
    return {
        "sampling_params": pins,
        "limits": {"max_completion_tokens": budget} if budget else {},
        "record": [] if evaluation else record,
    }
