"""/health and /metrics."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.workers import Worker, list_workers
from gateway.fleet.shards.follower import Follower
from gateway.http.pool import UpstreamError
from gateway.http.replies import json_reply
from gateway.http.routes import RouteTable
from gateway.ipc.calls import Scrape
from gateway.relay.context import Relay, relay_of
from probes.metrics import CONTENT_TYPE

SCRAPE_TIMEOUT_S = 2.0

ROUTES = RouteTable("relay")


class Health(msgspec.Struct):
    status: str
    fault: str | None
    weight_version: int
    paused: bool
    paused_s: float
    pause_alarm: bool
    held_requests: int


class FleetHealth(msgspec.Struct):
    workers: list[Worker]
    healthy: int
    total: int


@ROUTES.get(
    "/health",
    "Say whether turns can be recorded; needs no key",
    needs_key=False,
    reply=Health,
    other_statuses={503: "Failing"},
)
async def health(request: Request) -> Response:
    """See [health](reference/monitoring.md#health)."""
    relay = relay_of(request)
    fault = relay.backpressure.fault if relay.recorder.connected else "the recorder is not running"
    fault = fault or relay.backpressure.set_aside_fault
    fleet = relay.fleet
    if fleet.awaits_front and isinstance(relay.checks, Follower):
        fault = fault or f"the shard has not caught up with its front: {relay.checks.fault}"
    state = Health(
        status="failing" if fault else "ok",
        fault=fault,
        weight_version=fleet.saved.weight_version,
        paused=fleet.paused_s != 0,
        paused_s=round(fleet.paused_s, 3),
        pause_alarm=fleet.paused_s > relay.settings.pause_alarm_s,
        held_requests=fleet.gate.held + relay.backpressure.waiting,
    )
    return json_reply(state, 503 if fault else 200)


@ROUTES.get("/health/workers", "Count the healthy workers")
async def workers_health(request: Request) -> FleetHealth:
    workers = await list_workers(request)
    return FleetHealth(workers, healthy=sum(worker.healthy for worker in workers), total=len(workers))


@ROUTES.get("/metrics", "Get metrics for Prometheus", reply="text/plain")
async def metrics(request: Request) -> Response:
    """They are listed [below](#metrics)."""
    relay = relay_of(request)
    others = await asyncio.gather(_scrape(relay, "recorder"), _scrape(relay, "api"))
    relay.metrics.unscraped = others.count(None)
    text = b"".join([await relay.metrics.text(), *filter(None, others)])
    return Response(text, headers={"content-type": CONTENT_TYPE})


async def _scrape(relay: Relay, process: str) -> bytes | None:
    try:
        async with asyncio.timeout(SCRAPE_TIMEOUT_S):
            if process == "recorder":
                return (await relay.recorder.ask(Scrape())).text
            response = await relay.api.request(b"GET", b"/metrics", [])
            try:
                return await response.read_all() if response.status == 200 else None
            finally:
                response.close()
    except (TimeoutError, UpstreamError):
        return None
