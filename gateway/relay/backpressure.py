"""Keeping the relay's memory bounded: by not taking on what cannot be recorded, and by counting bodies."""

import asyncio
import contextlib
import time

from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import SetAsideFault
from gateway.runtime.settings import Settings

_POLL_S = 0.1
_SET_ASIDE_POLL_S = 1.0


class Backpressure:
    def __init__(self, settings: Settings, recorder: Caller) -> None:
        self.waiting = 0
        self.buffered_bytes = 0
        # This fails /health but holds no turn back, since only a turn that is stored can show that it is over.
        self.set_aside_fault: str | None = None
        self._settings = settings
        self._recorder = recorder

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

    def take(self, size: int) -> None:
        if self.buffered_bytes + size > (limit := self._settings.max_buffered_bytes):
            raise Refusal(503, "overloaded", f"Open requests fill the {limit} bytes of max_buffered_bytes.")
        self.buffered_bytes += size

    def give_back(self, size: int) -> None:
        self.buffered_bytes -= size
