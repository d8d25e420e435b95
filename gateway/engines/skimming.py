"""Reading a request's few routing keys on the relay's loop, without parsing its conversation."""

from typing import Any

import msgspec

from gateway.engines.registry import ENGINES
from gateway.engines.repeats import PLACEHOLDER, WORTHWHILE_BYTES, Seen, position_of, seen_in
from gateway.engines.request import RequestHead, count_of, is_true
from gateway.engines.values import as_int
from gateway.http.refusal import Refusal
from storage.vocabulary import Route

_NULL = msgspec.Raw(b"null")

# A request is skimmed before its worker is chosen, so the keys of every engine are read.
_ENGINE_KEYS = {
    name: key.skim_as for engine in ENGINES.values() for name, key in engine.keys.items() if key.skim_as
}

# The parser steps over every key that is not named here, and builds no objects for it.
_Keys = msgspec.defstruct(
    "_Keys",
    [
        *((name, msgspec.Raw, _NULL) for name in ("messages", "prompt")),
        *((name, Any, None) for name in ("stream", "n", "model", "max_tokens", "max_completion_tokens")),
        *((name, kind, msgspec.UNSET) for name, kind in _ENGINE_KEYS.items()),
    ],
)
_read_keys: Any = msgspec.json.Decoder(_Keys).decode
_read_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def skim(body: bytes, route: Route) -> RequestHead:
    """Raises ValueError if the body is not strict JSON, which an engine may still take."""
    if not body[:64].lstrip().startswith(b"{"):
        msgspec.json.decode(body, type=msgspec.Raw)
        if not body.lstrip().startswith(b"{"):
            raise Refusal(400, "bad_json", "The body must be a JSON object.")
    return _head_of(_read_keys(body), body, route)


def skim_chat(body: bytes, seen: Seen | None) -> tuple[RequestHead, Seen | None]:
    """As `skim`, stepping over what the session's last request held. Also says what the next can step over."""
    if len(body) < WORTHWHILE_BYTES or not body.startswith(b"{"):
        return skim(body, "chat"), seen
    if seen and (short := seen.abridge(body)):
        keys = _read_keys(short)
        inside = bytes(keys.messages)[1:-1].strip()
        if inside.startswith(PLACEHOLDER):
            end = seen.end + len(inside) - len(PLACEHOLDER)
            return _head_of(keys, body, "chat"), seen_in(body, seen.start, end)
    keys = _read_keys(body)
    seen, start = None, position_of(keys.messages, body)
    if start is not None and body[start] == ord("[") and len(keys.messages) > WORTHWHILE_BYTES:
        closing = start + len(keys.messages) - 1
        seen = seen_in(body, start + 1, closing - 64 + len(body[closing - 64 : closing].rstrip()))
    return _head_of(keys, body, "chat"), seen


def _head_of(keys: Any, body: bytes, route: Route) -> RequestHead:
    limit = keys.max_tokens if keys.max_completion_tokens is None else keys.max_completion_tokens
    head = RequestHead(
        route,
        stream=is_true(keys.stream),
        n=count_of(keys.n),
        model=keys.model if isinstance(keys.model, str) else None,
        max_tokens=as_int(limit),
        empty=b'"' not in body,
        keys={name: value for name in _ENGINE_KEYS if (value := getattr(keys, name)) is not msgspec.UNSET},
    )
    if route == "chat":
        # The word may also be written with JSON's escapes.
        head.has_replies = b'"assistant"' in body or b"\\u006" in body or b"\\u007" in body
    elif bytes(memoryview(keys.prompt)[:64]).translate(None, b" \t\r\n").startswith((b'["', b"[[")):
        head.prompts = len(_read_list(keys.prompt))
    return head
