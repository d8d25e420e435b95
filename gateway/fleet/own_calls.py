"""The gate for Pane's own calls that run the model: audits, self-tests, fingerprints and warming."""

import asyncio

import msgspec

from gateway.engines.client import GateClosed
from gateway.fleet.slot import Probe
from gateway.fleet.state import Admission, Duty, Event
from gateway.fleet.worker import Worker

PROBE_GRACE_S = 10.0  # how long a pause or a drain lets audits and self-tests finish, before it cuts them


def takes_probes(worker: Worker) -> bool:
    state = worker.state
    return not (state.frozen or state.duty is Duty.DRAINED or state.admission is Admission.CLOSED)


async def run_probe(worker: Worker, path: str, body: bytes, timeout_s: float) -> bytes:
    """Passing the gate and being counted are one step, as for a turn."""
    if not (takes_probes(worker) or worker.proving):
        raise GateClosed(f"worker {worker.id} is paused or drained")
    worker.probes.add(probe := Probe())
    try:
        async with probe.scope:
            return await worker.engine.client.fetch("POST", path, msgspec.Raw(body), timeout_s)
    except TimeoutError:
        raise GateClosed(f"worker {worker.id} was paused or drained") from None
    finally:
        worker.probes.remove(probe)
        probe.ended.set()


async def seal(workers: list[Worker]) -> None:
    """Returns once none of Pane's own calls runs on these paused or drained workers."""
    for worker in workers:
        worker.state.apply(Event.SEAL)
    probes = [probe for worker in workers for probe in worker.probes]
    for probe in probes:
        probe.cut()
    await asyncio.gather(*(probe.ended.wait() for probe in probes))
