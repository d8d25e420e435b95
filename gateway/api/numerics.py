"""The logprob check, and the snapshots that a failed one pins."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np
import xxhash
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api import check_metrics
from gateway.api.routing import MAX_IDS, encode, json_reply
from gateway.api.store import Store, store_of
from gateway.errors import Refusal
from gateway.link.caller import Caller
from gateway.link.calls import DeleteSnapshot, PinSnapshot
from gateway.training.gaps import Gaps, Limits, Scored
from gateway.training.numerics import Report, check
from gateway.training.packing import Packer
from gateway.training.sample import Sample
from storage import reading, snapshots
from storage.history import History
from storage.rows import Turn

log = logging.getLogger(__name__)

PATIENCE_S = 10.0


class Recomputed(msgspec.Struct):
    sample_id: str
    logprobs: list[float | None]


class CheckRequest(Limits, kw_only=True, forbid_unknown_fields=True):
    samples: Annotated[list[Recomputed], msgspec.Meta(min_length=1, max_length=MAX_IDS)]
    weight_version: Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)] | None = None


async def logprob_check(request: Request) -> Response:
    body = await request.body()  # the relay has bounded it
    scored, report = await run_in_threadpool(
        _check, store_of(request), request.path_params["session_id"], body
    )
    if not report.ok and report.cause != "all_stale":  # that is every old rollout of an asynchronous run
        await _pin_failed(request, scored, report)
    return json_reply(report)


def _check(store: Store, session_id: str, body: bytes) -> tuple[list[Scored], Report]:
    asked, samples = _parsed(body), _Samples(store, session_id)
    scored: dict[str, Scored] = {}
    for given in asked.samples:
        sample, turns = samples.find(given.sample_id)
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
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"Bad request body: {error}") from error


class _Samples:
    """A session's samples by id, each with the turns that it trains."""

    def __init__(self, store: Store, session_id: str) -> None:
        with store.db:
            store.db.execute("BEGIN")
            self._session = store.session(session_id)
            self._history = History(store.db, session_id, with_text=False)
        self._packer = Packer(self._session, self._history)

    def find(self, sample_id: str) -> tuple[Sample, list[Turn]]:
        try:
            sample = self._packer.sample(sample_id)
        except LookupError:
            message = f"The session {self._session.session_id!r} has no sample with the id {sample_id!r}."
            raise Refusal(404, "sample_not_found", message) from None
        return sample, [self._history.turns[trace_id] for trace_id in sample.trace_ids]


async def _pin_failed(request: Request, scored: list[Scored], report: Report) -> None:
    """The verdict is answered whatever becomes of its snapshots."""
    failed = [one for one, figures in zip(scored, report.samples, strict=True) if not figures.ok]
    failed = failed or [one for one in scored if one.sample.sample_id == report.worst[0].sample_id]
    pinned = []
    with _recorder(request) as recorder:
        try:
            for one in failed:
                call, packed = await run_in_threadpool(_snapshot_of, one, report)
                await recorder.ask(call, None, packed)
                pinned.append(call.snapshot_id)
        except Refusal as refusal:
            lost = len(failed) - len(pinned)
            report.snapshot_error = f"{lost} of {len(failed)} samples were not pinned. {refusal.message}"
            check_metrics.not_pinned.inc(lost)
            log.warning("%s", report.snapshot_error)
    report.snapshots = pinned


def _snapshot_of(scored: Scored, report: Report) -> tuple[PinSnapshot, bytes]:
    """Named after its content, so that a check sent again pins nothing new."""
    sample = scored.sample
    own = [figures for figures in report.samples if figures.sample_id == sample.sample_id]
    document = {
        "sample": sample,
        "turns": scored.turns,
        "trainer_logprobs": scored.logprobs,
        "check": msgspec.structs.replace(report, samples=own),
    }
    snapshot_id = "snap-" + xxhash.xxh3_64_hexdigest(encode(document))
    call = PinSnapshot(snapshot_id, sample.sample_id, sample.session_id, report.cause or "")
    return call, snapshots.pack(encode({"snapshot_id": snapshot_id} | document))


@contextlib.contextmanager
def _recorder(request: Request) -> Iterator[Caller]:
    """Connected only while needed, since the recorder does not stop before its callers have hung up."""
    caller = Caller(request.app.state.recorder_path, PATIENCE_S, snapshots.MAX_BYTES)
    connected = asyncio.create_task(caller.stay_connected())
    try:
        yield caller
    finally:
        connected.cancel()


def list_snapshots(request: Request) -> Response:
    return json_reply(snapshots.newest_first(store_of(request).db))


def get_snapshot(request: Request) -> Response:
    name = request.path_params["snapshot_id"]
    if document := snapshots.find(store_of(request).db, name):
        return Response(document, media_type="application/json")
    raise _no_snapshot(name)


async def delete_snapshot(request: Request) -> Response:
    name = request.path_params["snapshot_id"]
    with _recorder(request) as recorder:
        if not await recorder.ask(DeleteSnapshot(name), int):
            raise _no_snapshot(name)
    return json_reply({"deleted": name})


def _no_snapshot(name: str) -> Refusal:
    return Refusal(404, "snapshot_not_found", f"No snapshot has the id {name!r}.")


def get_sample(request: Request) -> Response:
    """Its snapshot if it has one, and else the live sample in a snapshot's shape."""
    store, name = store_of(request), request.path_params["sample_id"]
    if document := snapshots.find(store.db, name):
        return Response(document, media_type="application/json")
    trace_id = name.rpartition(".")[0]
    session_id = reading.session_of_trace(store.db, trace_id)
    if session_id is None:
        store.refuse_if_removed("trace", trace_id)
        raise Refusal(404, "sample_not_found", f"No sample or snapshot has the id {name!r}.")
    sample, turns = _Samples(store, session_id).find(name)
    return json_reply({"sample": sample, "turns": turns})


ROUTES = [
    Route("/sessions/{session_id:path}/logprob_check", logprob_check, methods=["POST"]),
    Route("/snapshots", list_snapshots),
    Route("/snapshots/{snapshot_id}", get_snapshot),
    Route("/snapshots/{snapshot_id}", delete_snapshot, methods=["DELETE"]),
    Route("/samples/{sample_id}", get_sample),
]
