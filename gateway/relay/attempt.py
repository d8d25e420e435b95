"""One try at a model call, on one worker: bridge, splice, send, and relay the reply."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, NamedTuple

from gateway.engines.pins import check_translatable
from gateway.engines.protocol import Answered, Pieces, Rejected, TokenOrder, TokenTurn, Unfit, Wanted
from gateway.engines.reply import TokenLimits
from gateway.engines.signals import recording_of, why_no_mask
from gateway.engines.splice import NO_LIMIT, PATHS, pinned_keys, splice
from gateway.fleet.slot import Slot
from gateway.http.body import is_whole_object
from gateway.http.pool import Headers, Response, Unreachable, UpstreamError
from gateway.http.refusal import Refusal
from gateway.ipc.calls import AttemptFacts, Prepared, TokenRoute
from gateway.relay.context import Relay
from gateway.relay.cut_turn import CutTurn, extended, has_one_known_version, read_cut_stream
from gateway.relay.downstream import JSON, Downstream, reply_headers
from gateway.relay.exact_tokens import exact_prompt, refuse_if_required
from gateway.relay.images import with_images
from gateway.relay.model_call import ModelCall
from gateway.relay.reply_writer import ReplyWriter, filter_whole
from storage.vocabulary import ASIDE, MAIN, Note

TAIL_TIMEOUT_S = 10.0  # from the last finish reason to the end of the stream


class Aborted(Exception):
    """The engine gave the turn up, though it answered 200."""


class Cut(Exception):
    """A pause or a drain would not wait for the turn."""


class Overloaded(Exception):
    """The engine answered 503, so the same request may pass later or elsewhere."""


class _NoRoom(Exception):
    """The engine refused the request's `max_tokens`."""


class Order(NamedTuple):
    """What every attempt of one exchange is to do, and for whom."""

    call: ModelCall
    overrides: dict[str, Any]  # the session's pins, and `--model`
    choices: int
    client: Downstream
    writer: ReplyWriter
    token_cap: int | None = None  # what the session's budget allows each choice
    cut: CutTurn | None = None  # the turn goes on from here


class Attempt:
    def __init__(self, relay: Relay, order: Order, slot: Slot) -> None:
        self._relay, self._slot, self.worker, self._order = relay, slot, slot.worker, order
        self._call, self._client, self._writer = order.call, order.client, order.writer
        head, worker, engine = order.call.read.head, slot.worker, slot.worker.engine
        if order.call.dialect.to_chat:
            check_translatable(engine.keys, order.overrides, order.call.dialect.name)

        self.overrides, self.notes = order.call.fitted_to(worker, order.overrides)
        slot.session.own_salt = engine.own_salt(order.overrides) or engine.own_salt(head.keys)
        if slot.salt:
            self.overrides |= engine.salt_keys(slot.session.own_salt, slot.salt)
        self.facts = AttemptFacts(
            worker=worker.ref,
            in_policy=relay.fleet.models.in_policy(slot.model, slot.session.facts.policy),
            logprobs_mode=worker.logprobs_mode,
            context_length=worker.context_length(self.overrides.get("model", head.model)),
            weight_version=slot.weight_version,
            label=slot.label,
            versions_from_labels=relay.settings.weight_versions == "engine"
            and slot.model not in worker.adapters,
        )
        self._token_route: TokenRoute = "required" if self._choose_signals(order) else "if_needed"
        self.cut = order.cut
        self._may_continue = (
            relay.settings.cut_turns == "continue"
            and order.choices == 1
            and engine.may_continue(head, self.facts.recording)
        )
        # An unstreamed chat call that is cut has given nothing, whereas the token route gives each id as it comes.
        if (
            self._may_continue
            and self._token_route == "if_needed"
            and (order.writer.holds or not head.stream)
        ):
            self._token_route = "if_any"
        self._token_turn: TokenTurn | None = None
        self._has_unshown_chunk = False
        self._model = self.overrides.get("model", head.model)
        if engine.echoes_any_model and self._model not in worker.report.models:
            self.facts.served_model = worker.base_model(None)
        # An engine refuses a limit beyond its context, and there the context is the tighter limit anyway.
        if order.token_cap is not None and order.token_cap < (self.facts.context_length or math.inf):
            self.overrides |= pinned_keys({"max_tokens": order.token_cap}, order.call.route)
        self._limits = TokenLimits.of(
            self.overrides.get("max_tokens", head.max_tokens), self.facts.context_length
        )

        self.received, slot.streamed = slot.received, bool(head.stream)
        self.sent_at: float | None = None
        self.first_byte_at: float | None = None  # when the harness got its first byte
        self.heard_at = 0.0  # when that byte had come from the worker
        self.recorded: asyncio.Future[None] | None = None  # set once the harness has seen every choice finish

    @property
    def is_complete(self) -> bool:
        """Whether every choice has finished, though the reply may still be on its way."""
        return self._slot.finished and self._slot.cut_reason is None

    async def run(self) -> None:
        """Gives the slot back however it ends. Raises Cut, Aborted, Overloaded, UpstreamError or Refusal."""
        slot = self._slot
        try:
            try:
                async with slot.scope:
                    if self._relay.checks.is_stale(self.worker):
                        await self._look_before_sending()
                    if not (self.cut and await self._continue(self.cut)):
                        await self._call_engine(await self._bridge())
            finally:
                self.facts.final_version, self.facts.ended_frozen = slot.later_version, slot.frozen
                self.facts.version_labels, self.facts.unannounced = slot.version_labels, slot.unannounced
                self._relay.fleet.gate.release(slot)
        except TimeoutError:
            if slot.stalled:
                self._tell_outliers(slot.cut_reason)
                raise UpstreamError(slot.cut_reason) from None
            raise Cut(slot.cut_reason) from None
        except Unreachable as error:
            self.worker.mark_down(str(error))
            raise
        except UpstreamError as error:
            await self._relay.checks.after_failure(self.worker)
            if self.worker.healthy:  # a death is the health check's business
                self._tell_outliers(str(error))
            raise
        except Overloaded:
            self._tell_outliers("it answered 503")
            raise
        if self._filter.failed or (self.facts.http_status or 0) >= 500:
            self._tell_outliers("it answered with an error")
        elif self.facts.http_status == 200:
            self._tell_outliers(None)

    async def what_is_left(self) -> CutTurn | None:
        """For an attempt that was cut or broken: the turn so far, if another attempt may go on from there."""
        slot, begun, shown = self._slot, None, None
        if (
            not (self._may_continue and has_one_known_version(slot))
            or slot.waits_for_harness
            or slot.finished
        ):
            return self.cut
        if self._token_turn:
            begun = self._token_turn.progress()
        elif self.facts.streamed:
            chunks_shown = len(self.received) - self._has_unshown_chunk if self._writer.seen else 0
            begun, shown = await read_cut_stream(
                slot.session.id, self.worker.engine, self.received, chunks_shown
            )
        return extended(self.cut, begun, shown, self.facts, self.worker) if begun else self.cut

    async def _continue(self, cut: CutTurn) -> bool:
        """False if the turn must be sampled again from its start."""
        facts = self.facts
        try:
            if not self._may_continue or facts.logprobs_mode != cut.first.logprobs_mode:
                raise Unfit(f"worker {self.worker.id} is of another kind")
            facts.sent_prompt, facts.not_bridged = cut.first.sent_prompt, cut.first.not_bridged
            facts.earlier_spans = cut.spans
            await self._call_engine(
                Prepared(prompt=cut.begun.prompt, by_tokens=True, images=cut.begun.images)
            )
        except Unfit as unfit:
            if self._writer.seen:
                message = f"The turn was lost, try again: it was cut, and cannot go on since {unfit}."
                raise Refusal(503, "turn_lost", message) from unfit
            self.cut = self._token_turn = facts.sent_prompt = facts.not_bridged = None
            facts.earlier_spans = []
            self.notes.append(Note.REDONE.because(f"it was cut, and could not go on since {unfit}"))
            return False
        return True

    def _choose_signals(self, order: Order) -> bool:
        """Whether they need the token route. A call that is never trained on is asked for none."""
        session, head = self._slot.session.facts, order.call.read.head
        entries = self._relay.settings.record if session.record is None else session.record
        if not entries or self.facts.in_policy is False or order.call.agent_headers.kind == ASIDE:
            return False
        recording = self.facts.recording = recording_of(entries)
        try:
            if recording.sampling_mask and (fault := why_no_mask(head.keys | self.overrides)):
                raise ValueError(fault)
            return self.worker.engine.needs_token_route(head, recording)
        except ValueError as error:
            raise _cannot_record(str(error)) from error

    def _tell_outliers(self, failure: str | None) -> None:
        self._relay.checks.outliers.note(self._slot, failure)

    async def _look_before_sending(self) -> None:
        await self._relay.checks.freshen(self.worker)
        if not self.worker.state_for(self._slot.model).in_service:
            raise Cut(f"worker {self.worker.id} is out of service")

    async def _bridge(self) -> Prepared:
        if self.worker.engine.has_own_prompt_ids(self._call.read.head):
            refuse_if_required(self._relay, Prepared(declined="the request brings its own prompt ids"))
        call = self._call
        # Only the token route says where an image lies in the prompt, which the next turn's bridge must know.
        may_matter = call.read.head.has_replies or (call.route == "chat" and b'"image_url"' in call.body)
        if not (
            self._token_route != "if_needed" or (may_matter and self._relay.settings.exact_tokens != "off")
        ):
            return Prepared()
        prepared = await exact_prompt(self._relay, self._slot, call, self.overrides, self._token_route)
        if prepared.no_token_route:
            raise _cannot_record(prepared.no_token_route)
        if self._token_route == "required" and prepared.may_pass:
            prepared.by_tokens = True  # it is not proved yet, but the chat route would surely lose a signal
        self.facts.sent_prompt, self.facts.not_bridged = prepared.sent, prepared.declined
        refuse_if_required(self._relay, prepared)
        return prepared

    async def _call_engine(self, prepared: Prepared) -> None:
        """Some engines refuse a limit that does not fit beside the prompt. Without one, they sample what fits."""
        max_tokens, length = self._limits
        is_panes_limit = self._call.route == "chat" and bool(
            self._call.dialect.to_chat or "max_tokens" in self.overrides
        )
        self._may_lift_limit = is_panes_limit and not (self.worker.wants_room and max_tokens == length)
        try:
            await self._send(prepared, {} if self._may_lift_limit or not is_panes_limit else NO_LIMIT)
        except _NoRoom:
            self.worker.wants_room, self._may_lift_limit = True, False
            if not Note.MAX_TOKENS_CLAMPED.among(self.notes):
                self.notes.append(Note.MAX_TOKENS_CLAMPED.because(f"{max_tokens} to what the prompt leaves"))
            await self._send(prepared, NO_LIMIT)
        except Unfit as unfit:
            if self.cut:
                raise
            self._token_turn = None
            if self.facts.sent_prompt:
                self.facts.sent_prompt, self.facts.not_bridged = None, str(unfit)
                refuse_if_required(self._relay, Prepared(declined=str(unfit)))
            await self._call_engine(Prepared())
        if tokens := self._filter.context_tokens:
            if self._call.agent_headers.agent not in (None, MAIN):
                tokens = max(tokens, self._slot.session.claim)  # the main agent's context is still wanted
            self._relay.fleet.gate.note_turn(self._slot, tokens)

    async def _send(self, prepared: Prepared, last_keys: dict[str, Any]) -> None:
        call, engine, head = self._call, self.worker.engine, self._call.read.head
        wanted = self._wanted(prepared)
        capture = engine.capture(head, self._order.choices, self._limits, wanted)
        self.facts.experts_from = capture.experts_from
        self._filter, self._restreams = capture.filter, capture.unstreamed
        if capture.unstreamed:
            self._slot.streamed = False
            self._writer.hold()
        self._writer.begin_attempt(self._slot.session.id, capture)
        body = engine.in_own_terms(call.body) if call.dialect.to_chat else call.body
        keys = self.overrides | last_keys
        if prepared.by_tokens:
            if not self._model:  # unlike the chat route, the token route would then name none in its answer
                keys["model"] = self.worker.base_model(None)
            wanted = wanted._replace(experts_from=capture.experts_from)
            put_back = partial(with_images, call.images)
            order = TokenOrder(
                head, body, keys, self._limits, prepared.prompt, wanted, prepared.images, put_back
            )
            await self._relay_answer(await self._by_tokens(order))
            return
        target = self._client.with_query((self.worker.api_path + PATHS[call.route]).encode())
        pieces = splice(body, head, keys | capture.keys, prepared.prompt)
        response = await self._request(target, with_images(call.images, pieces))
        try:
            self.facts.http_status = response.status
            self.facts.streamed = response.status == 200 and response.header(b"content-type").startswith(
                b"text/event"
            )
            if self.facts.streamed:
                await self._relay_stream(response)
            else:
                whole = await response.read_all()
                await self._relay_answer(Answered(response.status, whole, whole), reply_headers(response))
        finally:
            response.close()

    def _wanted(self, prepared: Prepared) -> Wanted:
        report, settings = self.worker.report, self._relay.settings
        loses_logprobs = report.streams_lose_logprobs and self._call.route == "chat"
        return Wanted(
            unstreamed=prepared.unstreamed or prepared.by_tokens or loses_logprobs,
            version_spans=settings.stream == "whole" or self.facts.versions_from_labels,
            adapter=self._model if self._model in report.parents else None,
            recording=self.facts.recording,
            experts_from=prepared.sent.experts_held if prepared.sent else 0,
        )

    async def _request(self, target: bytes, body: Pieces) -> Response:
        worker = self.worker
        rank_headers = [] if worker.rank is None else worker.engine.rank_headers(worker.rank)
        headers = self._client.forwarded_headers([name for name, _ in rank_headers])
        self._slot.sent, self.sent_at = True, self.sent_at or time.monotonic()
        return await worker.pool.request(b"POST", target, headers, body)

    async def _by_tokens(self, order: TokenOrder) -> Answered:
        async def post(path: str, body: Pieces) -> AsyncGenerator[bytes, None]:
            response = await self._request(path.encode(), body)
            try:
                if response.status != 200:
                    raise Rejected(response.status, await response.read_all())
                while chunk := await response.read_some():
                    yield chunk
            finally:
                response.close()

        if cut := self.cut:
            order = order._replace(begun=cut.begun, shown=cut.shown and cut.shown.message)
        self._token_turn = self.worker.engine.token_turn(order)
        try:
            return await self._token_turn.run(post)
        except Rejected as rejected:
            status, body, _ = rejected.answer
            if cut and status < 500 and not self.worker.engine.limit_leaves_no_room(body):
                raise Unfit(f"the token route answered {status}") from rejected
            return rejected.answer

    async def _relay_answer(self, answer: Answered, headers: Headers = JSON) -> None:
        status, visible, heard_at = answer.status, answer.body, time.monotonic()
        self.facts.http_status = status
        if status == 200:
            visible, self._filter = await filter_whole(self._slot.session.id, self._filter, visible)
            if not is_whole_object(visible):
                raise UpstreamError("the reply is not a whole JSON object")
        elif status >= 500:
            await self._check_it_is_alive()
            if status == 503:
                raise Overloaded
        elif self._may_lift_limit and self.worker.engine.limit_leaves_no_room(visible):
            raise _NoRoom
        else:
            visible = self.worker.engine.in_usual_words(visible)
        self.received.append(answer.record)
        if self._filter.aborted:
            raise Aborted
        await self._wait_for_weights()
        self._slot.finished = True
        self._note_first_byte(heard_at)
        if status == 200 and self._restreams:
            await self._writer.restream(
                visible, with_usage=self._call.read.head.streams_usage, after=self.cut and self.cut.shown
            )
        else:
            await self._writer.reply(status, headers, visible)

    async def _relay_stream(self, response: Response) -> None:
        slot, writer, shown, headers = self._slot, self._writer, self._filter, reply_headers(response)
        while chunk := await (_read_tail(response) if slot.finished else response.read_some()):
            self.received.append(chunk)
            self._has_unshown_chunk = True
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
            self._has_unshown_chunk = False
            if has_finished and not writer.holds:
                # The harness has its turn and may hang up, but the usage that proves the turn is still to come.
                # From here on reads wait for the record, so the record must not wait for the harness.
                self._client.may_leave = writer.never_waits = True
                self.recorded = self._relay.sessions.expect_record(slot.session.id)
            if slot.finished:
                response.fast_path = None  # it could overtake what the writer has kept back
            elif writer.seen and not response.fast_path:
                response.fast_path = writer.fast_path(self.received)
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
        await self._relay.checks.after_failure(self.worker)
        if not self.worker.healthy:
            raise Unreachable(self.worker.state.fault)

    def _note_first_byte(self, heard_at: float) -> None:
        self.heard_at, self.first_byte_at = heard_at, time.monotonic()
        self._relay.metrics.first_byte.observe(self.first_byte_at - self._call.arrived)


def _cannot_record(cause: str) -> Refusal:
    return Refusal(400, "signal_unavailable", f"This turn cannot be recorded as `record` asks: {cause}.")


async def _read_tail(response: Response) -> bytes:
    try:
        async with asyncio.timeout(TAIL_TIMEOUT_S):
            return await response.read_some()
    except TimeoutError:
        raise UpstreamError("the stream did not end after its last choice") from None
