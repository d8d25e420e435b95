"""Frames on a unix socket: a call number, a small head and two raw blobs."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

_SIZES = struct.Struct("<QIQQ")
_SEND_BUFFER_BYTES = 4 << 20  # a long turn then crosses in one write, as far as the kernel allows


class Frame(NamedTuple):
    number: int
    head: bytes
    first: bytes = b""
    second: bytes = b""

    @property
    def size(self) -> int:
        return len(self.head) + len(self.first) + len(self.second)


class FrameSocket(asyncio.Protocol):
    def __init__(self, on_frame: Callable[["FrameSocket", Frame], None]) -> None:
        self.closed = asyncio.Event()
        self._on_frame = on_frame
        self._chunks: deque[memoryview] = deque()
        self._buffered = 0
        self._sizes: tuple[int, ...] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def send(self, frame: Frame) -> None:
        if not self._transport.is_closing():
            sizes = _SIZES.pack(frame.number, len(frame.head), len(frame.first), len(frame.second))
            self._transport.writelines((sizes + frame.head, frame.first, frame.second))

    def close(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._chunks.append(memoryview(data))
        self._buffered += len(data)
        while True:
            if self._sizes is None:
                if self._buffered < _SIZES.size:
                    return
                self._sizes = _SIZES.unpack(self._take(_SIZES.size))
            number, head, first, second = self._sizes
            if self._buffered < head + first + second:
                return
            self._sizes = None
            self._on_frame(self, Frame(number, self._take(head), self._take(first), self._take(second)))

    def _take(self, count: int) -> bytes:
        self._buffered -= count
        pieces = []
        while count:
            chunk = self._chunks.popleft()
            if len(chunk) > count:
                self._chunks.appendleft(chunk[count:])
                chunk = chunk[:count]
            pieces.append(chunk)
            count -= len(chunk)
        return b"".join(pieces)
