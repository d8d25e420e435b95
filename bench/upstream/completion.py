"""Samples one assistant turn and gives the parts of a reply that vLLM and SGLang write alike."""

import json
import secrets
import time
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from bench.upstream.template import Tokens, tool_call_parts
from bench.vocabulary import TURN_END, Vocabulary

Json = dict[str, Any]

_SHORTEST_FINISHED_TURN = 40


class Wanted(NamedTuple):
    """What the reply is to hold."""

    ids: bool
    logprobs: bool
    usage: bool  # in a stream
    choices: int
    alternatives: int


class Completion:
    """Exactly `length` tokens, decided by the prompt: text, a call if there is a tool, the end of turn."""

    def __init__(
        self, vocabulary: Vocabulary, model: str, prompt: Tokens, length: int, tool: str | None
    ) -> None:
        self.id = f"chatcmpl-{secrets.token_hex(8)}"
        self._vocabulary = vocabulary
        self._model = model
        self.prompt = prompt
        self._created = int(time.time())
        rng = np.random.default_rng(xxhash.xxh3_64_intdigest(prompt.listed[-1024:], prompt.length))

        self.finish_reason = "length"
        self.call: Json | None = None
        ending: list[int] = []
        self._argument_positions = range(0)
        if length >= _SHORTEST_FINISHED_TURN:
            self.finish_reason = "stop"
            ending = vocabulary.encode(TURN_END)
            if tool is not None:
                ending = self._call_tool(tool, rng, last_position=length - 1) + ending
        self._text_ids = vocabulary.draw(rng, max(0, length - len(ending)))
        self.ids = self._text_ids + ending
        # Most tokens are nearly certain and a few are surprising; the engine computes in float32.
        self._logprobs: list[float] = (-rng.gamma(0.35, 2.0, len(self.ids))).astype(np.float32).tolist()

    def _call_tool(self, name: str, rng: np.random.Generator, last_position: int) -> list[int]:
        self.finish_reason = "tool_calls"
        command = self._vocabulary.decode(self._vocabulary.draw(rng, 4))
        # Spaced as models write them, and as a Messages request's are written again.
        arguments = json.dumps({"command": command}, ensure_ascii=False)
        self.call = {
            "id": f"chatcmpl-tool-{secrets.token_hex(8)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        head, body, tail = map(self._vocabulary.encode, tool_call_parts(name, arguments))
        end = max(last_position, len(head + body + tail)) - len(tail)
        self._argument_positions = range(end - len(body), end)
        return head + body + tail

    @property
    def text(self) -> str:
        return self._vocabulary.decode(self._text_ids)

    def delta(self, position: int, piece: str) -> Json:
        if position < len(self._text_ids):
            return {"content": piece}
        if position in self._argument_positions:
            return {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
        if self.call and position + 1 == self._argument_positions.start:
            function = {"name": self.call["function"]["name"]}
            opening = {"id": self.call["id"], "type": "function", "index": 0, "function": function}
            return {"content": None, "tool_calls": [opening]}
        return {}

    def logprob_entries(self, alternatives: int = 0) -> list[Json]:
        other = {"token": " run", "logprob": -12.345678329467773, "bytes": list(b" run")}
        others = msgspec.Raw(msgspec.json.encode([other] * alternatives))
        pieces = [self._vocabulary.pieces[i] for i in self.ids]
        return [
            {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": others}
            for piece, logprob in zip(pieces, self._logprobs, strict=True)
        ]

    def envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model}

    def prompt_ids(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % self.prompt.listed)

    def usage(self, choices: int = 1) -> Json:
        return {
            "prompt_tokens": self.prompt.length,
            "total_tokens": self.prompt.length + choices * len(self.ids),
            "completion_tokens": choices * len(self.ids),
            "prompt_tokens_details": {"cached_tokens": 0, "created_cache_tokens": 0},
        }


def as_events(chunks: list[Json]) -> list[bytes]:
    return [*(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks), b"data: [DONE]\n\n"]
