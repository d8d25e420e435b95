"""Checkpoints and vacuum. The writer's thread runs them between its transactions.

The larger the write-ahead log (WAL) grows, the longer a checkpoint may hold up writes to wait for readers:
a passive checkpoint does not wait, a nudge waits briefly, and a forced checkpoint waits for a second.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from sqlite3 import Connection
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

# SQLite's own default of 1,000 pages: one sync serves many commits, and reads still search a short log.
PASSIVE_BYTES = 4 << 20
# Only a checkpoint syncs commits to the disk, so a power cut can lose this many seconds of them.
PASSIVE_AFTER_S = 1.0
# The log can start over only while no reader uses it. Holding writes briefly lets overlapping readers move off it.
NUDGE_BYTES, NUDGE_WAIT_S, NUDGE_EVERY_S = 16 << 20, 0.05, 0.25
# This wait is longer than any of Pane's own reads. The size leaves room under 64 MB for one more transaction.
FORCE_BYTES, FORCE_WAIT_S = 40 << 20, 1.0
# A reader that outlasts that wait belongs to another program. The log then grows, and the wait is repeated only
# this often, because storing turns matters more than the log's size.
FORCE_EVERY_S = 30.0
# A vacuum starts when this share of the pages is free. That keeps the file under 1.3 times its live data, even if
# more is deleted while the vacuum runs.
VACUUM_SHARE = 0.1
VACUUM_MIN_PAGES = 16  # fewer free pages than this are soon reused by new turns
VACUUM_STEP_PAGES = 256  # one megabyte, so that a step delays a write by only milliseconds

PAGE_COUNTS = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"


class Sizes(NamedTuple):
    file_bytes: int
    wal_bytes: int
    live_bytes: int
    free_bytes: int


def pragma(db: Connection, name: str) -> Any:
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]


def path_of(db: Connection) -> str:
    return str(db.execute("PRAGMA database_list").fetchall()[0][2])


def size_of(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_size
    return 0


def sizes(db: Connection) -> Sizes:
    [counts] = db.execute(PAGE_COUNTS).fetchall()
    return sizes_from(path_of(db), *counts)


def sizes_from(path: str, page_bytes: int, pages: int, free: int) -> Sizes:
    return Sizes(size_of(path), size_of(f"{path}-wal"), (pages - free) * page_bytes, free * page_bytes)


class Housekeeper:
    def __init__(self, db: Connection, on_checkpoint: Callable[[float], None]) -> None:
        self._db = db
        self._on_checkpoint = on_checkpoint
        self._wal_path = f"{path_of(db)}-wal"
        self._page_bytes: int = pragma(db, "page_size")
        self._lock_wait_ms: int = pragma(db, "busy_timeout")
        # Counted from the log's frames. The file's size would not do: it shrinks only when the log starts over.
        self._log_bytes = 0
        self._passive_at: float | None = None
        self._nudge_at = self._force_at = 0.0
        self._vacuuming = False
        db.execute("PRAGMA wal_autocheckpoint = 0")
        # The file is cut back whenever the log starts over, so one stat tells if a checkpoint may be due.
        db.execute(f"PRAGMA journal_size_limit = {PASSIVE_BYTES}")
        db.execute("PRAGMA secure_delete = FAST")  # some builds would write every freed page to the log

    def wrote(self) -> None:
        if self._passive_at is None:
            self._passive_at = time.monotonic() + PASSIVE_AFTER_S

    def rest_s(self) -> float | None:
        """How long until `step` has work, if nothing is written. None means never."""
        if self.vacuum_can_go_on:
            return 0
        return None if self._passive_at is None else max(0, self._passive_at - time.monotonic())

    @property
    def vacuum_can_go_on(self) -> bool:
        """A vacuum writes to the log, so it pauses while a reader keeps a large log from being truncated."""
        return self._vacuuming and self._log_bytes < FORCE_BYTES

    def step(self, *, every_free_page: bool = False) -> None:
        free = pragma(self._db, "freelist_count")
        worthwhile = free > max(VACUUM_MIN_PAGES, VACUUM_SHARE * pragma(self._db, "page_count"))
        self._vacuuming = free > 0 and (self._vacuuming or worthwhile or every_free_page)
        if self.vacuum_can_go_on:
            # `execute` steps the statement once, which frees one page. A script is run to its end.
            self._db.executescript(f"PRAGMA incremental_vacuum({VACUUM_STEP_PAGES})")
            self._vacuuming = 0 < pragma(self._db, "freelist_count") < free
            self.wrote()
        overdue = self._passive_at is not None and time.monotonic() >= self._passive_at
        if overdue or size_of(self._wal_path) > PASSIVE_BYTES:
            self._checkpoint("PASSIVE", 0)
            self._make_room()

    def truncate_wal(self) -> bool:
        return self._checkpoint("TRUNCATE", FORCE_WAIT_S)

    def _make_room(self) -> None:
        now = time.monotonic()
        if self._log_bytes >= FORCE_BYTES and now >= self._force_at:
            if not self.truncate_wal():
                self._force_at = now + FORCE_EVERY_S
                log.warning(
                    "the WAL has grown to %d MB: another program holds a read of the database open",
                    self._log_bytes >> 20,
                )
        elif self._log_bytes >= NUDGE_BYTES and now >= self._nudge_at:
            truncated = self._checkpoint("TRUNCATE", NUDGE_WAIT_S)
            self._nudge_at = 0.0 if truncated else now + NUDGE_EVERY_S

    def _checkpoint(self, mode: str, wait_s: float) -> bool:
        """Returns whether the whole log was copied into the database. If not, another checkpoint is scheduled."""
        started = time.monotonic()
        self._passive_at = started + PASSIVE_AFTER_S
        # SQLite's busy handler waits on one reader slot, which new readers can keep occupied. So this polls instead.
        self._db.execute("PRAGMA busy_timeout = 0")
        try:
            while True:
                [(busy, frames, copied)] = self._db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
                if not busy or time.monotonic() >= started + wait_s:
                    break
                time.sleep(0.002)
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {self._lock_wait_ms}")
        self._on_checkpoint(time.monotonic() - started)
        if frames >= 0:
            self._log_bytes = frames * self._page_bytes
        if busy or copied < frames:
            return False
        if mode == "TRUNCATE":
            self._force_at = 0.0
        if self._log_bytes < NUDGE_BYTES:
            self._passive_at = None
        return True
