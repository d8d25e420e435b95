"""The HTTP client and the frames between processes, given their bytes in any pieces."""

import asyncio
import functools
from unittest.mock import Mock

from gateway.http.pool import Pool, Response, UpstreamError
from gateway.ipc.frames import Frame, FrameSocket


class Transport:
    """Keeps what is written to it."""

    def __init__(self):
        self.written, self.aborted = b"", False

    def write(self, data):
        self.written += data

    def writelines(self, pieces):
        self.written += b"".join(pieces)

    def abort(self):
        self.aborted = True

    def is_closing(self):
        return self.aborted

    def get_extra_info(self, name):
        return _SOCKET


_SOCKET = Mock(setsockopt=lambda *_: None)
_SCRATCH = memoryview(bytearray(64 << 10))
_POOL = Pool("http://worker")


@functools.cache
def _loop():
    return asyncio.new_event_loop()


async def _exchange(pieces, read_whole):
    """The status and body that the client reads from a server that sends these pieces and then hangs up."""
    response, transport = Response(_POOL, _SCRATCH, 1 << 20), Transport()
    response.connection_made(transport)

    async def read():
        await response.start([b"GET / HTTP/1.1\r\n\r\n"])
        if read_whole:
            return response.status, await response.read_all()
        body = b""
        while chunk := await response.read_some():
            body += chunk
        return response.status, body

    reading = asyncio.create_task(read())
    for piece in pieces:
        while piece and not transport.aborted:
            await asyncio.sleep(0)
            buffer = response.get_buffer(-1)
            count = min(len(buffer), len(piece))
            assert count
            buffer[:count], piece = piece[:count], piece[count:]
            del buffer
            response.buffer_updated(count)
    await asyncio.sleep(0)
    response.connection_lost(None)
    try:
        return await asyncio.wait_for(reading, 10)
    except UpstreamError:
        return None


def _http_reply(inputs, status, chunks, framing):
    body = b"".join(chunks)
    head = inputs.one_of(b"", b"HTTP/1.1 100 Continue\r\n\r\n") + b"HTTP/1.1 %d X\r\n" % status
    head += b"Content-Type: %s\r\n" % inputs.one_of(b"application/json", b"text/event-stream")
    if framing == "length":
        head += b"Content-Length: %d\r\n" % len(body)
    elif framing == "chunks":
        head += b"Transfer-Encoding: chunked\r\n"
        body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks if chunk)
        body += b"0\r\n%s\r\n" % inputs.one_of(b"", b"Trailer: a\r\n")
    return head + b"\r\n" + body


def http_client(inputs):
    status, chunks = inputs.one_of(200, 400, 503), inputs.some(inputs.blob, 4)
    framing = inputs.one_of("length", "chunks", "close")
    wire, fate = _http_reply(inputs, status, chunks, framing), inputs.one_of("whole", "cut", "damaged")
    if fate == "cut":
        wire = wire[: inputs.below(len(wire))]
    elif fate == "damaged":
        wire = inputs.damaged(wire)
    result = _loop().run_until_complete(_exchange(inputs.pieces(wire), inputs.flag()))
    if fate == "whole":
        assert result == (status, b"".join(chunks))
    elif fate == "cut" and framing != "close":
        assert result is None, "a reply that was cut short passed for a whole one"


def frames(inputs):
    def blob():
        return inputs.blob() * inputs.one_of(1, 1, 1000)  # large ones go through the shared buffer

    received, sent = [], []
    sender, receiver = FrameSocket(None), FrameSocket(lambda _, frame: received.append(frame))
    wire = Transport()
    sender.connection_made(wire)
    receiver.connection_made(Transport())
    in_flight = b""
    for rounds_left in reversed(range(4)):
        for frame in inputs.some(lambda: Frame(inputs.below(1 << 64), inputs.blob(), blob(), blob()), 3):
            sender.send(frame)
            sent.append(frame)
        in_flight, wire.written = in_flight + wire.written, b""
        arrived = inputs.below(len(in_flight) + 1) if rounds_left else len(in_flight)
        for piece in inputs.pieces(in_flight[:arrived]):
            receiver.data_received(piece)
        in_flight = in_flight[arrived:]
    sender.connection_lost(None)
    receiver.connection_lost(None)
    assert received == sent
