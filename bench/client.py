"""An HTTP client small enough to leave the cores to the gateway under test."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
import msgspec

from bench.errors import BenchError

# Every request carries both keys. A gateway that was started without keys ignores them.
ADMIN_KEY, API_KEY = "bench-admin-key-0123456789", "bench-api-key-0123456789"
KEY_HEADERS = f"authorization: Bearer {ADMIN_KEY}\r\nx-api-key: {API_KEY}\r\n"


def request_head(method: str, path: str, body_bytes: int, headers: str) -> bytes:
    return (
        f"{method} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{headers}"
        f"content-type: application/json\r\ncontent-length: {body_bytes}\r\n\r\n"
    ).encode()


@dataclass
class Reply:
    sent_at: float
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    arrived_at: list[float] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)

    def timed_events(self) -> list[tuple[bytes, float]]:
        """Each server-sent event, and when its last byte arrived."""
        timed: list[tuple[bytes, float]] = []
        unfinished = b""
        for piece, moment in zip(self.pieces, self.arrived_at, strict=True):
            *events, unfinished = (unfinished + piece).split(b"\n\n")
            timed += [(event, moment) for event in events]
        return timed


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] | None = None

    async def send(self, method: str, path: str, body: bytes = b"") -> Reply:
        reply = await self.attempt(method, path, [body])
        if reply.status != 200:
            raise BenchError(f"{method} {path} answered {reply.status}: {reply.body[:300]!r}")
        return reply

    async def attempt(self, method: str, path: str, body: Sequence[bytes], headers: str = "") -> Reply:
        """Like `send`, but any status will do."""
        if self._transport.is_closing():
            raise BenchError(f"the connection was closed before {method} {path}")
        head = request_head(method, path, sum(map(len, body)), KEY_HEADERS + headers)
        self._status = asyncio.get_running_loop().create_future()
        self._reply = Reply(time.monotonic())
        self._transport.writelines([head, *body])
        self._reply.status = await self._status
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._reply.pieces.append(body)
        self._reply.arrived_at.append(time.monotonic())

    def on_message_complete(self) -> None:
        if self._status and not self._status.done():
            self._status.set_result(self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        if self._status and not self._status.done():
            self._status.set_exception(BenchError("the connection was closed before the reply ended"))


@asynccontextmanager
async def connect(port: int) -> AsyncIterator[Connection]:
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port)
    try:
        yield connection
    finally:
        transport.close()


async def fetch_json(port: int, method: str, path: str) -> Any:
    async with connect(port) as connection:
        return msgspec.json.decode((await connection.send(method, path)).body or b"null")
