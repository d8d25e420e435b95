"""Declaring a trainer's route. Serving it, guarding it and /openapi.json all follow from the declaration.

    ROUTES = RouteTable("api")

    @ROUTES.get("/sessions/{session_id:path}/turns", "List a session's turns", flush="session")
    def list_turns(request: Request, session_id: str, query: Page) -> list[Turn]: ...

The handler's signature gives the types. After the request it takes the path's parameters by name, and `query`
or `body` already parsed. Its result is sent as JSON. A plain function runs in a thread, so it may read SQLite.
The summary and the handler's docstring make the route's row in docs/reference.md, which `make reference` writes.
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, TypeVar, Unpack, get_type_hints

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.http.parsing import body_of, query_of
from gateway.http.refusal import Refusal
from gateway.http.replies import json_reply

Handler = TypeVar("Handler", bound=Callable[..., Any])
Process = Literal["relay", "api"]
# "session" is the one that `session_id` in the path names, and "listed" are those in the body's `session_ids`.
Flush = Literal["nothing", "session", "listed", "all"]

RULES_PATH = "/route_rules"  # where the api process tells the relay its routes' rules


class Options(TypedDict, total=False):
    needs_key: bool  # true by default
    flush: Flush  # the turns to commit first; by default all for the api process, and nothing for the relay
    hands_out_turns: bool  # the workers' labels are looked at first, in case the weights changed unannounced
    changes_fleet: bool  # a shard passes it on to its front
    long_poll: bool  # a shutdown ends it at once
    reply: Any  # for a handler that returns a Response: the type of its JSON, or else its media type
    other_statuses: Mapping[int, str]  # those besides 200 that come with the same type, and their meaning
    read_body: Callable[[Request, Any], Awaitable[Any]]  # in place of `body_of`


class RouteRule(msgspec.Struct):
    """What the relay must know of a route before it lets a request through."""

    methods: set[str]
    path_pattern: str
    needs_key: bool
    flush: Flush
    long_poll: bool
    hands_out_turns: bool
    changes_fleet: bool

    def match(self, method: str, path: str) -> re.Match[str] | None:
        return re.match(self.path_pattern, path) if method in self.methods else None


class TrainerRoute(Route):
    def __init__(
        self,
        process: Process,
        method: str,
        path: str,
        summary: str | None,
        handler: Callable[..., Any],
        options: Options,
    ) -> None:
        super().__init__(path, self._answer, methods=[method], name=handler.__name__)
        types = get_type_hints(handler)
        self.method = method
        self.summary = summary  # None for an internal route, which /openapi.json leaves out
        self.details = inspect.getdoc(handler) or ""
        self.body: Any = types.get("body")
        self.query: Any = types.get("query")
        self.reply: Any = options.get("reply", types["return"])
        self.other_statuses = options.get("other_statuses", {})
        self.rule = RouteRule(
            methods={method, "HEAD"} if method == "GET" else {method},
            path_pattern=self.path_regex.pattern,
            needs_key=options.get("needs_key", True),
            flush=options.get("flush", "all" if process == "api" else "nothing"),
            long_poll=options.get("long_poll", False),
            hands_out_turns=options.get("hands_out_turns", False),
            changes_fleet=options.get("changes_fleet", False),
        )
        self._handler = handler
        self._read_body = options.get("read_body", body_of)

    async def _answer(self, request: Request) -> Response:
        if self.method == "POST" and request.query_params:
            names = ", ".join(request.query_params)
            raise Refusal(400, "bad_request", f"A POST takes a JSON body, not a query string ({names}).")
        arguments = dict(request.path_params)
        if self.query:
            arguments["query"] = query_of(request, self.query)
        if self.body:
            arguments["body"] = await self._read_body(request, self.body)
        if inspect.iscoroutinefunction(self._handler):
            return _as_response(await self._handler(request, **arguments))
        return await run_in_threadpool(lambda: _as_response(self._handler(request, **arguments)))


def _as_response(result: Any) -> Response:
    return result if isinstance(result, Response) else json_reply(result)


class RouteTable(list[TrainerRoute]):
    """One module's routes, and the process that serves them. They are matched in the order declared."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def get(
        self, path: str, summary: str | None = None, **options: Unpack[Options]
    ) -> Callable[[Handler], Handler]:
        return self._declare("GET", path, summary, options)

    def post(
        self, path: str, summary: str | None = None, **options: Unpack[Options]
    ) -> Callable[[Handler], Handler]:
        return self._declare("POST", path, summary, options)

    def delete(
        self, path: str, summary: str | None = None, **options: Unpack[Options]
    ) -> Callable[[Handler], Handler]:
        return self._declare("DELETE", path, summary, options)

    def _declare(
        self, method: str, path: str, summary: str | None, options: Options
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.append(TrainerRoute(self._process, method, path, summary, handler, options))
            return handler

        return add


def app_of(routes: Iterable[Route]) -> Starlette:
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), _refuse)
    app = Starlette(routes=list(routes), exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


def unknown_route(method: str, path: str) -> Refusal:
    """Also for a wrong method. Any path under /sessions/ can be read as an id, so a 405 would mislead."""
    return Refusal(404, "unknown_route", f"{method} {path} is not a route that Pane serves.")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = unknown_route(request.method, request.scope["path"])
    else:
        refusal = Refusal(500, "internal_error", f"The gateway failed: {error!r}")
    headers = {name.decode(): value.decode() for name, value in refusal.headers()}
    return Response(refusal.body(), refusal.status, headers)
