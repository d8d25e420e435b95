"""What the relay counts."""

from collections.abc import Callable

from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from gateway.link.caller import Caller
from gateway.relay.intake import Intake
from probes.board import Board
from probes.loop_metrics import loop_metrics
from probes.metrics import Metrics

_WAITS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_OVERHEADS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5)


class RelayMetrics(Metrics):
    def __init__(self, fleet: Fleet, recorder: Caller, intake: Intake, board: Board) -> None:
        super().__init__()
        self.include(lambda: loop_metrics(board))
        self.open_requests = 0
        self.gauge(
            "pane_requests_open", "Requests not yet answered, of any kind.", lambda: self.open_requests
        )
        self.requests = self.counter(
            "pane_requests_total", "Requests by HTTP status; 499 if the client left first.", "side", "status"
        )
        self.first_byte = self.histogram(
            "pane_time_to_first_byte_seconds",
            "From a model request's arrival to its reply's start.",
            _WAITS_S,
        )
        self.added_latency = self.histogram(
            "pane_added_latency_seconds",
            "Time that Pane adds before a reply's first byte: bridges included, holds not.",
            _OVERHEADS_S,
        )
        self.unscraped = 0
        self.gauge("pane_unscraped_processes", "Processes missing from this scrape.", lambda: self.unscraped)
        self.gauge("pane_requests_in_flight", "Requests running on a worker.", lambda: fleet.in_flight)
        self.gauge("pane_requests_held", "Requests waiting at the gate.", lambda: fleet.held + intake.waiting)
        self.gauge("pane_buffered_bytes", "Request bodies in memory.", lambda: intake.buffered_bytes)
        self.gauge("pane_recorder_up", "Whether the recorder is connected.", lambda: recorder.connected)
        self.gauge("pane_recorder_backlog_bytes", "Bytes not yet committed.", lambda: recorder.backlog_bytes)
        self.gauge(
            "pane_recorder_backlog_seconds",
            "Age of the oldest uncommitted record.",
            lambda: recorder.backlog_s,
        )

        def per_worker(name: str, meaning: str, read: Callable[[Worker], float]) -> None:
            self.gauges(name, meaning, "worker", lambda: {w.id: read(w) for w in fleet.workers.values()})

        per_worker("pane_worker_healthy", "Whether the worker passes its checks.", lambda w: w.healthy)
        per_worker("pane_worker_requests", "Requests running on the worker.", lambda w: w.active_requests)
        per_worker("pane_worker_sessions", "Open sessions on the worker.", lambda w: w.open_sessions)
