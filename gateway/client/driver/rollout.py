"""One rollout, from its session to its samples."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gateway.client.asynchronous import AsyncClient, AsyncSession
from gateway.client.driver.agents import Agent, AgentSession, Command, call
from gateway.client.driver.outcomes import Outcome
from gateway.client.errors import PaneError
from gateway.client.sample import SampleOptions, Samples

GRACE_S = 5.0  # past `max_seconds`, for an agent to return what it has
MAX_ERROR_CHARS = 1000
_WORKERS_FRESH_S = 30.0


class Abandoned(Exception):
    """The driver has ended the rollout. The message says why."""


class Overtime(Exception):
    pass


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
        # Nothing can stop a thread, so those of abandoned rollouts must not keep new ones from starting.
        self.threads = ThreadPoolExecutor(4 * concurrency, "pane-agent")
        self._workers: list[dict[str, Any]] = []
        self._workers_at = -math.inf

    async def play(
        self, task: Any, session_id: str, options: Mapping[str, Any], stop: "asyncio.Future[str]"
    ) -> Outcome:
        """`options` are those of `Client.session`. Setting a cause on `stop` abandons the rollout."""
        async with self._places:
            if stop.done():
                raise Abandoned(stop.result())
            started, model = time.monotonic(), await self._model(options.get("policy"))
            async with self.client.session(session_id, **options) as session:
                seen = AgentSession(session.id, session.base_url, session.api_key, model, session.harness_url)
                max_seconds = (options.get("limits") or {}).get("max_seconds")
                result, error = await self._act(seen, task, stop, max_seconds and max_seconds + GRACE_S)
                reward, error = await self._grade(session, task, result, error)
                cause = f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARS].encode(errors="replace").decode()
                if isinstance(error, Abandoned):
                    await session.cancel()
                await session.finish(reward, metadata={"error": cause} if error else None)
                if error:  # whatever it has left running gets no more turns
                    await session.cancel()
        samples = (
            Samples() if reward is None else await self.client.samples(session.id, **self._sample_options)
        )
        info = await self.client.get_session(session.id)
        seconds = time.monotonic() - started
        return Outcome(task=task, session=info, samples=samples, result=result, error=error, seconds=seconds)

    async def _act(
        self, session: AgentSession, task: Any, stop: "asyncio.Future[str]", timeout_s: float | None
    ) -> tuple[Any, BaseException | None]:
        async def act() -> tuple[Any, BaseException | None]:
            try:
                if isinstance(self._agent, Command):
                    return await self._agent.run(session, task, self._workers), None
                return await call(self._agent, self.threads, session, task), None
            except (Exception, SystemExit) as error:
                return None, error

        acting = asyncio.create_task(act())
        try:
            await asyncio.wait([acting, stop], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if acting.done() and not acting.cancelled():
                return acting.result()
        finally:
            acting.cancel()
            await asyncio.wait([acting], timeout=GRACE_S)
        if stop.done() or not timeout_s:
            return None, Abandoned(stop.result() if stop.done() else "the agent cancelled itself")
        return None, Overtime("the agent ran on past max_seconds")

    async def _grade(
        self, session: AsyncSession, task: Any, result: Any, error: BaseException | None
    ) -> tuple[float | None, BaseException | None]:
        """Running out of budget is the policy's doing, so it is graded. A crash may be anybody's."""
        if isinstance(error, Abandoned):
            return None, error
        if error is not None:
            is_spent = (await self.client.get_session(session.id)).state == "budget_exhausted"
            if self._reward is None or not (is_spent or isinstance(error, Overtime)):
                return self._failed_reward, error
        try:
            given = result if self._reward is None else await call(self._reward, self.threads, task, result)
            if given is not None and not math.isfinite(float(given)):
                raise ValueError(f"the reward is {given}")
            if given is None and self._reward is None:
                raise TypeError("the agent returned None, and there is no reward function")
        except Exception as failure:
            return (self._failed_reward, error) if error else (None, failure)
        return None if given is None else float(given), error

    async def _model(self, policy: str | list[str] | None) -> str:
        if time.monotonic() > self._workers_at + _WORKERS_FRESH_S or not self._workers:
            with contextlib.suppress(PaneError):  # opening the session will tell the same
                self._workers, self._workers_at = await self.client.workers(), time.monotonic()
        named = [policy] if isinstance(policy, str) else policy or []
        return str(
            next(iter([*named, *(name for worker in self._workers for name in worker["models"])]), "default")
        )
