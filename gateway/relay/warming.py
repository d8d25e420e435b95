"""Filling a moved session's prefix into its new worker's cache while its environment is still at work."""

import asyncio
import contextlib

from gateway.engines.client import EngineError
from gateway.fleet.placement import Need
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.http.refusal import Refusal
from gateway.ipc.calls import LastTokens
from gateway.relay.context import Relay

AT_ONCE = 4  # real turns share those workers


async def warm(relay: Relay, sessions: list[LiveSession]) -> None:
    waiting = iter(sorted(sessions, key=lambda session: session.last_seen))

    async def work() -> None:
        for session in waiting:
            # If it fails, the session's next turn pays the prefill.
            with contextlib.suppress(Refusal, EngineError, TimeoutError):
                await _warm_one(relay, session)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))


async def _warm_one(relay: Relay, session: LiveSession) -> None:
    last = await relay.recorder.ask(LastTokens(session.id))
    if not last.ids_json or session.seat or session.closed or session.open_requests:
        return
    gate = relay.fleet.gate
    # It is placed as the session's next turn would be, and that turn then follows it.
    if isinstance(slot := gate.try_to_admit(session, Need(last.model, 0)), Slot):
        engine = slot.worker.engine
        try:
            async with slot.scope:
                await engine.scorer.warm(
                    last.model, last.ids_json, engine.salt_keys(session.own_salt, slot.salt)
                )
        finally:
            gate.release(slot)
