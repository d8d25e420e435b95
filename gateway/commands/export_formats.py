"""The kinds of file that `pane export` writes. Each function writes the sessions in the order given."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, BinaryIO

import msgspec

from gateway.client.admin import AdminClient
from gateway.commands.conversations import ChosenSession, conversations
from gateway.runtime.errors import UsageError

ROW_GROUP_BYTES = 64 << 20

# Called after each session, with its count of rows and the counts of its turns that were left out, by reason.
OnWritten = Callable[[int, dict[str, int]], None]


def write_messages(
    gateway: AdminClient,
    sessions: list[ChosenSession],
    _: dict[str, Any],
    file: BinaryIO,
    on_written: OnWritten,
) -> None:
    for session in sessions:
        rows, left_out = conversations(gateway, session)
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
        on_written(len(rows), left_out)


def write_json_lines(
    gateway: AdminClient,
    sessions: list[ChosenSession],
    options: dict[str, Any],
    file: BinaryIO,
    on_written: OnWritten,
) -> None:
    for session in sessions:
        samples, left_out = gateway.samples_as_json(session.session_id, list[msgspec.Raw], options)
        file.writelines(bytes(sample) + b"\n" for sample in samples)
        on_written(len(samples), left_out)


def write_parquet(
    gateway: AdminClient,
    sessions: list[ChosenSession],
    options: dict[str, Any],
    file: BinaryIO,
    on_written: OnWritten,
) -> None:
    try:
        import pyarrow as pa  # type: ignore[import-untyped]
        import pyarrow.parquet as pq  # type: ignore[import-untyped]

        from gateway.api.arrow_stream import SCHEMA
    except ImportError as error:
        raise UsageError(
            "Parquet needs pyarrow: pip install 'pane-gateway[arrow]', or write .jsonl"
        ) from error
    row_group: list[Any] = []
    row_group_bytes = 0

    def take(batch: Any, left_out: dict[str, int]) -> None:
        nonlocal row_group, row_group_bytes
        row_group.append(batch)
        row_group_bytes += batch.nbytes
        if row_group_bytes >= ROW_GROUP_BYTES:
            writer.write_table(pa.Table.from_batches(row_group))
            row_group, row_group_bytes = [], 0
        on_written(batch.num_rows, left_out)

    with closing(pq.ParquetWriter(file, SCHEMA, compression="zstd")) as writer:
        gateway.samples_as_arrow([session.session_id for session in sessions], options, take)
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))
