"""`pane status`: a running gateway at a glance."""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from gateway.commands.connecting import add_url, connect
from gateway.commands.table import table
from gateway.runtime.logs import printable

Json = dict[str, Any]
Metrics = defaultdict[str, list[tuple[dict[str, str], float]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument(
        "--search", default="", metavar="TEXT", help="part of a session's id, group or metadata"
    )
    parser.add_argument("--limit", type=int, default=10, metavar="N", help="sessions to list (default: 10)")


def run(arguments: argparse.Namespace) -> int:
    with connect(arguments.url) as gateway:
        health = gateway.health()
        workers = gateway.admin("workers", list[Json])
        metrics: Metrics = defaultdict(list)
        for family in text_string_to_metric_families(gateway.metrics()):
            for sample in family.samples:
                metrics[sample.name].append((sample.labels, sample.value))
        lines = [
            *_overview(health, metrics),
            "",
            *table([_worker_row(worker) for worker in workers], "no workers"),
        ]
        if not health["fault"]:  # a failing gateway's store may not answer
            page = gateway.page_data("sessions", search=arguments.search, limit=arguments.limit)
            lines += ["", *table([_session_row(session) for session in page["sessions"]], "no sessions")]
    print("\n".join(map(printable, lines)))
    return 1 if health["fault"] else 0


def _overview(health: Json, metrics: Metrics) -> Iterator[str]:
    def total(name: str) -> float:
        return sum(value for _, value in metrics[name])

    def by(name: str, label: str) -> str:
        counts: Counter[str] = Counter()
        for labels, value in metrics[name]:
            counts[labels[label]] += int(value)
        return ", ".join(f"{count} {kind}" for kind, count in (+counts).most_common()) or "none"

    gate = f"paused for {health['paused_s']:.0f} s" if health["paused"] else "open"
    yield f"health       {health['fault'] or 'ok'}"
    yield f"gate         {gate}{' (too long)' * health['pause_alarm']}, weight version {health['weight_version']}"
    yield f"requests     {total('pane_requests_in_flight'):.0f} running, {health['held_requests']} held"
    yield f"turns        {by('pane_turns_total', 'status')}"
    yield f"untrainable  {by('pane_untrainable_turns_total', 'cause')}"
    yield f"breaks       {by('pane_prefix_breaks_total', 'kind')}"
    if packed := total("pane_packed_tokens_total"):
        yield f"packing      {total('pane_tokens_total') / packed:.1f} tokens in turns for each in samples"
    yield f"loop lag     p99 {', '.join(_lag_bounds(metrics))}"
    stalls = by("pane_stalls_total", "kind")
    yield f"stalls       {stalls}{'; see `pane stalls`' * (stalls != 'none')}"


def _lag_bounds(metrics: Metrics) -> Iterator[str]:
    for counted, beats in metrics["pane_event_loop_lag_seconds_count"]:
        bound_s = min(
            float(labels["le"])
            for labels, count in metrics["pane_event_loop_lag_seconds_bucket"]
            if labels["process"] == counted["process"] and count >= 0.99 * beats
        )
        yield f"{counted['process']} under {bound_s * 1000:g} ms"


def _worker_row(worker: Json) -> Json:
    capacity = worker["kv_capacity_tokens"]
    state = (
        worker["fault"]
        or worker.get("unannounced")
        or ("drained" if worker["drained"] else "paused" if worker["paused"] else "serving")
    )
    return {
        "worker": worker["worker_id"],
        "url": worker["url"],
        "version": worker["weight_version"],
        "sessions": worker["open_sessions"],
        "running": worker["active_requests"],
        "KV": f"{worker['context_tokens'] / capacity:.0%}" if capacity else None,
        "state": state,
    }


def _session_row(session: Json) -> Json:
    return {
        "session": session["session_id"],
        "created": time.strftime("%m-%d %H:%M:%S", time.localtime(session["created_at"])),
        "group": session["group"],
        "turns": session["trace_count"],
        "tokens": session["context_tokens"],
        "breaks": session["prefix_breaks"],
        "reward": session["reward"],
    }
