"""Watching the workers: their health, their load, and whether they are still the process that they were."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any

from gateway.engines.client import EngineError
from gateway.engines.vllm import weights
from gateway.engines.vllm.report import WorkerReport
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import PollWorker, TestWorker
from gateway.runtime.settings import Settings

log = logging.getLogger(__name__)

HEALTH_TIMEOUT_S = 3.0
POLL_TIMEOUT_S = 3.0
_MISSES_TO_LEAVE = 2  # a busy engine can miss one check, and leaving it costs its sessions their cache
_MISSES_TO_CUT = 6  # a host that has vanished resets no connection, so its turns would wait for ever


class Checks:
    def __init__(self, settings: Settings, fleet: Fleet, recorder: Caller) -> None:
        self._settings = settings
        self._fleet = fleet
        self._recorder = recorder
        self._urgent: dict[Worker, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[None]] = set()

    async def check_all(self) -> None:
        await asyncio.gather(*map(self.check, self._fleet.at_work()))

    async def keep_checking(self) -> None:
        alarmed = False
        while True:
            await asyncio.sleep(self._settings.health_interval_s)
            await self.check_all()
            overlong = self._fleet.paused_s > self._settings.pause_alarm_s
            if overlong and not alarmed:
                log.error(
                    "paused for %.0f s; %d requests are held", self._fleet.paused_s, self._fleet.gate.held
                )
            alarmed = overlong

    async def after_failure(self, worker: Worker) -> None:
        """Finds out now whether the worker or only the request has failed. All who ask share one check."""
        if worker not in self._urgent:
            self._urgent[worker] = asyncio.create_task(self.check(worker, suspect=True))
            self._urgent[worker].add_done_callback(lambda _: self._urgent.pop(worker))
        await asyncio.wait([self._urgent[worker]])

    async def check(self, worker: Worker, *, suspect: bool = False, just_added: bool = False) -> None:
        worker.pool.close_idle()
        try:
            await worker.engine.check_health(HEALTH_TIMEOUT_S)
        except EngineError as error:
            self._missed(worker, str(error), suspect)
            return
        if suspect and worker.healthy:
            return
        served, returning = worker.in_service, not worker.healthy
        if returning or just_added:
            worker.report.started_at = None
            await self.poll(worker)  # first, since it may have come back with other weights
            if worker.state.weight_version and worker.state.started_at and not worker.report.started_at:
                worker.mark_down("its metrics do not say whether it has restarted")
                return
            if self._settings.exact_tokens != "off":
                self._spawn(self._test(worker, just_added))
        else:
            self._spawn(self.poll(worker))
        worker.mark_up()
        if worker.state.frozen and not worker.state.pause:  # it was out of reach at the resume
            with contextlib.suppress(EngineError):
                await weights.thaw(worker.engine)
                worker.state.frozen = False
        if worker.in_service and not served:
            self._fleet.gate.reconsider()

    async def poll(self, worker: Worker) -> None:
        """Through the recorder, since /metrics is large."""
        with contextlib.suppress(TimeoutError, Refusal):
            async with asyncio.timeout(POLL_TIMEOUT_S):
                call = PollWorker(worker=worker.address, rank=worker.rank)
                report: WorkerReport = await self._recorder.ask(call, WorkerReport)
                report.models = report.models or worker.report.models
                report.kv_tokens = report.kv_tokens or worker.report.kv_tokens
                worker.report, state = report, worker.state
                if report.started_at not in (None, state.started_at):
                    if state.started_at is not None and state.weight_version:
                        worker.doubt_weights("it has restarted, perhaps with the weights that it began with")
                        # A drained worker is expected to restart: no alarm, but `restore` must name its version.
                        state.doubt = state.doubt or "it restarted while drained"
                    state.started_at = report.started_at
                    await self._fleet.save()

    def _missed(self, worker: Worker, cause: str, suspect: bool) -> None:
        worker.missed_checks += not suspect
        if suspect or worker.missed_checks >= _MISSES_TO_LEAVE or not worker.healthy:
            worker.mark_down(cause)
            self._fleet.gate.reconsider()
        if worker.missed_checks >= _MISSES_TO_CUT:
            worker.cut_all(f"worker {worker.id} stopped answering")

    async def _test(self, worker: Worker, just_added: bool) -> None:
        with contextlib.suppress(Refusal):
            call = TestWorker(worker=worker.address, trust_again=just_added)
            worker.exact_tokens_fault = await self._recorder.ask(call, str | None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
