"""Work on request bodies that would hold the relay's loop: unpacking, mending and translating them.

The recorder does it for a light body, and one of the relay's helper processes for any other.
"""

from typing import Any

import msgspec
import numpy as np

from gateway.dialects.call_ids import with_worker_ids
from gateway.dialects.dialect import ToChat
from gateway.dialects.routes import MODEL_ROUTES
from gateway.dialects.stretch import Stretch
from gateway.engines.limits import LIGHT_BYTES, Limits, check_values, items_of
from gateway.engines.repeats import WORTHWHILE_BYTES, Seen
from gateway.engines.skimming import skim_any, skim_chat
from gateway.http.body import as_strict_json, as_utf8, decompress
from gateway.http.refusal import Refusal
from gateway.ipc.calls import BodyRead, ReadBody, StretchBytes
from gateway.runtime.settings import Settings

_NOT_STRICT = (ValueError, RecursionError)
_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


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
    return _translated(call, body, dialect.to_chat, limits)


def read_heavy_body(call: ReadBody, limits: Limits) -> tuple[BodyRead, Seen | None]:
    """Also says what the relay can step over in the session's next request, which may make that one light."""
    read = read_body(call, limits)
    if read.new_body or read.head.route != "chat" or len(call.body) > LIGHT_BYTES:
        return read, None
    try:
        return read, skim_chat(call.body, None)[1]
    except _NOT_STRICT:
        return read, None


def _translated(call: ReadBody, body: bytes, to_chat: ToChat, limits: Limits) -> BodyRead:
    dialect, route = MODEL_ROUTES[call.route]
    left_out = msgspec.json.decode(call.left_out, type=Stretch) if call.left_out else None
    document, is_strict = _parsed(body, limits)
    is_worthwhile = left_out or WORTHWHILE_BYTES <= len(body) <= LIGHT_BYTES
    items = _items(body, dialect.items_key) if is_worthwhile and is_strict and body is call.body else []
    if left_out:
        # A key that is given twice would put another list in the place of the one that the stretch is from.
        if len(items) <= left_out.first_item or _offset(items[left_out.first_item], body) != call.gap_at:
            raise Refusal(400, "bad_request", "The body does not go on from the turns that were left out.")
        limits.check("max_messages", len(items) + left_out.items)
    translation = to_chat(document, left_out)
    chat = translation.chat
    if chat.get("stream"):
        chat["stream_options"] = {"include_usage": True}
    new_body = msgspec.json.encode(chat)
    head = skim_any(new_body, route, limits)
    read = BodyRead(head, new_body, translation.notes, translation.context, translation.prefill)
    messages = _items(new_body, "messages") if items else []
    if left_out:
        limits.check("max_messages", len(messages) + left_out.messages)
        first_turn = next(at for at, message in enumerate(chat["messages"]) if message["role"] == "assistant")
        read.gap_at = _offset(messages[first_turn], new_body)
    if messages and translation.next_stretch:
        stretch, new_items, new_messages = translation.next_stretch
        end = _offset(items[new_items.stop], body)
        read.next_stretch = msgspec.json.encode(stretch)
        read.next_stretch_bytes = StretchBytes(
            start=_offset(items[new_items.start], body),
            end=end,
            proof_end=end + len(items[new_items.stop]),
            chat_start=_offset(messages[new_messages.start], new_body),
            chat_end=_offset(messages[new_messages.stop], new_body),
        )
    return read


def _items(body: bytes, key: str) -> list[msgspec.Raw]:
    value = _read_fields(body).get(key)
    return [] if value is None else items_of(value)


def _offset(item: msgspec.Raw, body: bytes) -> int:
    """A Raw is a view of the body. Searching for its bytes could find an earlier item that is just like it."""
    inner, outer = (np.frombuffer(memoryview(each), np.uint8).ctypes.data for each in (item, body))
    if not outer <= inner <= outer + len(body) - len(item):
        raise RuntimeError("msgspec has copied a raw value")
    return int(inner - outer)


def _parsed(body: bytes, limits: Limits) -> tuple[dict[str, Any], bool]:
    """Also says whether the body is strict JSON. Any other is mended first."""
    try:
        document, is_strict = msgspec.json.decode(body), True
    except _NOT_STRICT:
        document, is_strict = msgspec.json.decode(as_strict_json(body)), False
    if not isinstance(document, dict):
        raise Refusal(400, "bad_json", "The body must be a JSON object.")
    # Translating may join or leave out some of these, and takes time for each.
    for key, setting in (("messages", "max_messages"), ("input", "max_messages"), ("tools", "max_tools")):
        if isinstance(items := document.get(key), list):
            limits.check(setting, len(items))
    return document, is_strict
