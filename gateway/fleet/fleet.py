"""The set of workers, and what must be remembered of them."""

import os
import time
from collections import deque

import msgspec

from gateway.fleet.gate import Gate
from gateway.fleet.placement import Placement
from gateway.fleet.probes import run_probe
from gateway.fleet.state import NOT_TESTED, Event, Pause, SavedState, WorkerState
from gateway.fleet.worker import Worker, WorkerSpec
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import SaveFleet
from gateway.runtime.settings import Settings

MAX_REMOVED = 64


class _Saved(msgspec.Struct):
    added_workers: dict[str, WorkerSpec] = {}  # at run time; the settings give the others
    states: dict[str, SavedState] = {}
    weight_version: int = 0  # the latest that any worker was given
    pause: Pause | None = None  # of the whole fleet, which a worker joins when it is added
    left_frozen: set[str] = set()  # servers that were removed while paused, to be thawed if they return
    rebuilds: int = 0
    # Another store may count its rebuilds on the same workers, under other weights.
    salt_prefix: str = msgspec.field(default_factory=lambda: f"pane-{os.urandom(4).hex()}")


class Fleet:
    def __init__(self, settings: Settings, recorder: Caller, saved: str | None) -> None:
        self._settings = settings
        self._recorder = recorder
        self.saved = msgspec.json.decode(saved or "{}", type=_Saved)
        self.workers: dict[str, Worker] = {}
        placement = Placement(self.workers, settings.kv_share, lambda: self.saved.pause is not None)
        self.gate = Gate(placement, recorder, settings.hold_timeout_s)
        self._leaving: list[Worker] = []
        # The audit of a removed worker's last turn comes a moment after that turn has ended.
        self._removed: deque[Worker] = deque(maxlen=MAX_REMOVED)
        for spec in (*(WorkerSpec(url=url) for url in settings.workers), *self.saved.added_workers.values()):
            self._enlist(spec)

    @property
    def in_flight(self) -> int:
        return sum(len(worker.slots) for worker in self.at_work())

    @property
    def paused_s(self) -> float:
        """The age of the oldest pause."""
        pauses = [worker.state.pause for worker in self.workers.values()] + [self.saved.pause]
        return max((time.time() - pause.since for pause in pauses if pause), default=0.0)

    def at_work(self) -> list[Worker]:
        """With those that were removed while turns were running there."""
        self._leaving = [worker for worker in self._leaving if worker.slots or worker.probes]
        return [*self.workers.values(), *self._leaving]

    def find(self, worker_id: str) -> Worker:
        if worker_id not in self.workers:
            raise Refusal(404, "worker_not_found", f"No worker has the id {worker_id!r}.")
        return self.workers[worker_id]

    def find_even_if_removed(self, worker_id: str) -> Worker | None:
        return self.workers.get(worker_id) or next(
            (each for each in self._removed if each.id == worker_id), None
        )

    def new_salt(self) -> str:
        """Save before a request can use it, or a restart could give it out again."""
        self.saved.rebuilds += 1
        return f"{self.saved.salt_prefix}-{self.saved.rebuilds}"

    def vouch_for(self, worker: Worker, version: int) -> None:
        worker.set_version(version)
        self.saved.weight_version = max(self.saved.weight_version, version)

    async def add(self, spec: WorkerSpec) -> Worker:
        try:
            worker = self._enlist(spec)
        except ValueError as error:
            raise Refusal(400, "bad_worker", f"Cannot add the worker: {error}.") from error
        self.saved.added_workers[worker.id] = msgspec.structs.replace(spec, worker_id=worker.id)
        worker.state.apply(Event.ADDED, NOT_TESTED)
        if spec.weight_version is not None:
            if worker.state.doubt or worker.state.weight_version != spec.weight_version:
                worker.state.salt = self.new_salt()
            self.vouch_for(worker, spec.weight_version)
            worker.state.started_at = None
        await self.save()
        return worker

    async def remove(self, worker_id: str) -> None:
        """Running requests finish there; the worker's sessions move with their next request."""
        worker = self.workers.pop(self.find(worker_id).id)
        self._leaving.append(worker)
        self._removed.appendleft(worker)
        self.unseat_all(worker)
        worker.pool.close_idle(0)
        worker.engine.client.pool.close_idle(0)
        self.saved.added_workers.pop(worker_id, None)
        self.saved.states.pop(worker_id, None)
        if worker.state.frozen:
            self.saved.left_frozen.add(worker.url)
        await self.save()

    def unseat_all(self, worker: Worker) -> None:
        for session in list(worker.seated):
            session.sit_on(None)
        self.gate.reconsider()

    async def save(self) -> None:
        self.saved.states.update((worker.id, worker.state.saved()) for worker in self.workers.values())
        await self._recorder.ask(SaveFleet(msgspec.json.encode(self.saved).decode()))

    def _enlist(self, spec: WorkerSpec) -> Worker:
        """Adding a worker twice changes its description and keeps its sessions."""
        # On a copy: a default saved with the worker would outlive a change of the setting.
        spec = msgspec.structs.replace(spec, logprobs_mode=spec.logprobs_mode or self._settings.logprobs_mode)
        new = Worker(spec, self._settings.worker_key, run_probe)
        for known in self.workers.values():
            if known.full_url == new.full_url and spec.worker_id in (None, "", known.id):
                known.set_spec(msgspec.structs.replace(spec, worker_id=known.id))
                return known
            if known.id == new.id:
                raise ValueError(f"the id {new.id!r} already belongs to {known.full_url}")
        saved = self.saved
        if new.id in saved.states:
            new.state = WorkerState.restored(saved.states[new.id])
        else:
            new.state.weight_version = saved.weight_version
            # It may hold a cache from before it left.
            new.state.salt = self.new_salt() if saved.rebuilds else None
            if saved.pause:
                new.state.apply(Event.PAUSE)
                new.state.pause = Pause(saved.pause.mode, saved.pause.since)
        if new.url in saved.left_frozen:
            saved.left_frozen.remove(new.url)
            new.state.apply(Event.FREEZE)
        self.workers[new.id] = new
        return new
