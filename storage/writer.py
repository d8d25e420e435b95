"""The thread that owns the write connection and commits changes in batches."""

import asyncio
import contextlib
import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = tuple[Callable[[sqlite3.Connection], Any], "asyncio.Future[Any]"]

LINGER_S = 0.02  # long enough to share a commit, short against the 100 ms that a crash may cost
RETRY_S = 0.25
MAX_BATCH = 256

# The disk's trouble, not the change's: waiting may mend it, and giving up would drop a turn.
_PASSING_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_READONLY,
}


class Writer:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.fault: str | None = None
        self.on_checkpoint: Callable[[float], None] = lambda seconds: None
        self._db = db
        self._checkpointed_at = 0.0
        db.execute("PRAGMA wal_autocheckpoint = 0")
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[Job] = deque()
        self._has_jobs = threading.Event()
        self._hurried = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def submit(
        self, change: Callable[[sqlite3.Connection], T], *, hurry: bool = False
    ) -> "asyncio.Future[T]":
        """Changes commit in order. The future resolves once this one has."""
        done: asyncio.Future[T] = self._loop.create_future()
        self._jobs.append((change, done))
        if hurry:
            self._hurried.set()
        if not self._has_jobs.is_set():
            self._has_jobs.set()
        return done

    async def flush(self) -> None:
        await self.submit(lambda _: None, hurry=True)

    async def close(self) -> None:
        await self.flush()
        self._closing = True
        self._hurried.set()
        self._has_jobs.set()
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        while not self._closing:
            self._has_jobs.wait()
            self._hurried.wait(LINGER_S)
            self._has_jobs.clear()
            self._hurried.clear()
            while self._jobs:
                self._commit([self._jobs.popleft() for _ in range(min(len(self._jobs), MAX_BATCH))])
            self._checkpoint_if_due()
        self._db.close()

    def _checkpoint_if_due(self) -> None:
        if (started := time.monotonic()) - self._checkpointed_at > 1:
            with contextlib.suppress(sqlite3.Error):
                self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self._checkpointed_at = time.monotonic()
            self.on_checkpoint(self._checkpointed_at - started)

    def _commit(self, batch: list[Job]) -> None:
        try:
            results = self._outlast_faults(batch)
        except Exception as error:
            if len(batch) == 1:
                self._loop.call_soon_threadsafe(_settle, batch, [error])
                return
            for job in batch:  # one by one, so that a bad change takes no other with it
                self._commit([job])
        else:
            self._loop.call_soon_threadsafe(_settle, batch, results)

    def _outlast_faults(self, batch: list[Job]) -> list[Any]:
        while True:
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    results = [change(self._db) for change, _ in batch]
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in _PASSING_FAULTS:
                    raise
                if self.fault is None:
                    log.error("cannot write to the database, and will keep trying: %s", error)
                self.fault = str(error)
                time.sleep(RETRY_S)
            else:
                if self.fault is not None:
                    log.info("writing to the database again")
                self.fault = None
                return results


def _settle(batch: list[Job], results: list[Any]) -> None:
    for (_, done), result in zip(batch, results, strict=True):
        if done.cancelled():
            continue
        if isinstance(result, Exception):
            done.set_exception(result)
        else:
            done.set_result(result)
