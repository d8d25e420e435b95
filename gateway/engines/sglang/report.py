"""What SGLang says of itself: its models, its KV capacity and its queue. Any of it may be missing."""

import asyncio
import contextlib

import msgspec

from gateway.engines.client import STATUS_TIMEOUT_S, EngineClient, EngineError, read_answer
from gateway.engines.listing import read_models, served_models
from gateway.engines.protocol import WorkerReport


class _Load(msgspec.Struct):
    dp_rank: int | None = 0
    num_waiting_reqs: int = 0
    max_total_num_tokens: int = 0
    total_prefill_uncached_tokens: float | None = None
    decode_moments: list[float] | None = None  # the first counts the steps of decoding


class _Loads(msgspec.Struct):
    loads: list[_Load]


class SglangMonitor:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._launch_names: dict[str, str] = {}  # by the path that the model is listed under

    async def check_health(self, timeout_s: float) -> None:
        """Avoids /health: that runs the model, and during a pause it waits 20 s and marks the server unhealthy.

        The server exits when its scheduler does, so an answer from any route shows that both are alive.
        """
        await self._client.fetch("GET", "/model_info", timeout_s=timeout_s)

    async def models(self) -> dict[str, int | None]:
        models = await served_models(self._client)
        return {self._launch_names.get(name, name): length for name, length in models.items()}

    async def report(self, rank: int | None) -> WorkerReport:
        report = WorkerReport()
        await asyncio.gather(self._read_models(report), self._read_loads(rank, report))
        return report

    async def _read_models(self, report: WorkerReport) -> None:
        with contextlib.suppress(EngineError):
            info = await self._client.call("GET", "/model_info", timeout_s=STATUS_TIMEOUT_S)
            await read_models(self._client, report)
            # An update may have renamed the model between those two calls.
            if info.get("served_model_name") not in report.models:
                info = await self._client.call("GET", "/model_info", timeout_s=STATUS_TIMEOUT_S)
            report.named_by_path = info.get("model_path") in report.models
            # Without a parser, a token that has no text, such as the one that ends the turn, gets no event.
            report.streams_lose_logprobs = not (info.get("tool_call_parser") or info.get("reasoning_parser"))
            if report.named_by_path:
                await self._restore_name(report, info["model_path"])
            else:
                self._launch_names = {}

    async def _restore_name(self, report: WorkerReport, path: str) -> None:
        """An update from disk renames the model after its folder. Only the large /server_info keeps the first name."""
        if path not in self._launch_names:
            settings = await self._client.call("GET", "/server_info", timeout_s=STATUS_TIMEOUT_S)
            self._launch_names = {path: str(settings.get("served_model_name") or path)}
        names = self._launch_names
        report.models = {names.get(name, name): length for name, length in report.models.items()}
        report.parents = {name: names.get(parent, parent) for name, parent in report.parents.items()}

    async def _read_loads(self, rank: int | None, report: WorkerReport) -> None:
        """A server that is addressed as a whole counts with all its ranks."""
        with contextlib.suppress(EngineError):
            raw = await self._client.fetch("GET", "/v1/loads", timeout_s=STATUS_TIMEOUT_S)
            for load in read_answer(raw, _Loads, "/v1/loads").loads:
                if rank in (None, load.dp_rank or 0):
                    report.queued += load.num_waiting_reqs
                    report.kv_tokens = (report.kv_tokens or 0) + load.max_total_num_tokens
                    if load.total_prefill_uncached_tokens is not None:
                        work = load.total_prefill_uncached_tokens + (load.decode_moments or [0])[0]
                        report.tokens_computed = (report.tokens_computed or 0) + work
