"""Work on request bodies that would hold the relay's loop: unpacking, mending and translating them.

The recorder does it for a light body, and one of the relay's helper processes for any other.
"""

from typing import Any

import msgspec

from gateway.dialects.call_ids import with_worker_ids
from gateway.dialects.routes import MODEL_ROUTES
from gateway.engines.limits import LIGHT_BYTES, Limits, check_values
from gateway.engines.repeats import Seen
from gateway.engines.skimming import skim_any, skim_chat
from gateway.http.body import as_strict_json, as_utf8, decompress
from gateway.http.refusal import Refusal
from gateway.ipc.calls import BodyRead, ReadBody
from gateway.runtime.settings import Settings

_NOT_STRICT = (ValueError, RecursionError)


def limits_of(settings: Settings) -> Limits:
    return Limits(settings.max_body_bytes, settings.max_messages, settings.max_tools, settings.max_choices)


def read_body(call: ReadBody, limits: Limits) -> BodyRead:
    dialect, route = MODEL_ROUTES[call.route]
    body = as_utf8(decompress(call.body, call.encoding, limits.max_body_bytes))
    check_values(body)
    if dialect.to_chat is None:
        body = with_worker_ids(body)
        try:
            head = skim_any(body, route, limits)
        except _NOT_STRICT:
            head = skim_any(as_strict_json(body), route, limits)
        return BodyRead(head, b"" if body is call.body else body)
    translation = dialect.to_chat(_parsed(body, limits))
    chat = translation.chat
    if chat.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    body = msgspec.json.encode(chat)
    head = skim_any(body, route, limits)
    return BodyRead(head, body, translation.notes, translation.context, translation.prefill)


def read_heavy_body(call: ReadBody, limits: Limits) -> tuple[BodyRead, Seen | None]:
    """Also says what the relay can step over in the session's next request, which may make that one light."""
    read = read_body(call, limits)
    if read.new_body or read.head.route != "chat" or len(call.body) > LIGHT_BYTES:
        return read, None
    try:
        return read, skim_chat(call.body, None)[1]
    except _NOT_STRICT:
        return read, None


def _parsed(body: bytes, limits: Limits) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except _NOT_STRICT:
        document = msgspec.json.decode(as_strict_json(body))
    if not isinstance(document, dict):
        raise Refusal(400, "bad_json", "The body must be a JSON object.")
    # Translating may join or leave out some of these, and takes time for each.
    for key, setting in (("messages", "max_messages"), ("input", "max_messages"), ("tools", "max_tools")):
        if isinstance(items := document.get(key), list):
            limits.check(setting, len(items))
    return document
