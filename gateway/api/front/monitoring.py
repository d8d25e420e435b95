"""The front's health, workers, stalls and metrics, with those of its shards."""

from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control import health as own
from gateway.api.control.workers import list_workers
from gateway.api.front.shards import Answers, noting_missing, shards_of
from gateway.api.shapes import Json
from gateway.relay.context import relay_of

TIMEOUT_S = 3.0
MAX_STALLS = 200
_LOADS = ("active_requests", "open_sessions", "context_tokens")
# The front owns these. Any other metric keeps a series for each shard, since a sum would fall when one restarts.
_OF_THE_FLEET = {
    *("pane_weight_version", "pane_paused_seconds", "pane_pause_alarm", "pane_worker_kv_capacity_tokens"),
    *("pane_worker_healthy", "pane_worker_in_service", "pane_worker_paused", "pane_worker_weight_version"),
    "pane_worker_version_unknown",
}


async def health(request: Request) -> Response:
    state = msgspec.json.decode((await own.health(request)).body)
    answers = await shards_of(request).repeat_to_all(request, TIMEOUT_S)
    faults = [state["fault"]] if state["fault"] else []
    for name, part in zip(answers.by_shard, answers.documents(), strict=True):
        state["held_requests"] += part["held_requests"]
        faults += [f"shard {name}: {part['fault']}"] if part["fault"] else []
    faults += [f"shard {name} does not answer" for name in answers.missing]
    if fault := "; ".join(faults) or (None if answers.by_shard else "no shard has joined"):
        state |= {"status": "failing", "fault": fault}
    return answers.reply(state, 503 if fault else 200)


async def _workers(request: Request) -> tuple[list[Json], Answers]:
    answers = await shards_of(request).ask_all("GET", b"/admin/workers", b"", TIMEOUT_S)
    listed: dict[str, Json] = {
        each.worker_id: msgspec.to_builtins(each) for each in await list_workers(request)
    }
    for name, part in zip(answers.by_shard, answers.documents(), strict=True):
        for seen in part:
            if worker := listed.get(seen["worker_id"]):
                worker |= {load: worker[load] + seen[load] for load in _LOADS}
                # Each shard judges a worker's turns, and tests its exact tokens, for itself.
                if seen["fault"] and not worker["fault"]:
                    worker |= {"in_service": False, "fault": f"for shard {name}, {seen['fault']}"}
                if worker["exact_tokens"] and not (seen["exact_tokens"] or worker["paused"]):
                    worker |= {"exact_tokens": False, "exact_tokens_fault": seen["exact_tokens_fault"]}
    return list(listed.values()), answers


async def workers(request: Request) -> Response:
    listed, answers = await _workers(request)
    return answers.reply(listed)


async def workers_health(request: Request) -> Response:
    listed, answers = await _workers(request)
    healthy = sum(worker["healthy"] for worker in listed)
    return answers.reply({"workers": listed, "healthy": healthy, "total": len(listed)})


async def stalls(request: Request) -> Response:
    answers = await shards_of(request).repeat_to_all(request, TIMEOUT_S)
    response = await relay_of(request).api.request(b"GET", b"/admin/stalls", [])
    try:
        parts = {"front": msgspec.json.decode(await response.read_all())}
    finally:
        response.close()
    parts |= zip(answers.by_shard, answers.documents(), strict=True)
    found = [each | {"process": f"{name}/{each['process']}"} for name, part in parts.items() for each in part]
    return answers.reply(sorted(found, key=lambda each: -each["time"])[:MAX_STALLS])


async def metrics(request: Request) -> Response:
    answers = await shards_of(request).repeat_to_all(request, 2 * TIMEOUT_S)
    texts = {"front": bytes((await own.metrics(request)).body)}
    texts |= {name: answer.content for name, answer in answers.by_shard.items() if answer.status == 200}
    collector: Any = _Merged(texts, [*answers.by_shard, *answers.missing])
    text = await run_in_threadpool(generate_latest, collector)
    return noting_missing(Response(text, media_type=CONTENT_TYPE_LATEST), answers.missing)


class _Merged:
    """A Prometheus collector that joins the metrics of the front and of its shards."""

    def __init__(self, texts: dict[str, bytes], shards: list[str]) -> None:
        self._texts = texts
        self._shards = shards

    def collect(self) -> list[Metric]:
        up = GaugeMetricFamily("pane_shard_up", "Whether the shard answered this scrape.", labels=["shard"])
        for name in self._shards:
            up.add_metric([name], name in self._texts)
        families: dict[str, Metric] = {up.name: up}
        for name, text in self._texts.items():
            for family in text_string_to_metric_families(text.decode()):
                merged = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                if family.name in _OF_THE_FLEET:
                    merged.samples += family.samples if name == "front" else []
                    continue
                for sample in family.samples:
                    if name != "front" or "process" in sample.labels:  # the front relays no turn
                        merged.samples.append(sample._replace(labels=sample.labels | {"shard": name}))
        return list(families.values())
