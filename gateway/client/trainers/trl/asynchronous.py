"""TRL's `AsyncGRPOTrainer`, on its hook `loop_cls`. TRL runs the loop in a process of its own."""

import asyncio
import contextlib
import copy
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from gateway.client.blocking import Client
from gateway.client.converters import to_trl
from gateway.client.driver import Driver, Outcomes
from gateway.client.driver.agents import Agent
from gateway.client.sample import Sample
from gateway.client.trainers.common import find_or_start, root_of
from gateway.client.trainers.trl.settings import driver_options, policy_at, refuse_own_agents


class PaneRolloutLoop(AsyncRolloutLoop):  # type: ignore[misc]
    def __init__(
        self,
        *,
        client: Client,
        agent: Agent,
        reward: Callable[[Any, Any], Any] | None,
        driver: Mapping[str, Any],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._client, self._agent, self._reward, self._driver_options = client, agent, reward, driver
        self._run_id = uuid.uuid4().hex[:8]  # TRL counts its groups from 0 in every run
        self._tasks: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)

    async def setup(self) -> None:
        record = ["sampling_mask"] if self.sampling_replay else []
        record += [f"top_logprobs={self.num_sampler_logprobs}"] if self.num_sampler_logprobs else []
        options = {
            "concurrency": self.config.max_concurrent_rollouts,
            "record": record,
            **self._driver_options,
        }
        self._driver = Driver(self._client, self._agent, self._reward, **options)

    async def close(self) -> None:
        await asyncio.to_thread(self._driver.close)
        self._client.close()

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        """Keeps each rollout's row, since `generate_one` gets only the prompt."""
        for group_id, row_index, row in super()._repeat_iterator():
            if row is not None:
                self._tasks[group_id].append(copy.deepcopy(row))
            yield group_id, row_index, row

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Rollout:
        task = self._tasks[group_id].pop()
        if not self._tasks[group_id]:
            del self._tasks[group_id]
        outcome = await asyncio.wrap_future(self._driver.submit(task, f"{self._run_id}-{group_id}"))
        self._push_metrics(self._driver.warn_about(Outcomes([outcome])).metrics())
        sampled = [each.token_ids[each.loss_mask == 1].tolist() for each in outcome.samples]
        texts = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in sampled]
        return Rollout(
            completion=[{"role": "assistant", "content": text} for text in texts or [""]],
            completion_ids=[token for ids in sampled for token in ids],
            turns=[_record_of(sample) for sample in outcome.samples],
            reward=outcome.reward,
            rollout_id=outcome.session_id,
        )

    async def _calculate_rewards(self, group: Any) -> Any:
        """Other reward functions would score a failed rollout's empty reply, and so move its group's mean."""
        rewards = await super()._calculate_rewards(group)
        rewards[:, [each is None for each in group.rollout_rewards]] = math.nan
        return rewards


class PaneAsyncGRPOTrainer(AsyncGRPOTrainer):  # type: ignore[misc]
    """Takes what `PaneGRPOTrainer` does, but `agent` and `reward` must be picklable.

    `sync_mode` says whether a sync waits for running turns, or has them redone under the new weights.
    """

    loop_cls = PaneRolloutLoop

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        *,
        agent: Agent,
        args: AsyncGRPOConfig,
        reward: Callable[[Any, Any], Any] | None = None,
        driver: Mapping[str, Any] | None = None,
        gateway: Mapping[str, Any] | None = None,
        sync_mode: Literal["turn", "rewind"] = "turn",
        **options: Any,
    ) -> None:
        refuse_own_agents(options)
        if sync_mode not in ("turn", "rewind"):
            raise ValueError(f"sync_mode is 'turn' or 'rewind', not {sync_mode!r}.")
        self._sync_mode = sync_mode
        if args.process_index == 0:
            self.pane = find_or_start(**gateway or {})
            policy = policy_at(self.pane, root_of(args.vllm_server_base_url))
            self._rollout_loop_kwargs = {
                "client": self.pane,
                "agent": agent,
                "reward": reward,
                "driver": driver_options(args, policy, driver),
            }
        super().__init__(model, reward_funcs, args, **options)
        if self._lora_sync:
            raise ValueError(
                "TRL would give the adapter a new name at each sync, which a running agent cannot follow. "
                "Start vLLM without --enable-lora, so that TRL sends merged weights."
            )

    def _sync_weight(self) -> None:
        with contextlib.ExitStack() as held:
            if self.accelerator.is_main_process:
                held.enter_context(
                    self.pane.weight_sync(self.pane.weight_version() + 1, mode=self._sync_mode)
                )
            super()._sync_weight()


def _record_of(sample: Sample) -> TurnRecord:
    """A whole sample stands as one turn, with what the agent put between the replies masked."""
    row = {name: column[0] for name, column in to_trl([sample]).items()}
    return TurnRecord(
        prompt_ids=row["prompt_ids"],
        output_ids=row["completion_ids"],
        output_log_probs=row["logprobs"],
        output_mask=row["env_mask"],
        output_sampling_mask=row.get("output_sampling_mask"),
        output_sampler_logprobs=row.get("output_sampler_logprobs"),
    )
