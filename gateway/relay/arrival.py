"""From a harness's request to an exchange: read the body, skim it, and find its session."""

import time

import msgspec

from gateway.engine.splice import Asked, Route, skim
from gateway.link.calls import BodyRead, ReadBody
from gateway.relay.access import SessionKey
from gateway.relay.client import Client
from gateway.relay.context import Relay
from gateway.relay.exact import session_of_unnamed
from gateway.relay.exchange import Exchange, ModelCall
from gateway.relay.marks import marks_of

SKIM_LIMIT_BYTES = 2 << 20  # skimming more than this would hold the loop for over 2 ms


async def relay_model_call(
    relay: Relay, client: Client, route: Route, session_id: str | None, key: SessionKey | None
) -> None:
    await relay.intake.wait_for_recorder()
    body = await client.read_body(relay.settings.max_body_bytes)
    arrived = time.monotonic()
    body, asked = await _skimmed(relay, client, body, route)
    call = ModelCall(route, body, asked, marks_of(client), arrived)
    if key:  # it may have been revoked while the body arrived
        await relay.sessions.confined_to(key, session_id)
    session_id = session_id or await session_of_unnamed(relay, body, asked.has_replies)
    session = await relay.sessions.open(session_id)
    if not key:
        relay.sessions.adopt(session, client.header(b"x-parent-session-id"))
    await Exchange(relay, client, session, call).run()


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
