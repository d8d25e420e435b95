"""The engines' own part in a change of weights: freezing running turns, resetting the cache, and thawing."""

import asyncio
import logging

from gateway.engines.client import EngineError
from gateway.fleet.fleet import Fleet
from gateway.fleet.slot import Slot, until
from gateway.fleet.state import Event
from gateway.fleet.worker import Worker

log = logging.getLogger(__name__)

_SETTLE_S = 0.1  # for replies that left the engine just before it froze
_THAW_REMOVED_S = 3.0  # short, since a worker is often removed because it hangs


async def freeze(fleet: Fleet, workers: list[Worker]) -> list[str]:
    """Stops the turns that run on these workers where they are. Returns warnings."""
    # Pane forgets a removed worker once its turns end, so no resume might reach it. Its turns are cut instead.
    workers = [worker for worker in workers if not fleet.is_removed(worker)]
    busy = [ranks for ranks in _by_server(workers) if any(each.has_turns for each in ranks)]
    warnings: list[str] = []
    for ranks in busy:
        for worker in ranks:
            worker.state.apply(Event.FREEZE)
            worker.freeze_failed = False
    await fleet.save()

    async def freeze_server(ranks: list[Worker]) -> None:
        weights = ranks[0].engine.weights
        try:
            await weights.freeze()
        except EngineError as error:
            warnings.append(f"worker {ranks[0].id} cannot freeze its turns, so they are cut: {error}")
            for worker in ranks:
                worker.freeze_failed = True
                if error.refused:  # without an answer, it may have frozen
                    worker.state.apply(Event.THAW)
            return
        for worker in ranks:
            worker.state.apply(Event.FREEZE_OBEYED)
        label = await weights.version_label()
        await asyncio.sleep(_SETTLE_S)
        note_frozen_turns(ranks, label)

    await asyncio.gather(*map(freeze_server, busy))
    await fleet.save()
    return warnings


def note_frozen_turns(ranks: list[Worker], label: str | None) -> None:
    for slot in _slots_of(ranks):
        worker = slot.worker
        slot.frozen = slot.sent and not slot.finished
        slot.learn_label(
            worker.engine.weights.unset_label if label == "" else label, worker.state.weight_version
        )


def note_thawed_turns(ranks: list[Worker], weights_judged: asyncio.Event, *, labelled: bool) -> None:
    for slot in _slots_of(ranks):
        version = slot.worker.state.weight_version
        slot.frozen, slot.weights_judged = False, weights_judged
        if labelled:
            slot.learn_label(str(version), version)
        else:
            slot.version_labels = {}


async def reopen(
    fleet: Fleet, workers: list[Worker], weights_judged: asyncio.Event, *, reset_cache: bool
) -> tuple[dict[str, bool], list[str]]:
    """Readies each server for its new weights. Returns whose cache was reset, by worker id, and warnings.

    The new salt is enough for new requests. Frozen turns keep their old salt, so they need the cache reset.
    """
    was_reset: dict[str, bool] = {}
    warnings: list[str] = []

    async def reopen_server(ranks: list[Worker]) -> None:
        first, frozen = ranks[0], any(worker.state.frozen for worker in ranks)
        if reset_cache and (frozen or any(worker.healthy and not worker.state.drained for worker in ranks)):
            reset = await first.engine.weights.reset_cache(of_running_requests=frozen)
            was_reset.update((worker.id, reset) for worker in ranks)
            if frozen and not reset:
                warnings.append(f"worker {first.id} did not reset its cache, so its frozen turns are cut")
                for worker in ranks:
                    worker.cut_all("its cache could not be rebuilt")
                await until(lambda: not _slots_of(ranks))
        if frozen and (fault := await _thaw(fleet, ranks, weights_judged)):
            warnings.append(f"worker {first.id} is left out until its engine resumes: {fault}")

    await asyncio.gather(*map(reopen_server, _by_server(workers)))
    return was_reset, warnings


async def thaw_engine(worker: Worker) -> None:
    """Raises EngineError if the engine may still be frozen."""
    try:
        await worker.engine.weights.thaw()
    except EngineError as error:
        # An engine with no resume route has no pause route either, so it is running, unless we saw it pause.
        if worker.state.surely_frozen or error.status not in (404, 405):
            raise


async def thaw_removed(fleet: Fleet, worker: Worker) -> None:
    """Thaws a removed worker's engine, since no resume will. It stays frozen while another rank needs that."""
    stays_frozen = any(each.url == worker.url and each.state.frozen for each in fleet.workers.values())
    if worker.state.frozen and not stays_frozen:
        try:
            await asyncio.wait_for(thaw_engine(worker), _THAW_REMOVED_S)
        except (EngineError, TimeoutError):
            log.warning(
                "worker %s at %s was removed, and its engine may still be frozen", worker.id, worker.url
            )


async def _thaw(fleet: Fleet, ranks: list[Worker], weights_judged: asyncio.Event) -> str | None:
    weights, version = ranks[0].engine.weights, ranks[0].state.weight_version
    # With a new label, the version spans of a reply tell its old tokens from its new ones.
    labelled = await weights.set_version_label(str(version))
    for worker in ranks if labelled else ():
        worker.state.label, worker.label_is_new = str(version), False
    note_thawed_turns(ranks, weights_judged, labelled=labelled)
    try:
        if fleet.share:
            for worker in ranks:
                worker.thaw_is_labelled = labelled
            await fleet.share()
        await thaw_engine(ranks[0])
    except EngineError as error:
        for worker in ranks:
            worker.cut_all(f"worker {worker.id} did not resume")
        return str(error)
    finally:
        for worker in ranks:
            worker.thaw_is_labelled = None
    for worker in ranks:
        worker.state.apply(Event.THAW)
    return None


def _slots_of(ranks: list[Worker]) -> set[Slot]:
    return {slot for worker in ranks for slot in worker.slots}


def _by_server(workers: list[Worker]) -> list[list[Worker]]:
    servers: dict[str, list[Worker]] = {}
    for worker in workers:
        servers.setdefault(worker.url, []).append(worker)
    return list(servers.values())
