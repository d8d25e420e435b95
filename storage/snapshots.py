"""Samples that failed a logprob check. Each is a full copy, so it outlives its session until it is deleted itself."""

import time
from sqlite3 import Connection

import msgspec
import zstandard

from storage.writing import TooLarge

MAX_BYTES = 256 << 20  # for all snapshots together, compressed


class Heading(msgspec.Struct):
    snapshot_id: str
    sample_id: str
    session_id: str
    cause: str
    created_at: float
    size_bytes: int


def pack(document: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(document)


def pin(db: Connection, snapshot_id: str, sample_id: str, session_id: str, cause: str, packed: bytes) -> None:
    """Stores a snapshot. At the size limit it refuses, and evicts nothing: the first failure is usually most useful."""
    if db.execute("SELECT 1 FROM snapshots WHERE snapshot_id = ?", (snapshot_id,)).fetchone():
        return
    if totals(db)[1] + len(packed) > MAX_BYTES:
        raise TooLarge(f"Snapshots are at their limit of {MAX_BYTES} bytes; delete some to pin more.")
    row = (snapshot_id, sample_id, session_id, cause, time.time(), len(packed), packed)
    db.execute("INSERT INTO snapshots VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def delete(db: Connection, snapshot_id: str) -> int:
    return db.execute("DELETE FROM snapshots WHERE snapshot_id = ?", (snapshot_id,)).rowcount


def totals(db: Connection) -> tuple[int, int]:
    """The number of snapshots, and their total size in bytes."""
    count, size_bytes = db.execute("SELECT count(*), total(size_bytes) FROM snapshots").fetchone()
    return count, int(size_bytes)


def newest_first(db: Connection) -> list[Heading]:
    rows = db.execute(f"SELECT {', '.join(Heading.__struct_fields__)} FROM snapshots ORDER BY rowid DESC")
    return [Heading(*row) for row in rows]


def find(db: Connection, name: str) -> bytes | None:
    """The document of the snapshot with this id, or of this sample's newest."""
    row = db.execute(
        "SELECT document FROM snapshots WHERE ? IN (snapshot_id, sample_id) ORDER BY rowid DESC LIMIT 1",
        (name,),
    ).fetchone()
    return zstandard.decompress(row[0]) if row else None
