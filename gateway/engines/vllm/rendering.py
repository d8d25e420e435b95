"""Having vLLM turn messages into token ids, and giving it ids in place of messages."""

import functools
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import msgspec

from gateway.engines.client import (
    COMPUTE_TIMEOUT_S,
    PROBE_SALT,
    TOKENIZE_TIMEOUT_S,
    EngineClient,
    EngineError,
    read_answer,
    unexpected_answer,
)
from gateway.engines.protocol import (
    Answered,
    ImagePlan,
    Json,
    Misread,
    Pieces,
    Rejected,
    Rendered,
    TokenOrder,
    Unfit,
)
from gateway.engines.reply import TokenLimits
from gateway.engines.request import Request, RequestHead
from gateway.engines.soundness import token_problems
from gateway.engines.vllm.images import image_ranges, probe_image_url
from gateway.engines.vllm.reply import read_reply
from gateway.engines.vllm.token_turn import GENERATE_PATH, Detokenized, VllmTokenTurn
from gateway.http.pool import UpstreamError

_MAX_IMAGE_TOKENS_TRIED = 4

_ONE_TOKEN = {
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "temperature": 1,  # a server that records sampling masks refuses a call without these two
    "top_k": 1,
    "stream": False,
    "stream_options": None,
    "include_reasoning": True,
    "return_token_ids": True,
    "cache_salt": PROBE_SALT,
}
# How models open and close a thought. A model's own pair is the one that it tokenizes as exactly two tokens.
_THOUGHT_MARKS = ("<think></think>", "<seed:think></seed:think>", "[THINK][/THINK]")


class _Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int | None = None


class _Rendered(msgspec.Struct):
    token_ids: list[int]
    features: msgspec.Raw = msgspec.Raw(b"null")


class _Echoed(msgspec.Struct):
    prompt_token_ids: list[int]


class VllmRenderer:
    render_path = "/tokenize"

    def __init__(self, client: EngineClient, model: str | None = None) -> None:
        self._client = client
        self._named = {"model": model}

    def why_ids_do_not_apply(self, request: Request) -> str | None:
        options = request.options
        for name in ("echo", "return_prompt_text", "truncate_prompt_tokens", "continue_final_message"):
            if options.get(name):
                return f"the request sets {name}"
        if options.get("add_generation_prompt", True) is not True:
            return "the request turns add_generation_prompt off"
        if not isinstance(options.get("chat_template_kwargs", {}), dict):
            return "chat_template_kwargs is not an object"
        transfer = options.get("kv_transfer_params", {})
        if not isinstance(transfer, dict) or transfer.get("prompt_token_ids") is not None:
            return "the request brings its own prompt ids"
        return None

    def prompt_key(self, request: Request, id_text: Sequence[bytes | memoryview]) -> tuple[bytes, slice]:
        own = {**request.options.get("kv_transfer_params", {})}
        own.pop("prompt_token_ids", None)
        opening = b'"kv_transfer_params":%s%s"prompt_token_ids":[' % (
            msgspec.json.encode(own)[:-1],
            b"," if own else b"",
        )
        key = b"".join((opening, *id_text[:-1], id_text[-1][:-1], b"]}"))
        return key, slice(len(opening), -2)

    async def why_ids_are_ignored(self, ids: list[int], messages: list[Json]) -> str | None:
        body = {"messages": messages, "kv_transfer_params": {"prompt_token_ids": ids}}
        taken = await self._echoed_prompt(body) == ids
        return None if taken else "the engine ignores kv_transfer_params.prompt_token_ids"

    async def why_no_token_route(self, ids: list[int], messages: list[Json]) -> str | None:
        try:
            answered = await self._try_token_route(ids, messages)
            reply = read_reply(answered.record, TokenLimits(), streamed=False)
        except EngineError as error:
            if not error.refused:
                raise
            return str(error)
        except (Rejected, UpstreamError, ValueError):
            return f"{GENERATE_PATH} gave no sound answer"
        choice = reply.choices[0]
        if token_problems(choice) or not reply.usage or reply.usage.prompt_tokens != len(ids):
            return f"{GENERATE_PATH} gave no ids, logprobs and usage that agree"
        return None

    async def image_token(self) -> int | None:
        """Which id of an image's range the engine looks for depends on the model, so the likeliest are tried."""
        url = probe_image_url()
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        ids, _, ranges = await self.render_with_images(messages, {}, None)
        if len(ranges) != 1:
            return None
        [(offset, length)] = ranges
        for token, _ in Counter(ids[offset : offset + length]).most_common(_MAX_IMAGE_TOKENS_TRIED):
            try:
                await self._try_token_route(ids, messages, ImagePlan(token, [url], [(offset, length)]))
            except EngineError as error:
                if error.status is None:
                    raise
            except (Unfit, Rejected, UpstreamError):
                continue
            else:
                return token
        return None

    async def render_with_images(
        self, messages: Sequence[Any], template_arguments: Json, tools: Any
    ) -> Rendered:
        """/tokenize gives the same ids, but not where the images lie among them."""
        path = f"{self._client.api_path}/chat/completions/render"
        body = template_arguments | self._named | _ONE_TOKEN | {"messages": messages, "mm_payload": "none"}
        body |= {} if tools is None else {"tools": tools}
        rendered = read_answer(
            await self._client.fetch("POST", path, body, TOKENIZE_TIMEOUT_S), _Rendered, path
        )
        try:
            return Rendered(rendered.token_ids, None, image_ranges(rendered.features))
        except (Unfit, ValueError) as error:
            raise unexpected_answer(path, error) from error

    async def _try_token_route(
        self, ids: list[int], messages: list[Json], images: ImagePlan | None = None
    ) -> Answered:
        """Samples one token after `ids`."""
        body = msgspec.json.encode({"messages": messages} | self._named | _ONE_TOKEN)
        prompt = msgspec.json.encode(ids)[1:-1]
        order = TokenOrder(RequestHead("chat"), body, {}, TokenLimits(1), prompt, images=images)
        return await VllmTokenTurn(self._client.api_path, order).run(self._post)

    async def _post(self, path: str, body: Pieces) -> AsyncGenerator[bytes, None]:
        yield await self._client.compute(path, msgspec.Raw(b"".join(body)), COMPUTE_TIMEOUT_S)

    async def misreads_kept_reasoning(self, ids: list[int], at: int, template_arguments: Json) -> Misread:
        """Some parsers search the prompt for the end of a thought, and then take the whole reply for content.

        So the model is made to open a thought, after a prompt with an earlier thought and after one without.
        """
        for marks in _THOUGHT_MARKS:
            if len(thought := await self.tokenize(marks)) == 2:
                break
        else:
            return Misread()
        kept = [*ids[:at], thought[0], ids[at], thought[1], *ids[at:]]
        keys = template_arguments | {"allowed_token_ids": thought[:1]}

        async def is_misled(streamed: bool) -> bool:
            shows = functools.partial(self._gives_content, keys=keys | {"stream": streamed})
            return await shows(kept) and not await shows(ids)

        streamed = await is_misled(streamed=True)
        return Misread(streamed, streamed and await is_misled(streamed=False))

    async def _gives_content(self, ids: list[int], keys: Json) -> bool:
        prompt = {
            "messages": [{"role": "user", "content": "."}],
            "kv_transfer_params": {"prompt_token_ids": ids},
        }
        path = f"{self._client.api_path}/chat/completions"
        raw = await self._client.compute(path, prompt | self._named | _ONE_TOKEN | keys, COMPUTE_TIMEOUT_S)
        try:
            reply = read_reply(raw, TokenLimits(), streamed=keys["stream"])
            return bool(reply.choices[0].message.get("content"))
        except (ValueError, KeyError) as error:
            raise unexpected_answer(path, repr(error)) from error

    async def chat_prompt(self, body: Json) -> list[int]:
        return await self._echoed_prompt(body | {"kv_transfer_params": None})

    async def tokenize(self, text: str) -> list[int]:
        return (await self._tokenize({"prompt": text, "add_special_tokens": False})).ids

    async def detokenize(self, ids: list[int]) -> str:
        raw = await self._client.fetch("POST", "/detokenize", self._named | {"tokens": ids})
        return read_answer(raw, Detokenized, "/detokenize").prompt

    async def render(
        self,
        messages: Sequence[Any],
        template_arguments: Json,
        tools: Any = None,
        *,
        generation_prompt: bool = True,
    ) -> Rendered:
        body = _as_tokenize_keys(template_arguments) | {"messages": messages}
        if tools is not None:
            body["tools"] = tools
        if not generation_prompt:
            body["add_generation_prompt"] = False
        return await self._tokenize(body)

    async def _tokenize(self, body: Json) -> Rendered:
        raw = await self._client.fetch("POST", "/tokenize", body | self._named, TOKENIZE_TIMEOUT_S)
        tokenized = read_answer(raw, _Tokenized, "/tokenize")
        return Rendered(tokenized.tokens, tokenized.max_model_len)

    async def _echoed_prompt(self, body: Json) -> list[int]:
        path = f"{self._client.api_path}/chat/completions"
        raw = await self._client.compute(path, body | self._named | _ONE_TOKEN, COMPUTE_TIMEOUT_S)
        return read_answer(raw, _Echoed, path).prompt_token_ids


def _as_tokenize_keys(template_arguments: Json) -> Json:
    """The chat route hands some top-level keys to the template; /tokenize takes them only as keyword arguments."""
    keys = dict(template_arguments)
    passed = dict(keys.pop("chat_template_kwargs", {}))
    if documents := keys.pop("documents", None):
        passed["documents"] = documents
    if effort := keys.pop("reasoning_effort", None):
        passed["reasoning_effort"] = effort
        passed.setdefault("enable_thinking", effort != "none")
    return keys | {"chat_template_kwargs": passed} if passed else keys
