"""What runs on a worker: a turn holds a slot there, and a call of Pane's own a probe."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.fleet.session import LiveSession
    from gateway.fleet.worker import Worker

TAIL_GRACE_S = 1.0  # for a turn whose last choice has finished, and whose usage is on its way


class Probe:
    """An audit, a self-test or a warming call."""

    def __init__(self) -> None:
        self.scope = asyncio.timeout(None)
        self.ended = asyncio.Event()

    def cut(self) -> None:
        if not self.scope.expired():
            self.scope.reschedule(0)


class Slot:
    def __init__(self, session: LiveSession, worker: Worker, model: str | None) -> None:
        self.session = session
        self.worker = worker
        self.model = model
        self.salt, self.weight_version = worker.state.salt, worker.state.weight_version
        self.unannounced = worker.state.unannounced  # why nobody knows its version, if nobody does
        label = worker.state.label or worker.engine.weights.unset_label
        self.label = label if worker.state.label_is_known else None
        if adapter := worker.adapters.get(model or ""):
            self.salt = ".".join(filter(None, (self.salt, adapter.salt))) or None
            self.weight_version = adapter.weight_version
            self.unannounced = self.unannounced or adapter.unannounced
        self.later_version: int | None = None  # set if the model gets another version while the turn runs
        # The version that each of the engine's labels stands for, or None if a label has stood for two.
        self.version_labels: dict[str, int | None] = {}
        self.sent = False
        self.finished = False
        self.frozen = False  # whether the engine is supposed to be holding it
        # A thawed turn runs while its worker's new weights are being proved, and may not end before they are.
        self.weights_judged: asyncio.Event | None = None
        # What tells a stalled turn from a slow one.
        self.prompt_tokens, self.streamed = 0, False
        self.received: list[bytes] = []
        self.chunks_seen, self.silent_since = 0, time.monotonic()
        self.waits_for_harness = self.stalled = False
        self.cut_reason: str | None = None
        # The turn runs inside this scope, and gets a TimeoutError there if the slot is cut.
        self.scope = asyncio.timeout(None)

    def cut(self, reason: str) -> None:
        if self.cut_reason is None:
            self.cut_reason = reason
            grace_s = TAIL_GRACE_S if self.finished else 0.0
            self.scope.reschedule(asyncio.get_running_loop().time() + grace_s)

    def learn_label(self, label: str | None, version: int) -> None:
        if label is not None:
            known = self.version_labels.get(label, version)
            self.version_labels[label] = version if known == version else None


async def until(condition: Callable[[], bool], deadline: float = math.inf) -> None:
    """For waiting until turns have come to rest."""
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
