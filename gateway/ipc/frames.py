"""Frames on a unix socket: a call number, a small head and two raw blobs.

Large blobs go through a shared buffer, and the socket carries only their offset. The first frame in each direction
tells the other end how to open that buffer.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

from gateway.ipc.shared_buffer import Incoming, Outgoing

# The call number, three lengths, and the blobs' offset in the shared buffer (0 if they follow on the socket).
_SIZES = struct.Struct("<QIQQI")
_OVERHEAD_BYTES = 512  # the memory of the Python objects that hold a frame
_SHARED_BUFFER_FROM_BYTES = 16 << 10
_SEND_BUFFER_BYTES = 4 << 20  # enough to send a long turn in one write, if the kernel grants it


class Frame(NamedTuple):
    number: int
    head: bytes
    first: bytes = b""
    second: bytes = b""

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + len(self.head) + len(self.first) + len(self.second)


class FrameSocket(asyncio.Protocol):
    def __init__(self, on_frame: Callable[["FrameSocket", Frame], None]) -> None:
        self.closed = asyncio.Event()
        self.congested = False  # whether earlier frames are still waiting to be written
        self.on_clear: Callable[[], None] = lambda: None
        self._on_frame = on_frame
        self._chunks: deque[memoryview] = deque()
        self._buffered = 0
        self._sizes: tuple[int, ...] | None = None
        self._outgoing = Outgoing()
        self._incoming: Incoming | None = None

    @property
    def greeted(self) -> bool:
        """Whether the other end has sent its first frame. Connecting succeeds even while that process is down."""
        return self._incoming is not None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.send(Frame(0, self._outgoing.invitation))

    def connection_lost(self, exc: Exception | None) -> None:
        self._outgoing.close()
        self._incoming = None
        self.closed.set()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        asyncio.get_running_loop().call_soon(self.on_clear)

    def send(self, frame: Frame) -> None:
        if self._transport.is_closing():
            return
        number, head, first, second = frame
        size = len(first) + len(second)
        start = self._outgoing.put((first, second), size) if size >= _SHARED_BUFFER_FROM_BYTES else 0
        opening = _SIZES.pack(number, len(head), len(first), len(second), start) + head
        if start or not size:
            self._transport.write(opening)
        else:
            self._transport.writelines((opening, first, second))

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
            number, head, first, second, start = self._sizes
            if self._buffered < head + (0 if start else first + second):
                return
            self._sizes = None
            if self._incoming is None:
                self._incoming = Incoming(self._take(head))
            elif start:
                blobs = self._incoming.take(start, first, second)
                self._on_frame(self, Frame(number, self._take(head), *blobs))
            else:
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
