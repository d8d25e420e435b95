"""Copying a database, whether or not a gateway is writing to it."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path


def back_up(db: sqlite3.Connection, target: Path) -> None:
    """`target` appears whole or not at all, and FileExistsError is raised rather than replace a file."""
    for taken in (target, Path(f"{target}-wal")):  # SQLite would apply a stray WAL to the copy
        if os.path.lexists(taken):
            raise FileExistsError(f"{taken} already exists")
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with closing(sqlite3.connect(draft)) as copy:
            copy.execute("PRAGMA synchronous = OFF")  # synced below, once the snapshot has been let go
            db.backup(copy)  # in one step: in several, each commit of the gateway would start it again
            copy.execute("PRAGMA journal_mode = DELETE")  # one file, readable on read-only media
        _sync(draft)
        os.link(draft, target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
