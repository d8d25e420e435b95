"""Reply types that several modules share, and a way to derive a reply type from a stored one."""

from typing import Any

import msgspec

Json = dict[str, Any]


class Removed(msgspec.Struct):
    removed: str


def field_types(struct: type[msgspec.Struct]) -> Json:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def shape(name: str, /, **fields: Any) -> Any:
    """A struct in which every field is required."""
    return msgspec.defstruct(name, list(fields.items()))
