"""The calling end of a connection. It keeps each call until it is answered, across restarts of the answerer.

A large call waits here while the socket is busy, and other sessions' calls overtake it. So they wait behind at most
one large body. A session's own calls keep their order, and a call that names no session follows all before it.
"""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.http.refusal import Refusal
from gateway.ipc.frames import Frame, FrameSocket
from gateway.ipc.messages import REFUSED, Answer, Call, answer_reader, pack, with_blobs

log = logging.getLogger(__name__)

LARGE_BYTES = 8 << 20


class _Pending(NamedTuple):
    frame: Frame
    answered: "asyncio.Future[Frame] | None"
    session_id: str | None
    follows_others: bool


class Caller:
    def __init__(self, path: str, patience_s: float, max_bytes: int) -> None:
        self._patience_s = patience_s
        self._max_bytes = max_bytes
        self._bytes = 0  # of all unanswered calls
        self._large_bytes = 0
        self._waiting: list[_Pending] = []  # not written yet
        self._waiting_sessions: set[str | None] = set()
        self.lost: str | None = None  # why something that it was told could not be kept
        self._path = path
        self._socket: FrameSocket | None = None
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._sent_at: OrderedDict[int, float] = OrderedDict()

    @property
    def connected(self) -> bool:
        return self._socket is not None and self._socket.greeted

    @property
    def backlog_bytes(self) -> int:
        """A few large calls are no sign that the answerer is behind, so they have half of `max_bytes` to themselves."""
        return self._bytes - min(self._large_bytes, self._max_bytes // 2)

    @property
    def backlog_s(self) -> float:
        """How long the oldest unanswered call has waited, of those that should be quick."""
        return time.monotonic() - next(iter(self._sent_at.values())) if self._sent_at else 0.0

    async def stay_connected(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                _, link = await loop.create_unix_connection(lambda: FrameSocket(self._on_answer), self._path)
            except OSError:
                await asyncio.sleep(0.05)
                continue
            self._socket = link
            link.on_clear = self._write_waiting
            self._waiting = list(self._pending.values())
            self._write_waiting()
            try:
                await link.closed.wait()
            finally:
                self._socket = None
                link.close()
            if self._pending:
                log.warning(
                    "lost the %s; %d calls wait for its return", Path(self._path).stem, len(self._pending)
                )

    def tell(self, call: Call[None]) -> None:
        """Never refuses, since a turn that has run must be recorded. Backpressure stops new turns instead."""
        self._send(call, None)

    async def ask(self, call: Call[Answer]) -> Answer:
        answered: asyncio.Future[Frame] = asyncio.get_running_loop().create_future()
        if self._bytes > self._max_bytes:
            raise Refusal(503, "overloaded", f"The recorder is {self._bytes} bytes behind.")
        self._send(call, answered)
        try:
            async with asyncio.timeout(self._patience_s if call.has_deadline else None):
                frame = await answered
        except TimeoutError:
            message = (
                f"The store did not answer within {self._patience_s:g} s; a change may still take effect."
            )
            raise Refusal(503, "overloaded", message) from None
        if refusal := _refusal_in(frame):
            raise refusal
        answer: Answer = answer_reader(type(call))(frame.head)
        return with_blobs(answer, frame.first, frame.second)

    def _send(self, call: Call[Any], answered: "asyncio.Future[Frame] | None") -> None:
        frame = Frame(next(self._numbers), *pack(call))
        pending = _Pending(frame, answered, getattr(call, "session_id", None), call.follows_others)
        self._pending[frame.number] = pending
        if not call.may_take_long:
            self._sent_at[frame.number] = time.monotonic()
        self._count(frame, 1)
        self._write_or_hold(pending)

    def _write_or_hold(self, pending: _Pending) -> None:
        if self._socket is None:
            return
        behind = self._waiting_sessions
        must_follow = behind and (pending.session_id is None or pending.session_id in behind)
        if (must_follow and pending.follows_others) or (
            pending.frame.size >= LARGE_BYTES and (self._socket.congested or self._waiting)
        ):
            self._waiting.append(pending)
            behind.add(pending.session_id)
        else:
            self._socket.send(pending.frame)

    def _write_waiting(self) -> None:
        waiting, self._waiting, self._waiting_sessions = self._waiting, [], set()
        for pending in waiting:
            self._write_or_hold(pending)

    def _count(self, frame: Frame, sign: int) -> None:
        self._bytes += sign * frame.size
        if frame.size >= LARGE_BYTES:
            self._large_bytes += sign * frame.size

    def _on_answer(self, _: FrameSocket, frame: Frame) -> None:
        pending = self._pending.pop(frame.number)
        self._count(pending.frame, -1)
        self._sent_at.pop(frame.number, None)
        if pending.answered is None:
            if refusal := _refusal_in(frame):
                self.lost = refusal.message
        elif not pending.answered.done():
            pending.answered.set_result(frame)


def _refusal_in(frame: Frame) -> Refusal | None:
    return Refusal(*msgspec.json.decode(frame.head[1:])) if frame.head.startswith(REFUSED) else None
