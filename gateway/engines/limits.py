"""Limits on the work that a request can cause. Its size says little of that: 3 MB hold a million empty messages."""

from typing import NamedTuple

import msgspec
import numpy as np

from gateway.engines.registry import KNOWN_KEYS
from gateway.engines.request import RequestHead
from gateway.http.refusal import Refusal

# An event loop reads a body only if it is within both of these.
LIGHT_BYTES = 2 << 20
LIGHT_VALUES = 1 << 16

# No light body can be over these three, so only heavy ones are searched.
MAX_VALUES = 4_000_000
MAX_MESSAGE_VALUES = 250_000
MAX_PARTS = LIGHT_VALUES

MAX_KEYS = 16_384
MAX_PARAMETER_BYTES = 2 << 20
MAX_PARAMETER_BYTES_OF_ALL_CHOICES = 64 << 20  # each choice is stored with its own copy
MAX_HEAD_BYTES = 256 << 10

_SLICE_BYTES = 1 << 20
_STORED_KEYS = ["model", *(name for name, key in KNOWN_KEYS.items() if key.stored)]
_NULL = msgspec.Raw(b"null")

_read_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Heavy(Exception):
    """Reading this body would hold an event loop, so a helper process must do it."""


class Limits(NamedTuple):
    """The settings of the same names."""

    max_body_bytes: int
    max_messages: int
    max_tools: int
    max_choices: int

    def check(self, setting: str, count: int) -> None:
        _check(count, getattr(self, setting), setting.removeprefix("max_"), f" ({setting})")


def is_heavy(body: bytes, *, may_hold_ids: bool = False) -> bool:
    """Errs towards heavy, since it also counts the commas and brackets inside strings.

    With `may_hold_ids` it counts no commas: a prompt's token ids are many, and are never parsed.
    """
    if len(body) <= LIGHT_VALUES or len(body) > LIGHT_BYTES:
        return len(body) > LIGHT_BYTES
    return _count_marks(body, commas=not may_hold_ids) > LIGHT_VALUES


def _count_marks(text: bytes, *, commas: bool = True) -> int:
    """Of opening brackets and commas, wherever they stand. NumPy is several times as fast as `bytes.count`."""
    count = 0
    for start in range(0, len(text), _SLICE_BYTES):
        codes = np.frombuffer(text, np.uint8)[start : start + _SLICE_BYTES]
        count += int(np.count_nonzero(codes | 0x20 == ord("{")))  # "[" differs from "{" in that one bit
        count += int(np.count_nonzero(codes == ord(","))) if commas else 0
    return count


def check_values(text: bytes, limit: int = MAX_VALUES, what: str = "JSON values") -> None:
    """Comes before any parser, and builds no object for a value. Each follows a comma or an opening bracket."""
    if len(text) <= limit or _count_marks(text) <= limit:
        return
    # After this, every quote opens or closes a string.
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = in_string = 0
    for start in range(0, len(text), _SLICE_BYTES):
        pieces = text[start : start + _SLICE_BYTES].split(b'"')
        outside = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        count += sum(map(outside.count, (b",", b"[", b"{"))) - sum(map(outside.count, (b"[]", b"{}")))
        _check(count, limit, what)


def check_all(body: bytes, head: RequestHead, limits: Limits) -> None:
    """Every limit, for a body of strict JSON that has passed `check_values`."""
    fields = _read_fields(body)
    _check(len(fields), MAX_KEYS, "top-level keys")
    messages = items_of(fields.get("messages", _NULL))
    limits.check("max_messages", len(messages))
    limits.check("max_tools", len(items_of(fields.get("tools", _NULL))))
    limits.check("max_choices", head.n * head.prompts)
    for message in messages:
        if len(message) > MAX_PARTS and _count_marks(bytes(message)) > MAX_PARTS:
            check_values(bytes(message), MAX_MESSAGE_VALUES, "JSON values in one message")
            if memoryview(message)[0] == ord("{"):
                parts = items_of(_read_fields(message).get("content", _NULL))
                _check(len(parts), MAX_PARTS, "parts in one message")
    sizes = {name: len(fields[name]) for name in _STORED_KEYS if name in fields}
    limit = min(MAX_PARAMETER_BYTES, MAX_PARAMETER_BYTES_OF_ALL_CHOICES // (head.n * head.prompts))
    largest = max(sizes, key=sizes.__getitem__, default=None)
    _check(sum(sizes.values()), limit, "bytes of sampling parameters", f"; the largest is `{largest}`")
    _check(
        len(msgspec.json.encode(head)), MAX_HEAD_BYTES, "bytes in options such as `model` and `tool_choice`"
    )


def items_of(value: msgspec.Raw) -> list[msgspec.Raw]:
    """None of a value that is no array, which is the engine's to refuse."""
    return _read_list(value) if memoryview(value)[0] == ord("[") else []


def _check(count: int, limit: int, what: str, hint: str = "") -> None:
    if count > limit:
        raise Refusal(400, "request_too_complex", f"The request has more than {limit} {what}{hint}.")
