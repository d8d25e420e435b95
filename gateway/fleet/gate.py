"""Where requests wait for a worker. Passing the gate and being counted are one step, with no await between."""

import asyncio
import bisect
import itertools
import time
from collections import defaultdict
from typing import NamedTuple

from gateway.fleet.placement import Hold, Need, Placement
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import PlaceSession

RECHECK_S = 0.1  # room can come free without any event, as when a session stays silent or a worker idles
_WOKEN_AT_ONCE = 8  # each sends a long request, and running streams must get their turn in between


class _Waiter(NamedTuple):
    born: float
    number: int
    woken: asyncio.Event


class Gate:
    def __init__(self, placement: Placement, recorder: Caller, hold_timeout_s: float) -> None:
        self.held = 0
        self._placement = placement
        self._recorder = recorder
        self._hold_timeout_s = hold_timeout_s
        self._numbers = itertools.count()
        self._shut_out: set[_Waiter] = set()  # those who wait for a pause or a drain to end
        # Those who wait for room, by model, oldest first.
        self._lines: defaultdict[str | None, list[_Waiter]] = defaultdict(list)
        self._recheck: asyncio.TimerHandle | None = None

    async def admit(self, session: LiveSession, need: Need) -> Slot:
        if session.quiet_since is not None and not session.active_requests:
            self._placement.note_gap(time.monotonic() - session.quiet_since)
            session.quiet_since = None
        outcome = self.try_to_admit(session, need)
        if isinstance(outcome, Slot):
            return outcome
        self.held += 1
        try:
            return await self._wait(session, need, outcome)
        finally:
            self.held -= 1

    def try_to_admit(self, session: LiveSession, need: Need, *, overdue: bool = False) -> Slot | Hold:
        line = self._lines.get(self._placement.pool_key(need.model)) if self.held else None
        first = not line or session.born <= line[0].born
        worker = self._placement.choose(session, need, first_in_line=first, overdue=overdue)
        if isinstance(worker, Hold):
            return worker
        seat = session.seat
        if not self._placement.is_side_call(seat, need):
            self._seat(session, worker, need)
        slot = Slot(session, worker, need.model)
        session.models.add(need.model)
        worker.slots.add(slot)
        session.active_requests += 1
        return slot

    def release(self, slot: Slot) -> None:
        session, worker = slot.session, slot.worker
        worker.slots.remove(slot)
        session.active_requests -= 1
        worker.idle_since = session.last_seen = time.monotonic()

    def note_turn(self, slot: Slot, context_tokens: int) -> None:
        session = slot.session
        session.quiet_since = time.monotonic()
        if session.seat is slot.worker:
            session.facts.context_tokens = context_tokens
            session.set_claim(context_tokens)

    def unseat(self, session: LiveSession) -> None:
        session.sit_on(None)
        self._wake_first()

    def reconsider(self) -> None:
        """A worker has opened or come back."""
        self._wake(sorted(self._shut_out))
        self._wake_first()

    def _seat(self, session: LiveSession, worker: Worker, need: Need) -> None:
        if session.closed:
            return
        if session.seat is not worker:
            session.sit_on(worker)
            self._recorder.tell(
                PlaceSession(session_id=session.id, worker_id=worker.id, created_at=session.facts.created_at)
            )
        session.stepped_aside, session.salt = False, worker.state.salt
        session.set_claim(session.facts.context_tokens or need.tokens)

    async def _wait(self, session: LiveSession, need: Need, hold: Hold) -> Slot:
        waiter = _Waiter(session.born, next(self._numbers), asyncio.Event())
        alarm = asyncio.get_running_loop().call_later(self._hold_timeout_s, waiter.woken.set)
        deadline = time.monotonic() + self._hold_timeout_s - 0.002  # the loop's clock counts milliseconds
        try:
            while True:
                await self._queue(waiter, hold, need)
                overdue = time.monotonic() >= deadline
                outcome = self.try_to_admit(session, need, overdue=overdue)
                if isinstance(outcome, Slot):
                    return outcome
                if overdue:
                    message = f"The request was held for {self._hold_timeout_s:g} s: {outcome.value}."
                    raise Refusal(503, "held_too_long", message)
                hold = outcome
                if hold is Hold.CLOSED:
                    self._wake_first()
        finally:
            alarm.cancel()
            self._wake_first()

    async def _queue(self, waiter: _Waiter, hold: Hold, need: Need) -> None:
        waiter.woken.clear()
        line = self._lines[self._placement.pool_key(need.model)]
        if hold is Hold.CLOSED:
            self._shut_out.add(waiter)
        else:
            bisect.insort(line, waiter)
        self._recheck = self._recheck or asyncio.get_running_loop().call_later(RECHECK_S, self._on_recheck)
        try:
            await waiter.woken.wait()
        finally:
            if hold is Hold.CLOSED:
                self._shut_out.remove(waiter)
            else:
                del line[bisect.bisect_left(line, waiter)]

    def _on_recheck(self) -> None:
        self._recheck = None
        if any(self._lines.values()):
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_S, self._on_recheck)
            self._placement.drop_silent_claims()
            self._wake_first()

    def _wake_first(self) -> None:
        for line in self._lines.values():
            if line:
                line[0].woken.set()

    def _wake(self, waiters: list[_Waiter], start: int = 0) -> None:
        for waiter in waiters[start : start + _WOKEN_AT_ONCE]:
            waiter.woken.set()
        if start + _WOKEN_AT_ONCE < len(waiters):
            asyncio.get_running_loop().call_soon(self._wake, waiters, start + _WOKEN_AT_ONCE)
