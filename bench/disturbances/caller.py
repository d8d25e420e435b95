"""A neighbour's calls to the gateway, and the tally of how they were answered."""

import asyncio
import socket
from collections import Counter, deque
from typing import Any

import msgspec

from bench.client import Reply, connect
from bench.rollout import Rollout
from bench.vocabulary import Vocabulary

_MAX_HELD_SOCKETS = 3000


class Caller:
    def __init__(self, port: int, upstream_port: int, prefix: str) -> None:
        self.upstream_port = upstream_port
        self.vocabulary = Vocabulary()
        self.outcomes: Counter[str] = Counter()
        self._port = port
        self._prefix = prefix
        self._sessions: set[str] = set()
        self._held: deque[socket.socket] = deque()

    def session_path(self, name: str) -> str:
        self._sessions.add(f"{self._prefix}-{name}")
        return f"/sessions/{self._prefix}-{name}"

    async def call(self, method: str, path: str, *body: bytes, headers: str = "") -> Reply:
        async with connect(self._port) as connection:
            reply = await connection.attempt(method, path, body, headers)
        self.outcomes[str(reply.status)] += 1
        return reply

    async def chat(self, name: str, *body: bytes, headers: str = "") -> Reply:
        return await self.call(
            "POST", f"{self.session_path(name)}/v1/chat/completions", *body, headers=headers
        )

    async def take_turn(self, rollout: Rollout, **settings: Any) -> None:
        rollout.add_reply((await self.chat(rollout.session_id, rollout.request(40, **settings))).body)
        rollout.add_tool_output("ok")

    async def hold(self, sent: bytes) -> None:
        """Opens a connection, sends these bytes and never reads. Past the limit, the oldest one is closed."""
        loop, held = asyncio.get_running_loop(), socket.socket()
        self._held.append(held)
        if len(self._held) > _MAX_HELD_SOCKETS:
            self._held.popleft().close()
        held.setblocking(False)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(held, ("127.0.0.1", self._port))
        try:
            await loop.sock_sendall(held, sent)
        except ConnectionError:
            self.outcomes["closed"] += 1
        else:
            self.outcomes["held"] += 1

    async def leave(self) -> None:
        for held in self._held:
            held.close()
        if self._sessions:
            await self.call(
                "POST", "/sessions/batch_delete", msgspec.json.encode({"session_ids": self._sessions})
            )
