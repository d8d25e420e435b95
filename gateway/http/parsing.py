"""Reading the body or the query of a trainer's request into a typed struct."""

from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from gateway.http.body import as_utf8
from gateway.http.refusal import Refusal

T = TypeVar("T")

MAX_CONTROL_BODY_BYTES = 1 << 20  # these bodies are parsed on the relay's loop
MAX_NESTING = 100  # parsers recurse, so a deeper body might be stored and then fail to load


async def body_of(request: Request, shape: type[T]) -> T:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CONTROL_BODY_BYTES:
            message = f"The body is over this route's limit of {MAX_CONTROL_BODY_BYTES} bytes."
            raise Refusal(413, "body_too_large", message)
    try:
        document = as_utf8(bytes(body)).removeprefix(b"\xef\xbb\xbf").strip() or b"{}"
        value = msgspec.json.decode(document, type=shape)
        if document.count(b"{") + document.count(b"[") > MAX_NESTING:
            _check_nesting(value, MAX_NESTING)
        return value
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "bad_request", f"Bad request body: {error}") from error


def _check_nesting(value: Any, levels_left: int) -> None:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels_left - 1)


def query_of(request: Request, shape: type[T]) -> T:
    """`a.b=c` gives the key b of the field a. Any other name with an empty value counts as left out."""
    fields: dict[str, Any] = {}
    nested: dict[str, dict[str, str]] = {}
    for name, value in request.query_params.items():
        field, dot, key = name.partition(".")
        if dot and field in getattr(shape, "__struct_fields__", ()):
            nested.setdefault(field, {})[key] = value
        elif value:
            fields[name] = value
    try:
        return msgspec.convert(nested | fields, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, "bad_request", f"Bad query: {error}") from error
