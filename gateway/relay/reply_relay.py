"""Passing one attempt's reply from the worker to the harness."""

import asyncio
import time

from gateway.dialects.restream import Shown
from gateway.engines.protocol import Answered, Capture
from gateway.fleet.slot import Slot
from gateway.http.body import is_whole_object
from gateway.http.pool import Headers, Response, Unreachable, UpstreamError
from gateway.ipc.calls import AttemptFacts
from gateway.relay.context import Relay
from gateway.relay.downstream import JSON, reply_headers
from gateway.relay.order import Aborted, Cut, Order, Overloaded
from gateway.relay.reply_writer import filter_whole

TAIL_TIMEOUT_S = 10.0  # from the last finish reason to the end of the stream


class ReplyRelay:
    def __init__(
        self, relay: Relay, order: Order, slot: Slot, facts: AttemptFacts, *, may_continue: bool
    ) -> None:
        self._may_continue = may_continue
        self._relay, self._slot, self._worker, self._facts = relay, slot, slot.worker, facts
        self._call, self._client, self._writer = order.call, order.client, order.writer
        self.has_unshown_chunk = False
        self.first_byte_at: float | None = None  # when the harness got its first byte
        self.heard_at = 0.0  # when that byte had come from the worker
        self.recorded: asyncio.Future[None] | None = None  # set once the harness has seen every choice finish

    def expect(self, capture: Capture, shown: Shown | None) -> None:
        """Comes before each request. `shown` is what the harness has had of a turn that was cut."""
        self.filter, self._restreams, self._shown = capture.filter, capture.unstreamed, shown
        if capture.unstreamed:
            self._slot.streamed = False
            self._writer.hold()
        self._writer.begin_attempt(self._slot.session.id, capture)

    async def whole(self, answer: Answered, headers: Headers = JSON) -> None:
        status, visible, heard_at = answer.status, answer.body, time.monotonic()
        self._facts.http_status = status
        if status == 200:
            visible, self.filter = await filter_whole(self._slot.session.id, self.filter, visible)
            if not is_whole_object(visible):
                raise UpstreamError("the reply is not a whole JSON object")
        elif status >= 500:
            await self._check_it_is_alive()
            if status == 503:
                raise Overloaded
        else:
            visible = self._worker.engine.reword_overflow(visible)
        self._slot.received.append(answer.record)
        if self.filter.aborted:
            raise Aborted
        await self._wait_for_weights()
        self._slot.finished = True
        self._note_first_byte(heard_at)
        if status == 200 and self._restreams:
            await self._writer.restream(
                visible, with_usage=self._call.read.head.streams_usage, after=self._shown
            )
        else:
            await self._writer.reply(status, headers, visible)

    async def stream(self, response: Response) -> None:
        slot, writer, shown, headers = self._slot, self._writer, self.filter, reply_headers(response)
        while chunk := await (_read_tail(response) if slot.finished else response.read_some()):
            self._slot.received.append(chunk)
            self.has_unshown_chunk = True
            heard_at = 0.0 if writer.seen else time.monotonic()
            events = shown.events(chunk)
            if shown.aborted:
                raise Aborted
            if shown.failed and (self._may_continue or not writer.seen):
                await self._check_it_is_alive()
                if shown.overloaded:
                    raise Overloaded
            if has_finished := shown.finished and not slot.finished:
                await self._wait_for_weights()
                slot.finished = True
            if events:
                if not (writer.seen or writer.holds):
                    self._note_first_byte(heard_at)
                slot.waits_for_harness = True
                await writer.events(headers, events)
                slot.waits_for_harness = False
            self.has_unshown_chunk = False
            if has_finished and not writer.holds:
                # The harness has its turn and may hang up, but the usage that proves the turn is still to come.
                # From here on reads wait for the record, so the record must not wait for the harness.
                self._client.may_leave = writer.never_waits = True
                self.recorded = self._relay.sessions.expect_record(slot.session.id)
            if slot.finished:
                response.fast_path = None  # it could overtake what the writer has kept back
            elif writer.seen and not response.fast_path:
                response.fast_path = writer.fast_path(self._slot.received)
        if shown.ended_early:
            raise UpstreamError("the stream ended before the turn did")
        if writer.holds:
            self._note_first_byte(time.monotonic())
        await writer.end_stream(headers)

    async def _wait_for_weights(self) -> None:
        """A turn that was frozen and thawed is cut if its worker turns out to lack the new weights."""
        if self._slot.weights_judged:
            await self._slot.weights_judged.wait()
            if self._slot.cut_reason:
                raise Cut(self._slot.cut_reason)

    async def _check_it_is_alive(self) -> None:
        """A dying engine answers with errors for a moment. Those of a living one are the harness's to see."""
        await self._relay.checks.after_failure(self._worker)
        if not self._worker.healthy:
            raise Unreachable(self._worker.state.fault)

    def _note_first_byte(self, heard_at: float) -> None:
        self.heard_at, self.first_byte_at = heard_at, time.monotonic()
        self._relay.metrics.first_byte.observe(self.first_byte_at - self._call.arrived)


async def _read_tail(response: Response) -> bytes:
    try:
        async with asyncio.timeout(TAIL_TIMEOUT_S):
            return await response.read_some()
    except TimeoutError:
        raise UpstreamError("the stream did not end after its last choice") from None
