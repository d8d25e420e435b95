"""One model on one worker: what has a version, a pause and a cache salt."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.fleet.state import Event, WorkerState

if TYPE_CHECKING:
    from gateway.fleet.session import LiveSession
    from gateway.fleet.slot import Slot
    from gateway.fleet.worker import Worker

log = logging.getLogger(__name__)

RESTORE_IT = "restore it with the weight_version that it holds"


@dataclass(frozen=True, slots=True)
class ServedModel:
    """The base model stands for the whole worker, since every adapter runs on top of it."""

    worker: Worker
    adapter: str | None = None

    def __str__(self) -> str:
        return f"worker {self.worker.id}" + (f", adapter {self.adapter}" if self.adapter else "")

    @property
    def name(self) -> str | None:
        return self.adapter or self.worker.base_model(None)

    @property
    def state(self) -> WorkerState:
        return self.worker.state if self.adapter is None else self.worker.adapters[self.adapter]

    @property
    def slots(self) -> set[Slot]:
        return {slot for slot in self.worker.slots if self.adapter in (None, slot.model)}

    @property
    def sessions(self) -> list[LiveSession]:
        return [
            session
            for session in self.worker.seated
            if self.adapter is None or self.adapter in session.models
        ]

    def set_version(self, version: int) -> None:
        """Turns that are running become mixed."""
        if version != self.state.weight_version:
            for slot in self.slots:
                slot.later_version = version
        self.state.weight_version = version
        self.state.apply(Event.VERSION_ANNOUNCED)
        self.worker.state.unexplained_pause = False

    def prove_if_on_trust(self) -> None:
        """Calls for a proof if its present version was never fingerprinted, as when it was sick or asleep."""
        prints = self.state.fingerprints
        if not prints or prints[-1].version != self.state.weight_version:
            self.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)

    def doubt(self, cause: str, event: Event = Event.DOUBT) -> None:
        self.cut_all(f"the weights of {self} are in doubt")
        known = self.state.doubt
        self.state.apply(event, known or f"{cause}; {RESTORE_IT}")
        if not (known or self.worker.state.drained):  # a drained worker is expected to restart
            log.error("%s gets no requests: %s", self, self.state.doubt)

    def cut_all(self, reason: str) -> None:
        for slot in self.slots:
            slot.cut(reason)
