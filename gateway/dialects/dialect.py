"""What a dialect provides, and what all share. All of it takes bytes and gives bytes, with no I/O."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from gateway.dialects.chat import ChatReader
from gateway.dialects.stretch import NextStretch, Stretch
from gateway.http.refusal import Refusal

T = TypeVar("T")

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

# The codes of the errors that tell a harness that its rollout is over.
ENDING_CODES = ("budget_exhausted", "session_cancelled", "replay_diverged")


class Translation(msgspec.Struct):
    chat: dict[str, Any]  # the chat completions request
    notes: list[str] = []  # each edit, as "kind: detail"
    context: dict[str, Any] = {}  # the little that the reply must know of the request, as plain JSON
    prefill: bool = False  # the model is to go on with the last message, which is the assistant's
    next_stretch: NextStretch | None = None


class ToChat(Protocol):
    def __call__(self, body: dict[str, Any], left_out: Stretch | None = None) -> Translation:
        """Runs in the recorder, and raises Refusal. The result lacks the messages of the stretch `left_out`."""


class Translator(Protocol):
    """Writes one reply in its dialect. It runs on the relay's loop, and sees only the attempt that the harness gets."""

    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        """Takes one or more whole events of a chat stream."""

    def keepalive(self) -> bytes:
        """May come at any time, also before the first event."""

    def error_event(self, status: int, chat_error: bytes) -> bytes:
        """Ends a stream that has begun."""

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes: ...


class Dialect(NamedTuple):
    name: str
    to_chat: ToChat | None
    translator: Callable[[dict[str, Any]], Translator]  # from the translation's context
    error: Callable[[int, bytes], bytes]  # from a status and an error body of the engine's or Pane's
    items_key: str = "messages"  # where a request holds its conversation


def read_as(value: Any, kind: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(400, "bad_request", f"{field}: {error}") from None


def is_json_object(text: str) -> bool:
    try:
        _decode_object(text)
    except (ValueError, RecursionError):
        return False
    return True


def frame(kind: str, /, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))
