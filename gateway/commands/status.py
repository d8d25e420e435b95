"""`pane status`: a running gateway at a glance."""

import argparse
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families

from gateway.client.admin import AdminClient
from gateway.client.connection import Json
from gateway.commands.connecting import add_url, connect
from gateway.commands.filters import add_filters, filters_of
from gateway.commands.table import table
from gateway.runtime.logs import printable

Metrics = defaultdict[str, list[tuple[dict[str, str], float]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--by", metavar="KEY", help="sum up by weight_version, group, metadata.KEY or time")
    parser.add_argument("--bucket-s", type=float, metavar="S", help="of a row of --by time (default: 60)")
    parser.add_argument("--limit", type=int, default=10, metavar="N", help="sessions to list (default: 10)")
    which = parser.add_argument_group("which sessions (default: all; each flag narrows the choice)")
    which.add_argument("--group", help="those of this group")
    add_filters(which)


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
            lines += _rollouts(gateway, arguments)
    print("\n".join(map(printable, lines)))
    return 1 if health["fault"] else 0


def _rollouts(gateway: AdminClient, arguments: argparse.Namespace) -> Iterator[str]:
    def given(*names: str) -> Json:
        return {name: value for name in names if (value := getattr(arguments, name)) is not None}

    filters = filters_of(arguments) | given("group")
    sessions = gateway.sessions(list[Json], filters | given("sort", "limit"))
    figures = gateway.stats(filters | given("by", "bucket_s"))
    if rows := [_figures_row(row, arguments.by) for row in figures["rows"] if row["rollouts"]]:
        yield from ("", *table(rows, ""))
    if figures["more"]:
        yield "(There are more rows. Narrow the choice to see them.)"
    yield from ("", *table([_session_row(session) for session in sessions], "no sessions"))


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
    if shards := metrics["pane_shard_up"]:
        yield f"shards       {total('pane_shard_up'):.0f} of {len(shards)} up"
    yield f"gate         {gate}{' (too long)' * health['pause_alarm']}, weight version {health['weight_version']}"
    yield f"requests     {total('pane_requests_in_flight'):.0f} running, {health['held_requests']} held"
    yield f"turns        {by('pane_turns_total', 'status')}"
    yield f"untrainable  {by('pane_untrainable_turns_total', 'cause')}"
    yield f"breaks       {by('pane_prefix_breaks_total', 'kind')}"
    yield f"loop lag     p99 {', '.join(_lag_bounds(metrics))}"
    stalls = by("pane_stalls_total", "kind")
    yield f"stalls       {stalls}{'; see `pane stalls`' * (stalls != 'none')}"


def _lag_bounds(metrics: Metrics) -> Iterator[str]:
    """A front has a histogram for each shard, and they are added up."""
    beats: defaultdict[str, Counter[float]] = defaultdict(Counter)  # by process and upper bound
    for labels, count in metrics["pane_event_loop_lag_seconds_bucket"]:
        beats[labels["process"]][float(labels["le"])] += int(count)
    for process, counts in beats.items():
        bound_s = min(bound_s for bound_s, count in counts.items() if count >= 0.99 * counts[math.inf])
        yield f"{process} under {bound_s * 1000:g} ms"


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


def _figures_row(row: Json, by: str | None) -> Json:
    def rounded(name: str, form: str) -> str | None:
        return None if row[name] is None else format(row[name], form)

    return ({by: _clock(row["key"]) if by == "time" else row["key"]} if by else {}) | {
        "rollouts": row["rollouts"],
        "reward": rounded("mean_reward", ".3f"),
        "std": rounded("reward_std", ".3f"),
        "equal groups": f"{row['equal_reward_groups']}/{row['groups']}",
        "turns": row["turns"],
        "untrainable": row["untrainable_turns"],
        "breaks": row["breaks"],
        "sampled": row["completion_tokens"],
        "packing": rounded("packing", ".1f"),
        "logprob gap": rounded("logprob_gap", ".2g"),
    }


def _clock(moment: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(moment))


def _session_row(session: Json) -> Json:
    return {
        "session": session["session_id"],
        "created": _clock(session["created_at"]),
        "state": session["state"],
        "version": session["newest_version"],
        "group": session["group"],
        "turns": session["trace_count"],
        "context": session["context_tokens"],
        "sampled": session["completion_tokens"],
        "untrainable": session["untrainable_turns"],
        "breaks": session["prefix_breaks"],
        "reward": session["reward"],
    }
