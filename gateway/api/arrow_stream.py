"""Samples as an Arrow IPC stream. This module needs the `arrow` extra."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from gateway.columns import COLUMNS, Column
from gateway.training.sample import Sample


def _type_of(column: Column) -> Any:
    kind = pa.from_numpy_dtype(column.dtype)
    for _ in range(column.dimensions):
        kind = pa.list_(kind)
    return kind


_SEGMENT = pa.struct([("start", pa.int64()), ("end", pa.int64()), ("parent", pa.int64())])
_MEDIA = pa.struct(
    [("sha256", pa.string()), ("mime", pa.string()), ("offset", pa.int64()), ("length", pa.int64())]
)
_TYPES = {
    **dict.fromkeys(("sample_id", "session_id", "group", "label", "model"), pa.string()),
    **{name: _type_of(column) for name, column in COLUMNS.items()},
    "trace_ids": pa.list_(pa.string()),
    "notes": pa.list_(pa.string()),
    "in_policy": pa.bool_(),
    "reward": pa.float64(),
    "turn_rewards": pa.list_(pa.float64()),
    "may_lack_turns": pa.bool_(),
    "turn_spans": pa.list_(pa.list_(pa.int64())),
    "segments": pa.list_(_SEGMENT),
    "media": pa.list_(_MEDIA),
}
SCHEMA = pa.schema([(name, _TYPES[name]) for name in Sample.__dataclass_fields__])

# Most of a sample's bytes are long runs of one value, which LZ4 removes faster than they could be sent.
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_MARKER = b"\xff\xff\xff\xff"  # opens each message, and the end mark too


def stream_of(sessions: Iterable[tuple[str, Mapping[str, int], list[Sample]]]) -> Iterator[bytes]:
    """One record batch for each session.

    Arrow's readers accept a stream that stops between two messages. So each chunk ends inside the next
    message, and a stream that breaks off is an error to them even if it was saved to a file first.
    """
    sink, sent = _Sink(), 0
    writer = pa.ipc.new_stream(sink, SCHEMA, options=_OPTIONS)
    for session_id, left_out, samples in sessions:
        notes = {"session_id": session_id, "left_out": json.dumps(left_out)}
        writer.write_batch(_batch_of(samples), custom_metadata=notes)
        sink.write(_MARKER)
        yield sink.take(sent)
        sent = len(_MARKER)
    writer.close()
    yield sink.take(sent)


class _Sink:
    """Keeps the writer's buffers, so that they are copied once."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[Any] = []

    def write(self, piece: Any) -> None:
        self._pieces.append(piece)

    def take(self, skipped: int) -> bytes:
        """All that was written since the last call, without its first `skipped` bytes."""
        first, *rest = self._pieces
        self._pieces = []
        return b"".join([first[skipped:], *rest])


def _batch_of(samples: list[Sample]) -> Any:
    columns = []
    for name in SCHEMA.names:
        values = [getattr(sample, name) for sample in samples]
        if all(value is None for value in values):
            columns.append(_nulls(name, len(values)))
        elif name in COLUMNS:
            columns.append(_lists_of(values, COLUMNS[name]))
        else:
            columns.append(pa.array(msgspec.to_builtins(values), _TYPES[name]))
    return pa.RecordBatch.from_arrays(columns, schema=SCHEMA)


@functools.lru_cache(maxsize=256)
def _nulls(name: str, count: int) -> Any:
    return pa.array([None] * count, _TYPES[name])


def _lists_of(arrays: list[Any], column: Column) -> Any:
    """One list for each sample, or a null if it lacks the column. Each further dimension nests lists in it."""
    present = [array for array in arrays if array is not None]
    flat = [array.ravel() for array in present]
    values = pa.array(flat[0] if len(flat) == 1 else np.concatenate(flat))
    for axis in reversed(range(1, column.dimensions)):  # the innermost lists first
        lengths = [np.full(math.prod(array.shape[:axis]), array.shape[axis]) for array in present]
        offsets = pa.array(np.concatenate([[0], *lengths]).cumsum(), pa.int32())  # raises if they overflow
        values = pa.ListArray.from_arrays(offsets, values)
    ends = itertools.accumulate(0 if array is None else len(array) for array in arrays)
    nulls = pa.array([array is None for array in arrays], pa.bool_())
    return pa.ListArray.from_arrays(pa.array([0, *ends], pa.int32()), values, mask=nulls)
