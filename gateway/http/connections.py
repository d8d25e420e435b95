"""Client connections: limits on their number, header size and waiting time, and a direct way to write to one.

uvicorn offers none of this, so this module and `server.py` use its internals, and its version is capped.
"""

import asyncio
import weakref
from http import HTTPStatus
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.http.refusal import Refusal

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
UNREAD_TIMEOUTS = 10  # a reply may go unread for this many request timeouts: a trainer reads at its own pace
_LINGER_S = 1.0


class ChunkWriter:
    """Writes a streamed reply straight to its socket, without the task switch that ASGI's `send` needs."""

    __slots__ = ("_flow", "_transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._flow, self._transport = cycle.flow, cycle.transport

    def ready(self) -> bool:
        """False if the client is behind with its reading, or gone."""
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        """Sends one HTTP chunk. `data` must not be empty, since an empty chunk ends the reply."""
        self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))


def chunk_writer(scope: Scope) -> ChunkWriter | None:
    """The writer for this request's reply, or None unless the reply has begun in chunks."""
    cycle = scope["state"]["cycle"]
    return ChunkWriter(cycle) if cycle.chunked_encoding else None


class Connections:
    def __init__(self, max_connections: int, receive_timeout_s: float) -> None:
        self._max_connections = max_connections
        self._receive_timeout_s = receive_timeout_s
        self.open: set[_Connection] = set()

    def accept(self, **arguments: Any) -> asyncio.Protocol:
        return _Connection(self, **arguments)

    def make_room(self) -> bool:
        if len(self.open) < self._max_connections:
            return True
        if idle := next((connection for connection in self.open if connection.idle), None):
            self.open.remove(idle)
            idle.transport.close()
        return idle is not None

    async def keep_closing_slow(self) -> None:
        """Closes connections that send or read too slowly. One sweep costs less than a timer for each request."""
        timeout_s = self._receive_timeout_s
        step_s = min(timeout_s / 4, 2.0)
        while True:
            await asyncio.sleep(step_s)
            for count, connection in enumerate(list(self.open), 1):
                connection.age(step_s, timeout_s)
                if count % 2000 == 0:
                    await asyncio.sleep(0)


class _Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = connections
        self._head_bytes = 0  # counted from the last byte of a body, so that trailers are limited too
        self._in_body = self._sized = False
        self._arriving_s: float | None = 0.0  # None between requests
        self._unread_s = 0.0
        self._refused = False

    @property
    def idle(self) -> bool:
        return (
            self._arriving_s is None
            and self.cycle.response_complete
            and not self.transport.get_write_buffer_size()
        )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._all.make_room():
            self._all.open.add(self)
        else:
            self._refuse(Refusal(503, "overloaded", "All connections are busy (max_connections)."))

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        room = MAX_HEAD_BYTES - self._head_bytes
        self._head_bytes += len(data)
        if room < 0 or (len(data) > room and not self._in_body and data.find(b"\n\r\n", 0, room) < 0):
            message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes."
            self._refuse(Refusal(431, "headers_too_large", message))
            return
        super().data_received(data)
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._arriving_s = 0.0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        names = dict(self.headers)
        self._sized = b"content-length" in names
        has_body = self._sized or b"transfer-encoding" in names
        if has_body and self.parser.should_upgrade():  # the parser would skip the body
            self._refuse(Refusal(400, "bad_header", "Pane speaks HTTP/1.1 only; send no Upgrade header."))
        else:
            self._head_bytes, self._in_body = 0, True
            super().on_headers_complete()
            # For `chunk_writer`. The cycle holds the scope, so a strong reference would keep both alive.
            self.scope["state"]["cycle"] = weakref.proxy(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        # uvicorn appends each piece to a bytearray and copies it out again. Appending to b"" copies nothing.
        # A chunked body keeps the bytearray: with bytes, each of its many small pieces would copy all before it.
        if self._sized and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._refused:
            self._head_bytes, self._in_body, self._arriving_s = 0, False, None
            super().on_message_complete()

    def age(self, step_s: float, timeout_s: float) -> None:
        self._unread_s = self._unread_s + step_s if self.flow.write_paused else 0.0
        if self._unread_s > UNREAD_TIMEOUTS * timeout_s:
            self.transport.abort()
        elif self._arriving_s is not None and not (self.flow.read_paused or self._refused):
            self._arriving_s += step_s
            if self._arriving_s > timeout_s:
                message = f"The request did not arrive within {timeout_s:g} s (receive_timeout_s)."
                self._refuse(Refusal(408, "request_timeout", message))

    def _refuse(self, refusal: Refusal) -> None:
        self._refused = True
        if self.transport.is_closing():
            return
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.cycle is None or not self.cycle.response_started or not self._in_body:
            body = refusal.body()
            headers = [*refusal.headers(), (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
            status = b"HTTP/1.1 %d %s\r\n" % (refusal.status, HTTPStatus(refusal.status).phrase.encode())
            self.transport.write(status + b"".join(b"%s: %s\r\n" % each for each in headers) + b"\r\n" + body)
        # Closing on unread bytes would send a reset, which may overtake the refusal.
        self.loop.call_later(_LINGER_S, self.transport.close)
