"""The recorder's way to the workers. It keeps connections and proofs, but a worker's state is the relay's."""

import asyncio
import functools
import logging
from typing import NamedTuple

from gateway.engines.address import rank_of
from gateway.engines.client import EngineError, GateClosed
from gateway.engines.protocol import Engine, WorkerReport
from gateway.engines.registry import engine_at
from gateway.exact.self_test import Failure, TemplateProofs
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import PollWorker, SelfTest, SentPrompt, WorkerRef
from gateway.ipc.relay_calls import BridgeFailed, Compute, TakesProbes

log = logging.getLogger(__name__)


class KnownWorker(NamedTuple):
    ref: WorkerRef
    engine: Engine
    proofs_by_model: dict[str | None, TemplateProofs]

    def proofs(self, base_model: str | None) -> TemplateProofs:
        """An adapter has its base model's template, so Pane's own calls never run on an adapter."""
        if base_model not in self.proofs_by_model:
            self.proofs_by_model[base_model] = TemplateProofs(self.engine.renderer(base_model))
        return self.proofs_by_model[base_model]


class Workers:
    def __init__(self, relay: Caller, worker_key: str | None) -> None:
        self._relay = relay
        self._worker_key = worker_key
        self._known: dict[str, KnownWorker] = {}

    def get(self, ref: WorkerRef) -> KnownWorker:
        """What is known of the worker's latest epoch, which may be later than a slow record's."""
        known = self._known.get(ref.id)
        if known is None or known.ref.epoch < ref.epoch:
            if known:
                known.engine.client.pool.close_idle(0)
            gate = functools.partial(self._compute, ref.id)
            engine = engine_at(ref.url, self._worker_key, api_path=ref.api_path, name=ref.engine, gate=gate)
            known = self._known[ref.id] = KnownWorker(ref, engine, {})
        return known

    async def poll(self, call: PollWorker) -> WorkerReport:
        engine = self.get(call.worker).engine
        report, label, paused = await asyncio.gather(
            engine.monitor.report(rank_of(call.worker.url)),
            engine.weights.version_label(),
            engine.weights.is_paused(),
        )
        report.label, report.paused = label, report.paused or paused
        return report

    async def self_test(self, call: SelfTest) -> str | None:
        try:
            faults = await self.get(call.worker).proofs(call.base_model).self_test()
        except GateClosed as error:
            raise Refusal(503, "unavailable", str(error)) from error
        summary = "; ".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
        if summary:
            log.warning("worker %s cannot be given exact tokens for %s", call.worker.url, summary)
        return summary or None

    async def is_open(self, ref: WorkerRef) -> bool:
        return await self._relay.ask(TakesProbes(ref.id))

    def report_failed_bridge(self, ref: WorkerRef, sent: SentPrompt, failure: Failure) -> None:
        log.error("worker %s gets no more bridges for one shape of request: %s", ref.url, failure.cause)
        server = self.get(ref).engine.client.url
        for known in self._known.values():
            if known.engine.client.url == server:  # the ranks of one server share its template
                known.proofs(sent.base_model).blame(sent.shape, failure)
        self._relay.tell(BridgeFailed(ref.id))

    async def _compute(self, worker_id: str, path: str, body: bytes, timeout_s: float) -> bytes:
        try:
            computed = await self._relay.ask(Compute(worker_id, path, timeout_s, body))
        except Refusal as refusal:
            raise EngineError(refusal.message) from refusal
        if computed.error is not None:
            raise (GateClosed if computed.gate_closed else EngineError)(computed.error, computed.status)
        return computed.answer
