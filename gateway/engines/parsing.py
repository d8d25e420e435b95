"""Reading a whole request for the record. This runs in the recorder."""

from typing import Any

import msgspec

from gateway.engines.registry import KNOWN_KEYS
from gateway.engines.request import Request
from gateway.http.body import as_strict_json

_TEMPLATE_ARGUMENTS = [name for name, key in KNOWN_KEYS.items() if key.for_template]
_LEFT_RAW = ("messages", "tools", "prompt")
_NULL = msgspec.Raw(b"null")

_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_messages = msgspec.json.Decoder(list[msgspec.Raw] | None).decode


def read_request(body: bytes, overrides: dict[str, Any]) -> Request:
    """Raises ValueError if the body needs `mend` first."""
    raw = _read_fields(body)
    fields = {name: value for name, value in (raw | overrides).items() if value not in (None, _NULL)}
    options = {
        name: key.read(value if name in overrides else msgspec.json.decode(value))
        for name, value in fields.items()
        if (key := KNOWN_KEYS.get(name)) and name not in _LEFT_RAW
    }
    sampling = {name: value for name, value in options.items() if KNOWN_KEYS[name].stored}
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    return Request(
        messages=_read_messages(raw.get("messages", _NULL)) or [],
        tools=fields.get("tools"),
        prompt=raw.get("prompt", _NULL),
        options=options,
        sampling=sampling,
        template_arguments={name: options[name] for name in _TEMPLATE_ARGUMENTS if options.get(name)},
        names=list(fields),
    )


def mend(body: bytes) -> bytes:
    """Makes readable whatever JSON object a client has sent."""
    fields = msgspec.json.decode(as_strict_json(body), type=dict[str, msgspec.Raw])
    messages = bytes(fields.get("messages", b"[]"))
    if not messages.startswith(b"["):
        fields["messages"] = msgspec.Raw(b"[%s]" % messages)
    return msgspec.json.encode(fields)
