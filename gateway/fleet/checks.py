"""Watching the workers: their health, their load, and whether they are still the process that they were."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any
from weakref import WeakValueDictionary

from gateway.engines.client import EngineError
from gateway.fleet.fleet import Fleet
from gateway.fleet.probes import PROBE_GRACE_S, seal, takes_probes
from gateway.fleet.state import Admission, Event
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import Flush, PollWorker, SelfTest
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
        self._self_tests: WeakValueDictionary[Worker, asyncio.Task[None]] = WeakValueDictionary()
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

    async def check(self, worker: Worker, *, suspect: bool = False, afresh: bool = False) -> None:
        """A `suspect` worker has just failed a request. `afresh` treats it as a process that is new to Pane."""
        worker.pool.close_idle()
        try:
            await worker.engine.monitor.check_health(HEALTH_TIMEOUT_S)
        except EngineError as error:
            self._missed(worker, str(error), suspect)
            return
        if suspect and worker.healthy:
            return
        served, returning = worker.in_service, not worker.healthy
        if returning or afresh:
            worker.report.started_at = None
            await self.poll(worker)  # first, since it may have come back with other weights
            if worker.state.weight_version and worker.state.started_at and not worker.report.started_at:
                worker.mark_down("its metrics do not say whether it has restarted")
                return
            worker.begin_epoch()  # it may serve another template
            worker.self_test_due = self._settings.exact_tokens != "off"
        else:
            self._spawn(self.poll(worker))
        worker.mark_up()
        if worker.state.frozen and not worker.state.pause:  # it was out of reach at the resume
            with contextlib.suppress(EngineError):
                await worker.engine.weights.thaw()
                worker.state.apply(Event.THAW)
        self.self_test_if_due(worker)
        if worker.in_service and not served:
            self._fleet.gate.reconsider()

    async def poll(self, worker: Worker) -> None:
        """Through the recorder, since /metrics is large."""
        with contextlib.suppress(TimeoutError, Refusal):
            async with asyncio.timeout(POLL_TIMEOUT_S):
                report = await self._recorder.ask(PollWorker(worker.ref))
                report.models = report.models or worker.report.models
                report.kv_tokens = report.kv_tokens or worker.report.kv_tokens
                worker.report, state = report, worker.state
                if report.started_at not in (None, state.started_at):
                    if state.started_at is not None and state.weight_version:
                        worker.doubt_weights("it has restarted, perhaps with the weights that it began with")
                    state.started_at = report.started_at
                    await self._fleet.save()

    async def welcome(self, worker: Worker) -> None:
        """Checks a worker that was just added. If it has joined a pause, nothing runs there afterwards."""
        await self.check(worker, afresh=True)
        if worker.state.admission is Admission.CLOSING and not worker.slots:
            if test := self._self_tests.get(worker):
                await asyncio.wait([test], timeout=PROBE_GRACE_S)
            await seal([worker])
        self._fleet.gate.reconsider()

    async def let_audits_finish(self) -> None:
        """A trainer reads its samples right after a pause or a drain, and needs the verdicts on the last turns."""
        with contextlib.suppress(TimeoutError, Refusal):
            await asyncio.wait_for(self._recorder.ask(Flush()), PROBE_GRACE_S)

    def self_test_if_due(self, worker: Worker) -> None:
        """A self-test runs the model, so on a paused or drained worker it stays due."""
        if worker.self_test_due and worker.healthy and takes_probes(worker):
            worker.self_test_due = False
            self._self_tests[worker] = self._spawn(self._self_test(worker))

    def _missed(self, worker: Worker, cause: str, suspect: bool) -> None:
        worker.missed_checks += not suspect
        if suspect or worker.missed_checks >= _MISSES_TO_LEAVE or not worker.healthy:
            worker.mark_down(cause)
            self._fleet.gate.reconsider()
        if worker.missed_checks >= _MISSES_TO_CUT:
            worker.cut_all(f"worker {worker.id} stopped answering")

    async def _self_test(self, worker: Worker) -> None:
        tested = worker.ref
        try:
            fault = await self._recorder.ask(SelfTest(tested))
        except Refusal:
            worker.self_test_due = True
        else:
            if worker.ref is tested:
                worker.state.apply(Event.SELF_TEST_FAILED if fault else Event.SELF_TEST_PASSED, fault)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task
