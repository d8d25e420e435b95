"""The logprob check: the gateway compares a trainer's logprobs with the sampler's."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from numpy.typing import ArrayLike

from gateway.client.connection import HttpRequest, Steps, as_json, decoding
from gateway.client.results import LogprobCheck
from gateway.client.sample import Sample, checked_logprobs
from gateway.client.shards import Shards, session_url

_MIN_TOKENS = 32  # as MIN_TOKENS in gateway/training/gaps.py, which the client may not import


def check(
    shards: Shards,
    samples: Sequence[Sample],
    logprobs: Sequence[ArrayLike],
    version: int | None,
    max_mean_gap: float | None,
    max_token_gap: float | None,
) -> Steps[LogprobCheck]:
    if not samples:
        raise ValueError("There are no samples to check.")
    posted: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for sample, values in zip(samples, checked_logprobs(samples, logprobs), strict=True):
        posted[sample.session_id].append({"sample_id": sample.sample_id, "logprobs": values.tolist()})
    options = {"weight_version": version, "max_mean_gap": max_mean_gap, "max_token_gap": max_token_gap}
    # msgspec would write NaN as null. `checked_logprobs` refuses it among logprobs, and `as_json` among options.
    given = {name: msgspec.Raw(as_json(value)) for name, value in options.items() if value is not None}
    homes = yield from shards.find(posted)
    replies = {}
    for session_id, entries in posted.items():
        body = msgspec.json.encode({"samples": entries, **given})
        url = session_url(homes[session_id], session_id)
        replies[session_id] = yield HttpRequest(f"{url}/logprob_check", body)
    with decoding("the logprob check"):
        return _merged({session_id: json.loads(reply.content) for session_id, reply in replies.items()})


def _merged(answers: dict[str, dict[str, Any]]) -> LogprobCheck:
    """One verdict from the gateway's verdict on each session. Seeing all sessions can change it either way:

    - A session with only old tokens fails alone, but is excused if enough current tokens of other sessions agree.
    - Short sessions each pass under a wide limit, but fail if their mean gap together is too large.
    """
    current = [
        figures
        for answer in answers.values()
        for version, figures in answer["by_version"].items()
        if int(version) >= (answer["weight_version"] or 0)
    ]
    tokens = sum(figures["tokens"] for figures in current)
    excused: dict[str, Any] = {
        "ok": True,
        "cause": "staleness",
        "detail": "Old sessions differ; current ones agree.",
    }
    judged = [
        answer | excused if answer["cause"] == "all_stale" and tokens >= _MIN_TOKENS else answer
        for answer in answers.values()
    ]
    ranked = sorted(judged, key=lambda answer: (answer["ok"], -answer["max_gap"]))
    limit = ranked[0]["limits"]["max_mean_gap"] * max(1.0, _MIN_TOKENS / (tokens or 1)) ** 0.5
    if ranked[0]["ok"] and _mean(current, "mean_gap") > limit:
        detail = "Each session is too short to tell, but together they disagree."
        ranked[0] = ranked[0] | {"ok": False, "cause": "unknown", "detail": detail}
    return LogprobCheck(
        ok=ranked[0]["ok"],
        mean_gap=_mean(ranked, "mean_gap"),
        max_gap=max(answer["max_gap"] for answer in ranked),
        kl=_mean(ranked, "kl"),
        cause=ranked[0]["cause"],
        detail=ranked[0]["detail"],
        worst=[token for answer in ranked for token in answer["worst"]],
        sessions=answers,
    )


def _mean(parts: list[dict[str, Any]], name: str) -> float:
    total: float = sum(part[name] * part["tokens"] for part in parts)
    return total / max(sum(int(part["tokens"]) for part in parts), 1)
