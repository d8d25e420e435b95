"""The samples that failed a logprob check: pinning them, and the routes that show them."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

import msgspec
import xxhash
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api import check_metrics
from gateway.api.store import SamplesById, store_of
from gateway.endpoints import encode, json_reply
from gateway.errors import Refusal
from gateway.link.caller import Caller
from gateway.link.calls import DeleteSnapshot, PinSnapshot
from gateway.training.gaps import Scored
from gateway.training.numerics import Report
from storage import reading, snapshots

log = logging.getLogger(__name__)

PATIENCE_S = 10.0


async def pin_failed(request: Request, scored: list[Scored], report: Report) -> None:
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
    sample, turns = SamplesById(store, session_id).find(name)
    return json_reply({"sample": sample, "turns": turns})


ROUTES = [
    Route("/snapshots", list_snapshots),
    Route("/snapshots/{snapshot_id}", get_snapshot),
    Route("/snapshots/{snapshot_id}", delete_snapshot, methods=["DELETE"]),
    Route("/samples/{sample_id}", get_sample),
]
