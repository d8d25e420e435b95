"""/health and /metrics."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.http.pool import UpstreamError
from gateway.http.routes import json_reply
from gateway.ipc.calls import Scrape
from gateway.relay.context import Relay, relay_of
from probes.metrics import CONTENT_TYPE

SCRAPE_TIMEOUT_S = 2.0


async def health(request: Request) -> Response:
    relay = relay_of(request)
    fault = relay.backpressure.fault if relay.recorder.connected else "the recorder is not running"
    fleet = relay.fleet
    state = {
        "status": "failing" if fault else "ok",
        "fault": fault,
        "weight_version": fleet.saved.weight_version,
        "paused": fleet.paused_s != 0,
        "paused_s": round(fleet.paused_s, 3),
        "pause_alarm": fleet.paused_s > relay.settings.pause_alarm_s,
        "held_requests": fleet.gate.held + relay.backpressure.waiting,
    }
    return json_reply(state, 503 if fault else 200)


async def workers_health(request: Request) -> Response:
    workers = [worker.describe() for worker in relay_of(request).fleet.workers.values()]
    healthy = sum(worker.healthy for worker in workers)
    return json_reply({"workers": workers, "healthy": healthy, "total": len(workers)})


async def metrics(request: Request) -> Response:
    relay = relay_of(request)
    others = await asyncio.gather(_scrape(relay, "recorder"), _scrape(relay, "api"))
    relay.metrics.unscraped = others.count(None)
    text = b"".join([await relay.metrics.text(), *filter(None, others)])
    return Response(text, headers={"content-type": CONTENT_TYPE})


async def _scrape(relay: Relay, process: str) -> bytes | None:
    try:
        async with asyncio.timeout(SCRAPE_TIMEOUT_S):
            if process == "recorder":
                return (await relay.recorder.ask_with_blob(Scrape(), None))[1]
            response = await relay.api.request(b"GET", b"/metrics", [])
            try:
                return await response.read_all() if response.status == 200 else None
            finally:
                response.close()
    except (TimeoutError, UpstreamError):
        return None


ROUTES = [Route("/health", health), Route("/health/workers", workers_health), Route("/metrics", metrics)]
