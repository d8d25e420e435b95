"""What a worker says of itself: its models, its KV capacity and its queue. Any of it may be missing."""

import asyncio
import contextlib
import re

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from gateway.engines.client import Engine, EngineError

TIMEOUT_S = 2.0

_WANTED = re.compile(
    rb"\n((?:vllm:num_requests_waiting|vllm:cache_config_info|process_start_time_seconds)[{ ].*)"
)


class WorkerReport(msgspec.Struct):
    models: dict[str, int | None] = {}  # each name, with its context length
    kv_tokens: int | None = None
    queued: int = 0
    started_at: float | None = None


class Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


async def report_of(engine: Engine, rank: int | None) -> WorkerReport:
    report = WorkerReport()
    await asyncio.gather(_read_models(engine, report), _read_metrics(engine, rank, report))
    return report


async def _read_models(engine: Engine, report: WorkerReport) -> None:
    with contextlib.suppress(EngineError, ValueError):
        raw = await engine.fetch("GET", f"{engine.api_path}/models", timeout_s=TIMEOUT_S)
        report.models = {
            model.id: model.max_model_len for model in msgspec.json.decode(raw, type=_Models).data
        }


async def _read_metrics(engine: Engine, rank: int | None, report: WorkerReport) -> None:
    """A server that is addressed as a whole counts with all its ranks."""
    with contextlib.suppress(EngineError, ValueError, OverflowError):
        text = await engine.fetch("GET", "/metrics", timeout_s=TIMEOUT_S)
        for family in text_string_to_metric_families(b"\n".join(_WANTED.findall(b"\n" + text)).decode()):
            for name, labels, value, *_ in family.samples:
                if name == "process_start_time_seconds":
                    report.started_at = value
                elif rank is not None and labels.get("engine") != str(rank):
                    continue
                elif name == "vllm:num_requests_waiting":
                    report.queued += int(value)
                elif tokens := _kv_tokens(labels):
                    report.kv_tokens = (report.kv_tokens or 0) + tokens


def _kv_tokens(labels: dict[str, str]) -> int:
    def number(name: str) -> int:
        return int(labels[name]) if labels.get(name, "").isdecimal() else 0

    return number("kv_cache_size_tokens") or number("num_gpu_blocks") * number("block_size")
