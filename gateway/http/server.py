"""Running an ASGI app on uvicorn, on a socket that the supervisor holds."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from gateway.runtime.launch import BACKLOG

# Longer than any client keeps an idle connection, so that the client is the one to close it.
KEEP_ALIVE_S = 3600


class _Server(uvicorn.Server):
    stop: asyncio.Event

    async def main_loop(self) -> None:
        await self.stop.wait()  # uvicorn's own wakes ten times a second to look

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process decides when to stop


async def serve(
    app: ASGIApp, listener: socket.socket, stop: asyncio.Event, drain_s: float, protocol: Any = "httptools"
) -> None:
    """Serves until `stop`, then gives running requests `drain_s` to finish."""
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=drain_s,  # type: ignore[arg-type]
    )
    logger = logging.getLogger("uvicorn.error")
    logger.setLevel(logging.WARNING)
    # Leaving a reply unfinished is how a broken stream is passed on.
    logger.addFilter(lambda entry: "without completing response" not in str(entry.msg))
    server = _Server(config)
    server.stop = stop
    await server.serve([listener])
    # uvicorn cancels what overran the deadline but does not wait for it, and each still owes a record.
    if server.server_state.tasks:
        await asyncio.wait(server.server_state.tasks)
