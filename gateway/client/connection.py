"""The client's network I/O, in a blocking and an async form.

The rest of the client is written once, as `Steps`: a generator that yields requests. A connection sends each
request, and resumes the generator with the response, or throws a PaneError into it.
"""

import asyncio
import json
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import httpx
import numpy as np

from gateway.client.errors import PaneError, PaneWarning

T = TypeVar("T")
Json = dict[str, Any]

# The gateway closes idle connections. Dropping them sooner here keeps a request from racing with that close.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2.0)


@dataclass(frozen=True, slots=True)
class HttpRequest:
    url: str
    body: dict[str, Any] | bytes | None = None  # makes it a POST; bytes are JSON that is already written
    query: dict[str, Any] | None = None
    silent_s: float = 0.0  # how long the gateway may rightly take, on top of the client's timeout
    delay_s: float = 0.0  # before it is sent
    sink: Callable[[bytes], None] | None = None  # takes a successful reply's body as it arrives
    session_id: str | None = None  # for a proxy that picks the shard, where the URL names no session
    any_status: bool = False  # return an error response to the caller, instead of raising PaneError
    method: str | None = None  # if it is neither GET nor POST


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    content: bytes


class Together(NamedTuple):
    """Yielded in place of a call, to run these at once. The answer is a list of their results."""

    branches: "list[Steps[Any]]"


Steps = Generator[HttpRequest | Together, Any, T]


class Endpoint:
    """Builds requests with the admin key and the timeout, and reports network errors as PaneError."""

    def __init__(self, admin_key: str | None, timeout_s: float) -> None:
        key = (os.environ.get("PANE_ADMIN_KEY", "") if admin_key is None else admin_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("The admin key must be printable ASCII.")
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        self._timeout_s = timeout_s

    def request(self, call: HttpRequest) -> httpx.Request:
        headers = httpx.Headers(self._headers, encoding="utf-8")
        if call.session_id:
            headers["x-session-id"] = call.session_id
        return httpx.Request(
            call.method or ("GET" if call.body is None else "POST"),
            call.url,
            params=call.query,
            content=as_json(call.body) if isinstance(call.body, dict) else call.body,
            headers=headers,
            extensions={
                "timeout": httpx.Timeout(self._timeout_s, read=self._timeout_s + call.silent_s).as_dict()
            },
        )

    @contextmanager
    def reporting(self, call: HttpRequest) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise PaneError(f"No whole answer came from {call.url}: {error!r}", "unreachable") from error


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = httpx.Client(limits=_LIMITS, trust_env=False)

    def run(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    reply = self._send(call) if isinstance(call, HttpRequest) else self._run_all(call)
                except PaneError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result

    def close(self) -> None:
        self._http.close()

    def _run_all(self, together: Together) -> list[Any]:
        threads = ThreadPoolExecutor(max(len(together.branches), 1))
        try:
            return list(threads.map(self.run, together.branches))
        finally:
            threads.shutdown(wait=False)  # Ctrl-C need not wait for a long pause

    def _send(self, call: HttpRequest) -> HttpResponse:
        if call.delay_s:
            time.sleep(call.delay_s)
        with self._endpoint.reporting(call):
            response = self._http.send(self._endpoint.request(call), stream=True)
            try:
                if not (call.sink and response.is_success):
                    return _reply(call, response, response.read())
                for chunk in response.iter_bytes():
                    call.sink(chunk)
                return _reply(call, response, b"")
            finally:
                response.close()


class AsyncConnection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = httpx.AsyncClient(limits=_LIMITS, trust_env=False)

    async def run(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    reply = await (self._send(call) if isinstance(call, HttpRequest) else self._run_all(call))
                except PaneError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result

    async def close(self) -> None:
        await self._http.aclose()

    async def _run_all(self, together: Together) -> list[Any]:
        return await asyncio.gather(*map(self.run, together.branches))

    async def _send(self, call: HttpRequest) -> HttpResponse:
        if call.delay_s:
            await asyncio.sleep(call.delay_s)
        with self._endpoint.reporting(call):
            response = await self._http.send(self._endpoint.request(call), stream=True)
            try:
                if not (call.sink and response.is_success):
                    return _reply(call, response, await response.aread())
                async for chunk in response.aiter_bytes():
                    call.sink(chunk)
                return _reply(call, response, b"")
            finally:
                await response.aclose()


@contextmanager
def decoding(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise PaneError(f"The gateway's answer about {what} cannot be read: {error!r}") from error


def _reply(call: HttpRequest, response: httpx.Response, content: bytes) -> HttpResponse:
    if missing := response.headers.get("x-pane-missing-shards"):
        warnings.warn(
            f"The answer to {response.url.path} lacks the shard {missing}.", PaneWarning, stacklevel=1
        )
    if response.is_success or call.any_status:
        return HttpResponse(response.status_code, response.headers, content)
    try:
        refusal = json.loads(content)["error"]
        message, code = refusal["message"], refusal["code"]
    except (ValueError, LookupError, TypeError):
        message, code = f"{response.url} answered {content[:300]!r}", "bad_reply"
    raise PaneError(f"{message} ({response.status_code} {code})", code, status=response.status_code)


def as_json(body: object) -> bytes:
    """The json module refuses NaN, which msgspec would write as null."""
    return json.dumps(
        body, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_plain
    ).encode()


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")
