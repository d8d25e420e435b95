"""Judging workers by their turns: one that fails far more than its peers is rested, probed and taken back."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gateway.engines.client import EngineError
from gateway.exact.probe_messages import OPENING
from gateway.fleet.fleet import Fleet
from gateway.fleet.slot import Slot
from gateway.fleet.state import Event, Weights
from gateway.fleet.worker import Worker

log = logging.getLogger(__name__)

WINDOW = 20  # a worker is judged by this many of its latest turns
MEMORY_S = 600.0  # turns older than this do not count
# A worker is sick if all three of these hold.
LEAST_SESSIONS = 3  # this many sessions failed there; one or two may have sent what no worker can answer
SICK_SHARE = 0.3  # the failures are this share of the window
TIMES_WORSE = 3  # that share is this many times its peers'
FIRST_REST_CHECKS = 5  # a sick worker rests for this many health intervals, and twice as long at each relapse
LONGEST_REST_S = 300.0
PROBE_TIMEOUT_S = 10.0


@dataclass(slots=True)
class _History:
    # When each turn ended, its session, and whether it failed.
    turns: deque[tuple[float, str, bool]] = field(default_factory=lambda: deque(maxlen=WINDOW))
    rest_s: float = 0.0
    probe_at: float = 0.0

    def tally(self) -> tuple[int, int]:
        """How many sessions have failed there, and how many turns have succeeded since the first of them."""
        since = time.monotonic() - MEMORY_S
        failed: set[str] = set()
        passed = 0
        for ended, session_id, has_failed in self.turns:
            if ended > since and has_failed:
                failed.add(session_id)
            elif ended > since and failed:
                passed += 1
        return len(failed), passed


class Outliers:
    def __init__(self, fleet: Fleet, check_interval_s: float) -> None:
        self._fleet = fleet
        self._first_rest_s = FIRST_REST_CHECKS * check_interval_s
        self._histories: WeakKeyDictionary[Worker, _History] = WeakKeyDictionary()

    def note(self, slot: Slot, failure: str | None) -> None:
        """For a turn that the worker has answered or failed. A refused request says nothing of the worker."""
        worker = slot.worker
        history = self._histories.get(worker) or self._histories.setdefault(worker, _History())
        history.turns.append((time.monotonic(), slot.session.id, failure is not None))
        if failure and worker.in_service and self._stands_out(worker):
            failed, now = history.tally()[0], time.monotonic()
            has_relapsed = now < history.probe_at + MEMORY_S
            doubled_s = 2 * history.rest_s if has_relapsed else 0.0
            history.rest_s = min(max(doubled_s, self._first_rest_s), LONGEST_REST_S)
            history.probe_at = now + history.rest_s
            cause = (
                f"it has failed the turns of {failed} sessions, far more than its peers; the last: {failure}"
            )
            worker.state.apply(Event.TURNS_FAILED, cause)
            log.error("worker %s is left for %g s: %s", worker.id, history.rest_s, cause)

    def due_for_probe(self) -> list[Worker]:
        """Also takes back, unprobed, a sick worker that has become the last one for its model."""
        due = []
        for worker in self._fleet.workers.values():
            if not (worker.state.sickness and worker.healthy):
                continue
            history = self._histories[worker]
            if not any(map(_can_take_over, self._peers(worker))):
                self._take_back(worker)
            elif time.monotonic() >= history.probe_at:
                history.probe_at = time.monotonic() + max(history.rest_s, PROBE_TIMEOUT_S)
                due.append(worker)
        return due

    async def probe(self, worker: Worker) -> None:
        """A turn of one token, which goes the way that a harness's would."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                await worker.engine.renderer(worker.base_model(None)).chat_prompt({"messages": [OPENING]})
        except (EngineError, TimeoutError) as error:
            if not (isinstance(error, EngineError) and error.refused):  # a model may have no chat template
                self._histories[worker].probe_at = time.monotonic() + self._histories[worker].rest_s
                return
        self._take_back(worker)

    def _take_back(self, worker: Worker) -> None:
        self._histories[worker].turns.clear()
        if worker.state.apply(Event.TAKEN_BACK):
            for served in worker.served_models():
                served.prove_if_on_trust()
            log.info("worker %s is taken back", worker.id)
        self._fleet.gate.reconsider()

    def _stands_out(self, worker: Worker) -> bool:
        failed, passed = self._histories[worker].tally()
        if failed < LEAST_SESSIONS or failed < SICK_SHARE * (failed + passed):
            return False
        peers = self._peers(worker)
        sound = [peer for peer in peers if _can_take_over(peer)]
        sick = sum(bool(peer.state.sickness) for peer in peers)
        if sick + 1 > len(sound):  # at least half always stay
            return False
        since = time.monotonic() - MEMORY_S
        theirs = [turn for peer in sound if peer in self._histories for turn in self._histories[peer].turns]
        their_failures = {
            session_id for ended, session_id, has_failed in theirs if has_failed and ended > since
        }
        their_passes = sum(not has_failed for _, _, has_failed in theirs)
        their_share = len(their_failures) / (len(their_failures) + their_passes or 1)
        return failed / (failed + passed) >= TIMES_WORSE * their_share

    def _peers(self, worker: Worker) -> list[Worker]:
        model = worker.served_model
        return [each for each in self._fleet.workers.values() if each is not worker and each.serves(model)]


def _can_take_over(worker: Worker) -> bool:
    state = worker.state
    return worker.healthy and state.weights is Weights.TRUSTED and not (state.sickness or state.drained)
