"""The harness's side of a model call: what it is shown, and when."""

import asyncio
from collections.abc import Callable

from gateway.dialects.chat import PlainReader
from gateway.dialects.dialect import Translator
from gateway.dialects.restream import Shown, as_events
from gateway.engines.limits import LIGHT_BYTES
from gateway.engines.protocol import Capture, ReplyFilter
from gateway.engines.request import RequestHead
from gateway.http.connections import chunk_writer
from gateway.http.pool import Headers
from gateway.http.refusal import Refusal
from gateway.ipc.helpers import in_helper
from gateway.relay.downstream import JSON, Downstream
from gateway.relay.fast_path import FastPath

_EVENTS_A_STEP = 128  # translating a long turn at once would hold the loop
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def filter_whole(session_id: str, shown: ReplyFilter, body: bytes) -> tuple[bytes, ReplyFilter]:
    """What the harness may see of an unstreamed reply, and the filter as it stands afterwards."""
    if len(body) <= LIGHT_BYTES:
        return _filtered(shown, body)
    return await in_helper(session_id, _filtered, shown, body)


def _filtered(shown: ReplyFilter, body: bytes) -> tuple[bytes, ReplyFilter]:
    return shown.whole(body), shown


class ReplyWriter:
    def __init__(self, client: Downstream, translator: Translator, keepalive_s: float) -> None:
        self.holds = False
        self.seen = False  # whether any of the turn has gone out, after which it cannot be redone
        self.never_waits = False  # if so, what the harness is too slow for is kept until `flush`
        self._unsent: list[tuple[bytes, bool]] = []
        self._client = client
        self._translator = translator
        self._held: list[bytes] = []
        self._keepalive_s = keepalive_s
        self._keeping_alive: asyncio.Task[None] | None = None

    def hold(self) -> None:
        """From now on the stream is held back until its turn is complete, and keep-alives go out instead."""
        if not self.holds:
            self.holds = True
            self._keeping_alive = asyncio.create_task(self._keep_alive(self._keepalive_s))

    def begin_attempt(self, session_id: str, capture: Capture) -> None:
        self._session_id, self._capture, self._reader = session_id, capture, capture.reader
        self._held.clear()

    async def events(self, headers: Headers, events: bytes) -> None:
        if self.holds:
            self._held.append(events)
            return
        if not self.seen:
            self.seen = True
            await self._client.begin(200, headers)
        if shown := self._translator.events(events, self._reader):
            await self._write(shown)

    def fast_path(self, received: list[bytes]) -> Callable[[list[bytes]], bool] | None:
        """For the rest of a stream, once it has begun."""
        socket = chunk_writer(self._client.scope)
        return FastPath(socket, self._capture, self._translator, received).take if socket else None

    async def end_stream(self, headers: Headers) -> None:
        self.close()
        self.seen, shown = True, []
        for count, events in enumerate(self._held, 1):
            shown.append(self._translator.events(events, self._reader))
            if count % _EVENTS_A_STEP == 0:
                await asyncio.sleep(0)
        if not self._client.answered:
            await self._client.begin(200, headers)
        await self._write(b"".join(shown), last=True)

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.close()
        if self._client.answered:
            # Left without its last chunk, the reply is closed as broken, which every client notices.
            await self._write(self._translator.error_event(status, body))
        elif status == 200:
            await self._client.reply(status, headers, await self._translated(body))
        else:
            await self._client.reply(status, headers, self._client.dialect.error(status, body))

    async def restream(self, whole: bytes, *, with_usage: bool, after: Shown | None = None) -> None:
        """For a held stream whose turn came as one reply."""
        if len(whole) <= LIGHT_BYTES:
            self._held = [as_events(whole, with_usage=with_usage, after=after)]
        else:
            self._held = [
                await in_helper(self._session_id, as_events, whole, with_usage=with_usage, after=after)
            ]
        await self.end_stream(_STREAM_HEADERS)

    async def replay(self, session_id: str, whole: bytes, head: RequestHead) -> None:
        self._session_id, self._reader = session_id, PlainReader()
        await (
            self.restream(whole, with_usage=head.streams_usage)
            if head.stream
            else self.reply(200, JSON, whole)
        )

    async def refuse(self, refusal: Refusal) -> None:
        await self.reply(refusal.status, refusal.headers(), refusal.body())

    async def flush(self) -> None:
        for data, last in self._unsent:
            await self._client.write(data, last=last)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        socket = chunk_writer(self._client.scope) if self.never_waits else None
        if self._unsent or (socket and not socket.ready()):
            self._unsent.append((data, last))
        else:
            await self._client.write(data, last=last)

    def close(self) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def _translated(self, body: bytes) -> bytes:
        if len(body) <= LIGHT_BYTES:
            return self._translator.whole(body, self._reader)
        return await in_helper(self._session_id, self._translator.whole, body, self._reader)

    async def _keep_alive(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            if not self._client.answered:
                await self._client.begin(200, _STREAM_HEADERS)
            await self._client.write(self._translator.keepalive())
