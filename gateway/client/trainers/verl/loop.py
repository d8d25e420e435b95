"""An agent loop that runs the user's agent through Pane."""

import asyncio
import io
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.utils import get_object
from PIL import Image
from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput

from gateway.client.blocking import Client
from gateway.client.converters import to_verl
from gateway.client.driver import Driver, Outcome, Outcomes
from gateway.client.sample import Sample
from gateway.client.trainers.common import pins_for
from gateway.client.trainers.verl.link import Link
from gateway.client.trainers.verl.tasks import task_from

logger = logging.getLogger(__name__)

# verl makes a new loop for each rollout. Those of one name share a driver in each of its actors.
_drivers: dict[str, tuple[Client, Driver]] = {}


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """`agent` and `reward` are the import paths of functions. `command` is an agent that is a program."""

    def __init__(
        self,
        *,
        name: str,
        agent: str | None = None,
        command: str | Sequence[str] | None = None,
        reward: str | None = None,
        failed_reward: float | None = None,
        limits: Mapping[str, float | None] | None = None,
        concurrency: int = 256,
        **from_verl: Any,
    ) -> None:
        super().__init__(**from_verl)
        if not hasattr(self.server_manager, "pane"):
            raise ValueError(
                "This loop needs a trainer that tells Pane of its weight syncs. "
                "Set trainer.v1.trainer_mode to pane_sync, pane_colocate_async or pane_separate_async."
            )
        if (agent is None) == (command is None):
            raise ValueError(f"The agent loop {name} needs either `agent` or `command`.")
        self._link: Link = self.server_manager.pane
        if name not in _drivers:
            client, rollout = self._link.client(), self.rollout_config
            _drivers[name] = (
                client,
                Driver(
                    client,
                    command or get_object(agent),
                    get_object(reward) if reward else None,
                    concurrency=concurrency,
                    failed_reward=failed_reward,
                    progress=False,
                    limits={"max_completion_tokens": rollout.response_length, **(limits or {})},
                    record="routed_experts" if rollout.enable_rollout_routing_replay else None,
                    # verl sizes its batches for this length.
                    sample_options={"max_tokens": rollout.prompt_length + rollout.response_length},
                ),
            )
        self._client, self._driver = _drivers[name]

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[Any]:
        """An output for each sample. verl leaves a rollout that has none out of its group."""
        task = await asyncio.to_thread(task_from, row)
        pins = pins_for(sampling_params["temperature"], sampling_params["top_p"], sampling_params["top_k"])
        metadata = {"global_steps": task["global_steps"]}
        playing = self._driver.submit(task, task["uid"], sampling_params=pins, metadata=metadata)
        outcome = await asyncio.wrap_future(playing)
        outcomes = self._driver.warn_about(Outcomes([outcome]))
        if outcome.samples.left_out:
            logger.warning("Turns of %s are not trained: %s", outcome.session_id, outcome.samples.left_out)
        trained = sum(int(sample.loss_mask.sum()) for sample in outcome.samples)
        dropped = outcome.session.completion_tokens - trained
        await self._link.figures.put_async(outcomes.metrics() | {"pane/dropped_tokens": dropped})
        # verl takes the last output for the rollout's answer.
        samples = sorted(outcome.samples, key=lambda sample: sample.label == "main")
        return [await asyncio.to_thread(self._output, sample, outcome) for sample in samples]

    def _output(self, sample: Sample, outcome: Outcome) -> Any:
        if sample.media and self.processor is None:
            raise ValueError(
                f"Sample {sample.sample_id} has images, but verl has no processor for this model."
            )
        if self.rollout_config.enable_rollout_routing_replay and sample.routed_experts is None:
            raise ValueError(f"The engine gave no routed experts for some turn of sample {sample.sample_id}.")
        images = [Image.open(io.BytesIO(each)).convert("RGB") for each in self._client.media(sample)]
        fields = to_verl(sample, images)
        versions = sample.weight_versions[sample.loss_mask.astype(bool)]
        fields["metrics"] = {"generate_sequences": outcome.seconds}
        fields["extra_fields"] = fields.get("extra_fields", {}) | {
            "pane_session_id": outcome.session_id,
            "min_global_steps": int(versions.min()),
            "max_global_steps": int(versions.max()),
            "reward_extra_info": {},  # verl copies it from the last output to the others
        }
        # verl counts the prompt, each reply and each observation as a turn.
        return AgentLoopOutput(**fields, reward_score=outcome.reward, num_turns=2 * len(sample.trace_ids))
