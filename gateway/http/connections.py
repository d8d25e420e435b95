"""Client connections: limits on their number, header size and waiting time, and a direct way to write to one.

uvicorn offers none of this, so this module and `server.py` use its internals, and its version is capped.

A caller that holds a connection without using it must not keep others out. So each connection is in one group,
by the state of its latest request, and a full listener makes room by closing the oldest of a group that can spare it:

    unproven   silent, or its request has not passed the check of its key     closed first
    arriving   admitted, but its body is unfinished                           closed next
    idle       answered                                                       closed last
    model      a whole model call; at most `max_connections` of these         never closed
    trainer    a whole call of the trainer's                                  never closed

A listener takes a few connections beyond `max_connections`, so the trainer finds one when model calls fill the rest.
"""

import asyncio
import itertools
import resource
import weakref
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Literal, get_args

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.http.refusal import Refusal

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
UNREAD_TIMEOUTS = 10  # a reply may go unread for this many request timeouts: a trainer reads at its own pace
SPARE_CONNECTIONS = 192  # beyond max_connections
# The newest connections of a group are not closed to make room: their requests may be just about to arrive.
_NEWEST_KEPT = SPARE_CONNECTIONS // 3
_LINGER_S = 1.0
_OWN_FILES = 64  # the process's pipes, shared memory and sockets to the other processes
# A head is held in memory whether or not it brings a key, so only a few unproven ones may be longer than this.
_LONG_HEAD_BYTES, _LONG_HEAD_LINES, _MAX_LONG_HEADS = 8 << 10, 64, 64

Group = Literal["unproven", "arriving", "idle", "model", "trainer"]
GROUPS: tuple[Group, ...] = get_args(Group)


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


def admit(scope: Scope, group: Literal["model", "trainer"]) -> None:
    """Marks a request as having passed the check of its key, so that its connection is kept for it."""
    scope["state"]["admitted_as"] = group
    if connection := scope["state"]["connection"]():
        connection.regroup()


def cut_off(scope: Scope, refusal: Refusal) -> None:
    """Refuses a request that is still arriving. Its handler sees the client leave."""
    if connection := scope["state"]["connection"]():
        connection.refuse(refusal)


def _all_busy() -> Refusal:
    return Refusal(503, "overloaded", "All connections are busy (max_connections).")


class Connections:
    """Those of one listener."""

    def __init__(
        self, max_connections: int, receive_timeout_s: float, listeners: int, on_shed: Callable[[], None]
    ) -> None:
        # Out of file descriptors, the process could accept nobody, and could reach no worker.
        files = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_FILES) // listeners - SPARE_CONNECTIONS
        self.max_connections = min(max_connections, files) if files > 0 else max_connections
        # From here on, unused connections make way. A model call needs a second descriptor, for its worker.
        self._crowded_at = min(max_connections, files // 2) if files > 0 else max_connections
        self._receive_timeout_s = receive_timeout_s
        self.on_shed = on_shed
        self.groups: dict[Group, OrderedDict[_Connection, None]] = {name: OrderedDict() for name in GROUPS}
        self.long_heads: OrderedDict[_Connection, None] = OrderedDict()

    def accept(self, **arguments: Any) -> asyncio.Protocol:
        return _Connection(self, **arguments)

    def make_room(self) -> bool:
        count = sum(map(len, self.groups.values()))
        if count < self._crowded_at:
            return True
        out_of_spares = count >= self.max_connections + SPARE_CONNECTIONS
        if connection := self._least_needed(out_of_spares):
            connection.shed()
            return True
        return not out_of_spares

    def _least_needed(self, out_of_spares: bool) -> "_Connection | None":
        for group in (self.groups["unproven"], self.groups["arriving"]):
            if len(group) >= _NEWEST_KEPT:
                return next(iter(group))
        for connection in itertools.islice(self.groups["idle"], _NEWEST_KEPT):
            # Closing a connection whose reply is still unread would cut that reply short.
            if out_of_spares or not connection.transport.get_write_buffer_size():
                return connection
        return None

    def note_long_head(self, connection: "_Connection") -> None:
        self.long_heads[connection] = None
        if len(self.long_heads) > _MAX_LONG_HEADS:
            next(iter(self.long_heads)).shed()

    async def keep_closing_slow(self) -> None:
        """Closes connections that send or read too slowly. One sweep costs less than a timer for each request."""
        timeout_s = self._receive_timeout_s
        step_s = min(timeout_s / 4, 2.0)
        while True:
            await asyncio.sleep(step_s)
            for count, connection in enumerate(list(itertools.chain(*self.groups.values())), 1):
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
        self._group: Group | None = None  # None unless the connection is counted as open
        self.app_state = {"connection": weakref.ref(self)}  # uvicorn copies this into each request's scope

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        has_room = self._all.make_room()
        self._move_to("unproven")
        if not has_room:
            self.shed()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def regroup(self) -> None:
        if self._refused or self._group is None:
            return
        group: Group = self.scope["state"].get("admitted_as", "unproven")
        if group != "unproven" and self._arriving_s is not None:
            group = "arriving"
        elif group != "unproven" and self.cycle.response_complete:
            group = "idle"
        if group == self._group:
            return
        if group == "model" and len(self._all.groups[group]) >= self._all.max_connections:
            self._all.on_shed()
            self.refuse(_all_busy())
        else:
            self._move_to(group)

    def _move_to(self, group: Group | None) -> None:
        if self._group:
            del self._all.groups[self._group][self]
        if group:
            self._all.groups[group][self] = None
        self._group = group

    def _forget(self) -> None:
        self._move_to(None)
        self._all.long_heads.pop(self, None)

    def shed(self) -> None:
        """Closes at once, since a flood of lingering connections would use up the file descriptors."""
        self._all.on_shed()
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        elif self._arriving_s is not None and not self._refused:
            self._send_refusal(_all_busy())
        self.transport.close()
        self._forget()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        room = MAX_HEAD_BYTES - self._head_bytes
        self._head_bytes += len(data)
        if room < 0 or (len(data) > room and not self._in_body and data.find(b"\n\r\n", 0, room) < 0):
            message = f"The URL and headers are over the limit of {MAX_HEAD_BYTES} bytes."
            self.refuse(Refusal(431, "headers_too_large", message))
            return
        super().data_received(data)
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()
        elif self._head_bytes and not self._in_body:
            self._note_if_long(self._head_bytes)

    def _note_if_long(self, head_bytes: int) -> None:
        if self._group and (head_bytes > _LONG_HEAD_BYTES or len(self.headers or ()) > _LONG_HEAD_LINES):
            self._all.note_long_head(self)

    def on_message_begin(self) -> None:
        self._arriving_s = 0.0
        super().on_message_begin()
        if self._group:
            self._move_to("unproven")

    def on_headers_complete(self) -> None:
        self._all.long_heads.pop(self, None)
        names = dict(self.headers)
        self._sized = b"content-length" in names
        has_body = self._sized or b"transfer-encoding" in names
        if has_body and self.parser.should_upgrade():  # the parser would skip the body
            self.refuse(Refusal(400, "bad_header", "Pane speaks HTTP/1.1 only; send no Upgrade header."))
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
            if self._group == "arriving":
                self.regroup()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.regroup()
        if self._group == "unproven" and self.cycle.response_complete:  # uvicorn keeps the last request
            self.cycle.body = bytearray()
            self._note_if_long(len(self.url) + sum(len(name) + len(value) for name, value in self.headers))

    def age(self, step_s: float, timeout_s: float) -> None:
        unread = self.flow.write_paused or self.transport.is_closing()  # a close waits for the last byte
        self._unread_s = self._unread_s + step_s if unread else 0.0
        if self._unread_s > UNREAD_TIMEOUTS * timeout_s:
            self.transport.abort()
        elif self._arriving_s is not None and not (self.flow.read_paused or self._refused):
            self._arriving_s += step_s
            if self._arriving_s > timeout_s:
                message = f"The request did not arrive within {timeout_s:g} s (receive_timeout_s)."
                self.refuse(Refusal(408, "request_timeout", message))

    def refuse(self, refusal: Refusal) -> None:
        if self._refused:
            return
        self._send_refusal(refusal)
        if self._group:
            self._move_to("unproven")
        # Closing on unread bytes would send a reset, which may overtake the refusal.
        self.loop.call_later(_LINGER_S, self.transport.close)

    def _send_refusal(self, refusal: Refusal) -> None:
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
