"""What a worker says of itself: its models, its KV capacity and its queue. Any of it may be missing."""

import asyncio
import contextlib
import re

from prometheus_client.parser import text_string_to_metric_families

from gateway.engines.client import STATUS_TIMEOUT_S, EngineClient, EngineError
from gateway.engines.listing import read_models, served_models
from gateway.engines.protocol import WorkerReport

_WANTED = re.compile(
    rb"\n((?:vllm:(?:num_requests_waiting|cache_config_info|generation_tokens_total|engine_sleep_state)"
    rb"|process_start_time_seconds)[{ ].*)"
)


class VllmMonitor:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._asking_settings: asyncio.Task[int | None] | None = None

    async def check_health(self, timeout_s: float) -> None:
        await self._client.fetch("GET", "/health", timeout_s=timeout_s)

    async def models(self) -> dict[str, int | None]:
        return await served_models(self._client)

    async def report(self, rank: int | None) -> WorkerReport:
        report = WorkerReport()
        await asyncio.gather(self._read_models(report), self._read_metrics(rank, report))
        if report.models and not report.kv_tokens:
            if self._asking_settings is None:
                self._asking_settings = asyncio.create_task(self._kv_tokens_in_settings(rank))
            report.kv_tokens = self._asking_settings.result() if self._asking_settings.done() else None
        return report

    async def _read_models(self, report: WorkerReport) -> None:
        with contextlib.suppress(EngineError):
            await read_models(self._client, report)

    async def _kv_tokens_in_settings(self, rank: int | None) -> int | None:
        """For a server whose statistics are off. The answer is large and never changes, so it is asked for once."""
        try:
            config = (await self._client.call("GET", "/server_info?config_format=json"))["vllm_config"]
            ranks = config["parallel_config"]["data_parallel_size"] if rank is None else 1
            cache = {name: str(value) for name, value in config["cache_config"].items()}
            return int(_kv_tokens(cache) * ranks) or None
        except (EngineError, LookupError, TypeError, AttributeError):
            return None

    async def _read_metrics(self, rank: int | None, report: WorkerReport) -> None:
        """A server that is addressed as a whole counts with all its ranks."""
        with contextlib.suppress(EngineError, ValueError, OverflowError):
            text = await self._client.fetch("GET", "/metrics", timeout_s=STATUS_TIMEOUT_S)
            for family in text_string_to_metric_families(b"\n".join(_WANTED.findall(b"\n" + text)).decode()):
                for name, labels, value, *_ in family.samples:
                    if name == "process_start_time_seconds":
                        report.started_at = value
                    elif rank is not None and labels.get("engine") != str(rank):
                        continue
                    elif name == "vllm:num_requests_waiting":
                        report.queued += int(value)
                    elif name == "vllm:generation_tokens_total":
                        report.tokens_computed = (report.tokens_computed or 0) + value
                    elif name == "vllm:engine_sleep_state":  # unlike /is_paused, this needs no dev mode
                        report.paused |= labels.get("sleep_state") != "awake" and value > 0
                    elif tokens := _kv_tokens(labels):
                        report.kv_tokens = (report.kv_tokens or 0) + tokens


def _kv_tokens(labels: dict[str, str]) -> int:
    def number(name: str) -> int:
        return int(labels[name]) if labels.get(name, "").isdecimal() else 0

    return number("kv_cache_size_tokens") or number("num_gpu_blocks") * number("block_size")
