"""A change of weights over shards. The front deals with the engines, and each shard brings its own turns to rest."""

import msgspec

from gateway.fleet.checks import Checks
from gateway.fleet.fleet import Fleet
from gateway.fleet.freezing import freeze, note_frozen_turns
from gateway.fleet.own_calls import PROBE_GRACE_S
from gateway.fleet.proofs import Proofs
from gateway.fleet.served_model import ServedModel
from gateway.fleet.shards.messages import CATCH_UP_PATH, DRAIN_PATH, PAUSE_PATH
from gateway.fleet.shards.roster import CATCH_UP_S, Roster
from gateway.fleet.state import Event, PauseMode
from gateway.fleet.sync import Kv, Resumed, Stopped, WeightSync, check_still_drained, resumed_meanwhile
from gateway.fleet.worker import Worker

_WIND_UP_S = PROBE_GRACE_S + 2 * CATCH_UP_S  # what a shard may take beyond its wait for the turns


class FrontSync(WeightSync):
    def __init__(self, fleet: Fleet, checks: Checks, proofs: Proofs, roster: Roster) -> None:
        super().__init__(fleet, checks, proofs)
        self._roster = roster

    async def pause(
        self, mode: PauseMode, timeout_s: float, worker_ids: list[str] | None, model: str | None
    ) -> Stopped:
        pausing = await self._begin_pause(mode, worker_ids, model)
        order = {"mode": mode, "timeout_s": timeout_s, "workers": worker_ids, "model": model}
        parts, warnings = await self._roster.order(PAUSE_PATH, order, Stopped, timeout_s + _WIND_UP_S)
        stopped = await self._finish_pause(pausing, timeout_s)
        await self._fleet.save()
        if mode == "rollout":  # a shard that came back meanwhile has let its open sessions through
            warnings += await self._reach_all()
        return _with_shards(stopped, parts, warnings)

    async def _freeze(self, workers: list[Worker]) -> list[str]:
        # Every gate is shut and every audit done first, since a frozen engine would not answer them.
        await self._roster.order(CATCH_UP_PATH, {"finish_audits": True}, object, _WIND_UP_S)
        return await freeze(self._fleet, workers)

    async def resume(
        self, version: int | None, kv: Kv, worker_ids: list[str] | None, model: str | None
    ) -> Resumed:
        resumed = await super().resume(version, kv, worker_ids, model)
        resumed.warnings += await self._reach_all()
        return resumed

    async def relabel(self, version: int, model: str | None) -> None:
        await super().relabel(version, model)
        await self._reach_all()

    async def drain(self, worker: Worker, timeout_s: float, *, warm: bool = False) -> Stopped:
        worker.state.apply(Event.DRAIN)
        await self._fleet.store()
        order = {"worker_id": worker.id, "timeout_s": timeout_s, "warm": warm}
        parts, warnings = await self._roster.order(DRAIN_PATH, order, Stopped, timeout_s + _WIND_UP_S)
        check_still_drained(worker)
        return _with_shards(await super().drain(worker, timeout_s), parts, warnings)

    async def _reach_all(self) -> list[str]:
        return (await self._roster.order(CATCH_UP_PATH, {}, object, _WIND_UP_S))[1]


class ShardSync(WeightSync):
    """The shard has taken the front's view before any of this is called, so its gates are already shut."""

    def _shut_gates(
        self, chosen: list[ServedModel], mode: PauseMode, *, of_fleet: bool, of_model: bool
    ) -> None:
        if any(served.state.pause is None and served.worker.id in self._fleet.workers for served in chosen):
            raise resumed_meanwhile()

    async def _freeze(self, workers: list[Worker]) -> list[str]:
        for worker in workers:
            if worker.state.frozen and worker.state.pause and not worker.freeze_failed:
                note_frozen_turns([worker], worker.state.label if worker.state.label_is_known else None)
        return []


def _with_shards(stopped: Stopped, parts: list[Stopped], warnings: list[str]) -> Stopped:
    counts = {
        name: sum(getattr(part, name) for part in parts)
        for name in ("finished", "cut", "frozen", "open_sessions")
    }
    remarks = [*stopped.warnings, *(remark for part in parts for remark in part.warnings), *warnings]
    elapsed_s = max(each.elapsed_s for each in (stopped, *parts))
    return msgspec.structs.replace(
        stopped, **counts, elapsed_s=elapsed_s, warnings=list(dict.fromkeys(remarks))
    )
