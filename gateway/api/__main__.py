import asyncio
from pathlib import Path

from gateway.api import routes
from gateway.api.page.token_text import TokenTexts
from gateway.api.store import Store
from gateway.http.routes import app_of
from gateway.http.server import serve
from gateway.runtime.child import run_child
from gateway.runtime.launch import BACKLOG, Launch
from storage.feed import open_feed


async def main(launch: Launch, stop: asyncio.Event) -> None:
    app = app_of([*routes.ROUTES, *routes.FOR_THE_RELAY])
    app.state.board = launch.board()
    app.state.store = Store(Path(launch.settings.db))
    app.state.speller = TokenTexts(launch.settings)
    app.state.recorder_path = launch.socket_path("recorder")
    async with open_feed(Path(launch.settings.db)) as app.state.feed:
        await serve(app, launch.listener(), stop, backlog=BACKLOG, drain_s=1)


run_child(main)
