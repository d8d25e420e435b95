"""Having the gateway hold a trainer's logprobs against the sampler's."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gateway.client.connection import Call, Steps, decoding
from gateway.client.results import LogprobCheck
from gateway.client.sample import Sample, checked_logprobs
from gateway.client.sessions import path_of
from gateway.client.shards import Shards

_ENOUGH_TOKENS = 32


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
    tokens: Counter[str] = Counter()
    for sample, values in zip(samples, checked_logprobs(samples, logprobs), strict=True):
        posted[sample.session_id].append({"sample_id": sample.sample_id, "logprobs": values})
        tokens[sample.session_id] += int(sample.loss_mask.sum())
    options = {"weight_version": version, "max_mean_gap": max_mean_gap, "max_token_gap": max_token_gap}
    given = {name: value for name, value in options.items() if value is not None}
    homes = yield from shards.find(posted)
    replies = {}
    for session_id, entries in posted.items():
        body = {"samples": entries, **given}
        replies[session_id] = yield Call(homes[session_id] + path_of(session_id, "logprob_check"), body)
    with decoding("the logprob check"):
        return _merged(
            {session_id: json.loads(reply.content) for session_id, reply in replies.items()}, tokens
        )


def _merged(answers: dict[str, dict[str, Any]], tokens: Mapping[str, int]) -> LogprobCheck:
    def mean(name: str) -> float:
        total: float = sum(answer[name] * tokens[session_id] for session_id, answer in answers.items())
        return total / max(sum(tokens.values()), 1)

    # The gateway sees one session at a time, but current tokens in any of them show that the trainer is sound.
    current = sum(answer["tokens"] - answer["stale_tokens"] for answer in answers.values() if answer["ok"])
    excused: dict[str, Any] = {
        "ok": True,
        "cause": "staleness",
        "detail": "Old sessions differ; current ones agree.",
    }
    judged = [
        answer | excused if answer["cause"] == "all_stale" and current >= _ENOUGH_TOKENS else answer
        for answer in answers.values()
    ]
    ranked = sorted(judged, key=lambda answer: (answer["ok"], -answer["max_gap"]))
    limit = ranked[0]["limits"]["max_mean_gap"]
    fresh = not any(answer["stale_tokens"] for answer in ranked)
    if ranked[0]["ok"] and fresh and sum(tokens.values()) >= _ENOUGH_TOKENS and mean("mean_gap") > limit:
        detail = "Each session is too short to tell, but together they disagree."
        ranked[0] = ranked[0] | {"ok": False, "cause": "unknown", "detail": detail}
    return LogprobCheck(
        ok=ranked[0]["ok"],
        mean_gap=mean("mean_gap"),
        max_gap=max(answer["max_gap"] for answer in ranked),
        kl=mean("kl"),
        cause=ranked[0]["cause"],
        detail=ranked[0]["detail"],
        worst=[token for answer in ranked for token in answer["worst"]],
        sessions=answers,
    )
