"""Which worker takes a request, or why none can yet. The gate does the waiting.

A session is open while it is seated on a worker, its home. There it claims as many tokens of the KV cache as its
context is long. Take two workers with 100k tokens of cache each, where sessions claim 70k of A and 50k of B:

    the next turn of a session on A    A      its prefix is cached there
    a new session of 5k tokens         B      both have room, and B is less loaded
    a new session of 40k tokens        waits  it would fill either cache beyond 80%

So a session stays at home, and a new session goes to the least loaded worker with room. When the sessions on a
worker outgrow its cache, the youngest step aside: they give up their claims and look for room as new sessions do.
"""

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gateway.fleet.session import LiveSession
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal

ADMIT_FILL = 0.8  # new sessions may fill this share of a cache; the rest lets open sessions grow
IDLE_S = 1.0  # a worker with nothing to do for this long takes the oldest waiter, full or not
LEAST_SESSION_TOKENS = 1024  # in comparing workers, a typical session counts for at least this many
# Joining its group saves a session one prefill, but a busier worker slows all its turns. So the group's worker may
# have one more session or request for each 8,192 tokens of prompt. A fixed allowance of 16 is 13% slower at light load.
GROUP_TOKENS_PER_LOAD = 8192
MOVE_SLACK = 4  # the least difference in load that is worth a move, or sessions would swap back and forth
FAR_BEHIND_REQUESTS = 16  # a shorter queue is a burst, and is over before the next poll
LEAST_PATIENCE_S = 1.0  # a silent session keeps its claim at least this long


class Need(NamedTuple):
    model: str | None
    tokens: int  # an estimate of the prompt's length, used until the session's first reply gives the real one
    in_policy: bool | None = None
    failed_on: tuple[Worker, ...] = ()  # the workers that have not answered this request


class Hold(enum.Enum):
    CLOSED = "its worker is paused or drained"
    FULL = "the KV cache is full"


class Placement:
    def __init__(
        self, workers: Mapping[str, Worker], kv_share: float, all_paused: Callable[[], bool]
    ) -> None:
        # While the whole fleet is paused its workers may be replaced, so having none is no error.
        self._all_paused = all_paused
        self._workers = workers
        self.kv_share = kv_share
        self._gaps_s: deque[float] = deque(maxlen=256)  # between a session's turns

    def pool_key(self, model: str | None) -> str | None:
        """Names the line in which a request waits. Models that no worker serves share the line None."""
        return model if any(worker.serves(model) for worker in self._workers.values()) else None

    def choose(
        self, session: LiveSession, need: Need, *, first_in_line: bool, overdue: bool
    ) -> Worker | Hold:
        """Picks the worker for one request, or says why the request must wait.

        `first_in_line` is whether no older session waits for room. `overdue` is whether the wait has reached its limit.
        """
        is_open = session.seat is not None
        home = session.seat or self._workers.get(session.facts.worker_id or "")

        if need.failed_on and (elsewhere := self._elsewhere(need, is_open)):
            return elsewhere

        # 1. A call to another model leaves the session where it is.
        if self.is_side_call(home, need):
            return self._choose_side(session, need.model)

        # 2. An open session waits out a pause at home. A session that is not open may start elsewhere.
        state = home.state_for(need.model) if home else None
        if state and (not state.in_service or (state.pause and not is_open)):
            home = state = None
        pause = state.pause if state else None
        if state and pause and not state.winding_down:
            return Hold.CLOSED

        # 3. An open session that still fits in its home's cache never waits for room.
        if home and is_open and self._may_stay(session, home):
            return home if pause else self._stay_or_move(session, home, need)

        # 4. Any other session needs room. If it has outgrown its home, it first gives up its claim there.
        is_under_way = is_open or _has_open_parent(session)
        choices = [home] if home and pause else self._open_workers(need.model, is_under_way)
        if not choices:
            return Hold.CLOSED
        if home and is_open:
            session.stepped_aside = True
            session.set_claim(0)
        return self._find_room(session, need, choices, home, first_in_line=first_in_line, overdue=overdue)

    def is_side_call(self, home: Worker | None, need: Need) -> bool:
        """Whether the call is no reason to choose the session's home, as when a rollout calls a judge."""
        if home is None or not home.in_service:
            return need.in_policy is False
        return not home.serves(need.model) and self.pool_key(need.model) is not None

    def note_gap(self, seconds: float) -> None:
        self._gaps_s.append(seconds)

    def drop_silent_claims(self) -> None:
        """Frees the room of sessions that have been silent far longer than usual. A harness may end without notice."""
        usual_s = sorted(self._gaps_s)[len(self._gaps_s) * 9 // 10] if self._gaps_s else 0.0
        since = time.monotonic() - max(LEAST_PATIENCE_S, 3 * usual_s)
        for worker in self._workers.values():
            for session in worker.seated:
                if session.claim and not session.open_requests and session.last_seen < since:
                    session.set_claim(0)

    def _open_workers(self, model: str | None, is_open: bool) -> list[Worker]:
        """The workers that may take the request. Raises a Refusal if there are none and waiting would not help.

        A pause that is winding down waits for open sessions to finish, so it still lets their requests through.
        """
        workers = list(self._workers.values())
        pool = [worker for worker in workers if worker.serves(model)] or workers
        choices = [
            worker
            for worker in pool
            if (state := worker.state_for(model)).in_service
            and (not state.pause or (state.winding_down and is_open))
        ]
        if not (choices or self._all_paused() or any(_opens_later(worker, model) for worker in pool)):
            faults = "; ".join(
                f"{w.id}: {w.state.why_out or w.state_for(model).doubt or 'its engine is paused'}"
                for w in pool
            )
            raise Refusal(503, "no_healthy_worker", f"No healthy worker ({faults or 'none is registered'}).")
        return choices

    def _elsewhere(self, need: Need, is_open: bool) -> Worker | None:
        """For a request that is tried again. It has had its turn in the line, so it needs no room."""
        model = need.model if self.pool_key(need.model) else need.failed_on[0].served_model
        others = [worker for worker in self._open_workers(model, is_open) if worker not in need.failed_on]
        first = need.failed_on[0].state_for(model)
        if first.winding_down:  # that pause promises each open rollout one version to its end
            others = [each for each in others if each.state_for(model).winding_down]
        return self._cheapest(others) if others else None

    def _find_room(
        self,
        session: LiveSession,
        need: Need,
        choices: list[Worker],
        home: Worker | None,
        *,
        first_in_line: bool,
        overdue: bool,
    ) -> Worker | Hold:
        # A running session may be waiting for this request, from its subagent or from itself. Holding the request
        # until that session frees its room would be a deadlock.
        must_pass = overdue or _has_open_parent(session) or session.active_requests > 0
        if not (first_in_line or must_pass):
            return Hold.FULL
        tokens = session.facts.context_tokens or need.tokens
        roomy = [worker for worker in choices if self._has_room(worker, tokens)]
        roomy = roomy or [worker for worker in choices if must_pass or _is_idle(worker)]
        if not roomy:
            return Hold.FULL
        return home if home in roomy else self._with_group(session, roomy, tokens)

    def _choose_side(self, session: LiveSession, model: str | None) -> Worker | Hold:
        used = self._workers.get(session.side_workers.get(model, ""))
        choices = self._open_workers(model, session.seat is not None)
        if not choices:
            return Hold.CLOSED
        worker = used if used in choices else self._cheapest(choices)
        session.side_workers[model] = worker.id
        return worker

    def _budget(self, worker: Worker) -> float:
        return (worker.report.kv_tokens or 0) * self.kv_share or math.inf

    def _has_room(self, worker: Worker, tokens: int) -> bool:
        claimed = worker.claimed_tokens
        return not claimed or claimed + tokens <= ADMIT_FILL * self._budget(worker)

    def _may_stay(self, session: LiveSession, home: Worker) -> bool:
        """Whether the session fits in its home's cache, after the sessions that are older than it.

        If all stayed in a cache that is too small, each would evict another's prefix and every turn would miss.
        """
        if session.stepped_aside:
            return False
        room = self._budget(home) - session.facts.context_tokens
        if home.claimed_tokens - session.claim <= room or session.active_requests or session.parent:
            return True
        born = session.born
        elders = sum(other.claim for other in home.seated if other.born < born)
        return not elders or elders <= room

    def _stay_or_move(self, session: LiveSession, home: Worker, need: Need) -> Worker:
        """A move costs a prefill. So a session moves only if its cached prefix is gone or its home has a long queue."""
        cache_lost = session.salt != home.state.salt
        if session.active_requests or not (cache_lost or home.report.queued >= FAR_BEHIND_REQUESTS):
            return home
        choices = self._open_workers(need.model or home.served_model, False)
        roomy = [worker for worker in choices if self._has_room(worker, session.facts.context_tokens)]
        best = self._cheapest(roomy or [home])
        return best if _load(home) > (1.25 if cache_lost else 2) * _load(best) + MOVE_SLACK else home

    def _with_group(self, session: LiveSession, choices: list[Worker], tokens: int) -> Worker:
        """Prefers a worker that has the group's prompt cached, unless it is much busier than the cheapest worker."""
        best = self._cheapest(choices)
        if (group := session.facts.group) is not None:
            for worker in choices:
                near = _load(worker) <= 1.1 * _load(best) + tokens // GROUP_TOKENS_PER_LOAD
                no_worse = near and worker.report.queued <= best.report.queued
                if no_worse and any(other.facts.group == group for other in worker.seated):
                    return worker
        return best

    def _cheapest(self, choices: list[Worker]) -> Worker:
        """The worker with the smallest share of its cache claimed.

        Each session and request also adds a typical session's tokens, so that many short sessions count as load too.
        """
        seated = sum(len(worker.seated) for worker in choices)
        typical = max(LEAST_SESSION_TOKENS, sum(worker.claimed_tokens for worker in choices) / (seated or 1))
        sized = all(worker.report.kv_tokens for worker in choices)

        def cost(worker: Worker) -> float:
            tokens = worker.claimed_tokens / worker.spec.weight + typical * _load(worker)
            return tokens / (worker.report.kv_tokens or 1) if sized else tokens

        return min(choices, key=cost)


def _has_open_parent(session: LiveSession) -> bool:
    return session.parent is not None and session.parent.seat is not None


def _load(worker: Worker) -> float:
    return (len(worker.seated) + len(worker.slots) + worker.report.queued) / worker.spec.weight


def _is_idle(worker: Worker) -> bool:
    return not worker.slots and time.monotonic() - worker.idle_since >= IDLE_S


def _opens_later(worker: Worker, model: str | None) -> bool:
    state = worker.state_for(model)
    recovers = worker.healthy and not state.doubt and (state.asleep or state.sickness)
    return bool(state.pause or state.drained or recovers or (state.proof_due and worker.healthy))
