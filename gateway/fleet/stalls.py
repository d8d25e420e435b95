"""Cutting turns that make no progress. They are checked now and then, so that no event has to reset a timer."""

import time

from gateway.fleet.slot import Slot
from gateway.fleet.worker import Worker

PREFILL_TOKENS = 32_768  # a prompt this long doubles the deadline for the first token
UNSEEN_FACTOR = 60  # how much longer a turn may take whose progress Pane cannot see


def cut_stalled(worker: Worker, stall_s: float) -> None:
    now = time.monotonic()
    for slot in worker.slots:
        is_excused = (
            not slot.sent or slot.finished or slot.frozen or slot.waits_for_harness or worker.state.asleep
        )
        if is_excused or len(slot.received) != slot.chunks_seen:
            slot.chunks_seen, slot.silent_since = len(slot.received), now
        elif not slot.cut_reason and _is_overdue(slot, now, stall_s):
            slot.stalled = True
            slot.cut(f"worker {worker.id} gave nothing for {now - slot.silent_since:.0f} s")


def _is_overdue(slot: Slot, now: float, stall_s: float) -> bool:
    worker, silent_s = slot.worker, now - slot.silent_since
    allowed_s = stall_s * (1 + slot.prompt_tokens / PREFILL_TOKENS)
    # A poll that failed says nothing of the engine, so its idleness counts only up to the last report.
    if slot.streamed and worker.reported_at - worker.queued_at > allowed_s:
        return silent_s > allowed_s
    # The turn may be queued, or running without a stream. Then only an engine that computes nothing shows a stall.
    has_stopped = (
        worker.report.tokens_computed is not None and worker.reported_at - worker.worked_at > allowed_s
    )
    return silent_s > allowed_s * (1 if has_stopped else UNSEEN_FACTOR)
