"""A small HTTP/1.1 client on httptools: pooled connections, bodies written in pieces and read as they come."""

import asyncio
import functools
import io
import math
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from typing import cast
from urllib.parse import urlsplit

import httptools

Headers = list[tuple[bytes, bytes]]

CONNECT_TIMEOUT_S = 5.0
IDLE_S = 3.0  # vLLM closes an idle connection at 5 s; leaving first avoids sending into its close
MAX_REPLY_BYTES = 1 << 30  # a reply is kept whole until it is recorded
_READ_AHEAD_BYTES = 1 << 20
_READ_BYTES = 256 << 10
_FIRST_READ_BYTES = 32 << 10  # the head, and no more of a long body than must go through the parser
_IN_PLACE_BYTES = 16 << 20  # clearing room for more than this would hold the loop


class UpstreamError(Exception):
    """The server could not be reached, or its reply broke off."""


class Unreachable(UpstreamError):
    pass


class Response(asyncio.BufferedProtocol):
    """A connection, and the reply that is being read from it. Its user must `close` it."""

    status: int
    headers: Headers

    def __init__(self, pool: "Pool", scratch: memoryview, max_bytes: float) -> None:
        self._scratch = scratch
        self._max_bytes = max_bytes
        self.idle_since = 0.0
        self.usable = True
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None  # set only while its reader has nothing to do
        self._reset()

    def _reset(self) -> None:
        self.status, self.headers = 0, []
        self._complete = self._keep_alive = self._paused = False
        self._buffer = self._scratch[:_FIRST_READ_BYTES]
        self._chunks: list[bytes] = []
        self._whole: io.BytesIO | None = None  # the body, if it is read in place
        self._buffered = self._received = 0
        self._fault: str | None = None
        # Offered the chunks that a reader is waiting for. If it takes them, the reader is not woken.
        self.fast_path: Callable[[list[bytes]], bool] | None = None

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
        while not (self._chunks or self._complete):
            await self._more()
        return self._take()

    async def read_all(self) -> bytes:
        while not self._complete:
            self._buffered = 0
            await self._more()
        return self._take()

    def close(self) -> None:
        """Keeps the connection if its reply is complete. Otherwise hangs up, which cancels the generation."""
        self.fast_path = None
        self._chunks, self._whole = [], None
        if (
            self._complete
            and self._keep_alive
            and self.usable
            and not self._transport.get_write_buffer_size()
        ):
            self._resume()
            self.idle_since = time.monotonic()
            self._pool.idle.append(self)
        else:
            self.hang_up()

    def hang_up(self) -> None:
        self.usable = False
        self._transport.abort()

    def _take(self) -> bytes:
        if self._whole and self._complete:
            self._chunks, self._whole = [self._whole.getvalue()], None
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
        self._waiter = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        if self._received > self._max_bytes:
            self._break_off(f"the reply is over the limit of {self._max_bytes} bytes")
            return
        if self._whole and not self._complete:
            self._filled(nbytes)
            return
        had_head = self.status
        try:
            self._parser.feed_data(self._buffer[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break_off(f"the reply is not HTTP ({error})")
            return
        if self.fast_path and self._waiter and not self._complete and self.fast_path(self._chunks):
            self._chunks.clear()
            self._buffered = 0
            return
        if self.status and not (had_head or self._complete):
            self._make_room()
        if self._buffered > _READ_AHEAD_BYTES and self.usable and not (self._paused or self._complete):
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def _make_room(self) -> None:
        """The kernel writes the rest of a JSON document straight to where it will stay, which spares three copies."""
        self._buffer = self._scratch
        length = int(self.header(b"content-length") or 0)
        if 0 < length <= _IN_PLACE_BYTES and self.header(b"content-type").startswith(b"application/json"):
            begun, self._whole = self._take(), io.BytesIO(bytes(length))
            self._whole.write(begun)
            self._buffer = self._whole.getbuffer()[len(begun) :]

    def _filled(self, count: int) -> None:
        self._buffer = self._buffer[count:]
        if not self._buffer:
            self._complete, self._buffer = True, self._scratch
            self._parser = httptools.HttpResponseParser(self)  # the old one still waits for the body
            self._wake()

    def _break_off(self, fault: str) -> None:
        self._fault = fault
        self.hang_up()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.usable and self in self._pool.idle and time.monotonic() < self.idle_since + IDLE_S:
            self._pool.on_dropped()
        self.usable = False
        self._buffer = self._scratch  # lets go of a body that was being read in place
        del self._parser  # it holds this object, which would otherwise wait for the garbage collector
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
        self.idle: list[Response] = []
        self.on_dropped: Callable[[], None] = lambda: None  # the server has closed an idle connection early
        self._scratch = _scratch_of(threading.get_ident())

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
        while self.idle and self.idle[0].idle_since <= deadline:
            self.idle.pop(0).hang_up()

    def _take_idle(self) -> Response | None:
        self.close_idle()
        while self.idle:
            if (response := self.idle.pop()).usable:
                return response
        return None

    async def _connect(self) -> Response:
        loop, url = asyncio.get_running_loop(), self._url
        max_bytes = math.inf if self._unix_path else MAX_REPLY_BYTES
        factory = functools.partial(Response, self, self._scratch, max_bytes)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                if self._unix_path:
                    return (await loop.create_unix_connection(factory, self._unix_path))[1]
                tls = tls_context() if url.scheme == "https" else None
                port = url.port or (443 if tls else 80)
                return (await loop.create_connection(factory, url.hostname or "", port, ssl=tls))[1]
        except OSError as error:
            raise Unreachable(f"cannot connect ({str(error) or 'timed out'})") from error


@functools.cache
def _scratch_of(thread: int) -> memoryview:
    """Each read is parsed before the next, so all connections of a thread read into the same memory."""
    return memoryview(bytearray(_READ_BYTES))


def bearer(key: str | None) -> Headers:
    return [(b"authorization", f"Bearer {key}".encode())] if key else []


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _encode(headers: Headers) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
