"""The function that slime calls for each rollout."""

import asyncio
import json
import threading
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from slime.rollout.sglang_rollout import GenerateState
from slime.utils.types import Sample

from gateway.client.driver import Driver, Outcomes
from gateway.client.driver.agents import Agent
from gateway.client.trainers.slime.engines import engines_of
from gateway.client.trainers.slime.options import check, session_options
from gateway.client.trainers.slime.rows import rows_of

_ABORT_POLL_S = 0.2


class _Prompt(str):
    """The task of a command, which must not see the label. Its reward function still gets the whole sample."""

    sample: Sample


class Generate:
    """Name an instance in `--custom-generate-function-path`.

    `agent`, `reward` and `failed_reward` are those of `Driver`, and the task is slime's `Sample`. `limits` add to or
    replace the budget of `--rollout-max-response-len`.
    """

    def __init__(
        self,
        agent: Agent,
        reward: Callable[[Sample, Any], Any] | None = None,
        *,
        failed_reward: float | None = None,
        limits: Mapping[str, float | None] | None = None,
        concurrency: int = 512,
    ) -> None:
        self._agent, self._reward = agent, reward
        if reward is not None and not callable(agent):
            self._reward = lambda prompt, result: reward(prompt.sample, result)
        self._failed_reward = failed_reward
        self._limits = limits or {}
        self._concurrency = concurrency
        self._lock = threading.Lock()
        self._driver: Driver | None = None

    async def __call__(
        self, args: Namespace, sample: Sample, sampling_params: dict[str, Any], evaluation: bool = False
    ) -> list[Sample]:
        """Always a list, since slime cannot flatten a batch that mixes lists with single samples."""
        check(args)
        options = session_options(args, sampling_params, evaluation=evaluation)
        options["limits"] = {**(options["limits"] or {}), **self._limits}
        options["metadata"] = {"slime_index": sample.index, "evaluation": evaluation}
        group = None if sample.group_index is None else f"slime-{sample.group_index}"
        state = GenerateState(args)
        driver = await asyncio.to_thread(self._open, args)
        if not state.aborted:
            playing = asyncio.wrap_future(driver.submit(self._task(sample), group, **options))
            try:
                while not (playing.done() or state.aborted):
                    await asyncio.wait([playing], timeout=_ABORT_POLL_S)
                if not state.aborted:
                    (outcome,) = driver.warn_about(Outcomes([playing.result()]))
                    return rows_of(args, sample, outcome, evaluation=evaluation)
            finally:
                playing.cancel()
        # slime has its batch, and aborts what runs on the engines. Pane would redo those turns, so their sessions
        # must have ended before slime goes on.
        await asyncio.to_thread(self.close)
        sample.status = Sample.Status.ABORTED
        return [sample]

    def close(self) -> None:
        """Cancels the rollouts that run, and waits for that. A later call begins afresh."""
        with self._lock:
            if self._driver is not None:
                self._driver.close()
                self._driver = None

    def _open(self, args: Namespace) -> Driver:
        client = engines_of(args).ready(args)
        with self._lock:
            if self._driver is None:
                self._driver = Driver(
                    client,
                    self._agent,
                    self._reward,
                    concurrency=self._concurrency,
                    failed_reward=self._failed_reward,
                    progress=False,  # slime has a bar of its own
                )
            return self._driver

    def _task(self, sample: Sample) -> Any:
        if callable(self._agent):
            return sample
        prompt = _Prompt(sample.prompt if isinstance(sample.prompt, str) else json.dumps(sample.prompt))
        prompt.sample = sample
        return prompt
