"""One model call, from the harness's request to its one record: read, admit, bridge, splice, send, relay, record."""

import asyncio
import os
import time
from typing import Any

import msgspec

from gateway.engine.hiding import ReplyFilter, is_whole_object
from gateway.engine.rendering import in_usual_words
from gateway.engine.splice import PATHS, Asked, Route, count_of, pinned_keys, skim, splice
from gateway.errors import Refusal
from gateway.fleet.fleet import Slot
from gateway.fleet.http import Response, Unreachable, UpstreamError
from gateway.fleet.session import Session
from gateway.link.calls import BodyRead, Ending, ReadBody, Record
from gateway.relay.access import SessionKey
from gateway.relay.client import Client, ClientGone, reply_headers
from gateway.relay.context import Relay
from gateway.relay.exact import exact_prompt, session_of_unnamed
from gateway.relay.marks import marks_of

SKIM_LIMIT_BYTES = 2 << 20  # skimming more than this would hold the loop for over 2 ms
TAIL_TIMEOUT_S = 10.0  # from the last finish reason to the end of the stream


class _Aborted(Exception):
    """The engine gave the turn up, though it answered 200."""


async def relay_model_call(
    relay: Relay, client: Client, route: Route, session_id: str | None, key: SessionKey | None
) -> None:
    await relay.intake.wait_for_recorder()
    body = await client.read_body(relay.settings.max_body_bytes)
    arrived = time.monotonic()
    body, asked = await _skimmed(relay, client, body, route)
    if key:  # it may have been revoked while the body arrived
        await relay.sessions.confined_to(key, session_id)
    session = await relay.sessions.open(
        session_id or await session_of_unnamed(relay, body, asked.has_replies)
    )
    await Exchange(relay, client, session, route, body, asked, arrived).run()


async def _skimmed(relay: Relay, client: Client, body: bytes, route: Route) -> tuple[bytes, Asked]:
    encoding = client.header(b"content-encoding")
    if not encoding and len(body) <= SKIM_LIMIT_BYTES:
        try:
            return body, skim(body, route)
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
    read: BodyRead
    read, changed = await relay.recorder.ask_with_blob(
        ReadBody(route=route, encoding=encoding), BodyRead, body
    )
    client.hold(len(changed))
    return changed or body, read.asked


async def _read_tail(response: Response) -> bytes:
    try:
        async with asyncio.timeout(TAIL_TIMEOUT_S):
            return await response.read_some()
    except TimeoutError:
        raise UpstreamError("the stream did not end after its last choice") from None


class Exchange:
    def __init__(
        self,
        relay: Relay,
        client: Client,
        session: Session,
        route: Route,
        body: bytes,
        asked: Asked,
        arrived: float,
    ) -> None:
        self._relay = relay
        self._client = client
        self._session = session
        self._body = body
        self._asked = asked
        self._arrived = arrived
        overrides: dict[str, Any] = pinned_keys(session.facts.sampling_params, route)
        if relay.settings.model:
            overrides["model"] = relay.settings.model
        marks = marks_of(client)
        self._record = Record(
            exchange_id=f"{time.time_ns() >> 20:011x}{os.urandom(7).hex()}",  # ordered ids index cheaply
            session_id=session.id,
            route=route,
            timestamp=time.time() - (time.monotonic() - arrived),
            choices=count_of(overrides.get("n", asked.n)) * asked.prompts,
            overrides=overrides,
            agent=marks.agent,
            kind=marks.kind,
            marked_by=marks.source,
        )
        self._received: list[bytes] = []
        self._first_sent_at: float | None = None
        self._recorded: asyncio.Future[None] | None = None  # set once every choice has finished

    async def run(self) -> None:
        """Whatever happens, this ends in exactly one record."""
        try:
            with self._client.watched():
                await self._answer()
        except ClientGone:
            self._end("client_gone", "the client hung up before the reply ended")
        except asyncio.CancelledError:
            self._end("cut", "the gateway shut down")
            raise
        except Exception as error:
            self._end("broken", f"the gateway failed: {error!r}")
            raise
        finally:
            self._record.latency_ms = self._elapsed_ms()
            self._relay.recorder.tell(self._record, self._body, b"".join(self._received))
            if self._recorded is not None:
                self._recorded.set_result(None)

    async def _answer(self) -> None:
        """Tries again, unseen, for as long as the harness has had no byte of the reply."""
        for attempts_left in reversed(range(self._relay.settings.max_attempts)):
            try:
                await self._attempt()
                return
            except Refusal as refusal:
                self._end("refused", refusal.message)
                await self._fail(refusal)
                return
            except _Aborted:
                self._end("cut", "the engine aborted the turn")
            except UpstreamError as error:
                self._end("broken", f"worker {self._record.worker_id} failed: {error}")
            if self._client.answered or not attempts_left:
                break
            self._record.notes.append(f"redone: {self._record.error}")
        await self._fail(Refusal(503, "turn_lost", f"The turn was lost, try again: {self._record.error}."))

    async def _attempt(self) -> None:
        record = self._record
        waiting_since = time.monotonic()
        try:
            slot = await self._relay.fleet.admit(self._session)
        finally:
            record.held_ms += (time.monotonic() - waiting_since) * 1000
        try:
            self._start_afresh(slot)
            response = await self._send(slot)
            shown = ReplyFilter(self._asked, record.choices, slot.worker.fingerprint)
            try:
                await self._pass_on(response, shown)
            finally:
                slot.worker.fingerprint = shown.fingerprint
                response.close()
        finally:
            if slot.worker.weight_version != slot.weight_version:
                record.final_version = slot.worker.weight_version
            slot.release()

    def _start_afresh(self, slot: Slot) -> None:
        record = self._record
        record.ending, record.error, record.http_status, record.final_version = "answered", None, None, None
        record.worker_id, record.weight_version = slot.worker.id, slot.weight_version
        record.worker = slot.worker.address
        record.logprobs_mode = slot.worker.spec.logprobs_mode
        self._received = []

    async def _send(self, slot: Slot) -> Response:
        worker = slot.worker
        target = self._client.with_query((worker.api_path + PATHS[self._record.route]).encode())
        prompt_ids = b""
        if self._asked.has_replies and self._relay.settings.exact_tokens != "off":
            prompt_ids = await exact_prompt(self._relay, worker, self._record, self._body)
        body = splice(self._body, self._asked, self._record.overrides, prompt_ids)
        if self._first_sent_at is None:
            self._first_sent_at = time.monotonic() - self._record.held_ms / 1000
        try:
            return await worker.pool.request(b"POST", target, self._client.forwarded_headers(), body)
        except Unreachable as error:
            worker.mark_down(str(error))
            raise

    async def _pass_on(self, response: Response, shown: ReplyFilter) -> None:
        record = self._record
        record.http_status = response.status
        record.streamed = response.status == 200 and response.header(b"content-type").startswith(
            b"text/event"
        )
        if record.streamed:
            await self._pass_stream(response, shown)
            return
        body = await response.read_all()
        heard_at = time.monotonic()
        visible = body
        if response.status == 200:
            visible = shown.whole(body)
            if not is_whole_object(visible):
                raise UpstreamError("the reply is not a whole JSON object")
        elif record.sent_prompt:
            visible = in_usual_words(body)
        self._received.append(body)
        if shown.aborted:
            raise _Aborted
        self._note_first_byte(heard_at)
        await self._client.reply(response.status, reply_headers(response), visible)

    async def _pass_stream(self, response: Response, shown: ReplyFilter) -> None:
        client = self._client
        while chunk := await (_read_tail(response) if self._recorded else response.read_some()):
            self._received.append(chunk)
            heard_at = 0.0 if client.status else time.monotonic()
            events = shown.events(chunk)
            if shown.aborted:
                raise _Aborted
            if shown.finished and self._recorded is None:
                client.may_leave = True  # it has its turn, but the usage that proves it is still to come
                self._recorded = self._relay.sessions.expect_record(self._session.id)
            if events:
                if not client.answered:
                    self._note_first_byte(heard_at)
                    await client.begin(response.status, reply_headers(response))
                await client.write(events)
        if shown.ended_early:
            raise UpstreamError("the stream ended before the turn did")
        await client.write(b"", last=True)

    async def _fail(self, refusal: Refusal) -> None:
        if self._client.answered:
            # Left without its last chunk, the reply is closed as broken, which every client notices.
            await self._client.write(b"data: %s\n\n" % refusal.body())
        else:
            await self._client.refuse(refusal)

    def _note_first_byte(self, heard_at: float) -> None:
        now, metrics = time.monotonic(), self._relay.metrics
        self._record.first_byte_ms = self._elapsed_ms()
        metrics.first_byte.observe(now - self._arrived)
        metrics.added_latency.observe((self._first_sent_at or now) - self._arrived + now - heard_at)

    def _end(self, ending: Ending, error: str) -> None:
        self._record.ending, self._record.error = ending, error

    def _elapsed_ms(self) -> float:
        return round((time.monotonic() - self._arrived) * 1000, 3)
