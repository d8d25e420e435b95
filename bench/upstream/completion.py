"""Samples one assistant turn and writes it as vLLM does, whole or as events."""

import json
import secrets
import time
from typing import Any

import msgspec
import numpy as np
import xxhash

from bench.upstream.template import Tokens, tool_call_parts
from bench.vocabulary import TURN_END, Vocabulary

Json = dict[str, Any]

_FINGERPRINT = "vllm-0.32.0-03098b37"
_SHORTEST_FINISHED_TURN = 40


class Completion:
    """Exactly `length` tokens, decided by the prompt: text, a call if there is a tool, the end of turn."""

    def __init__(
        self, vocabulary: Vocabulary, model: str, prompt: Tokens, length: int, tool: str | None
    ) -> None:
        self.id = f"chatcmpl-{secrets.token_hex(8)}"
        self._vocabulary = vocabulary
        self._model = model
        self._prompt = prompt
        self._created = int(time.time())
        rng = np.random.default_rng(xxhash.xxh3_64_intdigest(prompt.listed[-1024:], prompt.length))

        self._finish_reason = "length"
        self._call: Json | None = None
        ending: list[int] = []
        self._argument_positions = range(0)
        if length >= _SHORTEST_FINISHED_TURN:
            self._finish_reason = "stop"
            ending = vocabulary.encode(TURN_END)
            if tool is not None:
                ending = self._call_tool(tool, rng, last_position=length - 1) + ending
        self._text_ids = vocabulary.draw(rng, max(0, length - len(ending)))
        self._ids = self._text_ids + ending
        # Most tokens are nearly certain and a few are surprising; the engine computes in float32.
        self._logprobs: list[float] = (-rng.gamma(0.35, 2.0, len(self._ids))).astype(np.float32).tolist()

    def _call_tool(self, name: str, rng: np.random.Generator, last_position: int) -> list[int]:
        self._finish_reason = "tool_calls"
        command = self._vocabulary.decode(self._vocabulary.draw(rng, 4))
        # Spaced as models write them, and as a Messages request's are written again.
        arguments = json.dumps({"command": command}, ensure_ascii=False)
        self._call = {
            "id": f"chatcmpl-tool-{secrets.token_hex(8)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        head, body, tail = map(self._vocabulary.encode, tool_call_parts(name, arguments))
        end = max(last_position, len(head + body + tail)) - len(tail)
        self._argument_positions = range(end - len(body), end)
        return head + body + tail

    def whole(self, *, ids: bool, logprobs: bool, choices: int, alternatives: int) -> bytes:
        """The choices are all alike, as at temperature 0."""
        message = {
            "role": "assistant",
            "content": self._vocabulary.decode(self._text_ids),
            **dict.fromkeys(["refusal", "annotations", "audio", "function_call"]),
            **({"tool_calls": [self._call]} if self._call else {}),
            "reasoning": None,
        }
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": self._logprob_entries(alternatives)} if logprobs else None,
            "finish_reason": self._finish_reason,
            "stop_reason": None,
            "token_ids": self._ids if ids else None,
            "routed_experts": None,
        }
        usage = self._usage(choices)
        usage["prompt_tokens_details"]["multimodal_tokens"] = None
        return msgspec.json.encode(
            {
                **self._envelope("chat.completion"),
                "choices": [choice | {"index": index} for index in range(choices)],
                "service_tier": None,
                "system_fingerprint": _FINGERPRINT,
                "usage": {**usage, "completion_tokens_details": None},
                "prompt_logprobs": None,
                "prompt_token_ids": self._prompt_ids() if ids else None,
                **dict.fromkeys(["prompt_text", "kv_transfer_params", "ec_transfer_params", "metrics"]),
            }
        )

    def events(self, *, ids: bool, logprobs: bool, usage: bool) -> list[bytes]:
        """The opening event, one for each token, the usage if asked for, and `[DONE]`, as vLLM 0.35 writes them."""
        envelope = self._envelope("chat.completion.chunk")
        role = {"role": "assistant", "content": ""}
        chunks: list[Json] = [
            {
                **envelope,
                "choices": [{"index": 0, "delta": role, "logprobs": None, "finish_reason": None}],
                "prompt_token_ids": self._prompt_ids() if ids else None,
                "prompt_text": None,
            }
        ]
        for position, entry in enumerate(self._logprob_entries()):
            choice = {
                "index": 0,
                "delta": self._delta(position, entry["token"]),
                "logprobs": {"content": [entry]} if logprobs else None,
                "finish_reason": None,
            }
            if position == len(self._ids) - 1:
                choice.update(finish_reason=self._finish_reason, stop_reason=None)
            choice["token_ids"] = [self._ids[position]] if ids else None
            chunks.append({**envelope, "choices": [choice], "kv_transfer_params": None})
        if usage:
            chunks.append({**envelope, "choices": [], "usage": self._usage()})
        chunks[-1]["system_fingerprint"] = _FINGERPRINT
        return [*(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks), b"data: [DONE]\n\n"]

    def _delta(self, position: int, piece: str) -> Json:
        if position < len(self._text_ids):
            return {"content": piece}
        if position in self._argument_positions:
            return {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": piece}}]}
        if self._call and position + 1 == self._argument_positions.start:
            function = {"name": self._call["function"]["name"]}
            opening = {"id": self._call["id"], "type": "function", "index": 0, "function": function}
            return {"content": None, "tool_calls": [opening]}
        return {}

    def _logprob_entries(self, alternatives: int = 0) -> list[Json]:
        other = {"token": " run", "logprob": -12.345678329467773, "bytes": list(b" run")}
        others = msgspec.Raw(msgspec.json.encode([other] * alternatives))
        pieces = [self._vocabulary.pieces[i] for i in self._ids]
        return [
            {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": others}
            for piece, logprob in zip(pieces, self._logprobs, strict=True)
        ]

    def _envelope(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model}

    def _prompt_ids(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % self._prompt.listed)

    def _usage(self, choices: int = 1) -> Json:
        return {
            "prompt_tokens": self._prompt.length,
            "total_tokens": self._prompt.length + choices * len(self._ids),
            "completion_tokens": choices * len(self._ids),
            "prompt_tokens_details": {"cached_tokens": 0, "created_cache_tokens": 0},
        }
