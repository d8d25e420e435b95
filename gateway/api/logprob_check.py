"""The route of the logprob check."""

import contextlib
import json
import logging
from typing import Annotated

import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.api import check_metrics
from gateway.api.pinning import pin_failed
from gateway.api.store import Store, store_of
from gateway.http.bounds import MAX_IDS, Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.ipc.calls import SaveGap
from gateway.training.gaps import Gaps, Limits, Scored
from gateway.training.logprob_check import Report, check

log = logging.getLogger(__name__)

ROUTES = RouteTable("api")


class Recomputed(msgspec.Struct):
    sample_id: str
    logprobs: list[float | None]


class CheckRequest(Limits, kw_only=True, forbid_unknown_fields=True):
    samples: Annotated[list[Recomputed], msgspec.Meta(min_length=1, max_length=MAX_IDS)]
    weight_version: Natural | None = None


async def _read_body(request: Request, shape: type[CheckRequest]) -> CheckRequest:
    """This body may be large and may hold NaN, so it is parsed in a thread. The relay has bounded its size."""
    return await run_in_threadpool(_parsed, await request.body(), shape)


@ROUTES.post(
    "/sessions/{session_id:path}/logprob_check",
    "Compare the trainer's logprobs with the sampler's",
    flush="session",
    read_body=_read_body,
)
async def logprob_check(request: Request, session_id: str, body: CheckRequest) -> Report:
    """Each of `samples` is `{sample_id, logprobs}`. See [the answer](reference/logprob-check.md#the-answer)."""
    scored, report = await run_in_threadpool(_check, store_of(request), session_id, body)
    # In an asynchronous run every old rollout fails as all_stale, and pinning them all would explain nothing.
    if not report.ok and report.cause != "all_stale":
        await pin_failed(request, scored, report)
    try:
        await request.app.state.recorder.ask(SaveGap(session_id, report.mean_gap))
    except Refusal as refusal:  # the trainer still gets its verdict
        log.warning("the gap of a logprob check was not stored: %s", refusal.message)
    return report


def _check(store: Store, session_id: str, asked: CheckRequest) -> tuple[list[Scored], Report]:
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
    check_metrics.observe(report, gaps, store.latest_versions().weight_version)
    return checked, report


def _parsed(body: bytes, shape: type[CheckRequest]) -> CheckRequest:
    try:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=shape)
        return msgspec.convert(json.loads(body), shape)  # Python writes NaN, which is not JSON
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"Bad request body: {error}") from error
