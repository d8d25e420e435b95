"""Reads chat replies, events and errors, skipping all that no dialect passes on."""

import re
from collections.abc import Iterator

import msgspec

_CONTEXT_LIMIT = re.compile(r"maximum context length (?:is |\()(\d+)")
_PROMPT_LENGTH = re.compile(r"(\d+) input tokens|Input length \((\d+)\)")


class Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class Call(msgspec.Struct):
    """A tool call, or in a stream a piece of the one at `index`."""

    index: int = 0
    id: str | None = None
    function: Function = Function()


class Said(msgspec.Struct, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its name in older engines
    tool_calls: list[Call] | None = None

    @property
    def thought(self) -> str | None:
        return self.reasoning or self.reasoning_content


class Choice(msgspec.Struct):
    delta: Said = Said()
    message: Said = Said()
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or token


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _CompletionDetails(msgspec.Struct):
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct):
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


class Reply(msgspec.Struct):
    """A whole reply, or one event."""

    id: str = ""
    model: str = ""
    created: int = 0
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Failure | str | None = None

    @property
    def failure(self) -> Failure | None:
        return Failure(self.error) if isinstance(self.error, str) else self.error


_decode = msgspec.json.Decoder(Reply).decode


def read_reply(body: bytes) -> Reply:
    """What cannot be read comes back as a failure."""
    try:
        return _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return Reply(error=Failure(f"The worker's reply cannot be read: {error}", 502))


def read_events(events: bytes) -> Iterator[Reply | None]:
    """None stands for [DONE]."""
    for line in events.splitlines():
        if line.startswith(b"data:"):
            data = line[5:].strip()
            yield None if data == b"[DONE]" else read_reply(data)


def read_error(body: bytes) -> Failure:
    try:
        failure = _decode(body).failure
    except (msgspec.DecodeError, UnicodeDecodeError):
        failure = None
    return failure or Failure(body[:2000].decode(errors="replace"))
