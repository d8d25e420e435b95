"""From a harness's request to an exchange: read the body, skim or translate it, and find its session."""

import time

from gateway.dialects.call_ids import has_suffixes
from gateway.dialects.inline_images import HINT
from gateway.dialects.routes import COUNT_TOKENS, MODEL_ROUTES
from gateway.engines.limits import LIGHT_BYTES, Heavy, Limits, is_heavy
from gateway.engines.repeats import Seen
from gateway.engines.skimming import skim, skim_chat
from gateway.http.joining import joined
from gateway.http.refusal import Refusal
from gateway.ipc.bodies import limits_of, read_heavy_body
from gateway.ipc.calls import BodyRead, CountTokens, ReadBody
from gateway.ipc.helpers import in_helper
from gateway.relay.access import SessionKey
from gateway.relay.context import Relay
from gateway.relay.downstream import JSON, Downstream
from gateway.relay.exact_tokens import session_of_unnamed
from gateway.relay.exchange import Exchange
from gateway.relay.harness_headers import agent_headers_of, session_named_by
from gateway.relay.images import NO_IMAGES, Images, lift, with_images
from gateway.relay.model_call import ModelCall
from gateway.relay.translations import Kept


async def relay_model_call(
    relay: Relay, client: Downstream, route: str, session_id: str | None, key: SessionKey | None
) -> None:
    named, parent_id = session_named_by(client)
    life = relay.sessions.life_at_arrival(session_id or parent_id or named)
    await relay.backpressure.wait_for_recorder()
    body = await client.read_body(relay.settings.max_body_bytes)
    arrived = time.monotonic()
    body, read, images, seen = await _skimmed(relay, client, body, route, session_id or named)
    if route == COUNT_TOKENS:
        session = relay.sessions.live(session_id or named)
        model = relay.fleet.models.choose(
            relay.settings.model or read.head.model, session.facts.policy if session else [], translated=True
        )
        await _count_tokens(relay, client, body, images, model)
        return
    call = ModelCall(*MODEL_ROUTES[route], body, read, images, agent_headers_of(client), arrived)
    if key:  # it may have been revoked while the body arrived
        await relay.sessions.confined_to(key, session_id)
    if session_id is None and named:
        session_id, parent_id = relay.sessions.root_of(named, parent_id), ""
    session = await relay.sessions.open(session_id or await session_of_unnamed(relay, call), life)
    client.session_id = session.id
    # `_skimmed` stores `seen` only in a live session, and this one may have become live just now.
    session.seen = session.seen or seen
    if session.full:  # refused before there is an exchange, whose record would take yet more room
        message = f"The session has reached its {relay.settings.max_session_bytes} bytes (max_session_bytes)."
        raise Refusal(400, "session_full", message)
    if not key:
        relay.sessions.adopt(session, parent_id)
    await Exchange(relay, client, session, call).run()


async def _skimmed(
    relay: Relay, client: Downstream, body: bytes, route: str, session_id: str
) -> tuple[bytes, BodyRead, Images, Seen | None]:
    session, encoding = relay.sessions.live(session_id), client.header(b"content-encoding")
    takes_images, images = MODEL_ROUTES[route][1] == "chat", NO_IMAGES
    seen = session.seen if session else None
    unseen = body if encoding else _unseen(body, seen)
    call, kept = ReadBody(route, encoding, body), relay.sessions.translations.of(session_id)
    short = kept.abridged(call) if kept else None
    if takes_images and not encoding and _may_hold_images(short.body if short else unseen):
        body, images = await lift(body, session)
        if images:
            client.hold(len(body))
            unseen, call = _unseen(body, seen), ReadBody(route, encoding, body)
            short = kept.abridged(call) if kept else None
    limits = limits_of(relay.settings)
    try:
        rest = await _translate_the_rest(relay, kept, short) if kept and short else None
        read, seen = (rest, seen) if rest else await _read_if_light(relay, call, unseen, seen, limits)
    except Heavy:
        read, seen = await in_helper(session_id, read_heavy_body, call, limits)
    if session:
        session.seen = seen
    if route != COUNT_TOKENS:
        relay.sessions.translations.keep(session_id, call, read)
    client.hold(len(read.new_body))
    body = read.new_body or body
    if takes_images and encoding and _may_hold_images(body):  # the helper has unpacked it
        body, images = await lift(body, session)
        client.hold(len(body) if images else 0)
    return body, read, images, seen


def _unseen(body: bytes, seen: Seen | None) -> bytes:
    """Messages that were skimmed before hold no suffixed call id and no image to lift, so they are left out."""
    if seen and len(body) <= LIGHT_BYTES:
        return seen.abridge(body) or body
    return body


def _may_hold_images(text: bytes) -> bool:
    return len(text) > LIGHT_BYTES or HINT in text  # a large body is searched in steps


async def _translate_the_rest(relay: Relay, kept: Kept, short: ReadBody) -> BodyRead | None:
    """None if the whole body must be read. That is so for a faulty one, whose refusal names an item by its place."""
    if is_heavy(short.body):
        return None
    try:
        return kept.completed(await relay.recorder.ask(short))
    except Refusal as refusal:
        if refusal.status != 400:
            raise
        return None


async def _read_if_light(
    relay: Relay, call: ReadBody, unseen: bytes, seen: Seen | None, limits: Limits
) -> tuple[BodyRead, Seen | None]:
    """Also says what the session's next request can step over."""
    dialect, upstream = MODEL_ROUTES[call.route]
    body = call.body
    if call.encoding or len(body) > LIGHT_BYTES:
        raise Heavy
    if not (dialect.to_chat or has_suffixes(unseen)):
        try:
            if upstream != "chat":
                return BodyRead(skim(body, upstream, limits)), seen
            head, seen = skim_chat(body, seen, limits)
            return BodyRead(head), seen
        except (ValueError, RecursionError):
            pass
    if is_heavy(body):
        raise Heavy
    return await relay.recorder.ask(call), seen


async def _count_tokens(
    relay: Relay, client: Downstream, body: bytes, images: Images, model: str | None
) -> None:
    if images:  # a count belongs to no session, so nothing would hold its images in the store
        pieces = with_images(images, [body])
        client.hold(sum(map(len, pieces)))
        body = await joined(pieces)
    healthy = [worker for worker in relay.fleet.workers.values() if worker.healthy]
    if not healthy:
        raise Refusal(503, "no_healthy_worker", "No healthy worker can count the tokens.")
    worker = min(
        healthy, key=lambda worker: (not worker.serves(model), worker.state.drained, len(worker.slots))
    )
    count = await relay.recorder.ask(CountTokens(worker.ref, worker.base_model(model), body))
    await client.reply(200, JSON, b'{"input_tokens":%d}' % count)
