"""A rollout's budget of turns, sampled tokens and time, and the end that it or the trainer puts to the rollout.

A call reserves all that it may sample, and gives back what it did not. With 100 tokens left:

    call A, max_tokens 30    runs at once, and reserves 30
    call B, n 2              waits, since its share depends on what A spends
    A ends after 10 tokens   B runs, and each of its choices is capped to 45
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.engines.values import as_int
from gateway.http.refusal import Refusal
from gateway.ipc.calls import Record, SessionFacts
from gateway.relay.model_call import ModelCall
from storage.vocabulary import EndedBy

_COMPLETIONS_MAX_TOKENS = 16  # what that route samples if the request leaves the key out
_USAGE_KEY = b'"completion_tokens"'
_USAGE = re.compile(_USAGE_KEY + rb"\s*:\s*(\d+)")


def _refusal_for(cause: EndedBy) -> Refusal:
    """The message opens with the code, since the Messages dialect has no other place for it.

    Harnesses compact when an error speaks of tokens or of a context, so the message speaks of neither.
    """
    if cause == "cancelled":
        return Refusal(400, "session_cancelled", "session_cancelled: The trainer has cancelled this rollout.")
    spent = {"max_turns": "turns", "max_completion_tokens": "output", "max_seconds": "time"}[cause]
    return Refusal(400, "budget_exhausted", f"budget_exhausted: This rollout has used its budget of {spent}.")


@dataclass(eq=False, slots=True)
class Reservation:
    turns: int
    tokens_each: int | None  # None if tokens are not limited

    @property
    def tokens(self) -> int:
        return self.turns * (self.tokens_each or 0)


class Budget:
    def __init__(self, facts: SessionFacts, on_change: Callable[["Budget"], None]) -> None:
        self.limits = facts.limits
        self.spent_turns, self.spent_tokens = facts.spent_turns, facts.spent_tokens
        self.ended_by, self.cancelled = facts.ended_by, facts.cancelled
        self._created_at = facts.created_at
        self._on_change = on_change
        self._interrupts: set[Callable[[EndedBy], None]] = set()  # one for each open call
        self._reserved_turns = self._reserved_tokens = 0
        self._settled: asyncio.Event | None = None  # exists while a call waits for another to end

    def cancel(self) -> None:
        self.cancelled, self.ended_by = True, self.ended_by or "cancelled"
        for interrupt in self._interrupts:
            interrupt("cancelled")

    @contextlib.contextmanager
    def enforced(self, is_complete: Callable[[], bool]) -> Iterator[None]:
        """Interrupts the block with a Refusal at a cancel or when time is up, unless its turn is complete."""
        if self.cancelled:
            raise _refusal_for("cancelled")
        left_s = self.limits.max_seconds and self._created_at + self.limits.max_seconds - time.time()
        if left_s is not None and left_s <= 0:
            raise self._end("max_seconds")
        task = asyncio.current_task()
        assert task is not None
        interrupted_by: EndedBy | None = None

        def interrupt(cause: EndedBy) -> None:
            nonlocal interrupted_by
            if not (interrupted_by or is_complete()):
                interrupted_by = cause
                task.cancel()

        alarm = asyncio.get_running_loop().call_later(left_s, interrupt, "max_seconds") if left_s else None
        self._interrupts.add(interrupt)
        try:
            yield
        except asyncio.CancelledError:
            if interrupted_by and task.uncancel() == 0:
                raise self._end(interrupted_by) from None
            raise
        finally:
            self._interrupts.remove(interrupt)
            if alarm:
                alarm.cancel()

    async def reserve(self, choices: int, max_tokens: int | None, patience_s: float) -> Reservation:
        """Takes a turn for each choice, and the tokens that they may sample. Pass the result to `settle`."""
        deadline = asyncio.get_running_loop().time() + patience_s
        while (reservation := self._try_to_reserve(choices, max_tokens)) is None:
            self._settled = self._settled or asyncio.Event()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._settled.wait()
            except TimeoutError:
                message = f"The request was held for {patience_s:g} s: other calls have reserved its budget."
                raise Refusal(503, "held_too_long", message) from None
        self._reserved_turns += reservation.turns
        self._reserved_tokens += reservation.tokens
        return reservation

    def _try_to_reserve(self, choices: int, max_tokens: int | None) -> Reservation | None:
        if self.ended_by:
            raise _refusal_for(self.ended_by)
        max_turns, limit = self.limits.max_turns, self.limits.max_completion_tokens
        if max_turns and self.spent_turns + self._reserved_turns + choices > max_turns:
            raise self._end("max_turns")
        if limit is None:
            return Reservation(choices, None)
        left = limit - self.spent_tokens
        if left < choices:
            raise self._end("max_completion_tokens")
        each = left // choices if max_tokens is None else min(left // choices, max(0, max_tokens))
        return Reservation(choices, each) if each * choices <= left - self._reserved_tokens else None

    def settle(self, reservation: Reservation, record: Record) -> None:
        self._reserved_turns -= reservation.turns
        self._reserved_tokens -= reservation.tokens
        if self._settled:
            self._settled.set()
            self._settled = None
        if (tokens := _tokens_charged(record, reservation)) is None:
            return
        self.spent_turns += reservation.turns
        self.spent_tokens += tokens
        if (limit := self.limits.max_completion_tokens) and self.spent_tokens >= limit:
            self.ended_by = self.ended_by or "max_completion_tokens"
        self._on_change(self)

    def _end(self, cause: EndedBy) -> Refusal:
        """The first cause is kept as how the rollout ended."""
        if self.ended_by is None:
            self.ended_by = cause
            self._on_change(self)
        return _refusal_for(cause)


def max_tokens_of(call: ModelCall, overrides: dict[str, Any]) -> int | None:
    """What each choice would be allowed without a budget. A cap must never raise that."""
    asked = as_int(overrides.get("max_tokens", call.read.head.max_tokens))
    if asked is None and call.route == "completions" and b'"max_tokens"' not in call.body:
        return _COMPLETIONS_MAX_TOKENS
    return asked


def _tokens_charged(record: Record, reservation: Reservation) -> int | None:
    """None if the call is free, because it never reached a worker, or the worker or Pane failed it."""
    attempt, reply = record.attempt, record.reply
    if attempt is None or record.ending not in ("answered", "client_gone"):
        return None
    if attempt.http_status not in (None, 200):
        return None
    if usage := _USAGE.match(reply, max(0, reply.rfind(_USAGE_KEY))):
        return int(usage[1])
    # The harness hung up before the usage came. If that were free, an agent could sample without end.
    return reply.count(b"\ndata:") if attempt.streamed else reservation.tokens
