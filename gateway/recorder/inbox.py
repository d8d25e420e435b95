"""Records wait here for a moment, and are then recorded in one run and share one commit.

A process that wakes for each finds the CPU's caches cold, and takes over twice as long. The relay keeps its copy
meanwhile, and a call that depends on a record has it recorded first.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

from gateway.ipc.calls import Record

GATHER_S = 0.07  # with the run itself, a turn is still committed within 100 ms


class Inbox:
    def __init__(
        self, record: "Callable[[Record], Awaitable[asyncio.Future[None]]]", commit: Callable[[], None]
    ) -> None:
        """`record` submits a record to the store, and gives the future of its commit."""
        self._record = record
        self._commit = commit
        self._waiting: dict[str, list[tuple[Record, asyncio.Future[None]]]] = {}  # by session
        # Recording may have to wait for a session's tree. Its later calls queue here, and other sessions' do not.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unstored: dict[asyncio.Future[None], str] = {}  # each record's session, until it is committed
        self._run: asyncio.Task[None] | None = None

    def add(self, record: Record) -> "asyncio.Future[None]":
        """The future resolves once it is committed."""
        stored = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(record.session_id, []).append((record, stored))
        self._unstored[stored] = record.session_id
        stored.add_done_callback(self._unstored.pop)
        self._run = self._run or asyncio.create_task(self._empty_soon())
        return stored

    async def empty(self, session_id: str) -> None:
        """Records what waits of this session. Its callers return in the order that they came."""
        if session_id not in self._waiting and session_id not in self._locks:
            return
        lock = self._locks.setdefault(session_id, asyncio.Lock())
        async with lock:
            for record, stored in self._waiting.pop(session_id, ()):
                try:
                    (await self._record(record)).add_done_callback(partial(_settle, stored))
                except Exception as error:  # the relay must hear of it, and the others go on
                    stored.set_exception(error)

    async def empty_all(self) -> None:
        for session_id in {**self._waiting, **self._locks}:
            await self.empty(session_id)

    async def wait_until_stored(self, session_ids: set[str]) -> None:
        """Returns once these sessions' records are committed or set aside, and the relay has been answered."""
        await self.empty_all()
        if unstored := [stored for stored, owner in self._unstored.items() if owner in session_ids]:
            self._commit()
            await asyncio.wait(unstored)

    async def _empty_soon(self) -> None:
        await asyncio.sleep(GATHER_S)
        self._run = None
        tasks = []
        for session_id in list(self._waiting):
            # Each in a task of its own, since one may wait for a helper process or for its tree.
            tasks.append(asyncio.create_task(self.empty(session_id)))
            await asyncio.sleep(0)  # a request may be waiting for its prompt
        self._commit()
        for slow in asyncio.as_completed([task for task in tasks if not task.done()]):
            await slow
            self._commit()


def _settle(stored: "asyncio.Future[None]", outcome: "asyncio.Future[None]") -> None:
    if error := outcome.exception():
        stored.set_exception(error)
    else:
        stored.set_result(None)
