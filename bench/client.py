"""An HTTP client small enough to leave the cores to the gateway under test."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
import msgspec

from bench.errors import BenchError


@dataclass
class Reply:
    sent_at: float
    pieces: list[bytes] = field(default_factory=list)
    arrived_at: list[float] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)

    def event_arrivals(self) -> list[float]:
        """When the last byte of each server-sent event arrived."""
        arrivals: list[float] = []
        unfinished = b""
        for piece, moment in zip(self.pieces, self.arrived_at, strict=True):
            *events, unfinished = (unfinished + piece).split(b"\n\n")
            arrivals += [moment] * len(events)
        return arrivals


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] | None = None

    async def send(self, method: str, path: str, body: bytes = b"") -> Reply:
        if self._transport.is_closing():
            raise BenchError(f"the connection was closed before {method} {path}")
        head = (
            f"{method} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._status = asyncio.get_running_loop().create_future()
        self._reply = Reply(time.monotonic())
        self._transport.writelines([head.encode(), body])
        status = await self._status
        if status != 200:
            raise BenchError(f"{method} {path} answered {status}: {self._reply.body[:300]!r}")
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
