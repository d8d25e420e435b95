"""The answering end of the link."""

import asyncio
import inspect
import logging
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from gateway.http.refusal import Refusal
from gateway.ipc.calls import Answer, AnyCall
from gateway.ipc.frames import Frame, FrameSocket

log = logging.getLogger(__name__)

_read_call = msgspec.json.Decoder(AnyCall).decode


class WithBlob(NamedTuple):
    value: Any
    blob: bytes


Handler = Callable[[AnyCall, bytes, bytes], Any]


class Answerer:
    """Calls the handler in the order of arrival. It returns a value, a WithBlob, or an awaitable of either."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._links: list[FrameSocket] = []

    async def serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and every caller has hung up, so that no last record is missed."""
        loop = asyncio.get_running_loop()
        server = await loop.create_unix_server(self._accept, sock=listener, backlog=16, cleanup_socket=False)  # type: ignore[call-arg]
        await stop.wait()
        while self._links:
            await self._links.pop().closed.wait()
        server.close()

    def _accept(self) -> FrameSocket:
        self._links = [link for link in self._links if not link.closed.is_set()]
        self._links.append(FrameSocket(self._on_call))
        return self._links[-1]

    def _on_call(self, link: FrameSocket, frame: Frame) -> None:
        number = frame.number
        try:
            result = self._handler(_read_call(frame.head), frame.first, frame.second)
        except Exception as error:
            result = error
        if inspect.isawaitable(result):
            asyncio.ensure_future(result).add_done_callback(
                lambda done: _answer(link, number, _outcome(done))
            )
        else:
            _answer(link, number, result)


def _outcome(done: "asyncio.Future[Any]") -> Any:
    return asyncio.CancelledError() if done.cancelled() else done.exception() or done.result()


def _answer(link: FrameSocket, number: int, result: Any) -> None:
    answer, blob = Answer(result), b""
    if isinstance(result, WithBlob):
        answer, blob = Answer(result.value), result.blob
    elif isinstance(result, Refusal):
        answer = Answer(refusal=(result.status, result.code, result.message))
    elif isinstance(result, BaseException):
        log.error("a call to the recorder failed", exc_info=result)
        answer = Answer(refusal=(500, "recorder_error", f"The recorder failed: {result!r}"))
    link.send(Frame(number, msgspec.json.encode(answer), blob))
