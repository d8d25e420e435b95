"""The rollout driver. Its rollouts run on an event loop of its own, so any thread or loop may call it."""

import asyncio
import math
import threading
import uuid
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypedDict, TypeVar, Unpack

from gateway.client.asynchronous import async_twin_of
from gateway.client.blocking import Client
from gateway.client.driver.agents import Agent
from gateway.client.driver.outcomes import Outcome, Outcomes
from gateway.client.driver.progress import Progress
from gateway.client.driver.rollout import GRACE_S, Player, abandon
from gateway.client.driver.staleness import FreshGroups, Group
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.sample import SampleOptions

T = TypeVar("T")

COSTLY_CONTEXT = 2.0  # the `Outcomes.context_cost` from which the driver warns


class SessionOptions(TypedDict, total=False):
    """As for `Client.session`."""

    sampling_params: dict[str, Any] | None
    limits: Mapping[str, float | None] | None
    record: str | Sequence[str] | None
    policy: str | Sequence[str] | None
    metadata: dict[str, Any] | None
    train: bool | None


class Driver:
    """`agent` is a function of a session and a task, plain or async, or else a command line.

    `reward` is a function of the task and of what the agent returned. Without it, the agent returns its own reward.
    If the agent raises, the error is recorded and the rollout gets `failed_reward`. With None, it is not trained.
    """

    def __init__(
        self,
        client: Client,
        agent: Agent,
        reward: Callable[[Any, Any], Any] | None = None,
        *,
        concurrency: int = 64,
        failed_reward: float | None = None,
        sample_options: SampleOptions | None = None,
        progress: bool = True,
        **options: Unpack[SessionOptions],
    ) -> None:
        if concurrency < 1:
            raise ValueError(f"concurrency is 1 or more, not {concurrency}.")
        if failed_reward is not None and not math.isfinite(failed_reward):
            raise ValueError(f"failed_reward is a finite number or None, not {failed_reward}.")
        self._options = _checked(options)
        self._player = Player(
            async_twin_of(client),
            agent,
            reward,
            concurrency=concurrency,
            failed_reward=failed_reward,
            sample_options=sample_options or {},
        )
        self._progress = Progress(shown=progress)
        self._playing: dict[asyncio.Task[Any], asyncio.Future[str]] = {}
        self._has_told_cost = self._is_closed = False
        self._closing = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pane-driver", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the rollouts that still run."""
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, tasks: Iterable[Any], group_size: int = 1, **options: Unpack[SessionOptions]) -> Outcomes:
        """A group of rollouts for each task. Raises if every one fails, and warns if some do."""
        playing = self._on_loop(self._run(list(_several(tasks)), group_size, _checked(options)))
        try:
            outcomes = playing.result()
        finally:
            playing.cancel()
        if outcomes and all(each.error and each.reward is None for each in outcomes):
            message = f"All {len(outcomes)} rollouts failed; the first with {outcomes[0].error!r}."
            raise PaneError(message, "rollouts_failed") from outcomes[0].error
        return self.warn_about(outcomes)

    def stream(
        self,
        tasks: Iterable[Any],
        group_size: int = 1,
        *,
        groups_per_step: int,
        max_staleness: int,
        model: str | None = None,
        **options: Unpack[SessionOptions],
    ) -> Iterator[Outcomes]:
        """Each group as it ends, while later ones run. None of its turns is over `max_staleness` versions old.

        `groups_per_step` is how many the trainer takes at each version, and `model` names whose versions count:
        by default the policy.
        """
        own = _checked(options)
        policy = _merged(self._options, own).get("policy") or ()
        policies = [policy] if isinstance(policy, str) else list(policy)
        if model is None and len(policies) > 1:
            raise ValueError("Each policy has versions of its own, so name the one that counts with model=.")
        groups = FreshGroups(
            self._player.client,
            lambda task: self._begin(task, group_size, own),
            _several(tasks),
            max_staleness=max_staleness,
            groups_per_step=groups_per_step,
            model=model or next(iter(policies), None),
        )
        try:
            while (group := self._on_loop(groups.next()).result()) is not None:
                yield self.warn_about(group)
        finally:
            with self._closing:
                if not self._is_closed:
                    self._loop.call_soon_threadsafe(groups.close)

    def submit(
        self, task: Any, group: str | None = None, **options: Unpack[SessionOptions]
    ) -> "Future[Outcome]":
        """One rollout, for a trainer that makes its own groups. Cancelling the future cancels the rollout."""
        return self._on_loop(self._one(task, {**_checked(options), "group": group}))

    def warn_about(self, outcomes: Outcomes) -> Outcomes:
        """Warns of rollouts that failed or gave no samples, and once of a harness that is costly to train on."""
        if failed := [each for each in outcomes if each.error and each.reward is None]:
            message = f"{len(failed)} of {len(outcomes)} rollouts failed, and are not trained; "
            warnings.warn(
                f"{message}{failed[0].session_id} with {failed[0].error!r}.", PaneWarning, stacklevel=3
            )
        meant = [each for each in outcomes if each.reward is not None and each.session.train]
        if meant and not any(each.samples for each in meant):
            first = meant[0]
            why = (
                f"left out: {dict(first.samples.left_out)}" if first.session.trace_count else "no model call"
            )
            why += "" if first.error is None else f", {first.error!r}"
            message = f"None of these {len(meant)} rollouts has a sample; see {first.session_id} ({why})."
            warnings.warn(message, PaneWarning, stacklevel=3)
        if not self._has_told_cost and (cost := outcomes.context_cost) >= COSTLY_CONTEXT:
            self._has_told_cost = True
            warnings.warn(
                f"These rollouts take {cost:.1f} times their context to train, as the harness rewrites its history "
                "or runs subagents. `pane show SESSION` shows where.",
                PaneWarning,
                stacklevel=3,
            )
        return outcomes

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        with self._closing:
            if self._is_closed:
                work.close()
                raise RuntimeError("The driver is closed.")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _run(self, tasks: list[Any], group_size: int, options: Mapping[str, Any]) -> Outcomes:
        groups = [self._begin(task, group_size, options) for task in tasks]
        try:
            ended = await asyncio.gather(*(asyncio.shield(group.outcomes) for group in groups))
            return Outcomes(outcome for group in ended for outcome in group)
        finally:
            for group in groups:
                group.abandon("the trainer has stopped waiting")

    async def _one(self, task: Any, options: Mapping[str, Any]) -> Outcome:
        stop: asyncio.Future[str] = self._loop.create_future()
        try:
            return await asyncio.shield(self._play(task, str(uuid.uuid4()), options, stop))
        finally:
            abandon(stop, "the trainer has stopped waiting")

    def _begin(self, task: Any, group_size: int, options: Mapping[str, Any]) -> Group:
        if group_size < 1:
            raise ValueError(f"A group has at least one member, not {group_size}.")
        # Each group gets a new name, so that it is never mixed up with the same task's group in another step.
        options = {**options, "group": uuid.uuid4().hex[:12]}
        session_ids, stop = [str(uuid.uuid4()) for _ in range(group_size)], self._loop.create_future()
        members = asyncio.gather(*(self._play(task, session_id, options, stop) for session_id in session_ids))

        async def whole() -> Outcomes:
            return Outcomes(await members)

        return Group(task, session_ids, self._loop.create_task(whole()), stop)

    def _play(
        self, task: Any, session_id: str, options: Mapping[str, Any], stop: "asyncio.Future[str]"
    ) -> "asyncio.Task[Outcome]":
        def note_end(ended: "asyncio.Task[Outcome]") -> None:
            del self._playing[ended]
            self._progress.end(None if ended.cancelled() or ended.exception() else ended.result())

        if self._is_closed:
            abandon(stop, "the driver was closed")
        self._progress.begin()
        playing = self._loop.create_task(
            self._player.play(task, session_id, _merged(self._options, options), stop)
        )
        self._playing[playing] = stop
        playing.add_done_callback(note_end)
        return playing

    async def _wind_up(self) -> None:
        for stop in self._playing.values():
            abandon(stop, "the driver was closed")
        await asyncio.gather(*self._playing, return_exceptions=True)
        # Other threads may still wait for a run or a stream, and would do so for ever once the loop has stopped.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for other in others:
                other.cancel()
            await asyncio.wait(others, timeout=GRACE_S)
        await self._player.client.close()


def _several(tasks: Iterable[Any]) -> Iterable[Any]:
    if isinstance(tasks, str | Mapping):
        raise TypeError("The driver takes a list of tasks; put a single one into a list.")
    return tasks


def _merged(general: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts are merged key by key, so a call that pins `max_tokens` keeps the driver's temperature."""
    merged = {**general, **own}
    for name, value in own.items():
        if isinstance(value, Mapping) and isinstance(general.get(name), Mapping):
            merged[name] = {**general[name], **value}
    return merged


def _checked(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if unknown := sorted(options.keys() - SessionOptions.__annotations__.keys()):
        raise TypeError(f"The driver has no option {', '.join(unknown)}.")
    return options
