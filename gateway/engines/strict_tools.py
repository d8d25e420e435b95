"""Whether a request has a strict tool. Tools are large and repeat on every turn, so each list is parsed once."""

from typing import Any

import msgspec
from xxhash import xxh3_128_intdigest as digest_of

from gateway.engines.values import as_bool

_MAX_REMEMBERED = 16_384


class _Function(msgspec.Struct):
    strict: Any = None


class _Tool(msgspec.Struct):
    function: _Function | None = None


_read_tools = msgspec.json.Decoder(list[_Tool]).decode
_remembered: dict[int, bool] = {}


def has_strict_tool(tools: msgspec.Raw) -> bool:
    digest = digest_of(tools)
    if digest not in _remembered:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        try:
            listed = _read_tools(tools)
        except msgspec.ValidationError:  # the engine refuses such tools
            listed = []
        _remembered[digest] = any(tool.function and as_bool(tool.function.strict) for tool in listed)
    return _remembered[digest]
