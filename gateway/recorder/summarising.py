"""Making the summaries that schema version 1 lacks, and measuring the packing of sessions that are at rest."""

import asyncio
import logging
import sqlite3

from gateway.training.packing import sizes_of
from storage import summaries
from storage.async_reading import AsyncReader
from storage.summaries import SessionWithTurns, Summary
from storage.writer import Writer

log = logging.getLogger(__name__)

LOOK_S = 1.0
RETRY_S = 30.0


async def keep_summaries(reader: AsyncReader, writer: Writer) -> None:
    """Runs until it is cancelled."""
    while True:
        try:
            await _summarise_old(reader, writer)
            while batch := await reader.changed_and_at_rest():
                await _measure_and_save(writer, batch)
                if len(batch) < summaries.BATCH_SESSIONS:
                    break
        except sqlite3.Error as error:
            log.error("sessions could not be summarised, and will be tried again: %s", error)
            await asyncio.sleep(RETRY_S)
        await asyncio.sleep(LOOK_S)


async def _summarise_old(reader: AsyncReader, writer: Writer) -> None:
    """Newest first. The place is stored, so a restart goes on from there."""
    while last := await reader.load_state(summaries.LAST_UNSUMMARISED):
        batch = await reader.unsummarised(int(last))
        if await _measure_and_save(writer, batch):  # otherwise one has changed meanwhile, and is read again
            await _save_place(writer, batch[-1].rowid - 1 if batch else None)


async def _save_place(writer: Writer, rowid: int | None) -> None:
    await writer.submit(lambda db: summaries.save_last_unsummarised(db, rowid), hurry=True)


async def _measure_and_save(writer: Writer, batch: list[SessionWithTurns]) -> bool:
    """Returns whether all were stored."""
    made: list[tuple[SessionWithTurns, Summary | None, tuple[int, int]]] = []
    for read in batch:
        try:
            turns = read.turns()
            made.append((read, Summary.of(turns.values()), sizes_of(read.session, turns)))
        except (ValueError, LookupError):
            log.error(
                "session %r is damaged and gets no summary; run `pane db check`", read.session.session_id
            )
            made.append((read, None, (0, 0)))
        await asyncio.sleep(0)  # a request may be waiting for its prompt
    return all(
        await writer.submit(lambda db: [summaries.save_measured(db, *each) for each in made], hurry=True)
    )
