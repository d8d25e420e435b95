"""Sending one attempt's request to its worker, by the harness's route or by the token route."""

import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from gateway.engines.protocol import Answered, Pieces, Rejected, TokenOrder, TokenTurn, Unfit, Wanted
from gateway.engines.reply import TokenLimits
from gateway.engines.splice import NO_LIMIT, PATHS, splice
from gateway.fleet.slot import Slot
from gateway.http.body import as_strict_json
from gateway.http.pool import Headers, Response
from gateway.ipc.calls import AttemptFacts, Prepared
from gateway.ipc.helpers import in_helper
from gateway.relay.context import Relay
from gateway.relay.cut_turn import CutTurn
from gateway.relay.downstream import JSON, reply_headers
from gateway.relay.images import with_images
from gateway.relay.order import Order
from gateway.relay.reply_relay import ReplyRelay
from storage.vocabulary import Note


class _NoRoom(Exception):
    """The engine refused the request's `max_tokens`."""


class EngineCall:
    def __init__(
        self,
        relay: Relay,
        order: Order,
        slot: Slot,
        facts: AttemptFacts,
        overrides: dict[str, Any],
        notes: list[str],
        reply: ReplyRelay,
    ) -> None:
        """It adds to the attempt's `facts` and `notes`."""
        self._settings, self._order, self._slot, self._worker = relay.settings, order, slot, slot.worker
        self._call, self._client, self._reply = order.call, order.client, reply
        self._facts, self._overrides, self._notes = facts, overrides, notes
        head = order.call.read.head
        self._model = overrides.get("model", head.model)
        self._limits = TokenLimits.of(overrides.get("max_tokens", head.max_tokens), facts.context_length)
        self.token_turn: TokenTurn | None = None
        self.sent_at: float | None = None

    async def run(self, prepared: Prepared, cut: CutTurn | None) -> None:
        """Some engines refuse a limit that does not fit beside the prompt. Without one, they sample what fits."""
        self._cut = cut
        max_tokens, length = self._limits
        is_panes_limit = self._call.route == "chat" and bool(
            self._call.dialect.to_chat or "max_tokens" in self._overrides
        )
        self._may_lift_limit = is_panes_limit and not (self._worker.limit_must_fit and max_tokens == length)
        try:
            await self._send(prepared, {} if self._may_lift_limit or not is_panes_limit else NO_LIMIT)
        except _NoRoom:
            self._worker.limit_must_fit, self._may_lift_limit = True, False
            if not Note.MAX_TOKENS_CLAMPED.among(self._notes):
                self._notes.append(Note.MAX_TOKENS_CLAMPED.because(f"{max_tokens} to what the prompt leaves"))
            await self._send(prepared, NO_LIMIT)

    async def _send(self, prepared: Prepared, last_keys: dict[str, Any]) -> None:
        call, engine, head = self._call, self._worker.engine, self._call.read.head
        wanted = self._wanted(prepared)
        capture = engine.capture(head, self._order.choices, self._limits, wanted)
        self._facts.experts_from = capture.experts_from
        self._reply.expect(capture, self._cut and self._cut.shown)
        body = engine.adapt_request(call.body) if call.dialect.to_chat else call.body
        keys = self._overrides | last_keys
        if prepared.by_tokens:
            if not self._model:  # unlike the chat route, the token route would then name none in its answer
                keys["model"] = self._worker.base_model(None)
            wanted = wanted._replace(experts_from=capture.experts_from)
            put_back = partial(with_images, call.images)
            order = TokenOrder(
                head, body, keys, self._limits, prepared.prompt, wanted, prepared.images, put_back, self._mend
            )
            await self._relay_answer(await self._by_tokens(order))
            return
        target = self._client.with_query((self._worker.api_path + PATHS[call.route]).encode())
        pieces = splice(body, head, keys | capture.keys, prepared.prompt)
        response = await self._request(target, with_images(call.images, pieces))
        try:
            self._facts.http_status = response.status
            self._facts.streamed = response.status == 200 and response.header(b"content-type").startswith(
                b"text/event"
            )
            if self._facts.streamed:
                await self._reply.stream(response)
            else:
                whole = await response.read_all()
                await self._relay_answer(Answered(response.status, whole, whole), reply_headers(response))
        finally:
            response.close()

    def _wanted(self, prepared: Prepared) -> Wanted:
        report, settings = self._worker.report, self._settings
        loses_logprobs = report.streams_lose_logprobs and self._call.route == "chat"
        return Wanted(
            unstreamed=prepared.unstreamed or prepared.by_tokens or loses_logprobs,
            version_spans=settings.stream == "whole" or self._facts.versions_from_labels,
            adapter=self._model if self._model in report.parents else None,
            recording=self._facts.recording,
            experts_from=prepared.sent.experts_held if prepared.sent else 0,
        )

    async def _request(self, target: bytes, body: Pieces) -> Response:
        worker = self._worker
        rank_headers = [] if worker.rank is None else worker.engine.rank_headers(worker.rank)
        headers = self._client.forwarded_headers([name for name, _ in rank_headers])
        self._slot.sent, self.sent_at = True, self.sent_at or time.monotonic()
        return await worker.pool.request(b"POST", target, headers, body)

    async def _mend(self, body: bytes) -> bytes:
        return await in_helper(self._slot.session.id, as_strict_json, body)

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

        if cut := self._cut:
            order = order._replace(begun=cut.begun, shown=cut.shown and cut.shown.message)
        self.token_turn = self._worker.engine.token_turn(order)
        try:
            return await self.token_turn.run(post)
        except Rejected as rejected:
            status, body, _ = rejected.answer
            if cut and status < 500 and not self._worker.engine.limit_leaves_no_room(body):
                raise Unfit(f"the token route answered {status}") from rejected
            return rejected.answer

    async def _relay_answer(self, answer: Answered, headers: Headers = JSON) -> None:
        is_refused = answer.status != 200 and answer.status < 500
        if is_refused and self._may_lift_limit and self._worker.engine.limit_leaves_no_room(answer.body):
            self._facts.http_status = answer.status
            raise _NoRoom
        await self._reply.whole(answer, headers)
