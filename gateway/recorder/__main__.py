import asyncio
import logging
from pathlib import Path

from gateway.ipc.answerer import Answerer
from gateway.recorder.service import Recorder
from gateway.runtime.child import run_child
from gateway.runtime.launch import Launch
from storage.schema import StoreError, open_for_reading, open_for_writing
from storage.writer import Writer


async def main(launch: Launch, stop: asyncio.Event) -> None:
    path = Path(launch.settings.db)
    try:
        writer = Writer(open_for_writing(path))
    except StoreError as error:
        logging.getLogger(__name__).error("%s", error)
        raise SystemExit(1) from error
    db = open_for_reading(path)
    recorder = Recorder(launch.settings, db, writer)
    await Answerer(recorder.handle).serve(launch.listener(), stop)
    recorder.close()
    db.close()  # the last connection to close folds the WAL into the file, and only a writer can
    await writer.close()


run_child(main)
