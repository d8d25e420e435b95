"""A tool-using conversation as a harness sends it: the whole history, every turn."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from bench.errors import BenchError
from bench.upstream.launch import MODEL
from bench.vocabulary import Vocabulary

_TOOL = {
    "type": "function",
    "function": {
        "name": "run",
        "description": "Run a shell command",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
    },
}


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    content: str | None
    tool_calls: list[dict[str, Any]] = []


class _Choice(msgspec.Struct):
    message: _Message


class _Usage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[dict[str, Any]] = []


class _EventChoice(msgspec.Struct):
    delta: _Delta


class _Event(msgspec.Struct):
    choices: list[_EventChoice]
    usage: _Usage | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_PAST_TURN_TOKENS, _PAST_REPLY_TOKENS, _PAST_MARKUP_TOKENS = 2000, 200, 44


def past_turns(vocabulary: Vocabulary, tokens: int) -> list[msgspec.Raw]:
    """Calls and their results, of about this length, for any number of rollouts to share as their history."""
    rng = np.random.default_rng(0)
    call = {"type": "function", "function": {"name": "run", "arguments": '{"command":"run"}'}}
    messages: list[object] = []
    for number in range(tokens // _PAST_TURN_TOKENS):
        words = vocabulary.draw(rng, _PAST_TURN_TOKENS - _PAST_MARKUP_TOKENS)
        said, result = map(vocabulary.decode, (words[:_PAST_REPLY_TOKENS], words[_PAST_REPLY_TOKENS:]))
        messages.append(_Message("assistant", said, [{"id": f"call-{number}", **call}]))
        messages.append({"role": "tool", "tool_call_id": f"call-{number}", "content": result})
    return [msgspec.Raw(msgspec.json.encode(message)) for message in messages]


class Rollout:
    """Its text follows from its session id, so every gateway gets the same conversations."""

    def __init__(
        self, vocabulary: Vocabulary, session_id: str, task_tokens: int, past: Sequence[msgspec.Raw] = ()
    ) -> None:
        self.session_id = session_id
        self.prompt_tokens = 0
        self.total_tokens = 0
        self._vocabulary = vocabulary
        self._rng = np.random.default_rng(zlib.crc32(session_id.encode()))
        self._messages: list[msgspec.Raw] = []
        self._open_call_id = ""
        self._append({"role": "user", "content": self._text(task_tokens)})
        self._messages += past

    def request(self, max_tokens: int, streamed: bool = False, **settings: Any) -> bytes:
        return self._body(max_tokens=max_tokens, tools=[_TOOL], **(_STREAMED if streamed else {}), **settings)

    def streamed_request_without_tools(self, max_tokens: int) -> bytes:
        return self._body(max_tokens=max_tokens, **_STREAMED)

    def add_reply(self, body: bytes) -> None:
        reply = msgspec.json.decode(body, type=_Reply)
        self._add_answer(reply.choices[0].message, reply.usage)

    def add_streamed_reply(self, body: bytes) -> None:
        *lines, last = [line[5:] for line in body.split(b"\n\n") if line.startswith(b"data:")] or [b""]
        events = [_decode_event(line) for line in lines]
        if last.strip() != b"[DONE]" or not events or events[-1].usage is None:
            raise BenchError(f"a stream ended without its usage and [DONE]: {body[-300:]!r}")
        deltas = [choice.delta for event in events for choice in event.choices]
        opening, *parts = [call for delta in deltas for call in delta.tool_calls]
        arguments = "".join(part["function"]["arguments"] for part in parts)
        call = {
            "id": opening["id"],
            "type": "function",
            "function": opening["function"] | {"arguments": arguments},
        }
        content = "".join(delta.content or "" for delta in deltas)
        self._add_answer(_Message("assistant", content, [call]), events[-1].usage)

    def _add_answer(self, message: _Message, usage: _Usage) -> None:
        self.prompt_tokens, self.total_tokens = usage.prompt_tokens, usage.total_tokens
        self._open_call_id = message.tool_calls[0]["id"]
        self._append(message)

    def add_random_tool_output(self, tokens: int) -> None:
        self.add_tool_output(self._text(tokens))

    def add_tool_output(self, text: str) -> None:
        self._append({"role": "tool", "tool_call_id": self._open_call_id, "content": text})

    def _body(self, **settings: object) -> bytes:
        return msgspec.json.encode({"messages": self._messages, "model": MODEL, **settings})

    def _append(self, message: object) -> None:
        self._messages.append(msgspec.Raw(msgspec.json.encode(message)))

    def _text(self, tokens: int) -> str:
        return self._vocabulary.decode(self._vocabulary.draw(self._rng, tokens))
