"""Having SGLang turn messages into token ids, and giving it ids in place of messages."""

from collections.abc import Sequence
from typing import Any

import msgspec

from gateway.engines.client import (
    COMPUTE_TIMEOUT_S,
    PROBE_SALT,
    TOKENIZE_TIMEOUT_S,
    EngineClient,
    read_answer,
)
from gateway.engines.protocol import Json, Misread, Pieces, Rendered
from gateway.engines.request import Request
from gateway.engines.splice import NO_STREAM

_ONE_TOKEN = NO_STREAM | {
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "return_input_ids_in_sglext": True,
    "cache_salt": PROBE_SALT,
}
# The chat route shows these to the template, and /tokenize cannot.
_NOT_RENDERED = ("continue_final_message", "reasoning", "thinking", "task", "session_params")


class _Tokenized(msgspec.Struct):
    tokens: list[int]  # its `max_model_len` is the tokenizer's, and not the server's


class _Ids(msgspec.Struct):
    input_ids: list[int]


class _Echoed(msgspec.Struct):
    sglext: _Ids


class _Detokenized(msgspec.Struct):
    text: str


class SglangRenderer:
    """A server has one tokenizer and template, so no call names a model."""

    render_path = "/tokenize"

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def why_ids_do_not_apply(self, request: Request) -> str | None:
        for name in _NOT_RENDERED:
            if request.options.get(name):
                return f"the request sets {name}"
        if not isinstance(request.options.get("chat_template_kwargs", {}), dict):
            return "chat_template_kwargs is not an object"
        return "the request brings its own prompt ids" if "input_ids" in request.options else None

    def prompt_key(self, request: Request, id_text: Pieces) -> tuple[bytes, slice]:
        opening = b'"input_ids":['
        return b"".join((opening, *id_text[:-1], id_text[-1][:-1], b"]")), slice(len(opening), -1)

    async def why_ids_are_ignored(self, ids: list[int], messages: list[Json]) -> str | None:
        taken = await self._echoed_prompt({"messages": messages, "input_ids": ids}) == ids
        return None if taken else "the engine ignores input_ids"

    async def why_no_token_route(self, ids: list[int], messages: list[Json]) -> str | None:
        return "SGLang has no route that parses given ids as its chat route would"

    async def misreads_kept_reasoning(self, ids: list[int], at: int, template_arguments: Json) -> Misread:
        # SGLang's parsers go by the request's keys, and never search the prompt for a thought's end.
        return Misread()

    async def image_token(self) -> int | None:
        return None  # given ids, its chat route ignores the messages' images

    async def render_with_images(
        self, messages: Sequence[Any], template_arguments: Json, tools: Any
    ) -> Rendered:
        raise NotImplementedError

    async def chat_prompt(self, body: Json) -> list[int]:
        return await self._echoed_prompt(body | {"input_ids": None})

    async def tokenize(self, text: str) -> list[int]:
        return await self._tokenize({"prompt": text, "add_special_tokens": False})

    async def detokenize(self, ids: list[int]) -> str:
        raw = await self._client.fetch("POST", "/detokenize", {"tokens": ids, "skip_special_tokens": False})
        return read_answer(raw, _Detokenized, "/detokenize").text

    async def render(
        self,
        messages: Sequence[Any],
        template_arguments: Json,
        tools: Any = None,
        *,
        generation_prompt: bool = True,
    ) -> Rendered:
        body = template_arguments | {"messages": messages}
        if tools is not None:
            body["tools"] = tools
        if not generation_prompt:
            body["add_generation_prompt"] = False
        return Rendered(await self._tokenize(body), None)

    async def _tokenize(self, body: Json) -> list[int]:
        raw = await self._client.fetch("POST", "/tokenize", body, TOKENIZE_TIMEOUT_S)
        return read_answer(raw, _Tokenized, "/tokenize").tokens

    async def _echoed_prompt(self, body: Json) -> list[int]:
        path = f"{self._client.api_path}/chat/completions"
        raw = await self._client.compute(path, body | _ONE_TOKEN, COMPUTE_TIMEOUT_S)
        return read_answer(raw, _Echoed, path).sglext.input_ids
