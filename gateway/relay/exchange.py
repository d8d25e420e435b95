"""One model call, from the gate to its one record. It takes as many attempts as it needs and may have."""

import asyncio
import os
import random
import sys
import time

from gateway.dialects.dialect import ENDING_CODES
from gateway.dialects.warm_up import WARM_UP
from gateway.engines.request import count_of
from gateway.engines.splice import pinned_keys
from gateway.fleet.placement import Need
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.fleet.worker import EndedTurn, Worker
from gateway.http.pool import UpstreamError
from gateway.http.refusal import Refusal
from gateway.ipc.calls import NO_LIMITS, AskReplay, Ending, Record
from gateway.relay.attempt import Attempt
from gateway.relay.budget import Reservation, max_tokens_of
from gateway.relay.context import Relay
from gateway.relay.cut_turn import CutTurn
from gateway.relay.downstream import ClientGone, Downstream
from gateway.relay.images import hand_over_images
from gateway.relay.model_call import ModelCall
from gateway.relay.model_choice import model_for
from gateway.relay.order import Aborted, Cut, Order, Overloaded
from gateway.relay.reply_writer import ReplyWriter
from storage.vocabulary import Note

CUTS_PER_ATTEMPT = 8  # a cut is Pane's own doing, so it uses up less of max_attempts than a failure
_WORKERS_TRIED_AT_ONCE = 3
_SHORTEST_REST_S, _LONGEST_REST_S = 0.1, 5.0
_BYTES_PER_TOKEN = 4
_MAX_GUESSED_TOKENS = 32_768  # the rest of a large body is likelier an image than text


class Exchange:
    def __init__(self, relay: Relay, client: Downstream, session: LiveSession, call: ModelCall) -> None:
        self._relay, self._session, self._call = relay, session, call
        settings, head = relay.settings, call.read.head
        overrides = pinned_keys(session.facts.sampling_params, call.route)
        self._pinned = list(overrides)
        if settings.model:
            overrides["model"] = settings.model
        self._writer = ReplyWriter(client, call.translator(), settings.stream_keepalive_s)
        if head.stream and settings.stream == "whole":
            self._writer.hold()
        choices = count_of(overrides.get("n", head.n)) * head.prompts
        self._order = Order(call, overrides, choices, client, self._writer)

        self._id = f"{time.time_ns() >> 20:011x}{os.urandom(7).hex()}"  # ordered ids index cheaply
        self._life = relay.sessions.life_of(session)
        self._budget = relay.sessions.budget_of(session)
        self._reservation: Reservation | None = None
        self._is_recorded = False  # by a replay
        self._stopped = False  # by its budget or a cancel
        self._timestamp = self._life.arrival(session.facts, time.time() - (time.monotonic() - call.arrived))
        self._notes = list(call.read.notes)
        self._attempt: Attempt | None = None  # the latest
        self._held_s = 0.0
        self._own_time_s: float | None = None  # what Pane spent before the request first left

    async def run(self) -> None:
        """Ends in exactly one record, unless its session is deleted, or was stopped before a worker was tried."""
        self._session.open_requests += 1
        ending: Ending = "broken"
        error: str | None = None
        try:
            if self._call.images:  # not watched, since even the record of a harness that hangs up names them
                await hand_over_images(self._relay.recorder, self._session, self._life, self._call.images)
            with self._order.client.watched():
                ending, error, refusal = await self._try_within_budget()
                if refusal:
                    await self._writer.refuse(refusal)
        except ClientGone:
            ending, error = "client_gone", "the client hung up before the reply ended"
        except asyncio.CancelledError:
            ending, error = "cut", "the gateway shut down"
            raise
        except Exception as failure:
            ending, error = "broken", f"the gateway failed: {type(failure).__name__}"
            raise
        finally:
            self._session.open_requests -= 1
            self._writer.close()
            self._hand_over(ending, error)
        await self._writer.flush()

    async def _try_within_budget(self) -> tuple[Ending, str | None, Refusal | None]:
        try:
            with self._budget.enforced(lambda: self._attempt is not None and self._attempt.is_complete):
                ending, error, refusal = await self._try_until_answered()
        except Refusal as stop:
            ending, error, refusal = "cut", stop.message, stop
        self._stopped = refusal is not None and refusal.code in ENDING_CODES
        return ending, error, refusal

    async def _reserve(self, need: Need) -> None:
        """A call to a model outside the policy, such as a judge, spends neither turns nor tokens."""
        if self._reservation or self._budget.limits == NO_LIMITS or need.in_policy is False:
            return
        order, waiting_since = self._order, time.monotonic()
        self._reservation = await self._budget.reserve(
            order.choices, max_tokens_of(self._call, order.overrides), self._relay.settings.hold_timeout_s
        )
        self._held_s += time.monotonic() - waiting_since
        self._order = order._replace(token_cap=self._reservation.tokens_each)

    async def _try_until_answered(self) -> tuple[Ending, str | None, Refusal | None]:
        """Tries again, unseen, for as long as the harness has had no byte of the turn."""
        tries_left = float(self._relay.settings.max_attempts)
        need: Need | None = None
        ending: Ending
        while True:
            try:
                if need is None and await self._replay():
                    return "answered", None, None
                need = need or await self._choose_model()
                await self._reserve(need)
                slot = await self._admit(need)
                await self._try_on(slot)
                return "answered", None, None
            except Refusal as refusal:
                return "refused", refusal.message, refusal
            except Cut as cut:
                ending, error, cost = "cut", str(cut), 1 / CUTS_PER_ATTEMPT
            except Aborted:
                self._relay.checks.look_soon(slot.worker)
                ending, error, cost = "cut", "the engine aborted the turn", 1
            except UpstreamError as failure:
                ending, error, cost = "broken", f"worker {slot.worker.id} failed: {failure}", 1
                if need and slot.stalled:
                    need = need._replace(failed_on=(slot.worker,))
            except Overloaded:
                assert need is not None
                ending, error, cost = "broken", f"worker {slot.worker.id} answered 503", 0
                if time.monotonic() - self._call.arrived > self._relay.settings.hold_timeout_s:
                    tries_left = 0
                need = await self._after_overload(need, slot.worker)
            left, has_advanced = await self._what_is_left()
            tries_left -= 0 if has_advanced and ending == "cut" else cost
            if (self._writer.seen and not left) or tries_left <= 0:
                return ending, error, Refusal(503, "turn_lost", f"The turn was lost, try again: {error}.")
            note = (Note.CONTINUED if left else Note.REDONE).because(error)
            if (cost and not left) or note not in self._notes:
                self._notes.append(note)
            (self._relay.metrics.continued if left else self._relay.metrics.redone).inc()
            slot.finished = False  # or a cancel would spare the next attempt

    async def _what_is_left(self) -> tuple[CutTurn | None, bool]:
        """What the next attempt goes on from, and whether the last one added to that."""
        before = self._order.cut
        left = await self._attempt.what_is_left() if self._attempt else None
        self._order = self._order._replace(cut=left)
        if left and self._call.read.head.stream:
            self._writer.hold()
        return left, left is not None and left is not before

    async def _replay(self) -> bool:
        """Whether the session's script has answered the request. The recorder has then recorded the turn."""
        call, facts = self._call, self._session.facts
        if not facts.replaying or call.route != "chat" or WARM_UP in self._notes:
            return False
        await self._relay.sessions.wait_for_records({facts.session_id})
        self._is_recorded = True  # also if the harness hangs up before the answer
        replayed = await self._relay.recorder.ask(AskReplay(self._record("answered", None, b""), call.body))
        facts.replaying, self._is_recorded = facts.replaying and not replayed.is_over, bool(replayed.reply)
        if replayed.reply:
            await self._writer.replay(facts.session_id, replayed.reply, call.read.head)
        return self._is_recorded

    async def _after_overload(self, need: Need, worker: Worker) -> Need:
        """The request goes to another worker at once. When it comes round to one that has refused it, it is held."""
        if worker not in need.failed_on and len(need.failed_on) < _WORKERS_TRIED_AT_ONCE:
            return need._replace(failed_on=(*need.failed_on, worker))
        rest_s = min(max(self._held_s, _SHORTEST_REST_S), _LONGEST_REST_S) * random.uniform(0.5, 1)
        await asyncio.sleep(rest_s)
        self._held_s += rest_s
        return need._replace(failed_on=(worker,))

    async def _choose_model(self) -> Need:
        call, overrides, policy = self._call, self._order.overrides, self._session.facts.policy
        model = await model_for(self._relay, call, overrides.get("model"), policy)
        in_policy, translated = self._relay.fleet.models.in_policy(model, policy), call.dialect.to_chat
        # Unless it is set here, a worker that lacks a translated request's model gives it to its own.
        if "model" not in overrides and (model != call.read.head.model or (translated and in_policy)):
            overrides["model"] = model
            if call.read.head.model and not translated:  # a translated request is noted when it is fitted
                self._notes.append(call.mapping_note(model))
        tokens = min(len(call.body) // _BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS)
        return Need(model or None, tokens + 1, in_policy)

    async def _admit(self, need: Need) -> Slot:
        waiting_since = time.monotonic()
        try:
            return await self._relay.fleet.gate.admit(self._session, need)
        finally:
            self._held_s += time.monotonic() - waiting_since

    async def _try_on(self, slot: Slot) -> None:
        slot.prompt_tokens = min(
            len(self._call.body) // _BYTES_PER_TOKEN, slot.worker.context_length(slot.model) or sys.maxsize
        )
        try:
            attempt = self._attempt = Attempt(self._relay, self._order, slot)
        except BaseException:
            self._relay.fleet.gate.release(slot)
            raise
        try:
            await attempt.run()
        finally:
            self._notes += [note for note in attempt.notes if note not in self._notes]
            if self._own_time_s is None and attempt.engine_call.sent_at:
                self._own_time_s = attempt.engine_call.sent_at - self._call.arrived - self._held_s

    def _record(self, ending: Ending, error: str | None, body: bytes) -> Record:
        call, attempt = self._call, self._attempt
        return Record(
            exchange_id=self._id,
            session_id=self._session.id,
            route=call.route,
            timestamp=self._timestamp,
            dialect=call.dialect.name,
            ending=ending,
            error=error,
            choices=self._order.choices,
            overrides=attempt.overrides if attempt else self._order.overrides,
            pinned=self._pinned,
            notes=self._notes,
            agent=call.agent_headers.agent,
            kind=call.agent_headers.kind,
            marked_by=call.agent_headers.source,
            after_finish=self._life.is_after_finish(attempt.reply.recorded if attempt else None),
            latency_ms=self._ms_until(time.monotonic()),
            held_ms=self._held_s * 1000,
            images=list(call.images),
            body=body,
        )

    def _hand_over(self, ending: Ending, error: str | None) -> None:
        attempt, record = self._attempt, self._record(ending, error, self._call.body)
        if attempt:
            record.attempt, record.reply = attempt.facts, b"".join(attempt.received)
        if attempt and attempt.reply.first_byte_at:
            record.first_byte_ms = self._ms_until(attempt.reply.first_byte_at)
            added_s = (self._own_time_s or 0) + attempt.reply.first_byte_at - attempt.reply.heard_at
            self._relay.metrics.added_latency.observe(added_s)
        if self._reservation:
            self._budget.settle(self._reservation, record)
        if not self._life.deleted and (attempt or not (self._stopped or self._is_recorded)):
            self._relay.recorder.tell(record)
            if attempt:
                for worker in {attempt.worker, *(attempt.cut.workers if attempt.cut else ())}:
                    worker.unconfirmed.append(EndedTurn(time.monotonic(), record.session_id, self._id))
        if attempt and attempt.reply.recorded is not None:
            attempt.reply.recorded.set_result(None)

    def _ms_until(self, moment: float) -> float:
        return round((moment - self._call.arrived) * 1000, 3)
