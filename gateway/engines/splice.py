"""Adding keys to a request without parsing it.

    {"messages":[...],"logprobs":false}                     as the harness sent it
    {"messages":[...],"logprobs":false,"logprobs":true}     as the worker gets it

Of duplicate keys the engines take the last. So keys that are added before the closing brace override the
harness's, and every other byte reaches the worker as it was sent.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.engines.request import RequestHead
from storage.vocabulary import Route

PATHS: dict[Route, str] = {"chat": "/chat/completions", "completions": "/completions"}
NO_STREAM: dict[str, Any] = {"stream": False, "stream_options": None}
NO_LIMIT: dict[str, Any] = {"max_tokens": None, "max_completion_tokens": None}


def pinned_keys(sampling_params: Mapping[str, Any], route: Route) -> dict[str, Any]:
    """A session's sampling parameters, spelled so that they beat the harness's."""
    keys = {name: value for name, value in sampling_params.items() if name != "logprobs"}
    limit = keys.pop("max_completion_tokens", keys.get("max_tokens"))
    if limit is not None:
        keys["max_tokens"] = limit
        if route == "chat":
            keys["max_completion_tokens"] = limit
    return keys


def splice(
    body: bytes, head: RequestHead, keys: Mapping[str, Any], encoded_key: bytes = b""
) -> list[bytes | memoryview]:
    """The body in pieces, with `encoded_key` and then `keys` at its end."""
    added = msgspec.json.encode(keys)[1:]
    opening = memoryview(body)[: body.rindex(b"}")]
    if encoded_key:
        return [opening, b",", encoded_key, b"," + added]
    return [opening, added if head.empty else b"," + added]
