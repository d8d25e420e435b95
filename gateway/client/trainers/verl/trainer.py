"""verl's V1 trainers, with a gateway before their engines. `trainer.v1.trainer_mode` picks one."""

from collections import defaultdict
from typing import Any, ClassVar

import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import (
    PPOTrainer,
    PPOTrainerColocateAsync,
    PPOTrainerSeparateAsync,
    PPOTrainerSync,
    register_trainer,
)

from gateway.client.trainers.common import register
from gateway.client.trainers.verl.link import Link
from gateway.client.trainers.verl.sync import AnnouncedSync
from gateway.client.weights import Mode

_WITHOUT_GROUPS = ("gae", "reinforce_plus_plus", "remax")


class _ThroughPane(PPOTrainer):  # type: ignore[misc]
    verl_mode: ClassVar[str]
    pause_mode: ClassVar[Mode] = "rewind"  # verl's asynchronous modes abort what is running
    servers_name: ClassVar[str] = "llm_server_manager"
    checkpoints_name: ClassVar[str] = "checkpoint_manager"

    def __init__(self, config: Any) -> None:
        _check(config)
        # verl reads the mode's name again, and takes any but its own "sync" for an asynchronous one.
        config.trainer.v1.trainer_mode = self.verl_mode
        super().__init__(config)
        settings = OmegaConf.to_container(config.pane, resolve=True) if "pane" in config else {}
        self.pane = Link.find_or_start(settings)

    def on_init_end(self) -> None:
        super().on_init_end()  # the engines sleep until this has loaded their first weights
        client = self.pane.client()
        register(client, getattr(self, self.servers_name).get_addresses(), self.global_steps)
        # An earlier run may have left the gateway paused, or at another version.
        client.resume(self.global_steps)
        manager = getattr(self, self.checkpoints_name)
        announced = AnnouncedSync(manager, client, self.pause_mode, lambda: self.global_steps)
        setattr(self, self.checkpoints_name, announced)

    def get_llm_client(self) -> Any:
        llm_client = super().get_llm_client()
        llm_client.pane = self.pane
        return llm_client

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, Any]) -> Any:
        batch = super().step(metrics, timing_raw)
        metrics.update(self.pane.take_figures())
        return batch

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """verl gives a group of one a baseline of 0, so the only survivor of a group would gain its whole reward."""
        lone = _lone_keys(batch.keys)
        batch = super()._compute_advantage(batch, metrics)
        is_grouped = self.config.algorithm.adv_estimator not in _WITHOUT_GROUPS
        if lone and is_grouped and self.config.actor_rollout_ref.rollout.n > 1:
            rows = tq.kv_batch_get(keys=lone, partition_id=batch.partition_id, select_fields=["advantages"])
            rows["advantages"] = rows["advantages"] * 0
            tq.kv_batch_put(keys=lone, partition_id=batch.partition_id, fields=rows)
        return batch

    def on_validate_end(self) -> None:
        super().on_validate_end()
        self.pane.take_figures()  # or the next step would count the validation's rollouts as its own


class SyncTrainer(_ThroughPane, PPOTrainerSync):  # type: ignore[misc]
    verl_mode = "sync"
    pause_mode = "turn"


class ColocateAsyncTrainer(_ThroughPane, PPOTrainerColocateAsync):  # type: ignore[misc]
    verl_mode = "colocate_async"


class SeparateAsyncTrainer(_ThroughPane, PPOTrainerSeparateAsync):  # type: ignore[misc]
    verl_mode = "separate_async"
    servers_name = "standalone_server_manager"
    checkpoints_name = "standalone_checkpoint_manager"

    def __init__(self, config: Any) -> None:
        if config.actor_rollout_ref.hybrid_engine:
            raise ValueError(
                "Pane samples only from the standalone engines, so set actor_rollout_ref.hybrid_engine=False."
            )
        super().__init__(config)


def _lone_keys(keys: list[str]) -> list[str]:
    """The samples of the groups that have only one rollout. A key is GROUP_ROLLOUT_SAMPLE."""
    rollouts: defaultdict[str, set[str]] = defaultdict(set)
    for group, rollout, _ in (key.rsplit("_", 2) for key in keys):
        rollouts[group].add(rollout)
    return [key for key in keys if len(rollouts[key.rsplit("_", 2)[0]]) == 1]


def _check(config: Any) -> None:
    if config.reward.reward_model.enable:
        raise ValueError(
            "verl's reward model would replace the agent loop's reward, or go unused. "
            "Call it from the loop's `reward`, and set reward.reward_model.enable=False."
        )
    model = config.actor_rollout_ref.model
    lora = model.get("lora", {})
    has_adapter = lora.get("rank", 0) > 0 or model.get("lora_rank", 0) > 0 or model.get("lora_adapter_path")
    if has_adapter and not lora.get("merge", False):
        raise ValueError(
            "verl does not serve its LoRA adapter over HTTP, so rollouts would sample the base model. "
            "Set actor_rollout_ref.model.lora.merge=True."
        )
    if (engine := config.actor_rollout_ref.rollout.name) not in ("vllm", "sglang"):
        raise ValueError(f"Pane works with vllm and sglang, not with rollout.name={engine}.")


for _trainer in (SyncTrainer, ColocateAsyncTrainer, SeparateAsyncTrainer):
    register_trainer(f"pane_{_trainer.verl_mode}")(_trainer)
