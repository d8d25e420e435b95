"""One try at a model call, on one worker: what it asks for, its prompt, and how it ended."""

import math

from gateway.engines.pins import check_translatable
from gateway.engines.protocol import Unfit
from gateway.engines.signals import recording_of, why_no_mask
from gateway.engines.splice import pinned_keys
from gateway.fleet.slot import Slot
from gateway.http.pool import Unreachable, UpstreamError
from gateway.http.refusal import Refusal
from gateway.ipc.calls import AttemptFacts, Prepared, TokenRoute
from gateway.relay.context import Relay
from gateway.relay.cut_turn import CutTurn, extended, has_one_known_version, read_cut_stream
from gateway.relay.engine_call import EngineCall
from gateway.relay.exact_tokens import exact_prompt, refuse_if_required
from gateway.relay.order import Cut, Order, Overloaded
from gateway.relay.reply_relay import ReplyRelay
from storage.vocabulary import ASIDE, MAIN, Note


class Attempt:
    def __init__(self, relay: Relay, order: Order, slot: Slot) -> None:
        self._relay, self._slot, self.worker = relay, slot, slot.worker
        self._call, self._writer = order.call, order.writer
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
            and not self.facts.versions_from_labels  # a cut reply never says which weights sampled it
            and engine.may_continue(head, self.facts.recording)
        )
        # An unstreamed chat call that is cut has given nothing, whereas the token route gives each id as it comes.
        if (
            self._may_continue
            and self._token_route == "if_needed"
            and (order.writer.holds or not head.stream)
        ):
            self._token_route = "if_any"
        if engine.echoes_any_model and self.overrides.get("model", head.model) not in worker.report.models:
            self.facts.served_model = worker.base_model(None)
        # An engine refuses a limit beyond its context, and there the context is the tighter limit anyway.
        if order.token_cap is not None and order.token_cap < (self.facts.context_length or math.inf):
            self.overrides |= pinned_keys({"max_tokens": order.token_cap}, order.call.route)

        self.received, slot.streamed = slot.received, bool(head.stream)
        self.reply = ReplyRelay(relay, order, slot, self.facts, may_continue=self._may_continue)
        self.engine_call = EngineCall(relay, order, slot, self.facts, self.overrides, self.notes, self.reply)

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
        if self.reply.filter.failed or (self.facts.http_status or 0) >= 500:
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
        if self.engine_call.token_turn:
            begun = self.engine_call.token_turn.progress()
        elif self.facts.streamed:
            chunks_shown = len(self.received) - self.reply.has_unshown_chunk if self._writer.seen else 0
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
            self.cut = self.engine_call.token_turn = facts.sent_prompt = facts.not_bridged = None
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
        """A prompt that the token route cannot take is left to the engine to render."""
        try:
            await self.engine_call.run(prepared, self.cut)
        except Unfit as unfit:
            if self.cut:
                raise
            self.engine_call.token_turn = None
            if self.facts.sent_prompt:
                self.facts.sent_prompt, self.facts.not_bridged = None, str(unfit)
                refuse_if_required(self._relay, Prepared(declined=str(unfit)))
            await self._call_engine(Prepared())
        if tokens := self.reply.filter.context_tokens:
            if self._call.agent_headers.agent not in (None, MAIN):
                tokens = max(tokens, self._slot.session.claim)  # the main agent's context is still wanted
            self._relay.fleet.gate.note_turn(self._slot, tokens)


def _cannot_record(cause: str) -> Refusal:
    return Refusal(400, "signal_unavailable", f"This turn cannot be recorded as `record` asks: {cause}.")
