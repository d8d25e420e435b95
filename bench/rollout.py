"""A tool-using conversation as a harness sends it: the whole history, every turn."""

import zlib
from typing import Any

import msgspec
import numpy as np

from bench.upstream.engine import MODEL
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


class Rollout:
    """Its text follows from its session id, so every gateway gets the same conversations."""

    def __init__(self, vocabulary: Vocabulary, session_id: str, task_tokens: int) -> None:
        self.session_id = session_id
        self.prompt_tokens = 0
        self.total_tokens = 0
        self._vocabulary = vocabulary
        self._rng = np.random.default_rng(zlib.crc32(session_id.encode()))
        self._messages: list[msgspec.Raw] = []
        self._open_call_id = ""
        self._append({"role": "user", "content": self._text(task_tokens)})

    def request(self, max_tokens: int) -> bytes:
        return self._body(max_tokens=max_tokens, tools=[_TOOL])

    def streamed_request(self, max_tokens: int) -> bytes:
        return self._body(max_tokens=max_tokens, stream=True, stream_options={"include_usage": True})

    def add_reply(self, body: bytes) -> None:
        reply = msgspec.json.decode(body, type=_Reply)
        message = reply.choices[0].message
        self.prompt_tokens, self.total_tokens = reply.usage.prompt_tokens, reply.usage.total_tokens
        self._open_call_id = message.tool_calls[0]["id"]
        self._append(message)

    def add_tool_result(self, tokens: int) -> None:
        self._append({"role": "tool", "tool_call_id": self._open_call_id, "content": self._text(tokens)})

    def _body(self, **settings: object) -> bytes:
        return msgspec.json.encode({"messages": self._messages, "model": MODEL, **settings})

    def _append(self, message: object) -> None:
        self._messages.append(msgspec.Raw(msgspec.json.encode(message)))

    def _text(self, tokens: int) -> str:
        return self._vocabulary.decode(self._vocabulary.draw(self._rng, tokens))
