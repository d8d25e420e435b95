"""What the relay counts."""

from collections.abc import Callable

from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from gateway.http.connections import GROUPS, Connections
from gateway.ipc.caller import Caller
from gateway.relay.backpressure import Backpressure
from gateway.runtime.settings import Settings
from probes.board import Board
from probes.loop_metrics import loop_metrics
from probes.metrics import Metrics

_WAITS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_OVERHEADS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5)


class RelayMetrics(Metrics):
    def __init__(
        self, settings: Settings, fleet: Fleet, recorder: Caller, backpressure: Backpressure, board: Board
    ) -> None:
        super().__init__()
        self.include(lambda: loop_metrics(board))
        self.open_requests = 0
        self.gauge(
            "pane_requests_open", "Requests not yet answered, of any kind.", lambda: self.open_requests
        )
        self.requests = self.counter(
            "pane_requests_total", "Requests by HTTP status; 499 if the client left first.", "side", "status"
        )
        self.listeners: list[Connections] = []
        self.gauges(
            "pane_connections",
            "Open client connections.",
            "state",
            lambda: {name: sum(len(each.groups[name]) for each in self.listeners) for name in GROUPS},
        )
        self.connections_shed = self.counter(
            "pane_connections_shed_total", "Connections closed or refused for lack of room."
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
        self.gauge(
            "pane_requests_held",
            "Requests waiting at the gate.",
            lambda: fleet.gate.held + backpressure.waiting,
        )
        self.gauge("pane_buffered_bytes", "Request bodies in memory.", lambda: backpressure.buffered_bytes)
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
        per_worker("pane_worker_active_requests", "Requests running on the worker.", lambda w: len(w.slots))
        per_worker("pane_worker_open_sessions", "Open sessions on the worker.", lambda w: len(w.seated))
        per_worker(
            "pane_worker_in_service", "Whether it is healthy, undrained and trusted.", lambda w: w.in_service
        )
        per_worker(
            "pane_worker_sick", "Whether it is left for failing turns.", lambda w: bool(w.state.sickness)
        )
        per_worker(
            "pane_worker_version_unknown",
            "Whether its weights have changed unannounced.",
            lambda w: any(each.state.unannounced for each in w.served_models()),
        )
        per_worker("pane_worker_paused", "Whether its gate is closed.", lambda w: bool(w.state.pause))
        per_worker("pane_worker_weight_version", "Its weight version.", lambda w: w.state.weight_version)
        per_worker("pane_worker_context_tokens", "KV claimed by its sessions.", lambda w: w.claimed_tokens)
        per_worker("pane_worker_kv_capacity_tokens", "Its KV cache, or 0.", lambda w: w.report.kv_tokens or 0)
        self.continued = self.counter(
            "pane_continued_attempts_total", "Cut turns that went on from their tokens."
        )
        self.redone = self.counter("pane_redone_attempts_total", "Attempts that were redone unseen.")
        self.gauge("pane_weight_version", "The latest weight version.", lambda: fleet.saved.weight_version)
        self.gauge("pane_paused_seconds", "The age of the oldest pause.", lambda: fleet.paused_s)
        self.gauge(
            "pane_pause_alarm", "Whether that is too long.", lambda: fleet.paused_s > settings.pause_alarm_s
        )
