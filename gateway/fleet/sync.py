"""Pausing, resuming, draining and restoring. Each change is on disk before a request or the trainer relies on it."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from gateway.fleet.checks import Checks
from gateway.fleet.fleet import Fleet
from gateway.fleet.freezing import freeze, reopen
from gateway.fleet.own_calls import seal
from gateway.fleet.proofs import Proofs
from gateway.fleet.served_model import ServedModel
from gateway.fleet.slot import Slot, until
from gateway.fleet.state import Event, Pause, PauseMode, WorkerState
from gateway.fleet.versions import assign, lacks, restore_adapter
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal

log = logging.getLogger(__name__)

Kv = Literal["rebuild", "reuse"]


def resumed_meanwhile() -> Refusal:
    return Refusal(409, "resumed_meanwhile", "A resume came before the pause was complete.")


def check_still_drained(worker: Worker) -> None:
    if not worker.state.drained:
        raise Refusal(409, "resumed_meanwhile", "A restore came before the drain was complete.")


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
    # These two are left out where there is nothing to say.
    out_of_service: dict[str, str] | msgspec.UnsetType = msgspec.UNSET  # why, by worker id
    unchanged: bool | msgspec.UnsetType = msgspec.UNSET  # no worker shows other weights than before


class Pausing(NamedTuple):
    """A pause whose gates are shut, and whose turns may still be running."""

    mode: PauseMode
    started: float
    chosen: list[ServedModel]
    pauses: list[tuple[WorkerState, Pause | None]]
    slots: set[Slot]
    warnings: list[str]


class WeightSync:
    def __init__(self, fleet: Fleet, checks: Checks, proofs: Proofs) -> None:
        self._fleet = fleet
        self._checks = checks
        self._proofs = proofs
        self._changing = asyncio.Lock()  # held while state changes, never while turns are waited for

    async def pause(
        self, mode: PauseMode, timeout_s: float, worker_ids: list[str] | None, model: str | None
    ) -> Stopped:
        """Returns once no token is being sampled on these models, and none will be until `resume`."""
        return await self._finish_pause(await self._begin_pause(mode, worker_ids, model), timeout_s)

    async def _begin_pause(self, mode: PauseMode, worker_ids: list[str] | None, model: str | None) -> Pausing:
        started = time.monotonic()
        async with self._changing:
            chosen = await self._synced(worker_ids, model)
            whole = [served.worker for served in chosen if served.adapter is None]
            if mode == "continue" and len(whole) < len(chosen):
                message = "The mode 'continue' freezes a whole engine, so it cannot pause one adapter."
                raise Refusal(400, "bad_request", message)
            self._shut_gates(
                chosen, mode, of_fleet=worker_ids is None and model is None, of_model=model is not None
            )
            pauses, slots = [(served.state, served.state.pause) for served in chosen], _slots_of(chosen)
            await self._fleet.save()
            warnings = await self._freeze(whole) if mode == "continue" else []
        return Pausing(mode, started, chosen, pauses, slots, warnings)

    def _shut_gates(
        self, chosen: list[ServedModel], mode: PauseMode, *, of_fleet: bool, of_model: bool
    ) -> None:
        if of_fleet:
            self._fleet.saved.pause = self._fleet.saved.pause or Pause(mode, time.time())
        for served in chosen:
            served.state.begin_pause(mode, of_model=of_model)

    async def _freeze(self, workers: list[Worker]) -> list[str]:
        await self._checks.let_audits_finish()  # a frozen engine would not answer them
        return await freeze(self._fleet, workers)

    async def _finish_pause(self, pausing: Pausing, timeout_s: float) -> Stopped:
        mode, started, chosen, pauses, slots, warnings = pausing
        whole = [served.worker for served in chosen if served.adapter is None]
        stopped = Stopped(workers=_ids_of(chosen), warnings=warnings)

        def check_still_paused() -> None:
            if any(state.pause is not pause for state, pause in pauses):
                raise resumed_meanwhile()

        def at_rest() -> bool:
            check_still_paused()
            running = _slots_of(chosen)
            slots.update(running)
            winding = any(served.state.winding_down and served.sessions for served in chosen)
            return not winding and all(slot.frozen and not slot.cut_reason for slot in running)

        if mode in ("turn", "rollout"):
            await until(at_rest, started + timeout_s)
        check_still_paused()
        for served in chosen:
            served.state.apply(Event.PAUSE)
        for slot in _slots_of(chosen):
            if mode != "continue" or not slot.frozen:
                slot.cut("the weights are being changed")
        await until(at_rest)
        await self._checks.let_audits_finish()
        # From here on a new label is taken for the trainer's load, so an earlier one must be found now.
        in_question = [worker for worker in whole if worker.unconfirmed or worker.slots]
        await asyncio.gather(
            *(self._checks.versions.look_at(each, self._checks.poll) for each in in_question)
        )
        check_still_paused()
        await seal(whole)
        if mode == "rollout":
            await self._fleet.save()
            check_still_paused()
        log.info("paused %d workers (%s) in %.2f s", len(stopped.workers), mode, time.monotonic() - started)
        return _counted(stopped, chosen, slots, started)

    async def resume(
        self, version: int | None, kv: Kv, worker_ids: list[str] | None, model: str | None
    ) -> Resumed:
        fleet = self._fleet
        async with self._changing:
            # Loading weights can make an engine miss its checks, and a restart must not be noticed only afterwards.
            await self._look_at(self._chosen(worker_ids))
            synced = await self._synced(worker_ids, model)
            every = [served for worker in self._chosen(worker_ids) for served in worker.served_models()]
            paused = [served for served in (synced if model else every) if served.state.pause]
            stay_paused = [each for each in paused if each.state.paused_by_name and each not in synced]
            latest = fleet.latest_version(model)
            # The end of a rolling update, or a retry, says nothing of the workers that are not paused.
            only_paused = worker_ids is None and (paused or version == latest)
            behind = (
                []
                if only_paused
                else [each for each in synced if not each.worker.state.drained and lacks(each, version)]
            )
            changing = [each for each in dict.fromkeys(paused + behind) if each not in stay_paused]
            resumed = Resumed(
                weight_version=latest if version is None else version, workers=_ids_of(changing)
            )
            await self._change(changing, version, kv, model, resumed, stated=worker_ids is not None)
            if not any(served.state.pause for served in fleet.served_models()) or not (worker_ids or model):
                fleet.saved.pause = None
            await fleet.save()
        if not changing:  # a trainer may repeat the call once it has loaded the workers that were left out
            await self._proofs.retry_doubted(loaded=version is not None)
            # Once more, because the workers that were just let in are evidence for the rest.
            await self._checks.prove_due(retry_doubted=True)
            resumed.warnings += [
                f"{each} stays paused until a resume names its model" for each in stay_paused
            ]
        _report_doubts(resumed, [*synced, *changing])
        log.info("resumed %d workers at version %d", len(resumed.workers), resumed.weight_version)
        return resumed

    async def relabel(self, version: int, model: str | None) -> None:
        """For a trainer that changes weights without pausing. Turns that are running become mixed."""
        async with self._changing:
            await self._look_at(self._chosen(None))  # the turns since the load must not keep the old version
            behind = [served for served in await self._synced(None, model) if lacks(served, version)]
            claims = assign(self._fleet, behind, version, model, stated=False, new_salt=True)
            await self._fleet.save()
            unpaused = [
                each for each in claims if not (each.served.state.pause or each.served.worker.state.pause)
            ]
            await self._proofs.prove(unpaused)
            self._fleet.gate.reconsider()
            await self._checks.prove_due()

    async def drain(self, worker: Worker, timeout_s: float, *, warm: bool = False) -> Stopped:
        """`warm` is for a front to pass on. A gateway warms its own sessions once it has answered."""
        started, slots = time.monotonic(), set(worker.slots)
        stopped = Stopped(workers=[worker.id])
        worker.state.apply(Event.DRAIN)
        self._fleet.unseat_all(worker)
        await self._fleet.save()

        def is_empty() -> bool:
            check_still_drained(worker)
            return not worker.slots

        await until(is_empty, started + timeout_s)
        worker.cut_all(f"worker {worker.id} was drained")
        await until(is_empty)
        await self._checks.let_audits_finish()
        check_still_drained(worker)
        await seal([worker])
        return _counted(stopped, [ServedModel(worker)], slots, started)

    async def restore(self, worker: Worker, version: int | None, kv: Kv, model: str | None) -> None:
        fleet = self._fleet
        async with self._changing:
            await self._checks.poll(worker)  # it may have restarted since the last check
            chosen = fleet.models.synced(model, [worker], named=True)
            base = ServedModel(worker)
            in_order = not any(lacks(served, version) or served.state.doubt for served in chosen)
            if in_order and not (worker.state.drained or worker.state.doubt):
                return
            trained = fleet.models.synced(model, [worker])
            if version is None and any(
                lacks(served, fleet.latest_version(served.name)) for served in trained
            ):
                message = f"The weights have moved on since {worker.id} left; give the weight_version that it holds."
                raise Refusal(409, "version_needed", message)
            if version is not None:
                worker.forget_process()
                await self._checks.poll(worker)
            await self._checks.check(worker)
            # A caller that states an adapter's version vouches for its base model too.
            if version is not None and base not in chosen:
                worker.state.apply(Event.VERSION_STATED)
            new_base = version if base in chosen and lacks(base, version) else None
            for adapter in fleet.models.adapters_on(worker):
                if adapter not in chosen:
                    restore_adapter(fleet, adapter, new_base)
            for served in chosen:
                if kv == "rebuild":
                    served.state.salt = fleet.new_salt()
                if version is None:
                    served.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
                else:
                    fleet.state_version(served, version)
            await fleet.save()
            worker.state.apply(Event.RESTORE)
            await self._checks.prove_due()
            fleet.gate.reconsider()
            await fleet.save()

    async def _change(
        self,
        changing: list[ServedModel],
        version: int | None,
        kv: Kv,
        model: str | None,
        resumed: Resumed,
        *,
        stated: bool,
    ) -> None:
        """Gives these models their version, readies their engines, proves their weights and opens their gates."""
        claims = assign(self._fleet, changing, version, model, stated=stated, new_salt=kv == "rebuild")
        await self._fleet.save()
        whole = [served.worker for served in changing if served.adapter is None]
        # An adapter whose worker is paused too cannot be scored, and is proved when that pause ends.
        claims = [
            claim for claim in claims if claim.served.worker in whole or not claim.served.worker.state.pause
        ]
        # A sick worker would hold the resume up, so it is proved when it is taken back.
        claims = [claim for claim in claims if not claim.served.worker.state.sickness or claim.served.slots]
        weights_judged = asyncio.Event()
        try:
            reopened = await reopen(self._fleet, whole, weights_judged, reset_cache=kv == "rebuild")
            resumed.cache_reset, resumed.warnings = reopened
            for claim in claims:
                claim.served.worker.proving = True
            findings = await self._proofs.prove(claims)
        finally:
            weights_judged.set()
            for claim in claims:
                claim.served.worker.proving = False
        resumed.warnings += findings.warnings()
        resumed.unchanged = findings.unchanged or msgspec.UNSET
        for served in changing:
            served.state.apply(Event.RESUME)
        self._fleet.gate.reconsider()
        await self._checks.prove_due()

    async def _synced(self, worker_ids: list[str] | None, model: str | None) -> list[ServedModel]:
        if model is not None and not self._fleet.models.knows(model):
            await self._checks.refresh_models()
        return self._fleet.models.synced(model, self._chosen(worker_ids), named=worker_ids is not None)

    async def _look_at(self, workers: list[Worker]) -> None:
        checks = self._checks
        await asyncio.gather(*(checks.poll(each) if each.healthy else checks.check(each) for each in workers))

    def _chosen(self, worker_ids: list[str] | None) -> list[Worker]:
        """The ranks of one server share their weights and their pause, so naming one names them all."""
        fleet = self._fleet
        urls = {fleet.find(worker_id).url for worker_id in worker_ids or ()}
        named = [worker for worker in fleet.workers_in_use() if worker_ids is None or worker.url in urls]
        # A worker that was removed while frozen may lack the new weights, so it must not get the new version.
        return [worker for worker in named if not (worker.state.frozen and fleet.is_removed(worker))]


def _slots_of(chosen: Iterable[ServedModel]) -> set[Slot]:
    return {slot for served in chosen for slot in served.slots}


def _ids_of(chosen: Iterable[ServedModel]) -> list[str]:
    return list(dict.fromkeys(served.worker.id for served in chosen))


def _report_doubts(resumed: Resumed, concerned: Iterable[ServedModel]) -> None:
    """An adapter runs on its base model, so a change of either also reports a doubt about the other."""
    related = [
        each
        for served in concerned
        for each in served.worker.served_models()
        if served.adapter is None or each.adapter in (None, served.adapter)
    ]
    if doubted := {
        each: each.state.doubt for each in related if each.state.doubt and not each.worker.state.drained
    }:
        resumed.out_of_service = {served.worker.id: str(doubt) for served, doubt in reversed(doubted.items())}
        resumed.warnings += [f"{served}: {doubt}" for served, doubt in doubted.items()]


def _counted(stopped: Stopped, chosen: list[ServedModel], slots: set[Slot], started: float) -> Stopped:
    stopped.cut = sum(slot.cut_reason is not None and not slot.finished for slot in slots)
    stopped.frozen = len(_slots_of(chosen))
    stopped.finished = len(slots) - stopped.cut - stopped.frozen
    stopped.open_sessions = len({session for served in chosen for session in served.sessions})
    stopped.elapsed_s = round(time.monotonic() - started, 3)
    return stopped
