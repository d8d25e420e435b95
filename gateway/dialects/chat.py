"""Reads chat replies, events and errors, skipping all that no dialect passes on.

It takes a null wherever the recorder does, or a harness would see an error for a turn that is trained on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from gateway.http.refusal import Refusal

# Ends the arguments of a call that the limit cut. A parser may leave them empty or close them, and this is never JSON.
CUT_MARK = " [cut off]"

_CONTEXT_LIMIT = re.compile(r"maximum context length (?:is |\()(\d+)")
_PROMPT_LENGTH = re.compile(r"(\d+) input tokens|Input length \((\d+)\)")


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
    """A tool call, put together as the recorder does it."""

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
    stop_reason: str | int | None = None  # the stop string or token

    @property
    def said(self) -> Delta:
        return self.message or self.delta or Delta()

    @property
    def is_finished(self) -> bool:
        return self.finish_reason not in (None, "abort", "error")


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
    code: int | str | None = None  # vLLM's status, or the name of Pane's refusal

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
        return int(found[1] or found[2]) if found else None


class ChatEvent(msgspec.Struct):
    """A whole reply, or one event."""

    model: str | None = None
    choices: list[ChatChoice] | None = None
    usage: ChatUsage | None = None
    error: Failure | str | None = None

    @property
    def failure(self) -> Failure | None:
        return Failure(self.error) if isinstance(self.error, str) else self.error


UNFINISHED = Failure("The worker did not finish the turn.", 503)

_decode = msgspec.json.Decoder(ChatEvent).decode


def _read(body: bytes) -> ChatEvent:
    """What cannot be read comes back as a failure."""
    try:
        return _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return ChatEvent(error=Failure(f"The worker's reply cannot be read: {error}", 502))


def read_whole(body: bytes, max_tokens: int | None) -> tuple[ChatEvent, ChatChoice]:
    """A finished reply and its one choice, told as a stream would tell it."""
    reply = _read(body)
    choice = reply.choices[0] if reply.choices else ChatChoice()
    if reply.failure or not choice.is_finished:
        raise Refusal(UNFINISHED.status, "turn_lost", (reply.failure or UNFINISHED).message)
    for index, piece in enumerate(choice.said.tool_calls or ()):
        piece.index = index
    # Unless it streams, vLLM says "tool_calls" whenever it parsed a call, even one that the limit cut.
    at_limit = reply.usage and reply.usage.completion_tokens == max_tokens
    if at_limit and choice.finish_reason == "tool_calls" and choice.stop_reason is None:
        choice.finish_reason = "length"
    return reply, choice


def read_events(events: bytes) -> Iterator[ChatEvent | None]:
    """None stands for [DONE]."""
    for line in events.splitlines():
        if line.startswith(b"data:"):
            data = line[5:].strip()
            yield None if data == b"[DONE]" else _read(data)


def read_error(body: bytes) -> Failure:
    try:
        failure = _decode(body).failure
    except (msgspec.DecodeError, UnicodeDecodeError):
        failure = None
    return failure or Failure(body[:2000].decode(errors="replace"))
