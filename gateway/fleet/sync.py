"""Pausing, resuming, draining and restoring. Each change is on disk before a request or the trainer relies on it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from gateway.engines.client import EngineError
from gateway.fleet.checks import Checks
from gateway.fleet.fleet import Fleet
from gateway.fleet.probes import seal
from gateway.fleet.slot import Slot
from gateway.fleet.state import Event, Pause, PauseMode
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal

log = logging.getLogger(__name__)

Kv = Literal["rebuild", "reuse"]

_POLL_S = 0.005
_SETTLE_S = 0.1  # for replies that left the engine just before it froze


class Stopped(msgspec.Struct, kw_only=True):
    """How the turns on some workers came to rest."""

    workers: list[str]
    finished: int = 0
    cut: int = 0
    frozen: int = 0
    open_sessions: int = 0
    elapsed_s: float = 0.0
    warnings: list[str] = []


class Resumed(msgspec.Struct, kw_only=True):
    weight_version: int
    workers: list[str] = []  # those that changed: none if the call is a repeat
    cache_reset: dict[str, bool] = {}
    warnings: list[str] = []


class WeightSync:
    def __init__(self, fleet: Fleet, checks: Checks) -> None:
        self._fleet = fleet
        self._checks = checks
        self._changing = asyncio.Lock()  # held while state changes, never while turns are waited for

    async def pause(self, mode: PauseMode, timeout_s: float, worker_ids: list[str] | None) -> Stopped:
        """Returns once no token is being sampled on these workers, and none will be until `resume`."""
        started, fleet = time.monotonic(), self._fleet
        async with self._changing:
            workers = self._chosen(worker_ids)
            if worker_ids is None:
                fleet.saved.pause = fleet.saved.pause or Pause(mode, time.time())
            for worker in workers:
                worker.state.begin_pause(mode)
            pauses, slots = [worker.state.pause for worker in workers], _slots_of(workers)
            await fleet.save()
            stopped = Stopped(workers=[worker.id for worker in workers])
            if mode == "continue":
                await self._checks.let_audits_finish()  # a frozen engine would not answer them
                await self._freeze(workers, stopped)

        def check_still_paused() -> None:
            if any(worker.state.pause is not pause for worker, pause in zip(workers, pauses, strict=True)):
                raise Refusal(409, "resumed_meanwhile", "A resume came before the pause was complete.")

        def at_rest() -> bool:
            check_still_paused()
            running = _slots_of(workers)
            slots.update(running)
            winding = any(w.seated and w.state.winding_down for w in workers)
            return not winding and all(slot.frozen and not slot.cut_reason for slot in running)

        if mode in ("turn", "rollout"):
            await _until(at_rest, started + timeout_s)
        check_still_paused()
        for worker in workers:
            worker.state.apply(Event.PAUSE)
        for slot in _slots_of(workers):
            if mode != "continue" or not slot.frozen:
                slot.cut("the weights are being changed")
        await _until(at_rest)
        await self._checks.let_audits_finish()
        check_still_paused()
        await seal(workers)
        if mode == "rollout":
            await fleet.save()
            check_still_paused()
        log.info("paused %d workers (%s) in %.2f s", len(workers), mode, time.monotonic() - started)
        return _counted(stopped, workers, slots, started)

    async def resume(self, version: int | None, kv: Kv, worker_ids: list[str] | None) -> Resumed:
        fleet = self._fleet
        async with self._changing:
            chosen = self._chosen(worker_ids)
            paused = [worker for worker in chosen if worker.state.pause]
            if worker_ids is None and (paused or version == fleet.saved.weight_version):
                chosen = paused  # the end of a rolling update, or a retry, says nothing of the others
            # Loading weights can make an engine miss its checks, and a restart must not be noticed only afterwards.
            checks = self._checks
            await asyncio.gather(*(checks.poll(w) if w.healthy else checks.check(w) for w in chosen))
            resumed = Resumed(weight_version=fleet.saved.weight_version if version is None else version)
            workers = [w for w in chosen if w.state.pause or (not w.state.drained and _lacks(w, version))]
            salt = fleet.new_salt() if kv == "rebuild" and workers else None
            for worker in workers:
                worker.state.salt = salt or worker.state.salt
                if version is None or not _lacks(worker, version):
                    continue
                if worker.state.drained:
                    # It gets its version at the restore, so a frozen turn would have none.
                    worker.cut_all(f"worker {worker.id} was drained")
                elif worker.healthy or worker_ids is not None:
                    worker.set_version(version)
                else:
                    worker.doubt_weights(f"it was down when the others got version {version}")
                    resumed.warnings.append(f"worker {worker.id}: {worker.state.doubt}")
            fleet.saved.weight_version = resumed.weight_version
            await fleet.save()
            await asyncio.gather(*(self._reopen(ranks, kv, resumed) for ranks in _by_server(workers)))
            for worker in workers:
                worker.state.apply(Event.RESUME)
                checks.self_test_if_due(worker)
            if worker_ids is None or not any(worker.state.pause for worker in fleet.workers.values()):
                fleet.saved.pause = None
            resumed.workers = [worker.id for worker in workers]
            fleet.gate.reconsider()
            await fleet.save()
        log.info("resumed %d workers at version %d", len(workers), resumed.weight_version)
        return resumed

    async def relabel(self, version: int) -> None:
        """For a trainer that changes weights without pausing. Turns that are running become mixed."""
        async with self._changing:
            behind = [worker for worker in self._fleet.at_work() if _lacks(worker, version)]
            salt = self._fleet.new_salt() if any(not worker.state.drained for worker in behind) else None
            for worker in behind:
                if worker.state.drained:  # it gets its version at the restore
                    worker.cut_all(f"worker {worker.id} was drained")
                else:
                    worker.state.salt = salt
                    worker.set_version(version)
            self._fleet.saved.weight_version = version
            await self._fleet.save()
            self._fleet.gate.reconsider()

    async def drain(self, worker: Worker, timeout_s: float) -> Stopped:
        started, slots = time.monotonic(), _slots_of([worker])
        stopped = Stopped(workers=[worker.id])
        worker.state.apply(Event.DRAIN)
        self._fleet.unseat_all(worker)
        await self._fleet.save()

        def is_empty() -> bool:
            if not worker.state.drained:
                raise Refusal(409, "resumed_meanwhile", "A restore came before the drain was complete.")
            return not worker.slots

        await _until(is_empty, started + timeout_s)
        worker.cut_all(f"worker {worker.id} was drained")
        await _until(is_empty)
        await self._checks.let_audits_finish()
        is_empty()
        await seal([worker])
        return _counted(stopped, [worker], slots, started)

    async def restore(self, worker: Worker, version: int | None, kv: Kv) -> None:
        state = worker.state
        async with self._changing:
            if version is None:
                await self._checks.poll(worker)  # it may have restarted since the last check
            if not (state.drained or _lacks(worker, version) or state.doubt):
                return
            if version is None and (state.doubt or state.weight_version != self._fleet.saved.weight_version):
                message = f"The weights have moved on since {worker.id} left; give the weight_version that it holds."
                raise Refusal(409, "version_needed", message)
            state.started_at = None  # the caller vouches for whichever process is there now
            await self._checks.poll(worker)
            await self._checks.check(worker)
            if kv == "rebuild":
                state.salt = self._fleet.new_salt()
            self._fleet.vouch_for(worker, state.weight_version if version is None else version)
            await self._fleet.save()
            state.apply(Event.RESTORE)
            self._checks.self_test_if_due(worker)
            self._fleet.gate.reconsider()
            await self._fleet.save()

    def _chosen(self, worker_ids: list[str] | None) -> list[Worker]:
        """The ranks of one server share their weights and their pause, so naming one names them all."""
        urls = {self._fleet.find(worker_id).url for worker_id in worker_ids or ()}
        return [worker for worker in self._fleet.at_work() if worker_ids is None or worker.url in urls]

    async def _freeze(self, workers: list[Worker], stopped: Stopped) -> None:
        busy = [ranks for ranks in _by_server(workers) if _slots_of(ranks)]
        for ranks in busy:
            for worker in ranks:
                worker.state.apply(Event.FREEZE)
        await self._fleet.save()

        async def freeze(ranks: list[Worker]) -> None:
            try:
                await ranks[0].engine.weights.freeze()
            except EngineError as error:
                stopped.warnings.append(
                    f"worker {ranks[0].id} cannot freeze its turns, so they are cut: {error}"
                )
                for worker in ranks if error.refused else ():  # without an answer, it may have frozen
                    worker.state.apply(Event.THAW)
                return
            label = await ranks[0].engine.weights.version_label()
            await asyncio.sleep(_SETTLE_S)
            for slot in _slots_of(ranks):
                slot.frozen = slot.sent and not slot.finished
                slot.learn_label(label, slot.worker.state.weight_version)

        await asyncio.gather(*map(freeze, busy))
        await self._fleet.save()

    async def _reopen(self, ranks: list[Worker], kv: Kv, resumed: Resumed) -> None:
        """Readies one server for its new weights. New requests need no more than the salt; frozen ones do."""
        first = ranks[0]
        frozen, version = any(worker.state.frozen for worker in ranks), first.state.weight_version
        if not (frozen or any(worker.healthy and not worker.state.drained for worker in ranks)):
            return
        if kv == "rebuild":
            reset = await first.engine.weights.reset_cache(of_running_requests=frozen)
            resumed.cache_reset.update((worker.id, reset) for worker in ranks)
            if frozen and not reset:
                resumed.warnings.append(
                    f"worker {first.id} did not reset its cache, so its frozen turns are cut"
                )
                for worker in ranks:
                    worker.cut_all("its cache could not be rebuilt")
                await _until(lambda: not _slots_of(ranks))
        if not frozen:
            return
        labelled = await first.engine.weights.set_version_label(str(version))
        for slot in _slots_of(ranks):
            slot.frozen = False
            if labelled:
                slot.learn_label(str(version), version)
            else:
                slot.version_labels = {}
        try:
            await first.engine.weights.thaw()
        except EngineError as error:
            resumed.warnings.append(f"worker {first.id} is left out until its engine resumes: {error}")
            for worker in ranks:
                worker.cut_all(f"worker {worker.id} did not resume")
        else:
            for worker in ranks:
                worker.state.apply(Event.THAW)


def _lacks(worker: Worker, version: int | None) -> bool:
    return version is not None and (version != worker.state.weight_version or bool(worker.state.doubt))


def _slots_of(workers: Iterable[Worker]) -> set[Slot]:
    return {slot for worker in workers for slot in worker.slots}


def _by_server(workers: list[Worker]) -> list[list[Worker]]:
    servers: dict[str, list[Worker]] = {}
    for worker in workers:
        servers.setdefault(worker.url, []).append(worker)
    return list(servers.values())


async def _until(condition: Callable[[], bool], deadline: float = float("inf")) -> None:
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)


def _counted(stopped: Stopped, workers: list[Worker], slots: set[Slot], started: float) -> Stopped:
    stopped.cut = sum(slot.cut_reason is not None and not slot.finished for slot in slots)
    stopped.frozen = len(_slots_of(workers))
    stopped.finished = len(slots) - stopped.cut - stopped.frozen
    stopped.open_sessions = sum(len(worker.seated) for worker in workers)
    stopped.elapsed_s = round(time.monotonic() - started, 3)
    return stopped
