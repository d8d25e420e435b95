"""A small HTTP/1.1 client on httptools: pooled connections, bodies written in pieces and read as they come."""

import asyncio
import functools
import math
import ssl
import time
from collections.abc import Callable, Sequence
from typing import cast
from urllib.parse import urlsplit

import httptools

Headers = list[tuple[bytes, bytes]]

CONNECT_TIMEOUT_S = 5.0
IDLE_S = 3.0  # vLLM closes an idle connection at 5 s; leaving first avoids sending into its close
MAX_REPLY_BYTES = 1 << 30  # a reply is kept whole until it is recorded
_READ_AHEAD_BYTES = 4 << 20


class UpstreamError(Exception):
    """The server could not be reached, or its reply broke off."""


class Unreachable(UpstreamError):
    pass


class Response(asyncio.Protocol):
    """A connection, and the reply that is being read from it. Its user must `close` it."""

    status: int
    headers: Headers

    def __init__(self, idle: list["Response"], max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self.idle_since = 0.0
        self.usable = True
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._reset()

    def _reset(self) -> None:
        self.status, self.headers = 0, []
        self._complete = self._keep_alive = self._paused = False
        self._chunks: list[bytes] = []
        self._buffered = self._received = 0
        self._fault: str | None = None
        # Offered each piece that a reader is waiting for. If it takes one, the reader is not woken for it.
        self.shortcut: Callable[[bytes], bool] | None = None

    async def start(self, pieces: Sequence[bytes | memoryview]) -> None:
        if not self.usable:  # a dying server accepts a connection and drops it at once
            raise UpstreamError(self._fault)
        self._reset()
        self._transport.writelines(pieces)
        while not self.status:
            await self._more()

    @property
    def heard(self) -> bool:
        return self._received > 0

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.headers if key == name), b"")

    async def read_some(self) -> bytes:
        """All that has arrived, waiting if that is nothing; b"" at the end."""
        while not self._chunks:
            if self._complete:
                return b""
            await self._more()
        return self._take()

    async def read_all(self) -> bytes:
        while not self._complete:
            self._buffered = 0
            await self._more()
        return self._take()

    def close(self) -> None:
        """Keeps the connection if its reply is complete. Otherwise hangs up, which cancels the generation."""
        self.shortcut = None
        if (
            self._complete
            and self._keep_alive
            and self.usable
            and not self._transport.get_write_buffer_size()
        ):
            self._take()
            self._resume()
            self.idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self.hang_up()

    def hang_up(self) -> None:
        self.usable = False
        self._transport.abort()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._buffered = 0
        return data

    def _more(self) -> "asyncio.Future[None]":
        if self._fault is not None:
            raise UpstreamError(self._fault)
        self._resume()
        self._waiter = self._loop.create_future()
        return self._waiter

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._transport.resume_reading()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > self._max_bytes:
            self._fault = f"the reply is over the limit of {self._max_bytes} bytes"
            self.hang_up()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fault = f"the reply is not HTTP ({error})"
            self.hang_up()
        awaited = self._waiter is not None and not (self._waiter.done() or self._complete or self._fault)
        if self.shortcut and awaited and len(self._chunks) == 1 and self.shortcut(self._chunks[0]):
            self._take()
            return
        if self._buffered > _READ_AHEAD_BYTES and self.usable and not (self._paused or self._complete):
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.usable = False
        framed = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not framed and exc is None and self._fault is None:
            self._complete = True  # a body without a length ends with its connection
        self._fault = (
            self._fault or f"the connection was {'reset' if exc else 'closed'} before the reply ended"
        )
        self._wake()

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a reply to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers = []
        else:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._buffered += len(body)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)


class Pool:
    """Connections to one server, as many as are needed at once."""

    def __init__(self, url: str, headers: Headers | None = None, *, unix_path: str | None = None) -> None:
        self._url = urlsplit(url)
        self._unix_path = unix_path
        self._root = self._url.path.encode()
        self._fixed = _encode([(b"host", self._url.netloc.encode()), *(headers or [])])
        self._idle: list[Response] = []

    async def request(
        self, method: bytes, target: bytes, headers: Headers, body: Sequence[bytes | memoryview] = ()
    ) -> Response:
        """Returns once the reply's headers are in."""
        head = b"%s %s%s HTTP/1.1\r\n%s%scontent-length: %d\r\n\r\n" % (
            (method, self._root, target, self._fixed, _encode(headers), sum(map(len, body)))
        )
        reused = self._take_idle()
        while True:
            response = reused or await self._connect()
            try:
                await response.start([head, *body])
            except BaseException as error:
                response.hang_up()
                if not (reused and isinstance(error, UpstreamError) and not response.heard):
                    raise
                reused = None  # the server closed it while the request was on its way
            else:
                return response

    def close_idle(self, older_than_s: float = IDLE_S) -> None:
        deadline = time.monotonic() - older_than_s
        while self._idle and self._idle[0].idle_since <= deadline:
            self._idle.pop(0).hang_up()

    def _take_idle(self) -> Response | None:
        self.close_idle()
        while self._idle:
            if (response := self._idle.pop()).usable:
                return response
        return None

    async def _connect(self) -> Response:
        loop, url = asyncio.get_running_loop(), self._url
        factory = functools.partial(Response, self._idle, math.inf if self._unix_path else MAX_REPLY_BYTES)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                if self._unix_path:
                    return (await loop.create_unix_connection(factory, self._unix_path))[1]
                tls = tls_context() if url.scheme == "https" else None
                port = url.port or (443 if tls else 80)
                return (await loop.create_connection(factory, url.hostname or "", port, ssl=tls))[1]
        except OSError as error:
            raise Unreachable(f"cannot connect ({str(error) or 'timed out'})") from error


def bearer(key: str | None) -> Headers:
    return [(b"authorization", f"Bearer {key}".encode())] if key else []


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _encode(headers: Headers) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
