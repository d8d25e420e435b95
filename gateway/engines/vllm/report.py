"""What a worker says of itself: its models, its KV capacity and its queue. Any of it may be missing."""

import asyncio
import contextlib
import re

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from gateway.engines.client import EngineClient, EngineError, read_answer
from gateway.engines.protocol import WorkerReport

TIMEOUT_S = 2.0

_WANTED = re.compile(
    rb"\n((?:vllm:(?:num_requests_waiting|cache_config_info|generation_tokens_total|engine_sleep_state)"
    rb"|process_start_time_seconds)[{ ].*)"
)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None  # the folder or hub name that it was loaded from
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


async def served_models(client: EngineClient) -> dict[str, int | None]:
    return {model.id: model.max_model_len for model in await _listed(client)}


async def _listed(client: EngineClient) -> list[_Model]:
    path = f"{client.api_path}/models"
    listing = read_answer(await client.fetch("GET", path, timeout_s=TIMEOUT_S), _Models, path)
    if not listing.data:
        raise EngineError(f"{path} lists no model", 200)
    return listing.data


class VllmMonitor:
    def __init__(self, client: EngineClient) -> None:
        self._client = client

    async def check_health(self, timeout_s: float) -> None:
        await self._client.fetch("GET", "/health", timeout_s=timeout_s)

    async def models(self) -> dict[str, int | None]:
        return await served_models(self._client)

    async def report(self, rank: int | None) -> WorkerReport:
        report = WorkerReport()
        await asyncio.gather(self._read_models(report), self._read_metrics(rank, report))
        return report

    async def _read_models(self, report: WorkerReport) -> None:
        with contextlib.suppress(EngineError):
            first_names: dict[str, str] = {}
            for model in await _listed(self._client):
                report.models[model.id] = model.max_model_len
                if model.parent:
                    report.parents[model.id] = model.parent
                elif (first := first_names.setdefault(model.root or model.id, model.id)) != model.id:
                    report.aliases[model.id] = first

    async def _read_metrics(self, rank: int | None, report: WorkerReport) -> None:
        """A server that is addressed as a whole counts with all its ranks."""
        with contextlib.suppress(EngineError, ValueError, OverflowError):
            text = await self._client.fetch("GET", "/metrics", timeout_s=TIMEOUT_S)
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
