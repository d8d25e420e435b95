"""Serves the routes on a socket, and can break its connections as a crash would."""

import asyncio
import socket
import struct
from contextlib import suppress

import uvicorn
from starlette.types import Scope

from gateway.simulator.engine import SimulatedEngine
from gateway.simulator.options import Options
from gateway.simulator.routes import Routes
from gateway.simulator.sglang_routes import SglangRoutes
from gateway.simulator.template import compile_template


def _abort(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        with suppress(OSError):  # lingering for no time turns the close into a reset
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()


class Listener:
    def __init__(self, options: Options) -> None:
        compile_template(options.chat_template)  # a broken template fails here, not in the first request
        routes = SglangRoutes if options.is_sglang else Routes
        self.routes = routes(SimulatedEngine(options), self._reset_connection)
        config = uvicorn.Config(
            self.routes,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=options.keep_alive_s,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._socket = socket.create_server(("127.0.0.1", options.port), backlog=config.backlog)
        self.port: int = self._socket.getsockname()[1]

    async def start(self) -> None:
        await self._server.startup([self._socket])
        await self._server.on_tick(0)  # sets the date and server headers

    async def kill(self) -> None:
        for server in self._server.servers:
            server.close()
        self._socket.close()
        await asyncio.sleep(0)  # a connection accepted just now registers itself
        for connection in list(self._server.server_state.connections):
            _abort(connection.transport)
        if tasks := set(self._server.server_state.tasks):
            _, unfinished = await asyncio.wait(tasks, timeout=0.1)
            for task in unfinished:
                task.cancel()
        await asyncio.sleep(0)  # the sockets close on the loop's next turn

    async def _reset_connection(self, scope: Scope) -> None:
        for connection in list(self._server.server_state.connections):
            if connection.transport.get_extra_info("peername") == scope["client"]:
                while connection.transport.get_write_buffer_size() and not connection.transport.is_closing():
                    await asyncio.sleep(0.001)  # what was written before the reset must arrive
                _abort(connection.transport)
