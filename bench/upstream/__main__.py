"""Serves the canned upstream: `python -m bench.upstream PORT [CAPTURING_PORT]`.

The first port sends ids, logprobs and usage when asked. The second always sends them, so that a gateway
which does not ask still moves the same bytes.

Between `POST /bench/fall_sick` and `POST /bench/recover`, every worker but the first answers chats with 503.
"""

import argparse
import asyncio
import gc
import time
from functools import partial
from http import HTTPStatus
from typing import cast

import httptools
import uvloop

from bench.upstream.engine import Engine, Stream
from bench.upstream.launch import ENGINES, MODEL, worker_hosts
from bench.vocabulary import Vocabulary

_EVENT_INTERVAL_S = 1 / 50
_MOST_PACED_TOKENS = 10_000  # a longer stream would take minutes, so it is sent all at once
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
)


def _chunk(event: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(event), event)


class _Connection(asyncio.Protocol):
    def __init__(self, engine: Engine, always_capture: bool) -> None:
        self._engine = engine
        self._always_capture = always_capture
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._may_fall_sick = transport.get_extra_info("sockname")[0] != "127.0.0.1"

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path = self._url.partition(b"?")[0].decode()
        body = b"".join(self._body)
        status, reply = self._engine.answer(path, body, self._always_capture, self._may_fall_sick)
        self._url, self._body = b"", []
        if isinstance(reply, Stream) and reply.token_count > _MOST_PACED_TOKENS:
            self._transport.writelines([_STREAM_HEAD, *map(_chunk, [*reply.events, b""])])
            return
        if isinstance(reply, Stream):
            self._transport.write(_STREAM_HEAD + _chunk(reply.events[0]))
            self._schedule_token(reply, self._loop.time())
            return
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(reply)}\r\n\r\n"
        )
        self._transport.writelines([head.encode(), reply])
        if not self._parser.should_keep_alive():
            self._transport.close()

    def _schedule_token(self, stream: Stream, previous_due: float) -> None:
        due = previous_due + _EVENT_INTERVAL_S
        self._loop.call_at(due, self._send_token, stream, due)

    def _send_token(self, stream: Stream, due: float) -> None:
        if self._transport.is_closing():
            return
        stream.sent_at.append(time.monotonic())
        sent = len(stream.sent_at)
        self._transport.write(_chunk(stream.events[sent]))
        if sent < stream.token_count:
            self._schedule_token(stream, due)
        else:
            self._transport.write(b"".join(map(_chunk, [*stream.events[sent + 1 :], b""])))


async def _serve(arguments: argparse.Namespace) -> None:
    engine = Engine(Vocabulary(), arguments.model, arguments.kv_tokens, arguments.engine)
    gc.freeze()
    loop = asyncio.get_running_loop()
    # A benchmark waits for the first worker's port, so that one opens last.
    servers = [
        await loop.create_server(partial(_Connection, engine, always), host, port, backlog=4096)
        for port, always in [(arguments.capturing_port, True), (arguments.port, False)]
        if port
        for host in reversed(worker_hosts(arguments.workers))
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.upstream", description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("capturing_port", type=int, nargs="?")
    parser.add_argument("--workers", type=int, default=1, help="loopback addresses to listen on")
    parser.add_argument("--kv-tokens", type=int, default=0, help="serve /metrics, with this KV capacity")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--engine", choices=ENGINES, default="vllm", help="whose replies to write")
    uvloop.run(_serve(parser.parse_args()))
