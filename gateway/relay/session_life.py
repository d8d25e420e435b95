"""The order of a session's turns, its finish and its deletion, as the relay saw them happen.

    turn 1   |-----|                     the harness had the reply: it belongs to the reward
    turn 2            |---------|        after_finish, though it began before
    finish                 ^
    turn 3                         |--------|     never recorded, even if the id is in use again by then
    delete                             ^

No clock is read to tell these apart, since a clock can step back.
"""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakSet

from gateway.ipc.calls import SessionFacts

_TICK_S = 1e-6


@dataclass(eq=False, slots=True, weakref_slot=True)
class SessionLife:
    """Shared by all that is under way for a session. It outlasts a `LiveSession`, which a release replaces."""

    finished: bool = False
    finishes_under_way: int = 0  # sent to the store, which may yet refuse them
    deleted: bool = False
    _last_arrival: float = 0.0
    _seen_in_time: "WeakSet[asyncio.Future[None]]" = field(default_factory=WeakSet)

    def arrival(self, facts: SessionFacts, clock: float) -> float:
        """A turn's timestamp: the clock's time, but always later than the session's earlier turns."""
        latest = max(self._last_arrival, facts.last_turn_at or 0)
        self._last_arrival = facts.last_turn_at = max(clock, latest + _TICK_S)
        return self._last_arrival

    def note_seen(self, recorded: "asyncio.Future[None]") -> None:
        """The harness has a streamed turn whole, though its record must wait for the end of the stream."""
        if not self.is_after_finish(None):
            self._seen_in_time.add(recorded)

    def is_after_finish(self, recorded: "asyncio.Future[None] | None") -> bool:
        """For a turn that ends now. `recorded` is what `note_seen` was given for it, if anything."""
        return (self.finished or self.finishes_under_way > 0) and recorded not in self._seen_in_time
