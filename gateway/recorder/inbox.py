"""Records wait here for a moment, and are then recorded in one run and share one commit.

A process that wakes for each finds the CPU's caches cold, and takes over twice as long. The relay keeps its copy
meanwhile, and a call that depends on a record has it recorded first.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gateway.ipc.calls import Record

GATHER_S = 0.07  # with the run itself, a turn is still committed within 100 ms


class _Waiting(NamedTuple):
    record: Record
    body: bytes
    reply: bytes
    stored: "asyncio.Future[None]"


class Inbox:
    def __init__(
        self, record: "Callable[[Record, bytes, bytes], asyncio.Future[None]]", commit: Callable[[], None]
    ) -> None:
        self._record = record
        self._commit = commit
        self._waiting: dict[str, list[_Waiting]] = {}  # by session
        self._run: asyncio.Task[None] | None = None

    def add(self, record: Record, body: bytes, reply: bytes) -> "asyncio.Future[None]":
        """The future resolves once it is committed."""
        stored = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(record.session_id, []).append(_Waiting(record, body, reply, stored))
        self._run = self._run or asyncio.create_task(self._empty_soon())
        return stored

    def empty(self, session_id: str | None = None) -> None:
        """Records what waits of this session, or of all."""
        for each in list(self._waiting) if session_id is None else [session_id]:
            for record, body, reply, stored in self._waiting.pop(each, ()):
                try:
                    self._record(record, body, reply).add_done_callback(partial(_settle, stored))
                except Exception as error:  # the relay must hear of it, and the others go on
                    stored.set_exception(error)

    async def _empty_soon(self) -> None:
        await asyncio.sleep(GATHER_S)
        self._run = None
        for session_id in list(self._waiting):
            self.empty(session_id)
            await asyncio.sleep(0)  # a request may be waiting for its prompt
        self._commit()


def _settle(stored: "asyncio.Future[None]", outcome: "asyncio.Future[None]") -> None:
    if error := outcome.exception():
        stored.set_exception(error)
    else:
        stored.set_result(None)
