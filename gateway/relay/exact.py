"""The relay's part in exact tokens: asking the recorder, which knows the earlier turns."""

import asyncio
import contextlib
import os

from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal
from gateway.ipc.calls import Locate, Prepare, Prepared, Record
from gateway.relay.context import Relay
from gateway.relay.model_call import ModelCall


async def session_of_unnamed(relay: Relay, call: ModelCall) -> str:
    """The one session whose turn the request continues, or a new one."""
    found: str | None = None
    if call.read.asked.has_replies:
        overrides = {"model": relay.settings.model} if relay.settings.model else {}
        if workers := list(relay.fleet.workers.values()):
            likely = max(workers, key=lambda worker: (worker.serves(call.read.asked.model), worker.healthy))
            overrides = call.fitted_to(likely, overrides)[0]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(relay.settings.bridge_timeout_s):
                await relay.sessions.wait_for_records()
                found = await relay.recorder.ask(Locate(overrides=overrides), str | None, call.body)
    return found or f"auto-{os.urandom(12).hex()}"


async def exact_prompt(relay: Relay, worker: Worker, record: Record, body: bytes) -> bytes:
    """The key that carries the prompt's ids, or nothing if the engine is to render. Notes which in the record."""
    call = Prepare(session_id=record.session_id, worker=worker.address, overrides=record.overrides)
    try:
        async with asyncio.timeout(relay.settings.bridge_timeout_s):
            await relay.sessions.wait_for_records({record.session_id})
            prepared, key = await relay.recorder.ask_with_blob(call, Prepared, body)
    except TimeoutError:
        prepared, key = Prepared(declined="no bridge was ready within bridge_timeout_s", may_pass=True), b""
    except Refusal as refusal:
        prepared, key = Prepared(declined=refusal.message), b""
    record.sent_prompt, record.not_bridged = prepared.sent, prepared.declined
    worker.exact_tokens_fault = prepared.worker_fault or (None if key else worker.exact_tokens_fault)
    if prepared.declined and not prepared.by_choice and relay.settings.exact_tokens == "require":
        message = f"Exact tokens are required, and this request cannot have them: {prepared.declined}."
        raise Refusal(503 if prepared.may_pass else 400, "exact_tokens_unavailable", message)
    return key
