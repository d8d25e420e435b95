"""The downstream end of one request, where the harness or the trainer is, over plain ASGI."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from gateway.dialects.openai import OPENAI
from gateway.http.connections import admit, cut_off
from gateway.http.joining import joined
from gateway.http.pool import Headers, Response
from gateway.http.refusal import Refusal
from gateway.relay.backpressure import Backpressure, Claim

JSON: Headers = [(b"content-type", b"application/json")]
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
_SESSION_HEADER = b"x-pane-session-id"
_NOT_RETURNED = _HOP_BY_HOP | {
    _SESSION_HEADER
}  # a worker that is itself a gateway names a session of its own
# The harness's key is not the worker's business, and replies must come uncompressed to be searched.
_NOT_FORWARDED = _HOP_BY_HOP | frozenset(
    b"host expect authorization x-api-key api-key cookie accept-encoding content-encoding content-type".split()
)


class ClientGone(Exception):
    pass


class Downstream:
    def __init__(self, scope: Scope, receive: Receive, send: Send, backpressure: Backpressure) -> None:
        self.scope = scope
        self.dialect = OPENAI
        self._backpressure = backpressure
        self._claim = Claim()
        self.session_id: str | None = None  # if set, the reply names it in a header
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.status = 0  # 0 until a reply has begun
        self.may_leave = False  # if so, the work goes on when the client hangs up
        self.receive = receive
        self._send = send

    @property
    def answered(self) -> bool:
        return bool(self.status)

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def forwarded_headers(self, overridden: Iterable[bytes] = ()) -> Headers:
        dropped = _NOT_FORWARDED.union(overridden) if overridden else _NOT_FORWARDED
        kept = [header for header in self.scope["headers"] if header[0] not in dropped]
        return kept + JSON

    def with_query(self, path: bytes) -> bytes:
        query: bytes = self.scope["query_string"]
        return path + b"?" + query if query else path

    def admit_model_call(self, session_id: str | None) -> None:
        """Call it once the key is checked. A request that names no session counts against no session's share."""
        if session_id:
            self.session_id = session_id
            self._backpressure.join_session(self._claim, session_id)
        admit(self.scope, "model")

    def admit_trainer(self) -> None:
        self._claim.of_trainer = True
        admit(self.scope, "trainer")

    async def read_body(self, max_bytes: int) -> bytes:
        chunks, size = [], 0
        declared = int(self.headers.get(b"content-length", 0))
        while max(size, declared) <= max_bytes:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            self.hold(len(chunks[-1]))
            if message.get("more_body"):
                self._backpressure.note_unfinished(self._claim, self._cut_off)
            elif size <= max_bytes:
                self._backpressure.note_finished(self._claim)
                return chunks[0] if len(chunks) == 1 else await joined(chunks)
        raise Refusal(413, "body_too_large", f"The body is over the limit of {max_bytes} bytes.")

    def _cut_off(self, refusal: Refusal) -> None:
        self.status = refusal.status
        cut_off(self.scope, refusal)

    def hold(self, size: int) -> None:
        """Counts memory that this request keeps until `close`."""
        self._backpressure.take(self._claim, size)

    def close(self) -> None:
        self._backpressure.give_back(self._claim)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Interrupts the block with ClientGone if the client hangs up, about which `send` is silent."""
        task = asyncio.current_task()
        assert task is not None
        watcher = asyncio.create_task(self._cancel_on_disconnect(task))
        try:
            yield
        except asyncio.CancelledError:
            if watcher.done() and watcher.result() and task.uncancel() == 0:
                raise ClientGone from None
            raise
        finally:
            watcher.cancel()

    async def _cancel_on_disconnect(self, task: "asyncio.Task[Any]") -> bool:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        return not self.may_leave and task.cancel()

    async def send(self, message: Message) -> None:
        """For an ASGI app to answer through."""
        self.status = message.get("status", self.status)
        await self._send(message)

    async def begin(self, status: int, headers: Headers) -> None:
        self.status = status
        if self.session_id:
            headers = [*headers, _session_header(self.session_id)]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, last=True)

    async def refuse(self, refusal: Refusal) -> None:
        await self.reply(
            refusal.status, refusal.headers(), self.dialect.error(refusal.status, refusal.body())
        )


@functools.lru_cache(maxsize=4096)
def _session_header(session_id: str) -> tuple[bytes, bytes]:
    """Percent-encoded, so that any id is a valid header, and can be put into a URL as it is."""
    return _SESSION_HEADER, quote(session_id, safe="/:").encode()


def reply_headers(response: Response) -> Headers:
    return [header for header in response.headers if header[0] not in _NOT_RETURNED]
