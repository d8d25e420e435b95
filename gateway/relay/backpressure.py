"""Keeping the relay's memory bounded: by not taking on what cannot be recorded, and by counting bodies."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import SetAsideFault
from gateway.runtime.settings import Settings

_POLL_S = 0.1
_SET_ASIDE_POLL_S = 1.0
TRAINER_RESERVE_BYTES = 64 << 20  # beyond max_buffered_bytes, so that harnesses cannot crowd the trainer out


@dataclass(slots=True)
class Share:
    """What the open requests of one session take together."""

    session_id: str
    requests: int = 0
    size: int = 0


@dataclass(slots=True, eq=False)
class Claim:
    """What one request takes."""

    size: int = 0
    share: Share | None = None
    of_trainer: bool = False


class Backpressure:
    def __init__(self, settings: Settings, recorder: Caller) -> None:
        self.waiting = 0
        self.buffered_bytes = 0
        self._trainer_bytes = 0
        # This fails /health but holds no turn back, since only a turn that is stored can show that it is over.
        self.set_aside_fault: str | None = None
        self._settings = settings
        self._recorder = recorder
        self._shares: dict[str, Share] = {}
        # The bodies that are still arriving, oldest first, each with the way to refuse its request.
        self._unfinished: OrderedDict[Claim, Callable[[Refusal], None]] = OrderedDict()
        self._unfinished_bytes = 0

    @property
    def fault(self) -> str | None:
        """Why new turns must wait, if they must."""
        if self._recorder.lost:
            return "the store refused a record; see the log, run `pane db check`, and restart Pane"
        if (behind_s := self._recorder.backlog_s) > self._settings.max_backlog_s:
            return f"the recorder is {behind_s:.0f} s behind"
        if self._recorder.backlog_bytes > self._settings.max_backlog_bytes:
            return f"the recorder is {self._recorder.backlog_bytes} bytes behind"
        return None

    async def keep_watching_set_asides(self) -> None:
        """Asks ahead of time, so that /health never waits for the recorder."""
        while True:
            await asyncio.sleep(_SET_ASIDE_POLL_S)
            with contextlib.suppress(Refusal):  # the recorder is far behind, which `fault` reports
                self.set_aside_fault = await self._recorder.ask(SetAsideFault())

    async def wait_for_recorder(self) -> None:
        """Comes before reading the body, which meanwhile stays with its sender."""
        deadline = time.monotonic() + self._settings.overload_wait_s
        self.waiting += 1
        try:
            while fault := self.fault:
                if time.monotonic() >= deadline:
                    raise Refusal(503, "overloaded", f"No turn can be recorded now: {fault}.")
                await asyncio.sleep(_POLL_S)
        finally:
            self.waiting -= 1

    def join_session(self, claim: Claim, session_id: str) -> None:
        """Counts a request against its session's share, before its body is read."""
        share = self._shares.get(session_id) or self._shares.setdefault(session_id, Share(session_id))
        if share.requests >= (limit := self._settings.max_session_requests):
            message = f"This session has {limit} requests open already (max_session_requests)."
            raise Refusal(429, "session_busy", message)
        share.requests += 1
        claim.share = share

    def take(self, claim: Claim, size: int) -> None:
        if claim.share and claim.share.requests > 1:
            self._check_share(claim.share.size + size, size)
        limit = self._settings.max_buffered_bytes + TRAINER_RESERVE_BYTES
        if not claim.of_trainer:  # what lies in the trainer's reserve takes no room from harnesses
            limit -= max(0, TRAINER_RESERVE_BYTES - self._trainer_bytes)
        while size and self.buffered_bytes + size > limit:
            self._refuse_oldest_unfinished(claim)
        self._count(claim, size)

    def _check_share(self, wanted: int, added: int) -> None:
        """A session may hold no more than it leaves free, so several greedy ones still leave room for the rest."""
        limit = self._settings.max_buffered_bytes
        free = limit - (self.buffered_bytes - self._unfinished_bytes) - added
        if wanted > min(free, limit // 2) and free >= 0:
            message = "This session's open requests fill its share of max_buffered_bytes."
            raise Refusal(429, "session_busy", message)

    def _refuse_oldest_unfinished(self, newcomer: Claim) -> None:
        """Otherwise, bodies that never end could hold all the room until they time out."""
        limit = self._settings.max_buffered_bytes
        refusal = Refusal(503, "overloaded", f"Open requests fill the {limit} bytes of max_buffered_bytes.")
        oldest = next(
            (each for each in self._unfinished if each is newcomer or not each.of_trainer), newcomer
        )
        if oldest is newcomer:
            raise refusal
        self._unfinished[oldest](refusal)
        self.give_back(oldest)

    def note_unfinished(self, claim: Claim, refuse: Callable[[Refusal], None]) -> None:
        if claim not in self._unfinished:
            self._unfinished[claim] = refuse
            self._unfinished_bytes += claim.size

    def note_finished(self, claim: Claim) -> None:
        if self._unfinished.pop(claim, None):
            self._unfinished_bytes -= claim.size

    def give_back(self, claim: Claim) -> None:
        self.note_finished(claim)
        self._count(claim, -claim.size)
        if share := claim.share:
            claim.share = None
            share.requests -= 1
            if not share.requests:
                del self._shares[share.session_id]

    def _count(self, claim: Claim, size: int) -> None:
        claim.size += size
        self.buffered_bytes += size
        self._trainer_bytes += size if claim.of_trainer else 0
        if claim.share:
            claim.share.size += size
        if claim in self._unfinished:
            self._unfinished_bytes += size
