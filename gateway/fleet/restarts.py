"""Telling whether a worker is still the process that was given its weights."""

import math

from gateway.engines.protocol import WorkerReport
from gateway.fleet.state import Event
from gateway.fleet.worker import Worker


def note_process(worker: Worker, report: WorkerReport) -> None:
    """A restart shows in the engine's start time, in a label that is unset again, or in a count that has fallen."""
    state = worker.state
    signs: list[bool] = []  # each says whether it is the same process
    if state.started_at and report.started_at:
        signs.append(report.started_at == state.started_at)
    if state.label and report.label is not None:
        signs.append(bool(report.label))
    if not signs and (report.tokens_computed or math.inf) < (worker.report.tokens_computed or 0):
        signs.append(False)
    worker.same_process = all(signs) if signs else None
    state.started_at = report.started_at or state.started_at
    if report.label not in (None, state.label):
        state.label, worker.label_is_new = report.label or "", bool(report.label)
    # A new process may have been started without the route that gives the label.
    state.label_is_known = report.label is not None or (
        state.label_is_known and worker.same_process is not False
    )
    for served in worker.served_models() if worker.same_process is False else ():
        served.state.apply(Event.RESTARTED)
        served.state.last_refused = None
        # At version 0 it should hold what it starts with, unless the trainer is loading others just now.
        if served.state.weight_version or served.state.pause:
            served.doubt("it has restarted, perhaps with the weights that it began with")
        served.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)


def doubt_if_unproved(worker: Worker) -> None:
    """For a worker that is back after an outage, when nothing tells whether it has restarted."""
    for served in worker.served_models():
        state = served.state
        can_be_compared = any(each.version == state.weight_version for each in state.fingerprints)
        if not state.version_was_stated and (state.pause or (state.weight_version and not can_be_compared)):
            served.doubt("it was down, and nothing shows whether it has restarted")
