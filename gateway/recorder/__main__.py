import asyncio
import logging
from pathlib import Path

from gateway.ipc.answerer import Answerer
from gateway.ipc.suspects import Suspects
from gateway.recorder.services import running_services
from gateway.runtime.child import run_child
from gateway.runtime.launch import Launch
from storage.async_reading import AsyncReader, connect
from storage.schema import StoreError, open_for_writing
from storage.writer import Writer


async def main(launch: Launch, stop: asyncio.Event) -> None:
    path = Path(launch.settings.db)
    try:
        writer = Writer(open_for_writing(path))
    except StoreError as error:
        logging.getLogger(__name__).error("%s", error)
        raise SystemExit(1) from error
    suspects = Suspects(Path(launch.run_dir, "recorder.suspects"))
    async with (
        connect(path) as db,
        running_services(launch, AsyncReader(db, path), writer, suspects) as handlers,
    ):
        await Answerer("recorder", handlers, suspects).serve(launch.listener(), stop)
    # The writer closes last: the last connection folds the WAL into the file, and only a writer can.
    await writer.close()


run_child(main)
