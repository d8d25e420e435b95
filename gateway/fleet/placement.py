"""Which worker takes a request, if any does now. Nothing here waits."""

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gateway.fleet.session import LiveSession
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal

ADMIT_FILL = 0.8  # newcomers stop here, which leaves room for the others to grow
IDLE_S = 1.0  # a worker with nothing to do for this long takes the oldest waiter, full or not
LEAST_SESSION_TOKENS = 1024  # what a session weighs before it has grown
# Joining its group saves a session one prefill, while a busier worker slows its every turn. So a prompt of
# this length is worth one more session or request there. A flat 16 made a light load 13% slower.
GROUP_TOKENS_PER_LOAD = 8192
MOVE_SLACK = 4  # a move must gain this many, or sessions would swap places for nothing
FAR_BEHIND_REQUESTS = 16  # a shorter queue is a burst, and is over before the next poll
LEAST_PATIENCE_S = 1.0  # with a silent session, however quick the others are


class Need(NamedTuple):
    model: str | None
    tokens: int  # a guess, used until the session's first reply tells


class Hold(enum.Enum):
    CLOSED = "its worker is paused or drained"
    FULL = "the KV cache is full"


class Placement:
    def __init__(
        self, workers: Mapping[str, Worker], kv_share: float, all_paused: Callable[[], bool]
    ) -> None:
        self._all_paused = all_paused  # workers may be replaced meanwhile
        self._workers = workers
        self._kv_share = kv_share
        self._gaps_s: deque[float] = deque(maxlen=256)  # between a session's turns

    def pool_key(self, model: str | None) -> str | None:
        return model if any(worker.serves(model) for worker in self._workers.values()) else None

    def choose(
        self, session: LiveSession, need: Need, *, first_in_line: bool, overdue: bool
    ) -> Worker | Hold:
        home = session.seat or self._workers.get(session.facts.worker_id or "")
        if home and home.in_service and self.is_side_call(home, need.model):
            return self._choose_side(session, need.model)
        is_open = session.seat is not None
        if home and (not home.in_service or (home.state.pause and not is_open)):
            home = None
        parent_seat = session.parent.seat if session.parent else None
        if home and (pause := home.state.pause):
            if not pause.winding_down:
                return Hold.CLOSED
            choices = [home]
        elif home and is_open and self._may_stay(session, home):
            return self._stay_or_move(session, home, need)
        elif not (choices := self._open_workers(need.model, bool(is_open or parent_seat))):
            return Hold.CLOSED
        if home and is_open:
            if self._may_stay(session, home):
                return home
            session.stepped_aside = True
            session.set_claim(0)
        # Whoever an admitted session may be waiting for is never held, or both could wait for ever.
        exempt = overdue or bool(parent_seat) or session.active_requests > 0
        if not (first_in_line or exempt):
            return Hold.FULL
        tokens = session.facts.context_tokens or need.tokens
        roomy = [worker for worker in choices if self._has_room(worker, tokens)]
        roomy = roomy or [worker for worker in choices if exempt or _is_idle(worker)]
        if not roomy:
            return Hold.FULL
        return home if home in roomy else self._with_group(session, roomy, tokens)

    def is_side_call(self, home: Worker, model: str | None) -> bool:
        """As when a rollout asks a judge: the call goes elsewhere, and the session stays."""
        return not home.serves(model) and self.pool_key(model) is not None

    def note_gap(self, seconds: float) -> None:
        self._gaps_s.append(seconds)

    def drop_silent_claims(self) -> None:
        """Harnesses need not say when they are done, so a session far quieter than the rest gives up its room."""
        usual_s = sorted(self._gaps_s)[len(self._gaps_s) * 9 // 10] if self._gaps_s else 0.0
        since = time.monotonic() - max(LEAST_PATIENCE_S, 3 * usual_s)
        for worker in self._workers.values():
            for session in worker.seated:
                if session.claim and not session.open_requests and session.last_seen < since:
                    session.set_claim(0)

    def _open_workers(self, model: str | None, is_open: bool) -> list[Worker]:
        """An open session must be able to finish while a pause waits for it."""
        workers = list(self._workers.values())
        pool = [worker for worker in workers if worker.serves(model)] or workers
        choices = [
            worker
            for worker in pool
            if worker.in_service and (not (pause := worker.state.pause) or (pause.winding_down and is_open))
        ]
        if not (choices or self._all_paused() or any(w.state.pause or w.state.drained for w in pool)):
            faults = "; ".join(f"{w.id}: {w.fault or w.state.doubt or 'its engine is paused'}" for w in pool)
            raise Refusal(503, "no_healthy_worker", f"No healthy worker ({faults or 'none is registered'}).")
        return choices

    def _choose_side(self, session: LiveSession, model: str | None) -> Worker | Hold:
        used = self._workers.get(session.side_workers.get(model, ""))
        choices = self._open_workers(model, session.seat is not None)
        if not choices:
            return Hold.CLOSED
        worker = used if used in choices else self._cheapest(choices)
        session.side_workers[model] = worker.id
        return worker

    def _budget(self, worker: Worker) -> float:
        return (worker.report.kv_tokens or 0) * self._kv_share or math.inf

    def _has_room(self, worker: Worker, tokens: int) -> bool:
        claimed = worker.claimed_tokens
        return not claimed or claimed + tokens <= ADMIT_FILL * self._budget(worker)

    def _may_stay(self, session: LiveSession, home: Worker) -> bool:
        """Once sessions outgrow the cache the youngest step aside. Else each would evict the next, and all miss."""
        if session.stepped_aside:
            return False
        room = self._budget(home) - session.facts.context_tokens
        if home.claimed_tokens - session.claim <= room or session.active_requests or session.parent:
            return True
        born = session.born
        elders = sum(other.claim for other in home.seated if other.born < born)
        return not elders or elders <= room

    def _stay_or_move(self, session: LiveSession, home: Worker, need: Need) -> Worker:
        """A move costs a prefill, so it takes a cache that is lost anyway or a worker that is far behind."""
        cache_lost = session.salt != home.state.salt
        if session.active_requests or not (cache_lost or home.report.queued >= FAR_BEHIND_REQUESTS):
            return home
        choices = self._open_workers(need.model or home.served_model, False)
        roomy = [worker for worker in choices if self._has_room(worker, session.facts.context_tokens)]
        best = self._cheapest(roomy or [home])
        return best if _load(home) > (1.25 if cache_lost else 2) * _load(best) + MOVE_SLACK else home

    def _with_group(self, session: LiveSession, choices: list[Worker], tokens: int) -> Worker:
        """Its group's prompt is cached where its group is, but that saves one prefill and no more."""
        best = self._cheapest(choices)
        if (group := session.facts.group) is not None:
            for worker in choices:
                near = _load(worker) <= 1.1 * _load(best) + tokens // GROUP_TOKENS_PER_LOAD
                no_worse = near and worker.report.queued <= best.report.queued
                if no_worse and any(other.facts.group == group for other in worker.seated):
                    return worker
        return best

    def _cheapest(self, choices: list[Worker]) -> Worker:
        """By the share of its cache that is claimed, with each session and request counting for a typical one more."""
        seated = sum(len(worker.seated) for worker in choices)
        typical = max(LEAST_SESSION_TOKENS, sum(worker.claimed_tokens for worker in choices) / (seated or 1))
        sized = all(worker.report.kv_tokens for worker in choices)

        def cost(worker: Worker) -> float:
            tokens = worker.claimed_tokens / worker.spec.weight + typical * _load(worker)
            return tokens / (worker.report.kv_tokens or 1) if sized else tokens

        return min(choices, key=cost)


def _load(worker: Worker) -> float:
    return (len(worker.seated) + len(worker.slots) + worker.report.queued) / worker.spec.weight


def _is_idle(worker: Worker) -> bool:
    return not worker.slots and time.monotonic() - worker.idle_since >= IDLE_S
