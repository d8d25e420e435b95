import asyncio
from pathlib import Path

from gateway.api import routes
from gateway.api.page.token_text import TokenTexts
from gateway.api.store import Store
from gateway.http.routes import app_of
from gateway.http.server import serve
from gateway.ipc.caller import Caller
from gateway.runtime.child import run_child
from gateway.runtime.launch import BACKLOG, Launch
from storage import snapshots
from storage.feed import open_feed

RECORDER_PATIENCE_S = 10.0


async def main(launch: Launch, stop: asyncio.Event) -> None:
    app = app_of([*routes.ROUTES, *routes.FOR_THE_RELAY])
    app.state.board = launch.board()
    app.state.store = Store(Path(launch.settings.db))
    app.state.sound_traces = launch.settings.sound_traces
    app.state.token_texts = TokenTexts(launch.settings)
    app.state.recorder = Caller(launch.socket_path("recorder"), RECORDER_PATIENCE_S, snapshots.MAX_BYTES)
    connected = asyncio.create_task(app.state.recorder.stay_connected())
    async with open_feed(Path(launch.settings.db)) as app.state.feed:
        await serve(app, launch.listener(), stop, backlog=BACKLOG, drain_s=1)
    connected.cancel()  # the recorder does not stop before its callers have hung up


run_child(main)
