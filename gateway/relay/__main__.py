import asyncio
import socket

from starlette.types import ASGIApp

from gateway.api import control
from gateway.http.connections import Connections
from gateway.http.server import serve
from gateway.relay.app import App
from gateway.relay.context import Relay, running_relay
from gateway.runtime.child import run_child
from gateway.runtime.launch import BACKLOG, Launch


def _app_for(relay: Relay) -> App:
    if relay.roster is None:
        return App(relay, control.ROUTES)
    from gateway.api.front.app import FrontApp  # it loads much that a relay of model calls has no use for

    return FrontApp(relay, relay.roster)


async def main(launch: Launch, stop: asyncio.Event) -> None:
    settings = launch.settings
    async with running_relay(launch) as relay, asyncio.TaskGroup() as servers:
        app, drain_s = _app_for(relay), settings.shutdown_timeout_s
        apps: dict[socket.socket, ASGIApp] = {launch.listener(): app}
        if harness_listener := launch.harness_listener():
            apps[harness_listener] = app.serve_harness_port
        sweeps = []
        for listener, served in apps.items():
            # Each listener has its own count, so a flood on the harness port takes nothing from the trainer's.
            connections = Connections(
                settings.max_connections,
                settings.receive_timeout_s,
                len(apps),
                relay.metrics.connections_shed.inc,
            )
            relay.metrics.listeners.append(connections)
            sweeps.append(asyncio.create_task(connections.keep_closing_slow()))
            servers.create_task(
                serve(served, listener, stop, backlog=BACKLOG, drain_s=drain_s, protocol=connections.accept)
            )
        await stop.wait()
        app.end_polls()
    for sweep in sweeps:
        sweep.cancel()


run_child(main)
