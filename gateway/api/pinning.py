"""Asking the recorder to keep a snapshot of each sample that failed a logprob check."""

import logging

import msgspec
import xxhash
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from gateway.api import check_metrics
from gateway.http.json import encode
from gateway.http.refusal import Refusal
from gateway.ipc.calls import PinSnapshot
from gateway.training.gaps import Scored
from gateway.training.logprob_check import Report
from storage import snapshots

log = logging.getLogger(__name__)


async def pin_failed(request: Request, scored: list[Scored], report: Report) -> None:
    """A failure to pin is noted in the report and not raised, so that the trainer still gets its verdict."""
    failed = [one for one, figures in zip(scored, report.samples, strict=True) if not figures.ok]
    failed = failed or [one for one in scored if one.sample.sample_id == report.worst[0].sample_id]
    pinned = []
    try:
        for one in failed:
            call = await run_in_threadpool(_snapshot_of, one, report)
            await request.app.state.recorder.ask(call)
            pinned.append(call.snapshot_id)
    except Refusal as refusal:
        lost = len(failed) - len(pinned)
        report.snapshot_error = f"{lost} of {len(failed)} samples were not pinned. {refusal.message}"
        check_metrics.not_pinned.inc(lost)
        log.warning("%s", report.snapshot_error)
    report.snapshots = pinned


def _snapshot_of(scored: Scored, report: Report) -> PinSnapshot:
    """The id is a hash of what was checked, so that a check sent again pins nothing new."""
    sample = scored.sample
    own = [figures for figures in report.samples if figures.sample_id == sample.sample_id]
    document = {
        "sample": sample,
        "trainer_logprobs": scored.logprobs,
        "check": msgspec.structs.replace(report, samples=own),
    }
    snapshot_id = "snap-" + xxhash.xxh3_64_hexdigest(encode(document))
    packed = snapshots.pack(encode({"snapshot_id": snapshot_id, "turns": scored.turns} | document))
    return PinSnapshot(snapshot_id, sample.sample_id, sample.session_id, report.cause or "", packed)
