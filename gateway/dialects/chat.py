"""OpenAI's chat replies, events and errors, with only the fields that a dialect passes on.

These types accept a null wherever the recorder does. Otherwise a harness could get an error for a turn that is
trained on.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from gateway.http.refusal import Refusal

# Added to the arguments of a call that was cut off. A parser may have closed them, and the harness must not run it.
CUT_MARK = " [cut off]"

_CONTEXT_LIMIT = re.compile(r"maximum context length is (\d+)")
_PROMPT_LENGTH = re.compile(r"(\d+) input tokens")


class Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class ToolCallPiece(msgspec.Struct):
    """A tool call, or in a stream a piece of the one at `index`."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None


@dataclass(slots=True)
class ToolCall:
    """A tool call, put together from a stream's pieces. The harness and the record both get it from here."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def add(self, piece: ToolCallPiece) -> None:
        self.id = self.id or piece.id or ""
        if function := piece.function:
            if function.name and function.name != self.name:  # some parsers repeat it
                self.name += function.name
            if function.arguments:
                self.arguments.append(function.arguments)


class Delta(msgspec.Struct, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its name in older engines
    tool_calls: list[ToolCallPiece] | None = None

    @property
    def thought(self) -> str | None:
        return self.reasoning or self.reasoning_content


class ChatChoice(msgspec.Struct):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    stop: str | int | None = None  # the string or token that ended it; each engine has its own key for this

    @property
    def said(self) -> Delta:
        return self.message or self.delta or Delta()

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _CompletionDetails(msgspec.Struct):
    reasoning_tokens: int | None = None


class ChatUsage(msgspec.Struct):
    prompt_tokens: int = 0  # with the cached ones
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0

    @property
    def reasoning_tokens(self) -> int:
        return (self.completion_tokens_details and self.completion_tokens_details.reasoning_tokens) or 0


class Failure(msgspec.Struct):
    message: str = ""
    code: int | str | None = None  # the engine's status, or the name of Pane's refusal

    @property
    def status(self) -> int:
        """For an error inside a stream, which has no status line."""
        return self.code if isinstance(self.code, int) else 500

    @property
    def context_limit(self) -> int | None:
        """The model's length, if the prompt overflowed it."""
        found = _CONTEXT_LIMIT.search(self.message)
        return int(found[1]) if found else None

    @property
    def prompt_tokens(self) -> int | None:
        found = _PROMPT_LENGTH.search(self.message)
        return int(found[1]) if found else None


class ChatEvent(msgspec.Struct):
    """A whole reply, or one event."""

    model: str | None = None
    choices: Sequence[ChatChoice] | None = None
    usage: ChatUsage | None = None
    error: Failure | str | None = None

    @property
    def failure(self) -> Failure | None:
        return Failure(self.error) if isinstance(self.error, str) else self.error


class ChatReader(Protocol):
    def read(self, payload: bytes) -> ChatEvent:
        """Reads one event's data or a whole reply, and corrects a misleading finish reason. Raises ValueError."""


UNFINISHED = Failure("The worker did not finish the turn.", 503)

_Pieces = list[ToolCallPiece]
_decode = msgspec.json.Decoder(ChatEvent).decode


class PlainReader:
    """For a reply that Pane itself has written."""

    def read(self, payload: bytes) -> ChatEvent:
        return _decode(payload)


def _read(payload: bytes, reader: ChatReader) -> ChatEvent:
    """What cannot be read comes back as a failure."""
    try:
        return reader.read(payload)
    except ValueError as error:
        return ChatEvent(error=Failure(f"The worker's reply cannot be read: {error}", 502))


def read_whole(body: bytes, reader: ChatReader) -> tuple[ChatEvent, ChatChoice]:
    """A finished reply and its one choice, with the tool calls numbered as in a stream."""
    reply = _read(body, reader)
    choice = reply.choices[0] if reply.choices else ChatChoice()
    if reply.failure or not choice.is_finished:
        raise Refusal(UNFINISHED.status, "turn_lost", (reply.failure or UNFINISHED).message)
    for index, piece in enumerate(choice.said.tool_calls or ()):
        piece.index = index
    return reply, choice


def read_events(events: bytes, reader: ChatReader) -> Iterator[ChatEvent | None]:
    """None stands for [DONE]."""
    for line in events.splitlines():
        if line.startswith(b"data:"):
            data = line[5:].strip()
            yield None if data == b"[DONE]" else _read(data, reader)


def merge_deltas(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    """The message that an unstreamed call would have returned."""
    texts: dict[str, list[str]] = {}
    calls: defaultdict[int, ToolCall] = defaultdict(ToolCall)
    for delta in deltas:
        for key, value in delta.items():
            if key == "tool_calls":
                for piece in msgspec.convert(value or [], _Pieces):
                    calls[piece.index or 0].add(piece)
            elif value and key != "role" and isinstance(value, str):
                texts.setdefault(key, []).append(value)
    message: dict[str, Any] = {"role": "assistant", "content": None}
    message.update((key, "".join(pieces)) for key, pieces in texts.items())
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id or None,
                "type": "function",
                "function": {"name": call.name, "arguments": "".join(call.arguments)},
            }
            for _, call in sorted(calls.items())
        ]
    return message


def error_message(raw: bytes) -> str:
    """The words of an error reply, whatever its form."""
    try:
        document = msgspec.json.decode(raw)
    except ValueError:
        return raw[:500].decode(errors="replace")
    return words_of(document.get("error", document) if isinstance(document, dict) else document)


def words_of(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:500]


def read_error(body: bytes) -> Failure:
    try:
        # Some engines put the error's fields at the top level.
        failure = _decode(body).failure or msgspec.json.decode(body, type=Failure)
    except (msgspec.DecodeError, UnicodeDecodeError):
        failure = None
    return failure if failure and failure.message else Failure(body[:2000].decode(errors="replace"))
