"""Filling a moved session's prefix into its new worker's cache while its environment is still at work."""

import asyncio
import contextlib

import msgspec

from gateway.engines.client import EngineError
from gateway.engines.vllm.weights import joined_salt
from gateway.fleet.placement import Need
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.http.refusal import Refusal
from gateway.ipc.calls import LastTokens
from gateway.relay.context import Relay

AT_ONCE = 4  # real turns share those workers
PREFILL_TIMEOUT_S = 120.0


async def warm(relay: Relay, sessions: list[LiveSession]) -> None:
    waiting = iter(sorted(sessions, key=lambda session: session.last_seen))

    async def work() -> None:
        for session in waiting:
            # If it fails, the session's next turn pays the prefill.
            with contextlib.suppress(Refusal, EngineError, TimeoutError):
                await _warm_one(relay, session)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def _warm_one(relay: Relay, session: LiveSession) -> None:
    model, ids = await relay.recorder.ask_with_blob(LastTokens(session_id=session.id), str | None)
    if not ids or session.seat or session.closed or session.open_requests:
        return
    gate = relay.fleet.gate
    # A slot like any turn's, so that no pause ends while this runs.
    if isinstance(slot := gate.try_to_admit(session, Need(model, 0)), Slot):
        salt = joined_salt(session.own_salt, slot.salt) if slot.salt else session.own_salt
        body = {"model": model, "prompt": msgspec.Raw(ids), "max_tokens": 1, "cache_salt": salt}
        try:
            async with slot.scope:
                await slot.worker.engine.fetch(
                    "POST", f"{slot.worker.api_path}/completions", body, PREFILL_TIMEOUT_S
                )
        finally:
            gate.release(slot)
