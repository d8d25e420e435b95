"""Reading a whole request for the record. This runs in the recorder."""

from typing import Any

import msgspec

from gateway.engines.registry import ENGINES
from gateway.engines.request import Request
from gateway.http.body import as_strict_json

# A session may move between engines, so a request is read alike whichever one it went to.
_ALL = [engine.keys for engine in ENGINES.values()]
_SAMPLING = dict.fromkeys(name for keys in _ALL for name in keys.sampling)
_TEMPLATE_ARGUMENTS = dict.fromkeys(name for keys in _ALL for name in keys.template_arguments)
_OTHER = dict.fromkeys(name for keys in _ALL for name in keys.other)
_NULL = msgspec.Raw(b"null")

_Body = msgspec.defstruct(
    "_Body",
    [
        ("messages", list[msgspec.Raw] | None, None),
        ("tools", msgspec.Raw, _NULL),
        ("prompt", msgspec.Raw, _NULL),
        *((name, Any, None) for name in ("model", *_SAMPLING, *_TEMPLATE_ARGUMENTS, *_OTHER)),
    ],
)
_read_body = msgspec.json.Decoder(_Body).decode


def read_request(body: bytes, overrides: dict[str, Any]) -> Request:
    """Raises ValueError if the body needs `mend` first."""
    fields = msgspec.structs.asdict(_read_body(body)) | overrides
    messages, tools, prompt = fields.pop("messages"), fields.pop("tools"), fields.pop("prompt")
    options = {name: value for name, value in fields.items() if value is not None}
    sampling = {name: value for name, value in options.items() if name in _SAMPLING}
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    arguments = {name: options[name] for name in _TEMPLATE_ARGUMENTS if options.get(name)}
    return Request(messages or [], None if tools == _NULL else tools, prompt, options, sampling, arguments)


def mend(body: bytes) -> bytes:
    """Makes readable whatever JSON object a client has sent."""
    fields = msgspec.json.decode(as_strict_json(body), type=dict[str, msgspec.Raw])
    messages = bytes(fields.get("messages", b"[]"))
    if not messages.startswith(b"["):
        fields["messages"] = msgspec.Raw(b"[%s]" % messages)
    return msgspec.json.encode(fields)
