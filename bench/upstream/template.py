"""A ChatML template that renders each message once, so a long prompt costs little more than a copy."""

from functools import lru_cache
from typing import NamedTuple

import msgspec
import xxhash

from bench.vocabulary import TURN_END, TURN_START, Vocabulary


class Tokens(NamedTuple):
    """Ids as they stand in JSON, between the brackets."""

    listed: bytes
    length: int


class _Function(msgspec.Struct):
    name: str
    arguments: str


class _ToolCall(msgspec.Struct):
    function: _Function


class _Part(msgspec.Struct):
    text: str = "<image>"  # every image becomes the same tokens


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


def tool_call_parts(name: str, arguments: str) -> tuple[str, str, str]:
    return f'<tool_call>\n{{"name": "{name}", "arguments": ', arguments, "}\n</tool_call>"


def _joined(runs: list[Tokens]) -> Tokens:
    return Tokens(b",".join([run.listed for run in runs]), sum(run.length for run in runs))


class Template:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rendered: dict[int, Tokens] = {}
        self._part = lru_cache(maxsize=512)(self._encode)
        self._generation_prompt = self._tokens([f"{TURN_START}assistant\n"])

    def forget(self) -> None:
        self._rendered.clear()
        self._part.cache_clear()

    def render(self, messages: list[msgspec.Raw], tools: object, add_generation_prompt: bool) -> Tokens:
        runs = [self._message(raw) for raw in messages]
        if tools:
            # Sorted, because some gateways reorder keys.
            runs.insert(0, self._turn("system", [msgspec.json.encode(tools, order="sorted").decode()]))
        if add_generation_prompt:
            runs.append(self._generation_prompt)
        return _joined(runs)

    def _message(self, raw: msgspec.Raw) -> Tokens:
        key = xxhash.xxh3_64_intdigest(memoryview(raw))
        if key not in self._rendered:
            message = msgspec.json.decode(raw, type=_Message)
            content = message.content or ""
            parts = [content] if isinstance(content, str) else [part.text for part in content]
            for call in message.tool_calls or []:
                parts += tool_call_parts(call.function.name, call.function.arguments)
            if message.role == "tool":
                self._rendered[key] = self._turn("user", ["<tool_response>\n", *parts, "\n</tool_response>"])
            else:
                self._rendered[key] = self._turn(message.role, parts)
        return self._rendered[key]

    def _turn(self, role: str, parts: list[str]) -> Tokens:
        return self._tokens([f"{TURN_START}{role}\n", *parts, f"{TURN_END}\n"])

    def _tokens(self, parts: list[str]) -> Tokens:
        return _joined([self._part(part) for part in parts if part])

    def _encode(self, part: str) -> Tokens:
        ids = self._vocabulary.encode(part)
        return Tokens(msgspec.json.encode(ids)[1:-1], len(ids))
