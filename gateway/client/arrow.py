"""Decodes the answer of `POST /samples` as its bytes arrive. No I/O, so both clients share it."""

import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.client.sample import FIELD_NAMES
from gateway.columns import COLUMNS, Column

MARKER = b"\xff\xff\xff\xff"  # opens each message, and the length of its header follows
END_MARK = MARKER + bytes(4)
_PREFIX_BYTES = 8
_BODY_LENGTH_SLOT = 10  # where the vtable of Arrow's Message table points to bodyLength

SessionRows = tuple[str, dict[str, int], list[dict[str, Any]]]


class ArrowReader:
    """Is fed chunks. pyarrow's own reader wants a file to read from, and accepts a stream that was cut short."""

    def __init__(self) -> None:
        try:
            import pyarrow  # type: ignore[import-untyped]
        except ImportError as error:
            raise ImportError("Reading Arrow needs pyarrow: pip install 'pane-gateway[arrow]'") from error
        self._arrow = pyarrow
        self._options = pyarrow.ipc.IpcReadOptions(use_threads=False)
        self._schema = b""
        self._messages = ArrowMessages()

    def feed(self, chunk: bytes) -> list[SessionRows]:
        """For each session that `chunk` completes: its id, the turns left out by reason, and its samples."""
        return [(session_id, left_out, _rows(batch)) for session_id, left_out, batch in self.batches(chunk)]

    def batches(self, chunk: bytes) -> Iterator[tuple[str, dict[str, int], Any]]:
        """The same, with the samples as a `pyarrow.RecordBatch`."""
        for message in self._messages.feed(chunk):
            if not self._schema:
                self._schema = message
                continue
            try:
                stream = self._arrow.ipc.open_stream(self._schema + message, options=self._options)
                batch, notes = stream.read_next_batch_with_custom_metadata()
                session_id, left_out = notes[b"session_id"].decode(), json.loads(notes[b"left_out"])
            except (OSError, KeyError, TypeError, StopIteration) as error:
                raise ValueError(f"the Arrow stream is damaged ({error!r})") from error
            yield session_id, left_out, batch

    def close(self) -> None:
        self._messages.close()


class ArrowMessages:
    """Cuts a stream into its messages: the schema, and then each batch."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._missing = _PREFIX_BYTES
        self._ended = False

    def close(self) -> None:
        if not self._ended:
            raise ValueError("the Arrow stream was cut short")

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        data = memoryview(chunk)
        while data:
            if self._ended:
                raise ValueError("the Arrow stream goes on after its end")
            piece, data = data[: self._missing], data[self._missing :]
            self._pieces.append(piece)
            self._missing -= len(piece)
            if self._missing:
                return
            known = b"".join(self._pieces)
            self._pieces, self._missing = [known], _message_length(known) - len(known)
            if not self._missing:
                self._pieces, self._missing = [], _PREFIX_BYTES
                self._ended = len(known) == _PREFIX_BYTES
                if not self._ended:
                    yield known


def _message_length(start: bytes) -> int:
    """The length of the message, as far as `start` shows: its prefix gives the header's, and its header the body's."""
    marker, header_length = struct.unpack_from("<4sI", start)
    if marker != MARKER:
        raise ValueError("the answer is not an Arrow stream")
    if len(start) == _PREFIX_BYTES:
        return _PREFIX_BYTES + int(header_length)
    try:
        table = _PREFIX_BYTES + struct.unpack_from("<I", start, _PREFIX_BYTES)[0]
        vtable = table - struct.unpack_from("<i", start, table)[0]
        has_slot = struct.unpack_from("<H", start, vtable)[0] > _BODY_LENGTH_SLOT
        field = struct.unpack_from("<H", start, vtable + _BODY_LENGTH_SLOT)[0] if has_slot else 0
        body_length = struct.unpack_from("<Q", start, table + field)[0] if field else 0
    except struct.error as error:
        raise ValueError("the Arrow stream is damaged") from error
    return _PREFIX_BYTES + int(header_length + body_length)


def _rows(batch: Any) -> list[dict[str, Any]]:
    """Fields that only a newer gateway knows are not decoded, since they may be large."""
    fields = {
        name: _arrays(cells, COLUMNS[name]) if name in COLUMNS else cells.to_pylist()
        for name, cells in zip(batch.schema.names, batch.columns, strict=True)
        if name in FIELD_NAMES
    }
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


def _arrays(cells: Any, column: Column) -> list[NDArray[Any] | None]:
    """Views of the decompressed buffer. `to_numpy` would make them read-only, at which torch warns."""
    if cells.null_count == len(cells):
        return [None] * len(cells)
    levels = [cells]  # a level of nested lists for each dimension, and then the numbers
    for _ in range(column.dimensions):
        levels.append(levels[-1].values)
    values = np.frombuffer(levels[-1].buffers()[1] or b"", column.dtype, len(levels[-1]))
    if not values.flags.writeable:
        values = values.copy()
    offsets = cells.offsets.to_pylist()
    if column.dimensions > 1:
        return [
            _shaped(values, levels[1:-1], *offsets[at : at + 2]) if cell.is_valid else None
            for at, cell in enumerate(cells)
        ]
    return [values[offsets[at] : offsets[at + 1]] if cell.is_valid else None for at, cell in enumerate(cells)]


def _shaped(values: NDArray[Any], levels: list[Any], start: int, end: int) -> NDArray[Any]:
    """Follows one sample's range of lists down through the levels, to its numbers."""
    shape = [end - start]
    for level in levels:
        lists = end - start
        start, end = level.offsets[start].as_py(), level.offsets[end].as_py()
        shape.append((end - start) // (lists or 1))
    return values[start:end].reshape(shape)
