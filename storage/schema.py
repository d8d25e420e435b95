"""Opening a database, and bringing its schema up to date."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from storage.mounts import network_file_system
from storage.upkeep import size_of

APPLICATION_ID = 0x50414E45  # "PANE"
MIN_SQLITE = (3, 24)  # the first with INSERT ... ON CONFLICT DO UPDATE

# Entry n takes a database from version n to n + 1. Released entries never change.
MIGRATIONS = [
    """
    CREATE TABLE sessions (
        session_id      TEXT PRIMARY KEY,
        created_at      REAL NOT NULL,
        group_id        TEXT,
        metadata        TEXT NOT NULL DEFAULT '{}',
        sampling_params TEXT NOT NULL DEFAULT '{}',
        key_nonce       TEXT,
        worker_id       TEXT,
        last_turn_at    REAL,
        trace_count     INTEGER NOT NULL DEFAULT 0,
        prefix_breaks   INTEGER NOT NULL DEFAULT 0,
        context_tokens  INTEGER NOT NULL DEFAULT 0,
        finished_at     REAL,
        reward          REAL,
        turn_rewards    TEXT NOT NULL DEFAULT '{}',
        may_lack_turns  INTEGER NOT NULL DEFAULT 0,
        live            INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX sessions_by_age ON sessions (created_at);
    CREATE INDEX sessions_by_group ON sessions (group_id) WHERE group_id IS NOT NULL;
    CREATE INDEX live_sessions ON sessions (live) WHERE live;

    CREATE TABLE finished (
        seq        INTEGER PRIMARY KEY AUTOINCREMENT,
        session_id TEXT UNIQUE,
        group_id   TEXT
    );
    CREATE INDEX finished_by_group ON finished (group_id, seq);

    CREATE TABLE turns (
        seq          INTEGER PRIMARY KEY,
        trace_id     TEXT NOT NULL UNIQUE,
        session_id   TEXT NOT NULL,
        continuation INTEGER,
        facts        TEXT NOT NULL,
        tokens       BLOB NOT NULL,
        text         BLOB NOT NULL
    );
    CREATE INDEX turns_by_session ON turns (session_id);
    CREATE INDEX turns_by_continuation ON turns (continuation) WHERE continuation IS NOT NULL;

    CREATE TABLE set_aside (
        exchange_id TEXT PRIMARY KEY,
        session_id  TEXT NOT NULL,
        received_at REAL NOT NULL,
        cause       TEXT NOT NULL,
        record      TEXT NOT NULL,
        request     BLOB NOT NULL,
        reply       BLOB NOT NULL
    );
    CREATE INDEX set_aside_by_session ON set_aside (session_id);

    CREATE TABLE removed_sessions (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, removed_at REAL NOT NULL, rule TEXT NOT NULL
    );
    CREATE TABLE removed_traces (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, removed_at REAL NOT NULL, rule TEXT NOT NULL
    );
    CREATE TRIGGER id_used_again AFTER INSERT ON sessions BEGIN
        DELETE FROM removed_sessions WHERE id = new.session_id;
    END;

    CREATE TABLE snapshots (
        snapshot_id TEXT PRIMARY KEY,
        sample_id   TEXT NOT NULL,
        session_id  TEXT NOT NULL,
        cause       TEXT NOT NULL,
        created_at  REAL NOT NULL,
        size_bytes  INTEGER NOT NULL,
        document    BLOB NOT NULL
    );
    CREATE INDEX snapshots_by_sample ON snapshots (sample_id, size_bytes);

    CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL)
    """,
    # Adding a column with a constant default touches no row, so this is as quick on a large file as on a small one.
    """
    ALTER TABLE sessions ADD COLUMN policy TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE sessions ADD COLUMN train INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE sessions ADD COLUMN limits TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE sessions ADD COLUMN spent_turns INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN spent_tokens INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN ended_by TEXT;
    ALTER TABLE sessions ADD COLUMN cancelled INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN record TEXT;
    ALTER TABLE sessions ADD COLUMN replay TEXT;
    ALTER TABLE sessions ADD COLUMN checked INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN logprob_gap REAL;
    ALTER TABLE sessions ADD COLUMN oldest_version INTEGER;
    ALTER TABLE sessions ADD COLUMN newest_version INTEGER;
    ALTER TABLE sessions ADD COLUMN untrainable_turns INTEGER;
    ALTER TABLE sessions ADD COLUMN completion_tokens INTEGER;
    ALTER TABLE sessions ADD COLUMN models TEXT;
    ALTER TABLE sessions ADD COLUMN problems TEXT;
    ALTER TABLE sessions ADD COLUMN notes TEXT;
    ALTER TABLE sessions ADD COLUMN packed_tokens INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sessions ADD COLUMN unpacked_tokens INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE changed_sessions (number INTEGER PRIMARY KEY AUTOINCREMENT, session_id TEXT NOT NULL UNIQUE);
    INSERT INTO state SELECT 'last_unsummarised', rowid FROM sessions ORDER BY rowid DESC LIMIT 1;

    ALTER TABLE turns ADD COLUMN signals BLOB;
    ALTER TABLE finished ADD COLUMN train INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE finished ADD COLUMN member_number INTEGER;
    ALTER TABLE finished ADD COLUMN unread INTEGER NOT NULL DEFAULT 0;

    CREATE TABLE deleted_members (
        number      INTEGER PRIMARY KEY,
        seq         INTEGER NOT NULL UNIQUE,
        group_id    TEXT NOT NULL,
        finished_at REAL NOT NULL,
        deleted_at  REAL NOT NULL
    );

    CREATE TABLE scripts (
        seq        INTEGER PRIMARY KEY,
        session_id TEXT NOT NULL,
        trace_id   TEXT NOT NULL,
        replayable INTEGER NOT NULL,
        facts      TEXT NOT NULL,
        tokens     BLOB NOT NULL,
        text       BLOB NOT NULL,
        signals    BLOB,
        UNIQUE (session_id, trace_id)
    );

    CREATE TABLE lost (
        number      INTEGER PRIMARY KEY,
        seq         INTEGER NOT NULL UNIQUE,
        session_id  TEXT NOT NULL,
        group_id    TEXT,
        train       INTEGER NOT NULL,
        finished_at REAL NOT NULL,
        rule        TEXT NOT NULL
    );
    CREATE INDEX lost_by_session ON lost (session_id);
    CREATE INDEX lost_by_group ON lost (group_id);

    CREATE TABLE media (sha256 TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE session_media (
        session_id TEXT NOT NULL, sha256 TEXT NOT NULL, PRIMARY KEY (session_id, sha256)
    ) WITHOUT ROWID;
    CREATE INDEX session_media_by_image ON session_media (sha256);

    ALTER TABLE removed_sessions ADD COLUMN may_go_on INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE removed_sessions ADD COLUMN train INTEGER NOT NULL DEFAULT 1
    """,
]
VERSION = len(MIGRATIONS)


class StoreError(Exception):
    """The database cannot be used. The message says why."""


def is_corruption(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def explain(error: sqlite3.Error, path: Path | str) -> str:
    if is_corruption(error):
        return f"the database {path} is corrupt or cut short ({error}); restore a backup, or use a new file"
    return f"cannot use the database {path}: {error}"


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[int]:
    """Locks the database against a second gateway, which could delete turns that this one uses as delta bases.

    Yields the lock's descriptor. The lock lasts while any process holds that descriptor.
    """
    if kind := network_file_system(path):
        raise StoreError(
            f"the database {path} is on a network file system ({kind}), where SQLite's WAL is unsafe; "
            "give Pane a file on a local disk"
        )
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(open(f"{path.resolve()}-lock", "a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StoreError(f"the database {path} is in use by another gateway") from error
        except OSError as error:
            raise StoreError(f"cannot lock the database {path}: {error}") from error
        yield lock.fileno()


def open_for_writing(path: Path) -> sqlite3.Connection:
    """The one write connection. Creates or migrates the file as needed."""
    try:
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    except sqlite3.Error as error:
        raise StoreError(f"cannot open the database {path}: {error}") from error
    try:
        _check_library(db)
        version = _version_of(db, path)
        _check_for_damage(db, path)
        if version == 0:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # takes effect only before the first table
        if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            raise StoreError(f"the database {path} cannot use WAL mode; give Pane a file on a local disk")
        db.execute("PRAGMA synchronous = NORMAL")
        _migrate(db, version)
    except (sqlite3.Error, StoreError) as error:
        db.close()
        if isinstance(error, StoreError):
            raise
        raise StoreError(explain(error, path)) from error
    return db


def open_for_inspection(path: Path) -> sqlite3.Connection:
    """A read connection, after checking that the file exists and is a Pane database that this release can read."""
    if not path.is_file():
        raise StoreError(f"there is no database at {path}")
    with contextlib.ExitStack() as on_failure:
        db = on_failure.enter_context(contextlib.closing(open_for_reading(path)))
        if _version_of(db, path) == 0:
            raise StoreError(f"the database {path} is empty")
        on_failure.pop_all()
    return db


def open_for_reading(path: Path) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode=ro"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def _check_library(db: sqlite3.Connection) -> None:
    found = f"this Python has SQLite {sqlite3.sqlite_version}"
    if sqlite3.sqlite_version_info < MIN_SQLITE:
        raise StoreError(f"{found}, and Pane needs {MIN_SQLITE[0]}.{MIN_SQLITE[1]} or later")
    try:
        db.execute("SELECT json('[]')").fetchall()
    except sqlite3.OperationalError as error:  # they were optional before SQLite 3.38
        raise StoreError(f"{found} without the JSON functions, which Pane needs ({error})") from error


def _version_of(db: sqlite3.Connection, path: Path) -> int:
    owner = db.execute("PRAGMA application_id").fetchone()[0]
    if owner != APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StoreError(f"{path} is another program's SQLite database; give Pane a file of its own")
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise StoreError(
            f"{path} has schema version {version}, newer than this release's {VERSION}; upgrade Pane"
        )
    return version


def _check_for_damage(db: sqlite3.Connection, path: Path) -> None:
    """Finds gross damage in constant time. A full check would hold up every start."""
    if size_of(str(path)) % db.execute("PRAGMA page_size").fetchone()[0] and not _has_wal(path):
        raise StoreError(f"the database {path} is corrupt or cut short (it ends in the middle of a page)")
    for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        db.execute(f'SELECT 1 FROM "{table}" NOT INDEXED LIMIT 1').fetchall()


def _has_wal(path: Path) -> bool:
    """A checkpoint on a full disk can leave half a page in the file. That is harmless while the WAL holds the page."""
    return size_of(f"{path.resolve()}-wal") > 0


def _migrate(db: sqlite3.Connection, version: int) -> None:
    if version == VERSION:
        return
    steps = ";".join(MIGRATIONS[version:])
    stamps = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}"
    try:
        db.executescript(f"BEGIN IMMEDIATE; {steps}; {stamps}; COMMIT")
    except sqlite3.Error as error:
        db.rollback()
        raise StoreError(
            f"cannot upgrade the database from schema version {version} to {VERSION}, so it is unchanged: {error}"
        ) from error
