"""The set of workers, and which of them takes a session."""

import asyncio
import time
from dataclasses import dataclass

import msgspec

from gateway.config import Settings
from gateway.errors import Refusal
from gateway.fleet.session import Session
from gateway.fleet.worker import Worker, WorkerSpec
from gateway.link.caller import Caller
from gateway.link.calls import PlaceSession, SaveFleet, TestWorker


class _Saved(msgspec.Struct):
    added_workers: list[WorkerSpec] = []
    weight_version: int = 0


@dataclass(slots=True)
class Slot:
    """A request's place on a worker."""

    session: Session
    worker: Worker
    weight_version: int

    def release(self) -> None:
        self.worker.active_requests -= 1
        self.session.active_requests -= 1
        self.session.last_seen = time.monotonic()


class Fleet:
    def __init__(self, settings: Settings, recorder: Caller, saved: str | None) -> None:
        self._settings = settings
        self._recorder = recorder
        state = msgspec.json.decode(saved or "{}", type=_Saved)
        self.weight_version = state.weight_version
        self.workers: dict[str, Worker] = {}
        self.held = 0
        self._added: dict[str, WorkerSpec] = {}  # at run time; the settings give the others
        self._tests: set[asyncio.Task[None]] = set()
        for url in settings.workers:
            self._enlist(WorkerSpec(url=url))
        for spec in state.added_workers:
            self._added[self._enlist(spec).id] = spec

    @property
    def in_flight(self) -> int:
        return sum(worker.active_requests for worker in self.workers.values())

    async def admit(self, session: Session) -> Slot:
        worker = self.workers.get(session.facts.worker_id or "")
        if worker is None or not worker.healthy:
            worker = self.least_loaded()
        if session.seat is not worker:
            session.facts.worker_id = worker.id
            self._recorder.tell(PlaceSession(session_id=session.id, worker_id=worker.id))
            session.sit_on(worker)
        worker.active_requests += 1
        session.active_requests += 1
        return Slot(session, worker, worker.weight_version)

    def least_loaded(self) -> Worker:
        healthy = [worker for worker in self.workers.values() if worker.healthy]
        if not healthy:
            faults = "; ".join(f"{worker.id}: {worker.fault}" for worker in self.workers.values())
            raise Refusal(503, "no_healthy_worker", f"No healthy worker ({faults or 'none is registered'}).")
        return min(healthy, key=lambda worker: worker.load)

    def find(self, worker_id: str) -> Worker:
        if worker_id not in self.workers:
            raise Refusal(404, "worker_not_found", f"No worker has the id {worker_id!r}.")
        return self.workers[worker_id]

    async def add(self, spec: WorkerSpec) -> Worker:
        try:
            worker = self._enlist(spec)
        except ValueError as error:
            raise Refusal(400, "bad_worker", f"Cannot add the worker: {error}.") from error
        self._added[worker.id] = msgspec.structs.replace(spec, worker_id=worker.id)
        await self._check(worker, just_added=True)
        await self._save()
        return worker

    async def remove(self, worker_id: str) -> None:
        """Running requests finish there; the worker's sessions move with their next request."""
        worker = self.workers.pop(self.find(worker_id).id)
        worker.pool.close_idle(0)
        worker.engine.pool.close_idle(0)
        self._added.pop(worker_id, None)
        await self._save()

    async def set_weight_version(self, version: int) -> None:
        self.weight_version = version
        for worker in self.workers.values():
            worker.weight_version = version
        await self._save()

    async def check_health(self) -> None:
        await asyncio.gather(*(self._check(worker) for worker in self.workers.values()))

    async def keep_checking_health(self) -> None:
        while True:
            await asyncio.sleep(self._settings.health_interval_s)
            await self.check_health()

    async def _check(self, worker: Worker, *, just_added: bool = False) -> None:
        was_up = worker.healthy
        await worker.check()
        if worker.healthy and (just_added or not was_up) and self._settings.exact_tokens != "off":
            test = asyncio.create_task(self._test(worker, just_added))
            self._tests.add(test)
            test.add_done_callback(self._tests.discard)

    async def _test(self, worker: Worker, just_added: bool) -> None:
        call = TestWorker(worker=worker.address, trust_again=just_added)
        worker.exact_tokens_fault = await self._recorder.ask(call, str | None)

    def _enlist(self, spec: WorkerSpec) -> Worker:
        """Adding a worker twice changes its description and keeps its sessions."""
        # On a copy: a default saved with the worker would outlive a change of the setting.
        spec = msgspec.structs.replace(spec, logprobs_mode=spec.logprobs_mode or self._settings.logprobs_mode)
        new = Worker(spec, self.weight_version, self._settings.worker_key)
        for known in self.workers.values():
            if known.url == new.url and spec.worker_id in (None, "", known.id):
                known.spec = msgspec.structs.replace(spec, worker_id=known.id)
                known.api_path, known.engine, known.address = new.api_path, new.engine, new.address
                return known
            if known.id == new.id:
                raise ValueError(f"the id {new.id!r} already belongs to {known.url}")
        self.workers[new.id] = new
        return new

    async def _save(self) -> None:
        state = msgspec.json.encode(_Saved(list(self._added.values()), self.weight_version)).decode()
        await self._recorder.ask(SaveFleet(fleet=state), None)
