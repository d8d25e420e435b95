"""One model call, from the gate to its one record: admit, bridge, splice, send, relay, record."""

import asyncio
import os
import time
from typing import Any

from gateway.engines.splice import PATHS, count_of, pinned_keys, splice
from gateway.engines.vllm.rendering import in_usual_words
from gateway.engines.vllm.reply_filter import ReplyFilter, is_whole_object
from gateway.engines.vllm.weights import joined_salt
from gateway.fleet.placement import Need
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.http.pool import Response, Unreachable, UpstreamError
from gateway.http.refusal import Refusal
from gateway.ipc.calls import Ending, Record
from gateway.relay.context import Relay
from gateway.relay.downstream import ClientGone, Downstream, reply_headers
from gateway.relay.exact import exact_prompt
from gateway.relay.model_call import ModelCall
from gateway.relay.reply_writer import ReplyWriter
from storage.vocabulary import MAIN, Note

TAIL_TIMEOUT_S = 10.0  # from the last finish reason to the end of the stream
CUTS_PER_ATTEMPT = 8  # a cut is Pane's own doing, so it uses up less of max_attempts than a failure
_BYTES_PER_TOKEN = 4
_MAX_GUESSED_TOKENS = 32_768  # the rest of a large body is likelier an image than text


class _Aborted(Exception):
    """The engine gave the turn up, though it answered 200."""


class _Cut(Exception):
    """A pause or a drain would not wait for the turn."""


class Exchange:
    def __init__(self, relay: Relay, client: Downstream, session: LiveSession, call: ModelCall) -> None:
        self._relay = relay
        self._client = client
        self._session = session
        self._call = call
        settings = relay.settings
        overrides: dict[str, Any] = pinned_keys(session.facts.sampling_params, call.route)
        if settings.model:
            overrides["model"] = settings.model
        self._overrides = overrides
        session.own_salt = self._own_salt = overrides.get("cache_salt", call.read.asked.cache_salt)
        tokens = min(len(call.body) // _BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS)
        self._need = Need(str(overrides.get("model", call.read.asked.model) or "") or None, tokens + 1)
        self._record = Record(
            exchange_id=f"{time.time_ns() >> 20:011x}{os.urandom(7).hex()}",  # ordered ids index cheaply
            session_id=session.id,
            route=call.route,
            timestamp=time.time() - (time.monotonic() - call.arrived),
            choices=count_of(overrides.get("n", call.read.asked.n)) * call.read.asked.prompts,
            overrides=overrides,
            dialect=call.dialect.name,
            notes=list(call.read.notes),
            agent=call.marks.agent,
            kind=call.marks.kind,
            marked_by=call.marks.source,
        )
        holds = call.read.asked.stream and settings.stream == "whole"
        pinned_limit = {"max_tokens": overrides["max_tokens"]} if "max_tokens" in overrides else {}
        writer = call.dialect.writer(call.read.context | pinned_limit)
        self._outlet = ReplyWriter(client, writer, settings.stream_keepalive_s if holds else None)
        self._received: list[bytes] = []
        self._own_time_s: float | None = None  # spent before the request first left
        # Set once the harness has seen every choice finish.
        self._recorded: asyncio.Future[None] | None = None

    async def run(self) -> None:
        """Whatever happens, this ends in exactly one record."""
        self._session.open_requests += 1
        try:
            with self._client.watched():
                await self._answer()
        except ClientGone:
            self._end("client_gone", "the client hung up before the reply ended")
        except asyncio.CancelledError:
            self._end("cut", "the gateway shut down")
            raise
        except Exception as error:
            self._end("broken", f"the gateway failed: {type(error).__name__}")
            raise
        finally:
            self._session.open_requests -= 1
            self._outlet.close()
            self._record.latency_ms = self._elapsed_ms()
            self._relay.recorder.tell(self._record, self._call.body, b"".join(self._received))
            if self._recorded is not None:
                self._recorded.set_result(None)

    async def _answer(self) -> None:
        """Tries again, unseen, for as long as the harness has had no byte of the turn."""
        record, tries_left = self._record, float(self._relay.settings.max_attempts)
        while True:
            try:
                await self._attempt()
                return
            except Refusal as refusal:
                self._end("refused", refusal.message)
                await self._outlet.refuse(refusal)
                return
            except _Cut as cut:
                self._end("cut", str(cut))
                tries_left -= 1 / CUTS_PER_ATTEMPT
            except _Aborted:
                self._end("cut", "the engine aborted the turn")
                tries_left -= 1
            except UpstreamError as error:
                self._end("broken", f"worker {record.worker_id} failed: {error}")
                tries_left -= 1
            if self._outlet.seen or tries_left <= 0:
                break
            record.notes.append(Note.REDONE.because(record.error))
            self._relay.metrics.redone.inc()
        await self._outlet.refuse(Refusal(503, "turn_lost", f"The turn was lost, try again: {record.error}."))

    async def _attempt(self) -> None:
        record, gate = self._record, self._relay.fleet.gate
        waiting_since = time.monotonic()
        try:
            slot = await gate.admit(self._session, self._need)
        finally:
            record.held_ms += (time.monotonic() - waiting_since) * 1000
        try:
            try:
                async with slot.scope:
                    self._start_afresh(slot)
                    await self._run_on(slot)
            finally:
                record.final_version, record.ended_frozen = slot.later_version, slot.frozen
                record.version_labels = slot.version_labels
                gate.release(slot)
        except TimeoutError:
            raise _Cut(slot.cut_reason) from None
        except Unreachable as error:
            slot.worker.mark_down(str(error))
            raise
        except UpstreamError:
            await self._relay.checks.after_failure(slot.worker)
            raise

    def _start_afresh(self, slot: Slot) -> None:
        record = self._record
        record.ending, record.error, record.http_status = "answered", None, None
        record.worker_id, record.weight_version = slot.worker.id, slot.weight_version
        record.worker = slot.worker.address
        record.logprobs_mode = slot.worker.spec.logprobs_mode
        record.overrides, notes = self._call.fitted_to(slot.worker, self._overrides)
        record.notes += [note for note in notes if note not in record.notes]
        if slot.salt:
            record.overrides["cache_salt"] = joined_salt(self._own_salt, slot.salt)
        self._received = []
        self._outlet.start_over()

    async def _run_on(self, slot: Slot) -> None:
        record, worker = self._record, slot.worker
        response = await self._send(slot)
        shown = ReplyFilter(self._call.read.asked, record.choices, worker.fingerprint)
        record.http_status = response.status
        is_stream = response.header(b"content-type").startswith(b"text/event")
        record.streamed = response.status == 200 and is_stream
        try:
            await (self._pass_stream if record.streamed else self._pass_whole)(slot, response, shown)
        finally:
            worker.fingerprint = shown.fingerprint
            response.close()
        if tokens := shown.total_tokens:
            is_main = record.agent in (None, MAIN)  # a subagent's context comes on top of the main one's
            self._relay.fleet.gate.note_turn(slot, tokens if is_main else max(tokens, self._session.claim))

    async def _send(self, slot: Slot) -> Response:
        call, record, worker = self._call, self._record, slot.worker
        prompt_ids = b""
        if call.read.asked.has_replies and self._relay.settings.exact_tokens != "off":
            prompt_ids = await exact_prompt(self._relay, worker, record, call.body)
        body = splice(call.body, call.read.asked, record.overrides, prompt_ids)
        target = self._client.with_query((worker.api_path + PATHS[call.route]).encode())
        if self._own_time_s is None:
            self._own_time_s = time.monotonic() - call.arrived - record.held_ms / 1000
        slot.sent = True
        headers = self._client.forwarded_headers(to_rank=worker.rank is not None)
        return await worker.pool.request(b"POST", target, headers, body)

    async def _pass_whole(self, slot: Slot, response: Response, shown: ReplyFilter) -> None:
        visible = body = await response.read_all()
        heard_at = time.monotonic()
        if response.status == 200:
            visible = shown.whole(body)
            if not is_whole_object(visible):
                raise UpstreamError("the reply is not a whole JSON object")
        elif response.status >= 500:
            await self._check_it_is_alive(slot)
        elif self._record.sent_prompt:
            visible = in_usual_words(body)
        self._received.append(body)
        if shown.aborted:
            raise _Aborted
        slot.finished = True
        self._note_first_byte(heard_at)
        await self._outlet.reply(response.status, reply_headers(response), visible)

    async def _pass_stream(self, slot: Slot, response: Response, shown: ReplyFilter) -> None:
        outlet, headers = self._outlet, reply_headers(response)
        while chunk := await (_read_tail(response) if slot.finished else response.read_some()):
            self._received.append(chunk)
            heard_at = 0.0 if outlet.seen else time.monotonic()
            events = shown.events(chunk)
            if shown.aborted:
                raise _Aborted
            if shown.failed and not outlet.seen:
                await self._check_it_is_alive(slot)
            if shown.finished and not slot.finished:
                slot.finished = True
                if not outlet.holds:
                    self._client.may_leave = True  # it has its turn, but the usage that proves it is to come
                    self._recorded = self._relay.sessions.expect_record(self._session.id)
            if events:
                if not (outlet.seen or outlet.holds):
                    self._note_first_byte(heard_at)
                await outlet.events(headers, events)
            if outlet.seen and not response.shortcut:
                response.shortcut = outlet.shortcut(shown, self._received)
        if shown.ended_early:
            raise UpstreamError("the stream ended before the turn did")
        if outlet.holds:
            self._note_first_byte(time.monotonic())
        await outlet.end_stream(headers)

    async def _check_it_is_alive(self, slot: Slot) -> None:
        """A dying engine answers with errors for a moment. Those of a living one are the harness's to see."""
        await self._relay.checks.after_failure(slot.worker)
        if not slot.worker.healthy:
            raise Unreachable(slot.worker.fault)

    def _note_first_byte(self, heard_at: float) -> None:
        now, metrics = time.monotonic(), self._relay.metrics
        self._record.first_byte_ms = self._elapsed_ms()
        metrics.first_byte.observe(now - self._call.arrived)
        metrics.added_latency.observe((self._own_time_s or 0) + now - heard_at)

    def _end(self, ending: Ending, error: str) -> None:
        self._record.ending, self._record.error = ending, error

    def _elapsed_ms(self) -> float:
        return round((time.monotonic() - self._call.arrived) * 1000, 3)


async def _read_tail(response: Response) -> bytes:
    try:
        async with asyncio.timeout(TAIL_TIMEOUT_S):
            return await response.read_some()
    except TimeoutError:
        raise UpstreamError("the stream did not end after its last choice") from None
