"""Reading a request's few routing keys on the relay's loop, without parsing its conversation."""

from typing import Any

import msgspec

from gateway.engines.limits import Heavy, Limits, check_all, is_heavy, items_of
from gateway.engines.registry import ENGINES
from gateway.engines.repeats import PLACEHOLDER, WORTHWHILE_BYTES, Seen, position_of, seen_in
from gateway.engines.request import RequestHead, count_of, is_true
from gateway.engines.values import as_int
from gateway.http.refusal import Refusal
from storage.vocabulary import Route

_NULL = msgspec.Raw(b"null")
# With no more than this beside its messages, tools and prompt, a request is within the limits on keys and parameters.
_LIGHT_OPTION_BYTES = 32 << 10

# A request is skimmed before its worker is chosen, so the keys of every engine are read.
_ENGINE_KEYS = {
    name: key.skim_as for engine in ENGINES.values() for name, key in engine.keys.items() if key.skim_as
}

# The parser steps over every key that is not named here, and builds no objects for it.
_Keys = msgspec.defstruct(
    "_Keys",
    [
        *((name, msgspec.Raw, _NULL) for name in ("messages", "tools", "prompt")),
        *((name, Any, None) for name in ("stream", "n", "model", "max_tokens", "max_completion_tokens")),
        *((name, kind, msgspec.UNSET) for name, kind in _ENGINE_KEYS.items()),
    ],
)
_read_keys: Any = msgspec.json.Decoder(_Keys).decode


def skim(body: bytes, route: Route, limits: Limits | None = None) -> RequestHead:
    """Raises ValueError if the body is not strict JSON, which an engine may still take.

    With `limits`, it refuses a request that is over them, and raises Heavy if finding that out would take long.
    """
    if limits and is_heavy(body, may_hold_ids=route == "completions"):
        raise Heavy
    if not body[:64].lstrip().startswith(b"{"):
        msgspec.json.decode(body, type=msgspec.Raw)
        if not body.lstrip().startswith(b"{"):
            raise Refusal(400, "bad_json", "The body must be a JSON object.")
    keys = _read_keys(body)
    if limits and route == "completions":
        several_prompts = keys.prompt if _has_several_prompts(keys) else b""
        if is_heavy(b"".join((keys.messages, keys.tools, several_prompts))):
            raise Heavy
    head = _head_of(keys, body, route)
    if limits:
        _check_length(keys.messages, limits, "max_messages")
        _check_the_rest(keys, len(body), head, limits)
    return head


def skim_any(body: bytes, route: Route, limits: Limits) -> RequestHead:
    """As `skim`, however long it takes."""
    try:
        return skim(body, route, limits)
    except Heavy:
        head = skim(body, route)
        check_all(body, head, limits)
        return head


def skim_chat(
    body: bytes, seen: Seen | None, limits: Limits | None = None
) -> tuple[RequestHead, Seen | None]:
    """As `skim`, stepping over what the session's last request held. Also says what the next can step over."""
    if len(body) < WORTHWHILE_BYTES or not body.startswith(b"{"):
        return skim(body, "chat", limits), seen
    short = seen.abridge(body) if seen else None
    if limits and is_heavy(short or body):
        raise Heavy
    keys = _read_keys(short or body)
    messages = len(items_of(keys.messages))
    if seen and short:
        inside = bytes(keys.messages)[1:-1].strip()
        if not inside.startswith(PLACEHOLDER):
            return skim_chat(body, None, limits)
        messages += seen.messages - 1
        seen = seen_in(body, seen.start, seen.end + len(inside) - len(PLACEHOLDER), messages)
    else:
        seen, start = None, position_of(keys.messages, body)
        if start is not None and messages and len(keys.messages) > WORTHWHILE_BYTES:
            closing = start + len(keys.messages) - 1
            seen = seen_in(
                body, start + 1, closing - 64 + len(body[closing - 64 : closing].rstrip()), messages
            )
    head = _head_of(keys, body, "chat")
    if limits:
        limits.check("max_messages", messages)
        _check_the_rest(keys, len(short or body), head, limits)
    return head, seen


def _check_the_rest(keys: Any, size: int, head: RequestHead, limits: Limits) -> None:
    _check_length(keys.tools, limits, "max_tools")
    limits.check("max_choices", head.n * head.prompts)
    if size - len(keys.messages) - len(keys.tools) - len(keys.prompt) > _LIGHT_OPTION_BYTES:
        raise Heavy


def _check_length(array: msgspec.Raw, limits: Limits, setting: str) -> None:
    if len(array) > 2 * getattr(limits, setting):  # an item and its comma take two bytes at least
        limits.check(setting, len(items_of(array)))


def _has_several_prompts(keys: Any) -> bool:
    return bytes(memoryview(keys.prompt)[:64]).translate(None, b" \t\r\n").startswith((b'["', b"[["))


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
        # Search from the end, where the last reply is. The word may also be written with JSON's escapes.
        head.has_replies = body.rfind(b'"assistant"') >= 0 or b"\\u006" in body or b"\\u007" in body
    elif _has_several_prompts(keys):
        head.prompts = len(items_of(keys.prompt))
    return head
