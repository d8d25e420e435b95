"""The relay's part in exact tokens: asking the recorder, which knows the earlier turns."""

import asyncio
import contextlib
import os
from typing import Any

from gateway.fleet.slot import Slot
from gateway.fleet.state import Event
from gateway.http.refusal import Refusal
from gateway.ipc.calls import Locate, Prepare, Prepared, TokenRoute
from gateway.relay.context import Relay
from gateway.relay.model_call import ModelCall
from gateway.relay.model_choice import model_for


async def session_of_unnamed(relay: Relay, call: ModelCall) -> str:
    """The one session whose turn the request continues, or a new one."""
    found: str | None = None
    if call.read.head.has_replies:
        overrides: dict[str, Any] = {}
        with contextlib.suppress(Refusal):  # the exchange refuses it again, and records that
            if (model := await model_for(relay, call, relay.settings.model, [])) != call.read.head.model:
                overrides["model"] = model
        if workers := list(relay.fleet.workers.values()):
            likely = max(workers, key=lambda worker: (worker.serves(call.read.head.model), worker.healthy))
            overrides = call.fitted_to(likely, overrides)[0]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(relay.settings.bridge_timeout_s):
                await relay.sessions.wait_for_records()
                found = await relay.recorder.ask(Locate(overrides, call.body))
    return found or f"auto-{os.urandom(12).hex()}"


async def exact_prompt(
    relay: Relay, slot: Slot, call: ModelCall, overrides: dict[str, Any], token_route: TokenRoute
) -> Prepared:
    worker, session_id = slot.worker, slot.session.id
    try:
        async with asyncio.timeout(relay.settings.bridge_timeout_s):
            await relay.sessions.wait_for_records({session_id})
            prepared = await relay.recorder.ask(
                Prepare(
                    session_id,
                    worker.ref,
                    worker.base_model(slot.model),
                    token_route,
                    overrides,
                    call.body,
                    list(call.images),
                )
            )
    except TimeoutError:
        return Prepared(declined="no bridge was ready within bridge_timeout_s", may_pass=True)
    except Refusal as refusal:
        return Prepared(declined=refusal.message)
    if prepared.sent:
        worker.state.apply(Event.BRIDGE_BUILT)
    return prepared


def refuse_if_required(relay: Relay, prepared: Prepared) -> None:
    if prepared.declined and not prepared.by_choice and relay.settings.exact_tokens == "require":
        message = f"Exact tokens are required, and this request cannot have them: {prepared.declined}."
        raise Refusal(503 if prepared.may_pass else 400, "exact_tokens_unavailable", message)
