"""One rollout, from its session to its samples."""

import asyncio
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from gateway.client.asynchronous import AsyncClient, AsyncSession
from gateway.client.driver.agents import Agent, AgentSession, Command, call, own_copy
from gateway.client.driver.outcomes import Outcome
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.sample import SampleOptions, Samples

GRACE_S = 5.0  # past `max_seconds`, for an agent to return what it has
MAX_ERROR_CHARS = 1000
_WORKERS_FRESH_S = 30.0


class Abandoned(Exception):
    """The driver has ended the rollout. The message says why."""


class Overtime(Exception):
    """The agent was still running after `max_seconds` and the grace that follows."""


def abandon(stop: "asyncio.Future[str]", cause: str) -> None:
    """Ends the rollouts that were given this `stop`. The first cause is the one that is recorded."""
    if not stop.done():
        stop.set_result(cause)


class Player:
    def __init__(
        self,
        client: AsyncClient,
        agent: Agent,
        reward: Callable[[Any, Any], Any] | None,
        *,
        concurrency: int,
        failed_reward: float | None,
        sample_options: SampleOptions,
    ) -> None:
        self.client = client
        self._agent = agent if callable(agent) else Command(agent)
        if reward is None and isinstance(self._agent, Command):
            raise ValueError("A command returns no number, so it needs a reward function.")
        self._reward = reward
        self._failed_reward = failed_reward
        self._sample_options = sample_options
        self._places = asyncio.Semaphore(concurrency)
        self._workers: list[dict[str, Any]] = []
        self._workers_at = -math.inf

    async def play(
        self, task: Any, session_id: str, options: Mapping[str, Any], stop: "asyncio.Future[str]"
    ) -> Outcome:
        """`options` are those of `Client.session`. `abandon(stop, cause)` ends the rollout early."""
        async with self._places:
            if stop.done():
                raise Abandoned(stop.result())
            started, model = time.monotonic(), await self._model(options.get("policy"))
            async with self.client.session(session_id, **options) as session:
                seen = AgentSession(session.id, session.base_url, session.api_key, model, session.harness_url)
                max_seconds = (options.get("limits") or {}).get("max_seconds")
                own_task = own_copy(task)
                result, error = await _unless_stopped(
                    self._act(seen, own_task), stop, max_seconds and max_seconds + GRACE_S
                )
                reward, error = await self._grade(session, own_task, result, error, stop)
                if isinstance(error, Abandoned):
                    await session.cancel()
                await session.finish(reward, metadata=None if error is None else {"error": _described(error)})
                if error is not None:  # whatever it has left running gets no more turns
                    await session.cancel()
        samples = (
            Samples() if reward is None else await self.client.samples(session.id, **self._sample_options)
        )
        info = await self.client.get_session(session.id)
        seconds = time.monotonic() - started
        return Outcome(task=task, session=info, samples=samples, result=result, error=error, seconds=seconds)

    def _act(self, session: AgentSession, task: Any) -> Coroutine[Any, Any, tuple[Any, BaseException | None]]:
        if isinstance(self._agent, Command):
            return call(self._agent.run, session, task, self._workers)
        return call(self._agent, session, task)

    async def _grade(
        self,
        session: AsyncSession,
        task: Any,
        result: Any,
        error: BaseException | None,
        stop: "asyncio.Future[str]",
    ) -> tuple[float | None, BaseException | None]:
        """The rollout's reward, and the error to record with it.

        Running out of budget or time is the policy's doing, so the reward function still grades such a rollout.
        A crash may not be the policy's fault, so it gets `failed_reward`. An abandoned rollout gets no reward.
        """
        if isinstance(error, Abandoned):
            return None, error
        if error is not None:
            is_spent = (await self.client.get_session(session.id)).state == "budget_exhausted"
            if self._reward is None or not (is_spent or isinstance(error, Overtime)):
                return self._failed_reward, error
        given, failure = result, None
        if self._reward is not None:
            given, failure = await _unless_stopped(call(self._reward, task, result), stop, None)
            if given is None and failure is None:
                return None, error
        if failure is None:
            try:
                return _as_reward(given), error
            except Exception as refusal:
                failure = refusal
        if error is None or isinstance(failure, Abandoned):
            return None, failure
        return self._failed_reward, error

    async def _model(self, policy: str | list[str] | None) -> str:
        if time.monotonic() > self._workers_at + _WORKERS_FRESH_S or not self._workers:
            with contextlib.suppress(PaneError):  # opening the session will raise the same error
                self._workers, self._workers_at = await self.client.workers(), time.monotonic()
        if policy:
            return policy if isinstance(policy, str) else policy[0]
        served = list(dict.fromkeys(str(worker["models"][0]) for worker in self._workers if worker["models"]))
        if len(served) > 1:
            message = (
                f"The workers serve {', '.join(served)}, and agents get the first. Name yours with policy=."
            )
            warnings.warn(message, PaneWarning, stacklevel=1)
        return served[0] if served else "default"


async def _unless_stopped(
    work: Coroutine[Any, Any, tuple[Any, BaseException | None]],
    stop: "asyncio.Future[str]",
    timeout_s: float | None,
) -> tuple[Any, BaseException | None]:
    working = asyncio.create_task(work)
    try:
        await asyncio.wait([working, stop], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if working.cancelled():
            return None, Abandoned("it cancelled itself")
        if working.done():
            return working.result()
        if stop.done():
            return None, Abandoned(stop.result())
        return None, Overtime("the agent ran on past max_seconds")
    finally:
        working.cancel()
        await asyncio.wait([working], timeout=GRACE_S)


def _as_reward(given: Any) -> float:
    """A text is refused, since an agent that returns its answer "42" would otherwise earn 42."""
    if given is None or isinstance(given, str | bytes):
        raise TypeError(f"the reward is {given!r:.80}, not a number; is the reward function missing?")
    if not math.isfinite(reward := float(given)):
        raise ValueError(f"the reward is {given}")
    return reward


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARS].encode(errors="replace").decode()
