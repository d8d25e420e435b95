"""Groups for asynchronous training, none of them sampled by weights that are too old.

A trainer takes `groups_per_step` groups at each version. So a group that begins behind more than
(`max_staleness` + 1) steps' worth of others would be stale when its turn came, and it is held back instead.
A slow group that becomes stale all the same is cancelled, and its task is begun again.
"""

import asyncio
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gateway.client.asynchronous import AsyncClient
from gateway.client.driver.outcomes import Outcomes
from gateway.client.driver.rollout import abandon
from gateway.client.errors import PaneError, PaneWarning

POLL_S = 0.5
MAX_TRIES = 3
_NO_TASK = object()


@dataclass(slots=True, eq=False)
class Group:
    task: Any
    session_ids: list[str]
    outcomes: "asyncio.Future[Outcomes]"
    stop: "asyncio.Future[str]"
    first_version: int = 0  # the gateway's, when it began
    tries: int = 1

    def abandon(self, cause: str) -> None:
        abandon(self.stop, cause)
        # Read the exception, or asyncio would log that nobody did.
        self.outcomes.add_done_callback(lambda ended: ended.cancelled() or ended.exception())


class FreshGroups:
    def __init__(
        self,
        client: AsyncClient,
        begin: Callable[[Any], Group],
        tasks: Iterable[Any],
        *,
        max_staleness: int,
        groups_per_step: int,
        model: str | None,
    ) -> None:
        if max_staleness < 0 or groups_per_step < 1:
            raise ValueError("max_staleness is 0 or more, and groups_per_step 1 or more.")
        self._client, self._begin, self._model = client, begin, model
        self._tasks = iter(tasks)
        self._again: deque[Group] = deque()
        self._max_staleness = max_staleness
        self._most_ahead = (max_staleness + 1) * groups_per_step
        self._running: list[Group] = []  # oldest first
        self._version, self._taken = -1, 0  # the groups handed out at that version

    async def next(self) -> Outcomes | None:
        """None once the tasks are used up."""
        while True:
            # The version is read after the groups have ended, so it is at least that of any of their turns.
            ended = [group for group in self._running if group.outcomes.done()]
            if (version := await self._client.weight_version(self._model)) != self._version:
                self._version, self._taken = version, 0
            for group in list(self._running):
                if await self._oldest_version(group) < self._version - self._max_staleness:
                    self._give_up(group)
            self._top_up()
            if ready := next((group for group in ended if group in self._running), None):
                self._running.remove(ready)
                self._taken += 1
                return ready.outcomes.result()
            if not self._running:
                return None
            waits = [group.outcomes for group in self._running]
            await asyncio.wait(waits, timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)

    def close(self) -> None:
        for group in self._running:
            group.abandon("the trainer has stopped reading")

    async def _oldest_version(self, group: Group) -> int:
        """The oldest version among the group's recorded turns. A worker may lag behind the gateway's version.

        To save calls, a running group is looked up only once the version at which it began has become stale.
        """
        versions: list[int | None] = []
        if group.outcomes.done():
            versions = [each.session.oldest_version for each in group.outcomes.result()]
        elif group.first_version < self._version - self._max_staleness:
            for session_id in group.session_ids:
                try:
                    versions.append((await self._client.get_session(session_id)).oldest_version)
                except PaneError as error:
                    if error.code != "session_not_found":  # it still waits for a place
                        raise
        return min((version for version in versions if version is not None), default=self._version)

    def _give_up(self, group: Group) -> None:
        group.abandon(f"it is more than {self._max_staleness} weight versions behind")
        self._running.remove(group)
        if group.tries < MAX_TRIES:
            self._again.append(group)
        else:
            message = f"A task was too slow for max_staleness {MAX_TRIES} times, and is left out: {group.task!r:.200}"
            warnings.warn(message, PaneWarning, stacklevel=1)

    def _top_up(self) -> None:
        """A trainer that takes more groups than it said still gets them, one at a time."""
        room = self._most_ahead - self._taken - len(self._running)
        for _ in range(max(room, 0 if self._running else 1)):
            if self._again:
                earlier = self._again.popleft()
                group = self._begin(earlier.task)
                group.tries = earlier.tries + 1
            elif (task := next(self._tasks, _NO_TASK)) is not _NO_TASK:
                group = self._begin(task)
            else:
                return
            group.first_version = self._version
            self._running.append(group)
