import asyncio

from gateway.api import control
from gateway.http.connections import Connections
from gateway.http.server import serve
from gateway.relay.app import App
from gateway.relay.context import running_relay
from gateway.runtime.child import run_child
from gateway.runtime.launch import BACKLOG, Launch


async def main(launch: Launch, stop: asyncio.Event) -> None:
    connections = Connections(launch.settings.max_connections, launch.settings.receive_timeout_s)
    sweeping = asyncio.create_task(connections.keep_closing_slow())
    async with running_relay(launch) as relay:
        app, drain_s = App(relay, control.ROUTES), launch.settings.shutdown_timeout_s
        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: app.end_polls())
        await serve(
            app, launch.listener(), stop, backlog=BACKLOG, drain_s=drain_s, protocol=connections.accept
        )
    sweeping.cancel()


run_child(main)
