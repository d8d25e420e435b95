import asyncio
from pathlib import Path

from gateway.api import page, routes
from gateway.api.page.token_text import TokenTexts
from gateway.api.store import Store
from gateway.http.routes import app_of
from gateway.http.server import serve
from gateway.runtime.child import run_child
from gateway.runtime.launch import BACKLOG, Launch


async def main(launch: Launch, stop: asyncio.Event) -> None:
    app = app_of([*page.ROUTES, *routes.ROUTES])
    app.state.board = launch.board()
    app.state.store = Store(Path(launch.settings.db))
    app.state.speller = TokenTexts(launch.settings)
    app.state.recorder_path = launch.socket_path("recorder")
    await serve(app, launch.listener(), stop, backlog=BACKLOG, drain_s=1)


run_child(main)
