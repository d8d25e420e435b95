"""Asking vLLM for token ids and logprobs without parsing the conversation.

Of duplicate keys vLLM takes the last, so keys added before the closing brace override the client's,
and every other byte reaches the worker as it was sent.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from gateway.engines.repeats import PLACEHOLDER, WORTHWHILE_BYTES, Seen, position_of, seen_in
from gateway.http.refusal import Refusal

Route = Literal["chat", "completions"]
Buffer = bytes | memoryview
PATHS: dict[Route, str] = {"chat": "/chat/completions", "completions": "/completions"}

# These shape the conversation or the reply's framing, which are the harness's to decide.
UNPINNABLE = frozenset(
    {"messages", "prompt", "tools", "stream", "stream_options", "include_reasoning", "kv_transfer_params"}
)

_NULL = msgspec.Raw(b"null")


class Asked(msgspec.Struct, omit_defaults=True):
    """What the client asked for, as far as it bears on capture."""

    stream: bool = False
    ids: bool = False
    logprobs: bool = False
    usage: bool = False
    versions: bool = False
    hides_reasoning: bool = False
    n: int = 1
    prompts: int = 1
    model: str | None = None
    empty: bool = False
    has_replies: bool = False  # whether the request may continue an earlier turn
    cache_salt: str | None = None
    capture: dict[str, Any] = {}  # the keys that switch capture on for this request


class _Keys(msgspec.Struct):
    """Naming only these makes the parser step over the rest without building objects."""

    stream: Any = None
    stream_options: Any = None
    return_token_ids: Any = None
    return_weight_versions: Any = None
    logprobs: Any = None
    top_logprobs: Any = 0
    include_reasoning: Any = True
    n: Any = 1
    model: Any = None
    cache_salt: Any = None
    tool_choice: Any = None
    response_format: dict[str, msgspec.Raw] | str | list[Any] | float | bool | None = None
    structured_outputs: msgspec.Raw = _NULL
    messages: msgspec.Raw = _NULL
    prompt: msgspec.Raw = _NULL
    echo: Any = None


_read_keys = msgspec.json.Decoder(_Keys).decode
_read_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


def skim(body: bytes, route: Route) -> Asked:
    """Raises ValueError if the body is not strict JSON, which vLLM may still take."""
    if not body[:64].lstrip().startswith(b"{"):
        msgspec.json.decode(body, type=msgspec.Raw)
        if not body.lstrip().startswith(b"{"):
            raise Refusal(400, "bad_json", "The body must be a JSON object.")
    return _asked(_read_keys(body), body, route)


def skim_chat(body: bytes, seen: Seen | None) -> tuple[Asked, Seen | None]:
    """As `skim`, stepping over what the session's last request held. Also says what the next can step over."""
    if len(body) < WORTHWHILE_BYTES or not body.startswith(b"{"):
        return skim(body, "chat"), seen
    if seen and (short := seen.abridge(body)):
        keys = _read_keys(short)
        inside = bytes(keys.messages)[1:-1].strip()
        if inside.startswith(PLACEHOLDER):
            return _asked(keys, body, "chat"), seen_in(
                body, seen.start, seen.end + len(inside) - len(PLACEHOLDER)
            )
    keys = _read_keys(body)
    seen, start = None, position_of(keys.messages, body)
    if start is not None and body[start] == ord("[") and len(keys.messages) > WORTHWHILE_BYTES:
        closing = start + len(keys.messages) - 1
        seen = seen_in(body, start + 1, closing - 64 + len(body[closing - 64 : closing].rstrip()))
    return _asked(keys, body, "chat"), seen


def _asked(keys: _Keys, body: bytes, route: Route) -> Asked:
    asked = Asked(
        stream=_is_true(keys.stream),
        ids=_is_true(keys.return_token_ids),
        versions=_is_true(keys.return_weight_versions),
        n=count_of(keys.n),
        model=keys.model if isinstance(keys.model, str) else None,
        empty=b'"' not in body,
        cache_salt=keys.cache_salt if isinstance(keys.cache_salt, str) else None,
        capture={"return_token_ids": True, "return_weight_versions": True},
    )
    if route == "chat":
        _capture_chat(keys, asked)
        asked.has_replies = b'"assistant"' in body or b"\\u006" in body or b"\\u007" in body  # or escaped
    else:
        _capture_completions(keys, asked)
    options = keys.stream_options or {}
    if asked.stream and isinstance(options, dict):
        asked.usage = _is_true(options.get("include_usage"))
        if not asked.usage:
            asked.capture["stream_options"] = options | {
                "include_usage": True,
                "continuous_usage_stats": False,
            }
    return asked


def _capture_chat(keys: _Keys, asked: Asked) -> None:
    # A null top_logprobs switches logprobs off, even beside "logprobs": true.
    asked.logprobs = _is_true(keys.logprobs) and keys.top_logprobs is not None
    asked.capture["logprobs"] = True
    if keys.top_logprobs is None:
        asked.capture["top_logprobs"] = 0
    # This key also strips ids and logprobs. Under a grammar it moves where the grammar starts,
    # so there it must stand, and the turn is recorded as untrainable.
    if keys.include_reasoning is not None and not _is_true(keys.include_reasoning) and not _has_grammar(keys):
        asked.hides_reasoning = True
        asked.capture["include_reasoning"] = True


def _capture_completions(keys: _Keys, asked: Asked) -> None:
    asked.logprobs = keys.logprobs is not None
    if not asked.logprobs:
        asked.capture["logprobs"] = 0
    if _is_true(keys.echo):
        # Asked for ids, vLLM leaves the echoed text out, and asked for logprobs it scores the whole prompt.
        # So the reply stays as the client wanted it, and trainable only if the client asked for both.
        asked.capture, asked.ids, asked.logprobs = {"echo": True}, True, True
    opening = bytes(memoryview(keys.prompt)[:64]).translate(None, b" \t\r\n")
    if opening.startswith((b'["', b"[[")):
        asked.prompts = len(_read_list(keys.prompt))


def _has_grammar(keys: _Keys) -> bool:
    wanted = keys.response_format
    formatted = isinstance(wanted, dict) and bytes(wanted.get("type", b"")) != b'"text"'
    forced_call = keys.tool_choice not in (None, "auto", "none")
    return formatted or forced_call or keys.structured_outputs != _NULL


def _is_true(value: Any) -> bool:
    """Truth as pydantic, and so vLLM, reads it."""
    if isinstance(value, str):
        return value.lower() in ("1", "on", "t", "true", "y", "yes")
    return bool(value == 1)


def count_of(n: Any) -> int:
    try:
        return max(1, int(n))
    except (TypeError, ValueError, OverflowError):
        return 1


def pinned_keys(sampling_params: Mapping[str, Any], route: Route) -> dict[str, Any]:
    """A session's sampling parameters, spelled so that they beat the harness's."""
    keys = {name: value for name, value in sampling_params.items() if name != "logprobs"}
    limit = keys.pop("max_completion_tokens", keys.get("max_tokens"))
    if limit is not None:
        keys["max_tokens"] = limit
        if route == "chat":
            keys["max_completion_tokens"] = limit
    return keys


def splice(body: bytes, asked: Asked, overrides: Mapping[str, Any], more: bytes = b"") -> list[Buffer]:
    """The body in pieces, with the capture keys, `overrides` and `more` (encoded keys) at its end."""
    added = msgspec.json.encode({**overrides, **asked.capture})[1:]
    opening = memoryview(body)[: body.rindex(b"}")]
    if more:
        return [opening, b",", more, b"," + added]
    return [opening, added if asked.empty else b"," + added]
