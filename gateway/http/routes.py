"""What the trainer's routes share: reading a request into a typed struct, and answering in JSON."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from gateway.http.body import as_utf8
from gateway.http.refusal import Refusal

T = TypeVar("T")

MAX_CONTROL_BODY_BYTES = 1 << 20  # these bodies are parsed on the relay's loop
MAX_IDS = 10_000  # in one request
MAX_NESTING = 100  # of a trainer's body: what is stored must be readable again from deep in a call stack
_CHUNK_BYTES = 256 << 10


def _plain(value: Any) -> Any:
    return value.tolist()  # NumPy's arrays and numbers


encode = msgspec.json.Encoder(enc_hook=_plain).encode


def json_reply(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def json_list(items: Iterator[Any]) -> Response:
    """Streams, so that a large answer is never whole in memory."""
    first = list(itertools.islice(items, 1))  # now, while a failure can still be answered with a status

    def chunks() -> Iterator[bytes]:
        chunk = bytearray(b"[")
        for count, item in enumerate(itertools.chain(first, items)):
            chunk += b"," if count else b""
            chunk += encode(item)
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk + b"]")

    return StreamingResponse(chunks(), media_type="application/json")


async def body_of(request: Request, shape: type[T], max_bytes: int = MAX_CONTROL_BODY_BYTES) -> T:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise Refusal(413, "body_too_large", f"The body is over this route's limit of {max_bytes} bytes.")
    try:
        document = as_utf8(bytes(body)).removeprefix(b"\xef\xbb\xbf").strip() or b"{}"
        value = msgspec.json.decode(document, type=shape)
        if document.count(b"{") + document.count(b"[") > MAX_NESTING:
            _check_nesting(value, MAX_NESTING)
        return value
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"Bad request body: {error}") from error


def _check_nesting(value: Any, levels_left: int) -> None:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels_left - 1)


def query_of(request: Request, shape: type[T]) -> T:
    try:
        return msgspec.convert({k: v for k, v in request.query_params.items() if v}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, "bad_request", f"Bad query: {error}") from error


def post_route(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    async def without_query(request: Request) -> Response:
        if request.query_params:
            names = ", ".join(request.query_params)
            raise Refusal(400, "bad_request", f"A POST takes a JSON body, not a query string ({names}).")
        return await endpoint(request)

    return Route(path, without_query, methods=["POST"])


def app_of(routes: Sequence[BaseRoute]) -> Starlette:
    handlers = dict.fromkeys((Refusal, HTTPException, Exception), _refuse)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, HTTPException):  # also a 405: any path under /sessions/ can be read as an id
        route = f"{request.method} {request.scope['path']}"
        refusal = Refusal(404, "unknown_route", f"{route} is not a route that Pane serves.")
    else:
        refusal = Refusal(500, "internal_error", f"The gateway failed: {error!r}")
    headers = {name.decode(): value.decode() for name, value in refusal.headers()}
    return Response(refusal.body(), refusal.status, headers)
