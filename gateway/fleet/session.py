"""A session, as routing sees it."""

import time
from dataclasses import dataclass, field

from gateway.fleet.worker import Worker
from gateway.link.calls import SessionFacts


@dataclass(eq=False, slots=True)
class Session:
    facts: SessionFacts
    seat: Worker | None = None  # the worker on which it counts as open
    active_requests: int = 0
    last_seen: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        return self.facts.session_id

    def sit_on(self, worker: Worker | None) -> None:
        if self.seat is not None:
            self.seat.open_sessions -= 1
        self.seat = worker
        if worker is not None:
            worker.open_sessions += 1
