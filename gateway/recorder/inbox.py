"""Records wait here for a moment, and are then read in one run and share one commit.

A process that wakes for each finds the CPU's caches cold, and takes over twice as long. The relay keeps its copy
meanwhile, and a call that depends on a record has it read first.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from gateway.link import calls
from gateway.link.answerer import Handler

GATHER_S = 0.07  # with the run itself, a turn is still committed within 100 ms
_NEED_NO_RECORD = (calls.ReadBody, calls.CountTokens, calls.PollWorker, calls.TestWorker)


class _Waiting(NamedTuple):
    record: calls.Record
    body: bytes
    reply: bytes
    stored: "asyncio.Future[None]"


class Inbox:
    def __init__(self, handler: Handler, commit: Callable[[], None]) -> None:
        self._handler = handler
        self._commit = commit
        self._waiting: dict[str, list[_Waiting]] = {}  # by session
        self._run: asyncio.Task[None] | None = None

    def handle(self, call: calls.AnyCall, first: bytes, second: bytes) -> Any:
        if isinstance(call, calls.Record):
            stored = asyncio.get_running_loop().create_future()
            self._waiting.setdefault(call.session_id, []).append(_Waiting(call, first, second, stored))
            self._run = self._run or asyncio.create_task(self._read_soon())
            return stored
        if session_id := getattr(call, "session_id", None):
            self._read(session_id)
        elif not isinstance(call, _NEED_NO_RECORD):
            self.read_all()
        return self._handler(call, first, second)

    def read_all(self) -> None:
        for session_id in list(self._waiting):
            self._read(session_id)

    async def _read_soon(self) -> None:
        await asyncio.sleep(GATHER_S)
        self._run = None
        for session_id in list(self._waiting):
            self._read(session_id)
            await asyncio.sleep(0)  # a request may be waiting for its prompt
        self._commit()

    def _read(self, session_id: str) -> None:
        for record, body, reply, stored in self._waiting.pop(session_id, ()):
            _pass_on(self._handler(record, body, reply), stored)


def _pass_on(outcome: "asyncio.Future[None]", to: "asyncio.Future[None]") -> None:
    outcome.add_done_callback(
        lambda _: to.set_exception(error) if (error := outcome.exception()) else to.set_result(None)
    )
