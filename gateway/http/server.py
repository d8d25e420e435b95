"""Running an ASGI app on uvicorn, on a socket that the supervisor holds."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

# Longer than any client keeps an idle connection, so that the client is the one to close it.
KEEP_ALIVE_S = 3600


class _Server(uvicorn.Server):
    stop: asyncio.Event

    async def main_loop(self) -> None:
        await self.stop.wait()  # uvicorn's own loop would wake ten times a second to check a flag

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process decides when to stop


async def serve(
    app: ASGIApp,
    listener: socket.socket,
    stop: asyncio.Event,
    *,
    backlog: int,
    drain_s: float,
    protocol: Any = "httptools",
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
        backlog=backlog,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=drain_s,  # type: ignore[arg-type]
    )
    logger = logging.getLogger("uvicorn.error")
    logger.setLevel(logging.WARNING)
    # The relay passes on a broken stream by leaving its reply unfinished, so that is no error to log.
    logger.addFilter(lambda entry: "without completing response" not in str(entry.msg))
    server = _Server(config)
    server.stop = stop
    await server.serve([listener])
    # uvicorn cancels the requests that overran the deadline without waiting for them. Each must still be recorded.
    if server.server_state.tasks:
        await asyncio.wait(server.server_state.tasks)
