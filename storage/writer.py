"""The thread that owns the write connection and commits changes in batches."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from storage.schema import explain, is_corruption
from storage.upkeep import Housekeeper, path_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = tuple[Callable[[sqlite3.Connection], Any], "asyncio.Future[Any]"]

# How long a change waits for others to share its commit. The relay keeps its copy meanwhile, and a read ends the wait.
LINGER_S = 0.08
RETRY_S = 0.25
UPKEEP_RETRY_S = 1.0
MAX_BATCH = 256

# These errors come from the disk or a lock, and may pass. The batch is retried, since giving up would drop a turn.
_TRANSIENT_ERRORS = {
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
        self._fault: str | None = None
        self.on_checkpoint: Callable[[float], None] = lambda seconds: None
        self._db = db
        self._path = path_of(db)
        self._housekeeper = Housekeeper(db, lambda seconds: self.on_checkpoint(seconds))
        self._upkeep_fault: str | None = None
        self._reclaims: deque[asyncio.Future[bool]] = deque()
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

    def hurry(self) -> None:
        """Commits what has been submitted without waiting for more."""
        if self._jobs:
            self._hurried.set()

    async def flush(self) -> None:
        await self.submit(lambda _: None, hurry=True)

    async def reclaim(self) -> bool:
        """Returns all free pages to the file system. The result is False if a reader kept the WAL from truncation."""
        await self.flush()
        done: asyncio.Future[bool] = self._loop.create_future()
        self._reclaims.append(done)
        self._has_jobs.set()
        return await done

    async def close(self) -> None:
        await self.flush()
        self._closing = True
        self._hurried.set()
        self._has_jobs.set()
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        rest_s: float | None = 0  # upkeep runs at once, since the last process may have left free pages
        while not self._closing:
            if self._has_jobs.wait(rest_s) and rest_s != 0:
                self._hurried.wait(LINGER_S)
            self._has_jobs.clear()
            self._hurried.clear()
            if self._jobs:
                changes = self._db.total_changes
                self._commit([self._jobs.popleft() for _ in range(min(len(self._jobs), MAX_BATCH))])
                if self._db.total_changes != changes:
                    self._housekeeper.wrote()
            rest_s = self._run_upkeep()
            if self._jobs:
                rest_s = 0
        self._db.close()

    def _run_upkeep(self) -> float | None:
        """Runs one short step of vacuum or checkpoint. Returns the seconds until the next, or None if none is due."""
        reclaims = len(self._reclaims)
        outcome: bool | sqlite3.Error = False
        try:
            self._housekeeper.step(every_free_page=reclaims > 0)
            if reclaims and self._housekeeper.vacuum_can_go_on:
                return 0
            if reclaims:
                outcome = self._housekeeper.truncate_wal()
            self._upkeep_fault, rest_s = None, self._housekeeper.rest_s()
        except sqlite3.Error as error:
            if self._upkeep_fault != str(error):
                log.error("upkeep failed, and will try again: %s", explain(error, self._path))
            self._upkeep_fault, outcome, rest_s = str(error), error, UPKEEP_RETRY_S
        for _ in range(reclaims):
            self._loop.call_soon_threadsafe(_resolve, self._reclaims.popleft(), outcome)
        return rest_s

    def _commit(self, batch: list[Job]) -> None:
        try:
            results = self._commit_with_retries(batch)
        except Exception as error:
            if len(batch) == 1:
                self._loop.call_soon_threadsafe(_resolve_all, batch, [error])
                return
            for job in batch:  # commit each alone, so that only the bad change fails
                self._commit([job])
        else:
            self._loop.call_soon_threadsafe(_resolve_all, batch, results)

    def _commit_with_retries(self, batch: list[Job]) -> list[Any]:
        while True:
            try:
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    results = [change(self._db) for change, _ in batch]
            except sqlite3.DatabaseError as error:
                # Retrying cannot mend corruption. But as the backlog grows the relay refuses new requests,
                # which is better than serving turns that will never be stored.
                if is_corruption(error):
                    fault = explain(error, self._path)
                elif getattr(error, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_ERRORS:
                    fault = str(error)
                else:
                    raise
                if self._fault is None:
                    log.error("cannot write to the database, and will keep trying: %s", fault)
                self._fault = fault
                self._run_upkeep()  # on a full disk, a checkpoint may be what makes room
                time.sleep(RETRY_S)
            else:
                if self._fault is not None:
                    log.info("writing to the database again")
                self._fault = None
                return results


def _resolve_all(batch: list[Job], results: list[Any]) -> None:
    for (_, done), result in zip(batch, results, strict=True):
        _resolve(done, result)


def _resolve(done: "asyncio.Future[Any]", result: Any) -> None:
    if done.cancelled():
        return
    if isinstance(result, Exception):
        done.set_exception(result)
    else:
        done.set_result(result)
