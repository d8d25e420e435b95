"""TRL's `GRPOTrainer`, on its hook `rollout_func`."""

import contextlib
import copy
import math
import shutil
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object, is_peft_model
from trl import GRPOConfig, GRPOTrainer

from gateway.client.converters import to_trl
from gateway.client.driver import Driver, Outcomes
from gateway.client.driver.agents import Agent
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.trainers.common import find_or_start, root_of
from gateway.client.trainers.trl.settings import driver_options, policy_at, refuse_own_agents

LOAD_TIMEOUT_S = 600.0


def rollout(pane_reward: list[float | None], **_: Any) -> list[float | None]:
    """The reward function that hands TRL the driver's rewards. TRL logs them under this name."""
    return pane_reward


class PaneGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """`agent` and `reward` are as for `Driver`, and a task is a row of the dataset.

    `driver` holds further options of the driver, and `gateway` the settings of a gateway that has to be started.
    The main process plays the rollouts of all ranks, since a group may lie across several.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        *,
        agent: Agent,
        args: GRPOConfig,
        reward: Callable[[Any, Any], Any] | None = None,
        driver: Mapping[str, Any] | None = None,
        gateway: Mapping[str, Any] | None = None,
        check_logprobs: bool = True,
        **options: Any,
    ) -> None:
        refuse_own_agents(options)
        _refuse_unfit(
            args, driver or {}, has_adapter=bool(options.get("peft_config")) or is_peft_model(model)
        )
        others = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs] if reward_funcs else []
        super().__init__(model, [*others, rollout], args, rollout_func=self._roll_out, **options)
        url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        self._engine_url = root_of(url)
        self._checks_logprobs = check_logprobs
        self._last_loaded_step = -1  # TRL reads this attribute too, and so does not sync a second time
        self._tasks: list[dict[str, Any]] = []
        self._unrewarded: list[bool] = []
        self._outcomes = Outcomes()
        if self.accelerator.is_main_process:
            self.pane = find_or_start(**gateway or {})
            policy = policy_at(self.pane, self._engine_url)
            self._driver = Driver(self.pane, agent, reward, **driver_options(args, policy, driver), record=[])
            weakref.finalize(self, self._driver.close)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if self.state.global_step != self._last_loaded_step:
            self._sync_weights()
            self._last_loaded_step = self.state.global_step
        self._tasks = gather_object(copy.deepcopy(inputs))  # the hook itself gets only the prompts
        batch = super()._generate_and_score_completions(inputs)
        if self._checks_logprobs:
            self._check(batch)
        return batch

    def _sync_weights(self) -> None:
        is_main = self.accelerator.is_main_process
        folder = Path(self.args.output_dir).resolve() / "weights-for-vllm"
        if not self.use_vllm:
            self.save_model(str(folder), _internal_call=True)  # without the flag, it may push to the hub
        with self.pane.weight_sync(self.pane.weight_version() + 1) if is_main else contextlib.nullcontext():
            if self.use_vllm:
                self.vllm_generation.sync_weights()
            elif is_main:
                _load(self._engine_url, folder)

    def _roll_out(self, prompts: list[Any], _trainer: Any) -> dict[str, Any]:
        shared: list[Any] = [None]
        if self.accelerator.is_main_process:
            size = self.num_generations if self.model.training else self.num_generations_eval
            self._outcomes = played = self._driver.run(self._tasks[::size], size)
            shared = [to_trl(played.samples, played.session_ids, pad_token_id=self._tokenizer.pad_token_id)]
            self._report(played.metrics() | {"pane/dropped_tokens": np.mean(shared[0]["dropped_tokens"])})
        fields = broadcast_object_list(shared)[0]
        fields["pane_reward"] = fields.pop("reward")  # a dataset may have a column of that name
        self._unrewarded = [each is None for each in fields["pane_reward"]]
        start = self.accelerator.process_index * len(prompts)
        return {name: column[start : start + len(prompts)] for name, column in fields.items()}

    def _calculate_rewards(self, *arguments: Any, **options: Any) -> Any:
        """Other reward functions would score a failed rollout's empty row, and so move its group's mean."""
        rewards = super()._calculate_rewards(*arguments, **options)
        rewards[self._unrewarded] = math.nan
        return rewards

    def _check(self, batch: Mapping[str, Any]) -> None:
        """Scores one micro-batch as the loss will. Every rank takes part, since the model may be sharded."""
        count = self.args.per_device_train_batch_size
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)[:count]
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)[:count]
        with torch.no_grad():
            scores = self._get_per_token_logps_and_entropies(
                self.model, ids, mask, batch["completion_ids"].size(1)
            )[0]
        samples, logprobs = [], []
        for row, outcome in enumerate(self._outcomes[: len(ids)]):
            tokens = ids[row][mask[row].bool()].tolist()
            if sample := next((each for each in outcome.samples if each.token_ids.tolist() == tokens), None):
                start = int(batch["prompt_mask"][row].sum())
                samples.append(sample)
                logprobs.append([0.0] * start + scores[row, : len(tokens) - start].tolist())
        if samples:
            check = self.pane.logprob_check(samples, logprobs)
            self._report({"pane/logprob_gap": check.mean_gap})
            if not check.ok:
                raise PaneError(
                    f"TRL and the engine disagree on the logprobs: {check!r}", "logprob_check_failed"
                )

    def _report(self, figures: Mapping[str, Any]) -> None:
        for name, value in figures.items():
            self._metrics["train" if self.model.training else "eval"][name].append(float(value))


def _refuse_unfit(config: GRPOConfig, driver: Mapping[str, Any], *, has_adapter: bool) -> None:
    if config.use_vllm and config.vllm_mode != "server":
        raise ValueError("A colocated vLLM has no address that Pane could call; set vllm_mode='server'.")
    if has_adapter and not config.use_vllm:
        raise ValueError(
            "Only TRL's own sync merges an adapter into the engine's weights; set use_vllm=True."
        )
    if "record" in driver:
        raise ValueError(
            "TRL's rollout_func has no place for experts, masks or top logprobs, so none is recorded."
        )
    if config.top_p < 1 or (config.top_k or 0) > 0 or config.min_p:
        warnings.warn(
            "TRL's rollout_func has no place for sampling masks, so top_p, top_k and min_p bias the gradient.",
            PaneWarning,
            stacklevel=3,
        )


def _load(engine_url: str, folder: Path) -> None:
    order = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    reply = httpx.post(f"{engine_url}/collective_rpc", json=order, timeout=LOAD_TIMEOUT_S, trust_env=False)
    shutil.rmtree(folder)
    if not reply.is_success:
        raise PaneError(
            f"vLLM did not load the weights ({reply.status_code}: {reply.text[:200]}). Without use_vllm=True, it "
            f"must run with VLLM_SERVER_DEV_MODE=1 and be able to read {folder.parent}.",
            "weights_not_loaded",
        )
