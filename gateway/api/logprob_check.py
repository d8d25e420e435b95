"""The route of the logprob check."""

import contextlib
import json
from typing import Annotated

import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from gateway.api import check_metrics
from gateway.api.pinning import pin_failed
from gateway.api.store import Store, store_of
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import MAX_IDS, json_reply, post_route
from gateway.training.gaps import Gaps, Limits, Scored
from gateway.training.logprob_check import Report, check


class Recomputed(msgspec.Struct):
    sample_id: str
    logprobs: list[float | None]


class CheckRequest(Limits, kw_only=True, forbid_unknown_fields=True):
    samples: Annotated[list[Recomputed], msgspec.Meta(min_length=1, max_length=MAX_IDS)]
    weight_version: Natural | None = None


async def logprob_check(request: Request) -> Response:
    body = await request.body()  # the relay has bounded it
    scored, report = await run_in_threadpool(
        _check, store_of(request), request.path_params["session_id"], body
    )
    if not report.ok and report.cause != "all_stale":  # that is every old rollout of an asynchronous run
        await pin_failed(request, scored, report)
    return json_reply(report)


def _check(store: Store, session_id: str, body: bytes) -> tuple[list[Scored], Report]:
    asked = _parsed(body)
    found = store.samples_by_id(session_id, [given.sample_id for given in asked.samples])
    scored: dict[str, Scored] = {}
    for given, (sample, turns) in zip(asked.samples, found, strict=True):
        if sample.sample_id in scored:
            raise Refusal(400, "bad_request", f"The sample {given.sample_id!r} is given twice.")
        if len(given.logprobs) != len(sample.token_ids):
            raise Refusal(
                400,
                "bad_request",
                f"The sample {given.sample_id!r} has {len(sample.token_ids)} tokens, but {len(given.logprobs)} "
                "logprobs came. Position i describes token i; masked positions may be null.",
            )
        scored[sample.sample_id] = Scored(sample, turns, np.array(given.logprobs, np.float64))
    checked = list(scored.values())
    gaps = Gaps.of(checked)
    limits = Limits(max_mean_gap=asked.max_mean_gap, max_token_gap=asked.max_token_gap)
    report = check(checked, gaps, limits, asked.weight_version)
    check_metrics.observe(report, gaps, store.weight_version())
    return checked, report


def _parsed(body: bytes) -> CheckRequest:
    try:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=CheckRequest)
        return msgspec.convert(json.loads(body), CheckRequest)  # Python writes NaN, which is not JSON
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"Bad request body: {error}") from error


ROUTES = [post_route("/sessions/{session_id:path}/logprob_check", logprob_check)]
