"""Answering the recorder, which must come through the relay to run a model or to change a worker's state."""

import asyncio
import contextlib
import os
import socket

from gateway.engines.client import EngineError, GateClosed
from gateway.fleet.fleet import Fleet
from gateway.fleet.own_calls import run_probe, takes_probes
from gateway.ipc.answerer import Answerer
from gateway.ipc.relay_calls import BridgeFailed, Compute, Computed, SessionFull, TakesProbes
from gateway.relay.sessions import Sessions


async def answer_recorder(fleet: Fleet, sessions: Sessions, socket_path: str) -> None:
    """Runs until it is cancelled."""

    async def compute(call: Compute) -> Computed:
        worker = fleet.find_even_if_removed(call.worker_id)
        if worker is None or not takes_probes(worker):
            return Computed(error=f"worker {call.worker_id} is paused, drained or removed", gate_closed=True)
        try:
            return Computed(await run_probe(worker, call.path, call.body, call.timeout_s))
        except EngineError as error:
            return Computed(error=str(error), status=error.status, gate_closed=isinstance(error, GateClosed))

    def is_open(call: TakesProbes) -> bool:
        worker = fleet.find_even_if_removed(call.worker_id)
        return worker is not None and takes_probes(worker)

    def bridge_failed(call: BridgeFailed) -> None:
        failed = fleet.find_even_if_removed(call.worker_id)
        for worker in fleet.workers.values():
            if failed and worker.url == failed.url:  # the ranks of one server share its template
                worker.self_test_due = worker.bridge_failed = True

    def session_full(call: SessionFull) -> None:
        if session := sessions.live(call.session_id):
            session.full = True

    with contextlib.suppress(FileNotFoundError):
        os.unlink(socket_path)  # left by the relay before this one
    answerer = Answerer(
        "relay",
        [
            Compute.answered_by(compute),
            SessionFull.answered_by(session_full),
            TakesProbes.answered_by(is_open),
            BridgeFailed.answered_by(bridge_failed),
        ],
    )
    await answerer.serve(socket.create_server(socket_path, family=socket.AF_UNIX), asyncio.Event())
