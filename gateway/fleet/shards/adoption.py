"""Bringing a shard's worker into the state that the front has for it, with what that means for its running turns."""

import asyncio
import time

from gateway.fleet.freezing import note_thawed_turns
from gateway.fleet.served_model import ServedModel
from gateway.fleet.shards.messages import ModelView, WorkerView
from gateway.fleet.state import Event, WorkerState
from gateway.fleet.worker import Worker


def adopt(worker: Worker, view: WorkerView) -> None:
    """Takes over all but two facts, which each shard finds out itself: sickness, and exact tokens."""
    state = worker.state
    if view.report.tokens_computed != worker.report.tokens_computed:
        worker.worked_at = time.monotonic()
    worker.report, worker.probed_logprobs_mode = view.report, view.logprobs_mode
    if view.last_cut and view.last_cut != worker.last_cut:
        worker.cut_all(view.last_cut.reason)
    worker.last_cut, worker.freeze_failed = view.last_cut, view.freeze_failed
    if view.healthy:
        worker.mark_up()
    else:
        worker.mark_down(view.fault or "the front has not checked it yet")
    saved = view.base.saved
    state.apply(Event.FREEZE if saved.frozen else Event.THAW)
    # Only a restart makes the front less sure of a freeze that the engine has confirmed.
    state.apply(Event.FREEZE_OBEYED if saved.surely_frozen else Event.RESTARTED)
    state.apply(Event.FELL_ASLEEP if view.asleep else Event.WOKE)
    state.apply(Event.DRAIN if saved.drained else Event.RESTORE)
    if view.emptied:
        worker.cut_all(f"worker {worker.id} was drained")
        worker.last_cut = view.last_cut
    _adopt_model(ServedModel(worker), view.base)
    for name in worker.adapters.keys() - view.adapters.keys():  # the worker was removed and added again
        ServedModel(worker, name).cut_all("the weights are being changed")
        del worker.adapters[name]
    for name, adapter in view.adapters.items():
        _adopt_model(worker.track_adapter(name), adapter)
    state.started_at, state.label, state.label_is_known = saved.started_at, saved.label, saved.label_is_known
    state.unexplained_pause = saved.unexplained_pause
    _follow_thaw(worker, view.thaw_is_labelled)


def _adopt_model(served: ServedModel, view: ModelView) -> None:
    state, saved = served.state, view.saved
    state.salt = saved.salt
    served.set_version(saved.weight_version)
    if saved.unannounced:
        state.apply(Event.CHANGED_UNANNOUNCED, saved.unannounced)
        for slot in served.slots:
            slot.unannounced = saved.unannounced
    state.apply(Event.PROOF_PASSED)
    if saved.doubt:
        served.cut_all(f"the weights of {served} are in doubt")
        state.apply(Event.DOUBT, saved.doubt)
    if view.proof_due:
        state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
    _adopt_pause(state, view)
    if view.sealed and state.apply(Event.SEAL):  # the front did not wait for this shard
        for slot in served.slots:
            if not slot.frozen:
                slot.cut("the weights are being changed")


def _adopt_pause(state: WorkerState, view: ModelView) -> None:
    """Within one pause a shard may be further along than the front, and is never set back."""
    pause = view.saved.pause
    if not (pause and state.pause and state.pause.since == pause.since):
        state.apply(Event.RESUME)
    if pause:
        state.apply(Event.PAUSE_AFTER_ROLLOUTS if pause.winding_down else Event.PAUSE)
        state.pause = state.pause or pause
        state.pause.mode = pause.mode


def _follow_thaw(worker: Worker, is_labelled: bool | None) -> None:
    """The front announces a thaw before it thaws the engine. A thawed turn may not end until the pause does."""
    if is_labelled is not None and any(slot.frozen for slot in worker.slots):
        note_thawed_turns([worker], asyncio.Event(), labelled=is_labelled)
    if worker.state.pause is None or worker.state.drained:
        for slot in worker.slots:
            if slot.frozen or (slot.weights_judged and worker.state.drained):
                slot.cut("this shard did not see the pause end")
            if slot.weights_judged:
                slot.weights_judged.set()
