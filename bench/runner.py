"""Runs one workload on one freshly started gateway."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.client import fetch_json
from bench.contenders import Contender, Site
from bench.errors import BenchError
from bench.install import CACHE
from bench.processes import free_ports, serving
from bench.target import Phase, Target
from bench.vocabulary import Vocabulary
from bench.workloads import Scale, Workload, warm_up

_RUN_TIMEOUT_S = 120
_SESSIONS_CHECKED = 16


@dataclass
class Run:
    name: str
    phases: list[Phase]
    sessions: int
    turns_sent: int
    turns_recorded: int | None = None
    peak_memory_bytes: int | None = None
    disk_bytes: int | None = None
    rounds: list[list[Phase]] = field(default_factory=list)  # the phases of each, before they were pooled

    def pooled_with(self, other: "Run") -> "Run":
        """The phases of both. Memory, disk and turns stay those of this one."""
        phases = [
            mine.joined(theirs, mine.title) for mine, theirs in zip(self.phases, other.phases, strict=True)
        ]
        return replace(self, phases=phases, rounds=other.rounds + self.rounds)


@dataclass
class Runner:
    scale: Scale
    vocabulary: Vocabulary
    upstream_port: int
    capturing_port: int

    async def direct(self, workload: Workload) -> Run:
        return await self._drive("direct", Target(self.capturing_port, self.upstream_port), workload)

    async def through(self, contender: Contender, workload: Workload) -> Run:
        with tempfile.TemporaryDirectory(dir=CACHE, prefix="run-") as scratch:
            port, metrics_port = free_ports(2)
            upstream_port = self.upstream_port if contender.records else self.capturing_port
            site = Site(port, metrics_port, upstream_port, Path(scratch))
            async with serving(contender.command(site), port, site.scratch / "gateway.log") as processes:
                target = Target(port, self.upstream_port, contender, processes)
                run = await self._drive(contender.name, target, workload)
            if contender.records:
                # After a clean stop, so that the write-ahead log has been folded in.
                files = site.scratch.glob(f"{site.database.name}*")
                run.disk_bytes = sum(file.stat().st_size for file in files)
        return run

    async def _drive(self, name: str, target: Target, workload: Workload) -> Run:
        try:
            async with asyncio.timeout(_RUN_TIMEOUT_S):
                # Every gateway meets an upstream that has rendered nothing yet.
                await fetch_json(self.upstream_port, "POST", "/reset_prefix_cache")
                await warm_up(target, self.vocabulary)
                phases = await workload(target, self.vocabulary, self.scale)
                sessions = len(target.turns_sent) - 1  # The warm-up is too small to share the disk's bytes.
                run = Run(name, phases, sessions, target.turns_sent.total(), rounds=[phases])
                if target.processes:
                    run.peak_memory_bytes = target.processes.peak_memory_bytes()
                if target.records:
                    run.turns_recorded = await target.turns_recorded()
                if target.is_pane:
                    await _check_samples(target)
                    await _check_bridges(target)
                return run
        except TimeoutError:
            raise BenchError(f"the workload did not end within {_RUN_TIMEOUT_S} s") from None
        except OSError as error:
            raise BenchError(f"a connection failed: {error}") from None


async def _check_samples(target: Target) -> None:
    """Speed counts only if what was recorded can be trained on."""
    for session_id, turns in list(target.turns_sent.items())[-_SESSIONS_CHECKED:]:
        samples = await fetch_json(target.port, "GET", f"/sessions/{session_id}/samples")
        packed = [len(sample["trace_ids"]) for sample in samples]
        if packed != [turns]:
            raise BenchError(f"{session_id} should pack into one sample of {turns} turns, not {packed}")


async def _check_bridges(target: Target) -> None:
    """The canned template never breaks a prefix, so whole samples do not show that bridges were built."""
    for session_id, turns in target.turns_sent.items():
        nodes = (await fetch_json(target.port, "GET", f"/sessions/{session_id}/tree"))["nodes"]
        bridged = sum(node["bridged"] for node in nodes)
        expected = turns - 1 if target.contender and target.contender.bridges else 0
        if bridged != expected:
            notes = {note for node in nodes for note in node["notes"]}
            raise BenchError(f"{session_id} should have {expected} bridged turns, not {bridged}: {notes}")


@asynccontextmanager
async def start_runner(scale: Scale, engine: str) -> AsyncIterator[Runner]:
    CACHE.mkdir(parents=True, exist_ok=True)
    port, capturing_port = free_ports(2)
    command = [sys.executable, "-m", "bench.upstream", str(port), str(capturing_port), f"--engine={engine}"]
    async with serving(command, port, CACHE / "upstream.log"):
        yield Runner(scale, Vocabulary(), port, capturing_port)
