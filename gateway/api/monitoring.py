"""Routes on the gateway's own processes: their stalls, their pids and their share of the metrics."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from gateway.api import check_metrics
from gateway.api.shapes import Json
from gateway.api.store import Store, store_of
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from probes.board import Board
from probes.kernel import identity_of, status_of
from probes.stalls import Stall
from storage import snapshots, upkeep

ROUTES = RouteTable("api")


# This route and the next are needed most when the recorder is stuck, so they wait for no flush.
@ROUTES.get("/admin/stalls", "List event-loop stalls, newest first", flush="nothing", reply=list[Stall])
async def list_stalls(request: Request) -> Response:
    """It lists the last 200. Their `load` may change between releases."""
    for _ in range(100):
        if history := _board_of(request).history():
            return Response(history, media_type="application/json")
        await asyncio.sleep(0.01)
    raise Refusal(500, "internal_error", "The supervisor stopped while it was writing the stall history.")


@ROUTES.get("/admin/processes", "List the gateway's processes", flush="nothing")
async def list_processes(request: Request) -> list[Json]:
    """Each has `process`, `pid` and `identity`. These may change between releases."""
    slots = _board_of(request).slots
    return [
        {"process": name, "pid": slot.pid, "identity": identity_of(slot.pid)} for name, slot in slots.items()
    ]


@ROUTES.get("/metrics", flush="nothing")  # only the relay asks, and adds the answer to its own /metrics
def metrics(request: Request) -> Response:
    collector = _Collector(_board_of(request), store_of(request))
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


def _board_of(request: Request) -> Board:
    board: Board = request.app.state.board
    return board


@dataclass(slots=True)
class _Collector:
    board: Board
    store: Store

    def collect(self) -> Iterator[Metric]:
        yield from _process_metrics(self.board)
        yield from _database_metrics(self.store)
        yield from check_metrics.REGISTRY.collect()


def _process_metrics(board: Board) -> Iterator[Metric]:
    restarts = CounterMetricFamily("pane_process_restarts", "Times a process died", labels=["process"])
    cpu = CounterMetricFamily("pane_process_cpu_seconds", "User and kernel CPU time", labels=["process"])
    memory = GaugeMetricFamily("pane_process_resident_memory_bytes", "Resident memory", labels=["process"])
    pids = {"supervisor": os.getppid()}
    for name, slot in board.slots.items():
        restarts.add_metric([name], slot.restarts)
        pids[name] = slot.pid
    for name, pid in pids.items():
        if status := status_of(pid):
            cpu.add_metric([name], status.cpu_s)
            memory.add_metric([name], status.resident_bytes)
    yield from (restarts, cpu, memory)


def _database_metrics(store: Store) -> Iterator[Metric]:
    sizes = upkeep.sizes(store.db)
    yield GaugeMetricFamily("pane_database_bytes", "Size of the SQLite file", sizes.file_bytes)
    yield GaugeMetricFamily("pane_wal_bytes", "Size of its write-ahead log", sizes.wal_bytes)
    yield GaugeMetricFamily("pane_free_page_bytes", "Unused space inside the SQLite file", sizes.free_bytes)
    count, size_bytes = snapshots.totals(store.db)
    yield GaugeMetricFamily("pane_snapshots", "Samples pinned by failed logprob checks", count)
    yield GaugeMetricFamily("pane_snapshot_bytes", "Their size", size_bytes)
