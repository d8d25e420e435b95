"""Listing, adding and removing workers. Each shard keeps its own list, so every call goes to all."""

import json
from collections import defaultdict
from typing import Any, TypedDict
from urllib.parse import quote

from gateway.client.connection import HttpRequest, Json, Steps, decoding
from gateway.client.shards import ask_all, ask_each, failure_of


class WorkerOptions(TypedDict, total=False):
    worker_id: str | None
    api_path: str | None
    engine: str | None
    model_name: str | None
    weight: int
    logprobs_mode: str | None
    weight_version: int | None


def listed(urls: list[str]) -> Steps[list[Json]]:
    parts = yield from ask_all(urls, _ask, "Not every shard has listed its workers.")
    views: defaultdict[str, dict[str, Json]] = defaultdict(dict)
    with decoding("workers"):
        for url, workers in parts.items():
            for worker in workers:
                views[worker["worker_id"]][url] = worker
        return [_merged(by_shard, len(urls)) for by_shard in views.values()]


def add(urls: list[str], worker_url: str, options: WorkerOptions) -> Steps[Json]:
    body = {"url": worker_url, **options}
    by_shard = yield from ask_all(
        urls, lambda url: _ask(url, body), f"Not every shard has taken {worker_url}; add it again."
    )
    with decoding("workers"):
        return _merged(by_shard, len(urls))


def remove(urls: list[str], worker_id: str) -> Steps[None]:
    """Some shards may lack the worker already, as they do when a removal that failed halfway is repeated."""
    removed, failures = yield from ask_each(urls, lambda url: _remove_from(url, worker_id))
    if others := {url: error for url, error in failures.items() if error.code != "worker_not_found"}:
        raise failure_of(others, f"Some shards may still use {worker_id}; remove it again.")
    if not removed:
        raise failures[urls[0]]


def _ask(url: str, body: Json | None = None) -> Steps[Any]:
    reply = yield HttpRequest(f"{url}/admin/workers", body)
    with decoding("workers"):
        return json.loads(reply.content)


def _remove_from(url: str, worker_id: str) -> Steps[None]:
    yield HttpRequest(f"{url}/admin/workers/{quote(worker_id, safe='')}", method="DELETE")


def _merged(by_shard: dict[str, Json], shard_count: int) -> Json:
    """One worker's whole load, and the worst that any shard says of it. `shards` keeps each shard's own view."""
    views = list(by_shard.values())
    if shard_count == 1:
        return views[0]
    merged = views[0] | {"shards": by_shard}
    for name in ("active_requests", "open_sessions", "context_tokens"):
        merged[name] = sum(view[name] for view in views)
    for name in ("healthy", "in_service", "exact_tokens"):
        merged[name] = all(view[name] for view in views)
    for name in ("fault", "unannounced", "paused", "pause_mode", "drained", "exact_tokens_fault"):
        merged[name] = next((view[name] for view in views if view[name]), views[0][name])
    merged["weight_version"] = min(view["weight_version"] for view in views)
    return merged
