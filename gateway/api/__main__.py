import asyncio
from pathlib import Path

from gateway.api import page, routes
from gateway.api.page.spelling import Speller
from gateway.api.store import Store
from gateway.child import run_child
from gateway.endpoints import app_of
from gateway.launch import Launch
from gateway.serving import serve


async def main(launch: Launch, stop: asyncio.Event) -> None:
    app = app_of([*page.ROUTES, *routes.ROUTES])
    app.state.board = launch.board()
    app.state.store = Store(Path(launch.settings.db))
    app.state.speller = Speller(launch.settings)
    app.state.recorder_path = launch.socket_path("recorder")
    await serve(app, launch.listener(), stop, drain_s=1)


run_child(main)
