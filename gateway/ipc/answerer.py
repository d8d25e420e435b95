"""The answering end of a connection between two processes."""

import asyncio
import functools
import inspect
import logging
import operator
import socket
from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.http.refusal import Refusal
from gateway.ipc.frames import Frame, FrameSocket
from gateway.ipc.messages import REFUSED, Handler, pack, with_blobs
from gateway.ipc.suspects import Suspects

log = logging.getLogger(__name__)


class Answerer:
    """Starts each call's handler in the order of arrival."""

    def __init__(self, process: str, handlers: Iterable[Handler], suspects: Suspects | None = None) -> None:
        self._suspects = suspects
        self._process = process
        self._handlers = dict(handlers)
        self._read_call = msgspec.json.Decoder(functools.reduce(operator.or_, self._handlers)).decode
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
            result = (
                self._start(frame) if self._suspects is None else self._start_watched(frame, self._suspects)
            )
        except Exception as error:
            result = error
        if inspect.isawaitable(result):
            asyncio.ensure_future(result).add_done_callback(
                lambda done: self._answer(link, number, _outcome(done))
            )
        else:
            self._answer(link, number, result)

    def _start(self, frame: Frame) -> Any:
        call = with_blobs(self._read_call(frame.head), frame.first, frame.second)
        return self._handlers[type(call)](call)

    def _start_watched(self, frame: Frame, suspects: Suspects) -> Any:
        name = b"%d %s" % (frame.number, frame.head)  # the same when the call is sent again
        if suspects.is_deadly(name):
            raise Refusal(
                500, "recorder_error", f"The {self._process} died twice while it worked on this call."
            )
        result = suspects.run(name, self._start, frame)
        return suspects.follow(name, result) if inspect.iscoroutine(result) else result

    def _answer(self, link: FrameSocket, number: int, result: Any) -> None:
        if isinstance(result, BaseException) and not isinstance(result, Refusal):
            log.error("a call to the %s failed", self._process, exc_info=result)
            result = Refusal(500, "recorder_error", f"The {self._process} failed: {result!r}")
        if isinstance(result, Refusal):
            link.send(
                Frame(number, REFUSED + msgspec.json.encode((result.status, result.code, result.message)))
            )
        else:
            link.send(Frame(number, *pack(result)))


def _outcome(done: "asyncio.Future[Any]") -> Any:
    return asyncio.CancelledError() if done.cancelled() else done.exception() or done.result()
