"""One conversation of many tool turns, as a harness of each dialect writes it."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bench.upstream.launch import MODEL, ROOMY_LIMIT, ROOMY_REPLY_TOKENS
from bench.vocabulary import Vocabulary

Json = dict[str, Any]

_MARKUP_TOKENS = 44
_SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
_NAMED = {"name": "run", "description": "Run a shell command"}
_INPUT = {"command": "run"}
_ARGUMENTS = '{"command": "run"}'


class Dialect(NamedTuple):
    route: str
    items_key: str
    settings: Json
    past_call: Callable[[str, str], list[Json]]  # from what was said and the call's id
    echo: Callable[[Json], tuple[list[Json], str]]  # a reply's items, and its call's id
    result: Callable[[str, str, bool], Json]  # from the call's id, the text, and whether it is the last item


def _chat_call(said: str, call_id: str) -> list[Json]:
    call = {"id": call_id, "type": "function", "function": {"name": "run", "arguments": _ARGUMENTS}}
    return [{"role": "assistant", "content": said, "tool_calls": [call]}]


def _chat_echo(reply: Json) -> tuple[list[Json], str]:
    message = reply["choices"][0]["message"]
    return [{key: message[key] for key in ("role", "content", "tool_calls")}], message["tool_calls"][0]["id"]


def _messages_call(said: str, call_id: str) -> list[Json]:
    call = {"type": "tool_use", "id": call_id, "name": "run", "input": _INPUT}
    return [{"role": "assistant", "content": [{"type": "text", "text": said}, call]}]


def _messages_result(call_id: str, text: str, is_last: bool) -> Json:
    """Claude Code moves its cache marker to the last message, so no request repeats the one before it whole."""
    marker = {"cache_control": {"type": "ephemeral"}} if is_last else {}
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text, **marker}],
    }


def _responses_call(said: str, call_id: str) -> list[Json]:
    return [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]},
        {"type": "function_call", "call_id": call_id, "name": "run", "arguments": _ARGUMENTS},
    ]


CHAT = Dialect(
    "chat/completions",
    "messages",
    {
        "max_tokens": ROOMY_LIMIT,
        "tools": [{"type": "function", "function": _NAMED | {"parameters": _SCHEMA}}],
    },
    _chat_call,
    _chat_echo,
    lambda call_id, text, _: {"role": "tool", "tool_call_id": call_id, "content": text},
)
MESSAGES = Dialect(
    "messages",
    "messages",
    {"max_tokens": ROOMY_LIMIT, "tools": [_NAMED | {"input_schema": _SCHEMA}]},
    _messages_call,
    lambda reply: ([{"role": "assistant", "content": reply["content"]}], reply["content"][-1]["id"]),
    _messages_result,
)
RESPONSES = Dialect(
    "responses",
    "input",
    {"max_output_tokens": ROOMY_LIMIT, "tools": [{"type": "function", **_NAMED, "parameters": _SCHEMA}]},
    _responses_call,
    lambda reply: (reply["output"], reply["output"][-1]["call_id"]),
    lambda call_id, text, _: {"type": "function_call_output", "call_id": call_id, "output": text},
)
DIALECTS = {"chat": CHAT, "Messages": MESSAGES, "Responses": RESPONSES}


class ToolRollout:
    """It begins after `past_turns` tool turns, which are the same in every rollout and dialect."""

    def __init__(
        self, vocabulary: Vocabulary, session_id: str, dialect: Dialect, past_turns: int, turn_tokens: int
    ) -> None:
        self.session_id = session_id
        self._vocabulary, self._dialect = vocabulary, dialect
        self._result_tokens = turn_tokens - ROOMY_REPLY_TOKENS - _MARKUP_TOKENS
        self._items: list[msgspec.Raw] = []
        self._last_result: tuple[str, str] | None = None
        self._rng = np.random.default_rng(zlib.crc32(session_id.encode()))
        self._append({"role": "user", "content": self._text(turn_tokens)})
        own, self._rng = self._rng, np.random.default_rng(0)
        for number in range(past_turns):
            call_id = f"chatcmpl-tool-{number:016x}"
            self._add_turn(dialect.past_call(self._text(ROOMY_REPLY_TOKENS), call_id), call_id)
        self._rng = own

    def request(self) -> bytes:
        dialect = self._dialect
        last = [dialect.result(*self._last_result, True)] if self._last_result else []
        return msgspec.json.encode(
            {"model": MODEL, dialect.items_key: [*self._items, *last], **dialect.settings}
        )

    def add_reply(self, body: bytes) -> None:
        self._add_turn(*self._dialect.echo(msgspec.json.decode(body)))

    def _add_turn(self, said: list[Json], call_id: str) -> None:
        if self._last_result:
            self._append(self._dialect.result(*self._last_result, False))
        self._append(*said)
        self._last_result = call_id, self._text(self._result_tokens)

    def _append(self, *items: Json) -> None:
        self._items += [msgspec.Raw(msgspec.json.encode(item)) for item in items]

    def _text(self, tokens: int) -> str:
        return self._vocabulary.decode(self._vocabulary.draw(self._rng, tokens))
