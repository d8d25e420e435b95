"""Watching the workers: their health, their load, and whether they are still the process that they were."""

import asyncio
import contextlib
import functools
import heapq
import itertools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakValueDictionary

from gateway.engines.client import EngineError
from gateway.engines.protocol import WorkerReport
from gateway.engines.registry import ENGINES
from gateway.fleet.fleet import Fleet
from gateway.fleet.freezing import thaw_engine
from gateway.fleet.outliers import Outliers
from gateway.fleet.own_calls import PROBE_GRACE_S, seal, takes_probes
from gateway.fleet.proofs import Proofs
from gateway.fleet.restarts import doubt_if_unproved, note_process
from gateway.fleet.served_model import ServedModel
from gateway.fleet.stalls import cut_stalled
from gateway.fleet.state import Admission, Event
from gateway.fleet.version_watch import VersionWatch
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
_CHECKS_PER_RETRY = 5  # of a failed proof or self-test: the worker may have been mended since
_IDLE_PER_ROUND = 32  # further idle workers take turns, and are looked at before their next request
_WAKING_POLL_S = 0.2  # how often a sleeping engine is polled while requests wait


class Checks:
    def __init__(self, settings: Settings, fleet: Fleet, proofs: Proofs, recorder: Caller) -> None:
        self._settings = settings
        self._fleet = fleet
        self._proofs = proofs
        self._recorder = recorder
        self.outliers = Outliers(fleet, settings.health_interval_s)
        self.versions = VersionWatch(
            fleet, proofs, recorder, from_labels=settings.weight_versions == "engine"
        )
        self._shared_polls: dict[Worker, asyncio.Task[None]] = {}
        self._shared_checks: dict[Worker, asyncio.Task[None]] = {}
        self._self_tests: WeakValueDictionary[Worker, asyncio.Task[None]] = WeakValueDictionary()
        self._background: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        await asyncio.gather(*map(self.check, self._fleet.workers_in_use()))
        await self.prove_due()

    async def keep_checking(self) -> None:
        alarmed = False
        for count in itertools.count(1):
            await asyncio.sleep(self._settings.health_interval_s)
            await self._check_due()
            is_retry_round = count % _CHECKS_PER_RETRY == 0
            for worker in self._fleet.workers_in_use():
                cut_stalled(worker, self._settings.turn_stall_s)
                if is_retry_round and worker.bridge_failed and worker.state.exact_tokens_fault:
                    worker.self_test_due = True
            for worker in self.outliers.due_for_probe():
                self._spawn(self._probe(worker))
            if not self._proofs.busy:
                self._spawn(self.prove_due(retry_doubted=is_retry_round))
            overlong = self._fleet.paused_s > self._settings.pause_alarm_s
            if overlong and not alarmed:
                log.error(
                    "paused for %.0f s; %d requests are held", self._fleet.paused_s, self._fleet.gate.held
                )
            alarmed = overlong

    async def _check_due(self) -> None:
        due: list[Worker] = []
        idle: list[Worker] = []
        for worker in self._fleet.workers_in_use():
            # If only an outage would reveal that this worker has restarted, it is checked in every round.
            may_skip = worker.same_process or not _has_version(worker)
            in_use = worker.slots or worker.seated or worker.turns_on_shards is not None
            is_idle = worker.in_service and not (in_use or worker.missed_checks)
            (idle if is_idle and may_skip else due).append(worker)
        due += heapq.nsmallest(_IDLE_PER_ROUND, idle, key=lambda worker: worker.checked_at)
        await asyncio.gather(*map(self.check, due))

    def is_stale(self, worker: Worker) -> bool:
        """Whether it has been idle, and left out of the latest rounds of checks."""
        is_large = len(self._fleet.workers) > _IDLE_PER_ROUND
        return is_large and time.monotonic() - worker.polled_at > 2 * self._settings.health_interval_s

    async def freshen(self, worker: Worker) -> None:
        """Polls a worker that may have restarted or fallen asleep unseen. Concurrent callers share one poll."""
        await _run_shared(self._shared_polls, worker, self.poll)

    async def _probe(self, worker: Worker) -> None:
        await self.outliers.probe(worker)
        await self.prove_due()

    async def after_failure(self, worker: Worker) -> None:
        """Finds out now whether the worker or only the request has failed. Concurrent callers share one check."""
        await _run_shared(self._shared_checks, worker, functools.partial(self.check, suspect=True))

    async def after_outage(self, worker: Worker, cause: str) -> None:
        """A shard has seen the worker down or restarted. The front's own checks may have missed that."""
        await self.poll(worker)
        if worker.same_process is None and worker.healthy:
            worker.mark_down(cause)
            await self.check(worker)
        await self.prove_due()

    async def refresh_models(self) -> None:
        """For a request that names an unknown model, which may have been loaded since the last poll."""
        await asyncio.gather(
            *(self.poll(worker) for worker in self._fleet.workers.values() if worker.healthy)
        )

    async def check(self, worker: Worker, *, suspect: bool = False, afresh: bool = False) -> None:
        """A `suspect` worker has just failed a request. `afresh` treats it as a process that is new to Pane."""
        worker.checked_at = time.monotonic()
        worker.pool.close_idle()
        worker.engine.client.pool.on_dropped = functools.partial(self._on_dropped, worker)
        if afresh or not worker.healthy:
            await worker.recognise()
        try:
            await worker.engine.monitor.check_health(HEALTH_TIMEOUT_S)
        except EngineError as error:
            self._missed(worker, str(error), suspect)
            return
        if suspect and worker.healthy:
            return
        was_in_service = worker.in_service
        if worker.healthy and not afresh:
            self._spawn(self.poll(worker))
        else:
            async with worker.returning:  # two checks may find it back at once
                if (afresh or not worker.healthy) and not await self._take_back(worker):
                    return
        worker.mark_up()
        if worker.state.frozen and not worker.state.pause:  # it was out of reach at the resume
            with contextlib.suppress(EngineError):
                await thaw_engine(worker)
                worker.state.apply(Event.THAW)
        self.self_test_if_due(worker)
        if worker.in_service and not was_in_service:
            self._fleet.gate.reconsider()

    async def _take_back(self, worker: Worker) -> bool:
        """Looks afresh at a worker that has just come up. Returns False if it must stay down."""
        for served in worker.served_models():
            served.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
        had_start_time = worker.state.started_at is not None
        await self.poll(worker)
        if worker.same_process is None and worker.state.weight_version and had_start_time:
            worker.mark_down("its metrics do not say whether it has restarted")
            return False
        if worker.same_process is None and worker.state.fault is not None:
            doubt_if_unproved(worker)
        worker.begin_epoch()  # it may serve another template
        worker.self_test_due = self._settings.exact_tokens != "off"
        worker.mark_up()
        return True

    async def prove_due(self, *, retry_doubted: bool = False) -> None:
        await self._proofs.prove_due()
        if retry_doubted:
            await self._proofs.retry_doubted()
        for worker in self._fleet.workers.values():
            self.self_test_if_due(worker)

    async def poll(self, worker: Worker) -> None:
        """Reads the worker's report and acts on it. The recorder fetches the report, since /metrics is large."""
        state = worker.state
        label_before, was_frozen, looked_at = state.label, state.frozen, time.monotonic()
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S):
                report = await self._recorder.ask(PollWorker(worker.ref))
        except (TimeoutError, Refusal):
            worker.same_process = None
            return
        finally:
            worker.polled_at = time.monotonic()
        if state.label != label_before:  # Pane has set it meanwhile, so the answer may be older than that
            report.label = state.label
        old, known = worker.report, (state.started_at, state.label)
        label_seen = state.label if state.label_is_known else None
        note_process(worker, report)
        _keep_names(worker, report)
        report.kv_tokens = report.kv_tokens or old.kv_tokens
        worker.report, worker.reported_at = report, worker.polled_at
        if report.tokens_computed != old.tokens_computed:
            worker.worked_at = worker.polled_at
        if report.queued:
            worker.queued_at = worker.polled_at
        if has_other_models := report.models.keys() != old.models.keys():
            self._fleet.learn_models(worker)
        if report.engine in ENGINES and report.engine != worker.engine.name and not worker.spec.engine:
            worker.mark_down(f"it has become {report.engine}")
        # A read of samples that waits for this poll must also wait for the verdict of an earlier poll.
        async with worker.judging:
            if await self.versions.note_label(worker, label_seen):
                self._spawn(self.prove_due())
            await self._note_sleep(worker, report.paused and not was_frozen, looked_at)
            # An engine that is loading weights may be too busy to give its label.
            if report.label is not None or not state.label_is_known:
                self.versions.confirm_until(worker, looked_at)
        if has_other_models or (state.started_at, state.label) != known:
            with contextlib.suppress(Refusal):
                await self._fleet.save()

    async def _note_sleep(self, worker: Worker, asleep: bool, looked_at: float) -> None:
        if asleep:
            if worker.state.apply(Event.FELL_ASLEEP):
                log.info("the engine of worker %s is paused or asleep", worker.id)
                self.versions.note_pause(worker, looked_at)
                self._spawn(self._watch_for_waking(worker))
                self._spawn(self._tell_shards())
            return
        await self.versions.judge_pause(worker)  # before it gets requests, which would blur its fingerprint
        if worker.state.apply(Event.WOKE):
            for served in worker.served_models():
                served.prove_if_on_trust()
            self._spawn(self.prove_due())
            self._fleet.gate.reconsider()

    def look_soon(self, worker: Worker) -> None:
        """The engine has aborted a turn, as it does when somebody pauses it. A short pause could go unseen."""
        self._spawn(self.freshen(worker))

    async def _watch_for_waking(self, worker: Worker) -> None:
        while worker.state.asleep and not self._fleet.is_removed(worker):
            await asyncio.sleep(_WAKING_POLL_S)
            if self._fleet.gate.held and worker.healthy and not worker.state.pause:
                await self.poll(worker)

    async def welcome(self, worker: Worker) -> None:
        """Checks a worker that was just added. If it has joined a pause, nothing runs there afterwards."""
        await self.check(worker, afresh=True)
        if (version := worker.spec.weight_version) is not None:
            synced = self._fleet.models.synced(None, [worker])
            if synced and ServedModel(worker) not in synced:  # the version is that of its adapters
                worker.state.weight_version = 0
            for served in synced:
                self._fleet.state_version(served, version)
        await self.prove_due()
        if worker.state.admission is Admission.CLOSING and not worker.slots:
            if test := self._self_tests.get(worker):
                await asyncio.wait([test], timeout=PROBE_GRACE_S)
            await seal([worker])
        self._fleet.gate.reconsider()
        await self._fleet.save()

    async def let_audits_finish(self) -> None:
        """A trainer reads its samples right after a pause or a drain, and needs the verdicts on the last turns."""
        with contextlib.suppress(TimeoutError, Refusal):
            await asyncio.wait_for(self._recorder.ask(Flush()), PROBE_GRACE_S)

    def self_test_if_due(self, worker: Worker) -> None:
        """A self-test runs the model, so on a paused or drained worker it stays due."""
        # It also waits for the fingerprint, which is sharpest on an idle worker.
        proof_comes_first = worker.state.proof_due and not worker.state.pause
        answers = worker.healthy and not worker.state.asleep
        if worker.self_test_due and answers and takes_probes(worker) and not proof_comes_first:
            worker.self_test_due = False
            self._self_tests[worker] = self._spawn(self._self_test(worker))

    def _on_dropped(self, worker: Worker) -> None:
        """The worker has closed an idle connection early, as a process does when it ends.

        Another process could be serving at its address before the next check, so it is checked at once.
        """
        is_due = time.monotonic() > worker.dropped_at + self._settings.health_interval_s
        if is_due and worker.healthy and _has_version(worker):
            worker.dropped_at = time.monotonic()
            self._spawn(self.after_failure(worker))
            self._spawn(self.poll(worker))

    def _missed(self, worker: Worker, cause: str, suspect: bool) -> None:
        worker.missed_checks += not suspect
        if suspect or worker.missed_checks >= _MISSES_TO_LEAVE or not worker.healthy:
            if worker.healthy:  # a shard's next request could reach another process at this address
                self._spawn(self._tell_shards())
            worker.mark_down(cause)
            self._fleet.gate.reconsider()
        if worker.missed_checks >= _MISSES_TO_CUT:
            worker.cut_all(f"worker {worker.id} stopped answering")

    async def _tell_shards(self) -> None:
        if self._fleet.share:
            await self._fleet.share()

    async def _self_test(self, worker: Worker) -> None:
        tested = worker.ref
        try:
            fault = await self._recorder.ask(SelfTest(tested, worker.base_model(None)))
        except Refusal:
            worker.self_test_due = True
        else:
            if worker.ref is tested:
                worker.state.apply(Event.SELF_TEST_FAILED if fault else Event.SELF_TEST_PASSED, fault)
                worker.bridge_failed &= fault is not None

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


async def _run_shared(
    running: dict[Worker, asyncio.Task[None]],
    worker: Worker,
    work: Callable[[Worker], Coroutine[Any, Any, None]],
) -> None:
    """Starts `work` unless it is running for this worker, and waits for it. Cancelling a caller leaves it running."""
    if worker not in running:
        running[worker] = asyncio.create_task(work(worker))
        running[worker].add_done_callback(lambda _: running.pop(worker))
    await asyncio.wait([running[worker]])


def _has_version(worker: Worker) -> bool:
    """Whether it has been given other weights than those it starts with, so that a restart would lose them."""
    return any(served.state.weight_version for served in worker.served_models())


def _keep_names(worker: Worker, report: WorkerReport) -> None:
    """A poll may lack the models, and an engine may name its model anew after each update of its weights."""
    old = worker.report
    if not report.models:
        report.models, report.parents, report.aliases = old.models, old.parents, old.aliases
        report.named_by_path, report.streams_lose_logprobs = old.named_by_path, old.streams_lose_logprobs
    elif report.named_by_path and old.models and worker.same_process is not False:
        (_, length), *adapters = report.models.items()
        name = next(iter(old.models))
        report.models, report.parents = {name: length, **dict(adapters)}, dict.fromkeys(report.parents, name)
