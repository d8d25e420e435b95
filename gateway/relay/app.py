"""The relay's front door: sends each request to a worker, to the control routes or to the api process."""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Sequence

import msgspec
from starlette.types import Message, Receive, Scope, Send

from gateway.dialects.routes import MODEL_ROUTES
from gateway.fleet.shards.follower import Follower
from gateway.http.json import encode
from gateway.http.parsing import MAX_CONTROL_BODY_BYTES
from gateway.http.pool import Pool, UpstreamError
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteRule, TrainerRoute, app_of, unknown_route
from gateway.relay.api_rules import ApiRules
from gateway.relay.context import Relay
from gateway.relay.downstream import JSON, ClientGone, Downstream, reply_headers
from gateway.relay.harness_headers import session_named_by
from gateway.relay.request import relay_model_call
from gateway.relay.sessions import MAX_ID_CHARS

MAX_LISTED_SESSIONS, MAX_LISTING_BYTES = 256, 64 << 10
MODELS_TIMEOUT_S = 10.0
API_SILENCE_S = 1800.0  # well over the longest poll of the feed

_HARNESS_PATH = re.compile(
    rf"(?:/sessions/(?P<id>.+?))?/(?:v1/+(?P<route>{'|'.join(MODEL_ROUTES)}|models(?:/.*)?)|api/hello)/?",
    re.DOTALL,
)


class App:
    def __init__(self, relay: Relay, control_routes: Sequence[TrainerRoute]) -> None:
        self._relay = relay
        self._polls: set[asyncio.Timeout] = set()
        self._control = app_of(control_routes)
        self._control.state.relay = relay
        self._control_rules = [route.rule for route in control_routes]
        self._max_control_bytes = MAX_CONTROL_BODY_BYTES
        self._api_rules = ApiRules(relay.api)

    async def serve_harness_port(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self(scope, receive, send, model_routes_only=True)

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, model_routes_only: bool = False
    ) -> None:
        client = Downstream(scope, receive, send, self._relay.backpressure)
        harness = scope["method"] != "DELETE" and _HARNESS_PATH.fullmatch(scope["path"])
        self._relay.metrics.open_requests += 1
        try:
            if harness:
                await self._serve_harness(client, harness["route"], harness["id"])
            elif model_routes_only:
                raise Refusal(404, "unknown_route", "This port serves only the model routes.")
            else:
                await self._serve_trainer(client)
        except Refusal as refusal:
            await client.refuse(refusal)
        except ClientGone:
            pass
        except Exception:
            client.status = client.status or 500  # for the metric; the server sends the 500 itself
            raise
        finally:
            client.close()
            self._relay.metrics.open_requests -= 1
            side = "harness" if harness or model_routes_only else "trainer"
            self._relay.metrics.requests.labels(side, client.status or 499).inc()

    async def _serve_harness(self, client: Downstream, route: str | None, session_id: str | None) -> None:
        if route is None:  # Claude Code's check that the server is there
            await client.reply(200, JSON, b"{}")
            return
        if route in MODEL_ROUTES:
            client.dialect = MODEL_ROUTES[route].dialect
        if b"/v1/v1/messages" in client.scope["raw_path"]:
            # The first /v1 would be read as part of the session's id, and the turns would miss their reward.
            message = "The URL has /v1 twice. Anthropic's clients add it themselves, so leave it out of their base URL."
            raise Refusal(400, "bad_session_id", message)
        key = self._relay.access.check_harness(client)
        method = "POST" if route in MODEL_ROUTES else "GET"
        if client.scope["method"] != method:
            raise Refusal(405, "method_not_allowed", f"/v1/{route} takes {method} requests only.")
        if key:  # the key's session outranks the headers, which some harnesses fill with an id of their own
            session_id = await self._relay.sessions.confined_to(key, session_id)
        if route in MODEL_ROUTES:
            named, parent_id = ("", "") if session_id else session_named_by(client)
            owner = session_id or (named and parent_id) or named
            client.admit_model_call(owner if len(owner) <= MAX_ID_CHARS else None)
            await relay_model_call(self._relay, client, route, session_id, key)
        elif route.rstrip("/") == "models":
            await self._serve_models(client)
        else:
            raise Refusal(404, "unknown_route", f"/v1/{route} is not a route that Pane relays.")

    async def _serve_models(self, client: Downstream) -> None:
        workers = [worker for worker in self._relay.fleet.workers.values() if worker.healthy]
        if not workers:
            raise Refusal(503, "no_healthy_worker", "No healthy worker can list its models.")
        lengths = {name: length for worker in workers for name, length in worker.report.models.items()}
        if whole := [
            worker
            for worker in workers
            if worker.report.models.keys() == lengths.keys() and not worker.report.named_by_path
        ]:
            worker = min(whole, key=lambda worker: (worker.state.drained, len(worker.slots)))
            await _pass_through(client, worker.pool, f"{worker.api_path}/models".encode(), to_worker=True)
        else:
            owner = workers[0].engine.name
            cards = [
                {"id": name, "object": "model", "created": 0, "owned_by": owner, "max_model_len": length}
                for name, length in lengths.items()
            ]
            await client.reply(200, JSON, encode({"object": "list", "data": cards}))

    async def _serve_trainer(self, client: Downstream) -> None:
        rule, session_id = _rule_for(client, self._control_rules)
        is_control = rule is not None
        if not is_control:
            rule, session_id = _rule_for(client, await self._api_rules.get())
        if rule is None or rule.needs_key:
            self._relay.access.check_trainer(client)
        if rule is None:
            await client.read_body(self._relay.settings.max_body_bytes)
            raise unknown_route(client.scope["method"], client.scope["path"])
        if rule.needs_key:
            client.admit_trainer()
        if is_control:
            await self._serve_control(client, rule, session_id)
        elif rule.long_poll:
            await self._serve_poll(client, rule, session_id)
        else:
            await self._serve_read(client, rule, session_id)

    async def _serve_control(self, client: Downstream, rule: RouteRule, session_id: str | None) -> None:
        # The body is read here, not by the route, so that it counts against max_buffered_bytes.
        body = await client.read_body(self._max_control_bytes) if rule.needs_key else b""
        if rule.changes_fleet and isinstance(follower := self._relay.checks, Follower):
            await _pass_through(client, follower.front, client.scope["raw_path"], body)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await client.receive()

        await self._flush_for(rule, session_id, body)
        await self._control(client.scope, receive, client.send)

    async def _serve_poll(self, client: Downstream, rule: RouteRule, session_id: str | None) -> None:
        try:
            async with asyncio.timeout(None) as poll:
                self._polls.add(poll)
                try:
                    await self._serve_read(client, rule, session_id)
                finally:
                    self._polls.remove(poll)
        except TimeoutError:
            if not client.answered:
                raise Refusal(503, "unavailable", "The gateway is stopping; ask again.") from None

    def end_polls(self) -> None:
        """Ends the long polls. A trainer always has one open, and a shutdown should not wait for it."""
        for poll in self._polls:
            poll.reschedule(0)

    async def _serve_read(self, client: Downstream, rule: RouteRule, session_id: str | None) -> None:
        # A caller without the key gets no room for a body.
        body = await client.read_body(self._relay.settings.max_body_bytes) if rule.needs_key else b""
        await self._flush_for(rule, session_id, body)
        await _pass_through(client, self._relay.api, client.scope["raw_path"], body)

    async def _flush_for(self, rule: RouteRule, session_id: str | None, body: bytes) -> None:
        if rule.flush == "nothing":
            return
        session_ids = _listed_in(body) if rule.flush == "listed" else None
        if rule.flush == "session" and session_id is not None:
            session_ids = {session_id}
        if rule.hands_out_turns:
            await self._relay.confirm_versions(session_ids)
        if session_ids is None:
            await self._relay.flush()
        else:
            await asyncio.gather(*map(self._relay.flush, session_ids))


class _Listing(msgspec.Struct):
    session_ids: set[str]


def _listed_in(body: bytes) -> set[str] | None:
    """None stands for all sessions: one flush is cheaper than very many, and a bad body is refused later."""
    if len(body) <= MAX_LISTING_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            session_ids = msgspec.json.decode(body, type=_Listing).session_ids
            return session_ids if len(session_ids) <= MAX_LISTED_SESSIONS else None
    return None


def _rule_for(client: Downstream, rules: Iterable[RouteRule]) -> tuple[RouteRule | None, str | None]:
    """The first rule that fits the request, and the session that its path names."""
    for rule in rules:
        if match := rule.match(client.scope["method"], client.scope["path"]):
            return rule, match.groupdict().get("session_id")
    return None, None


async def _pass_through(
    client: Downstream, pool: Pool, path: bytes, body: bytes = b"", *, to_worker: bool = False
) -> None:
    method = client.scope["method"].replace("HEAD", "GET").encode()
    target, headers = client.with_query(path), client.forwarded_headers()
    silence_s = MODELS_TIMEOUT_S if to_worker else API_SILENCE_S
    try:
        with client.watched():
            response = await asyncio.wait_for(pool.request(method, target, headers, [body]), silence_s)
            try:
                await client.begin(response.status, reply_headers(response))
                while chunk := await asyncio.wait_for(response.read_some(), silence_s):
                    await client.write(chunk)
                await client.write(b"", last=True)
            finally:
                response.close()
    except (UpstreamError, TimeoutError) as error:
        if not client.answered:
            code = "upstream_failed" if to_worker else "unavailable"
            cause = str(error) or f"no answer came within {silence_s:g} s"
            raise Refusal(503, code, f"The request could not be served: {cause}.") from error
