"""A running gateway, or the upstream itself, as a workload sees it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from bench.client import Connection, Reply, fetch_json
from bench.contenders import Contender
from bench.processes import ProcessTree

_RECORDING_STALL_S = 5


@dataclass
class Phase:
    """One measured stretch of load. It has one latency for each request, or for each event."""

    title: str
    unit: str
    latencies_s: list[float] = field(default_factory=list)
    request_bytes: list[int] = field(default_factory=list)
    cpu_ns: Counter[str] = field(default_factory=Counter)
    wall_s: float = 0.0
    in_chat: int | None = None  # which of the workload's phases holds the same conversation in chat

    @property
    def cpu_us(self) -> float:
        """For one request or event."""
        return self.cpu_ns.total() / len(self.latencies_s) / 1000

    def add_request(self, body: bytes, reply: Reply) -> None:
        self.request_bytes.append(len(body))
        self.latencies_s.append(reply.arrived_at[-1] - reply.sent_at)

    def joined(self, other: "Phase", title: str) -> "Phase":
        return Phase(
            title,
            self.unit,
            self.latencies_s + other.latencies_s,
            self.request_bytes + other.request_bytes,
            self.cpu_ns + other.cpu_ns,
            self.wall_s + other.wall_s,
            self.in_chat,
        )


@dataclass
class Target:
    port: int
    upstream_port: int
    # Both are None for a direct call.
    contender: Contender | None = None
    processes: ProcessTree | None = None
    turns_sent: Counter[str] = field(default_factory=Counter)

    @property
    def records(self) -> bool:
        return self.contender is not None and self.contender.records

    @property
    def is_pane(self) -> bool:
        return self.contender is not None and self.contender.is_pane

    async def chat(
        self, connection: Connection, session_id: str, body: bytes, route: str = "chat/completions"
    ) -> Reply:
        self.turns_sent[session_id] += 1
        prefix = f"/sessions/{session_id}" if self.records else ""
        return await connection.send("POST", f"{prefix}/v1/{route}", body)

    @asynccontextmanager
    async def measuring(self, title: str, unit: str = "request") -> AsyncIterator[Phase]:
        """Counts the gateway's CPU from the start of the block until it has recorded the block's turns."""
        phase = Phase(title, unit)
        before = self._cpu_ns()
        started = time.monotonic()
        yield phase
        phase.wall_s = time.monotonic() - started
        await self._finish_recording()
        phase.cpu_ns = self._cpu_ns() - before

    async def turns_recorded(self) -> int:
        sessions = await fetch_json(self.port, "GET", f"/sessions?limit={len(self.turns_sent) + 1}")
        return sum(session["trace_count"] for session in sessions)

    def _cpu_ns(self) -> Counter[str]:
        return self.processes.cpu_ns() if self.processes else Counter()

    async def _finish_recording(self) -> None:
        if self.is_pane:
            await fetch_json(self.port, "POST", "/admin/flush")
        if self.processes:
            await self.processes.wait_until_idle()
        if self.records and not self.is_pane:
            await self._wait_for_background_writes()

    async def _wait_for_background_writes(self) -> None:
        """rllm-model-gateway's flush does not wait for them, so watch its count."""
        recorded, progress_at = -1, time.monotonic()
        while time.monotonic() - progress_at < _RECORDING_STALL_S:
            now_recorded = await self.turns_recorded()
            if now_recorded >= self.turns_sent.total():
                return
            if now_recorded > recorded:
                recorded, progress_at = now_recorded, time.monotonic()
            await asyncio.sleep(0.5)
