"""Which of the trainer's routes the front answers from its shards, and how."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from gateway.api import control, openapi, routes
from gateway.api.front import feed, lists, monitoring, sessions
from gateway.api.front.shards import Shards
from gateway.api.shapes import Json
from gateway.client.connection import AsyncConnection, Endpoint
from gateway.dialects.routes import MODEL_ROUTES
from gateway.fleet.shards.roster import Roster
from gateway.http.routes import TrainerRoute
from gateway.relay.app import App
from gateway.relay.context import Relay
from gateway.relay.downstream import Downstream
from gateway.relay.harness_headers import session_named_by

FEED_TIMEOUT_S = 10.0


def _describe(request: Request) -> Json:
    return openapi.document([*control.ROUTES, *routes.ROUTES, *feed.ROUTES])


_HANDLERS: dict[str, Callable[..., Any]] = {
    "POST /sessions": sessions.create,
    "DELETE /sessions/{session_id:path}": sessions.delete_one,
    "POST /sessions/batch_delete": sessions.delete,
    "POST /traces/query": sessions.traces,
    "POST /samples": sessions.samples,
    "GET /traces/{trace_id}": sessions.to_holder,
    "GET /samples/{sample_id}": sessions.to_holder,
    "GET /snapshots/{snapshot_id}": sessions.to_holder,
    "DELETE /snapshots/{snapshot_id}": sessions.to_holder,
    "GET /media/{sha256}": sessions.to_holder,
    "GET /sessions": lists.sessions,
    "GET /stats": lists.stats,
    "GET /report": lists.report,
    "GET /stats/parts": lists.stats_parts,
    "GET /report/parts": lists.refuse_parts,
    "GET /snapshots": lists.snapshots,
    "POST /admin/flush": lists.flush,
    "POST /admin/reclaim": lists.reclaim,
    "GET /finished": feed.follow,
    "GET /openapi.json": _describe,
    "GET /health": monitoring.health,
    "GET /health/workers": monitoring.workers_health,
    "GET /admin/workers": monitoring.workers,
    "GET /admin/stalls": monitoring.stalls,
    "GET /metrics": monitoring.metrics,
}


def handler_for(route: TrainerRoute) -> Callable[..., Any] | None:
    """None for a route that the front serves as any gateway does: those on the fleet, and the page's files."""
    if handler := _HANDLERS.get(f"{route.method} {route.path}"):
        return handler
    if "session_id" in route.param_convertors:
        return sessions.to_home
    is_of_session = route.path.startswith("/ui/api/") and route.path != "/ui/api/live_workers"
    return sessions.to_home_of_query if is_of_session else None


class FrontApp(App):
    def __init__(self, relay: Relay, roster: Roster) -> None:
        merged = [
            TrainerRoute(
                "relay", route.method, route.path, None, handler, {"needs_key": route.rule.needs_key}
            )
            for route in (*control.ROUTES, *routes.ROUTES)
            if (handler := handler_for(route))
        ]
        super().__init__(relay, [*merged, *feed.ROUTES, *control.ROUTES])
        self._max_control_bytes = relay.settings.max_body_bytes  # a logprob check passes through
        state = self._control.state
        state.shards = self._shards = Shards(roster)
        state.connection = AsyncConnection(Endpoint(relay.settings.admin_key or "", FEED_TIMEOUT_S))
        state.stopping = False

    def end_polls(self) -> None:
        self._control.state.stopping = True

    async def _serve_harness(self, client: Downstream, route: str | None, session_id: str | None) -> None:
        """A model call belongs on its session's `base_url`. One that comes here is sent on, and never relayed."""
        if route not in MODEL_ROUTES:
            await super()._serve_harness(client, route, session_id)
            return
        client.dialect = MODEL_ROUTES[route].dialect
        key = self._relay.access.check_harness(client)
        named, parent_id = session_named_by(client)
        name = (key and key.session_id) or session_id
        name = name or (self._relay.sessions.root_of(named, parent_id) if named else parent_id)
        # Calls with no id all go to one shard, since a turn joins only a session that its own shard has.
        home = await self._shards.home_of(name) if name else self._shards.place("")
        await client.read_body(self._relay.settings.max_body_bytes)
        await client.reply(
            307, [(b"location", home.url.encode() + client.with_query(client.scope["raw_path"]))], b""
        )
