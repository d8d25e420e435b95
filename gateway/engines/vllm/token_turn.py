"""A chat turn by vLLM's token route, for what the chat route cannot take or give.

    /v1/chat/completions/render     the request  ->  sampling parameters, and the prompt's ids unless Pane has them
    /inference/v1/generate          those        ->  sampled ids and logprobs
    /v1/chat/completions/derender   those ids    ->  reasoning, text and tool calls

`token_reply.py` writes the result as the chat route would have, so the rest of Pane sees no difference. Derender can
stream too, but each of its calls takes the whole prompt again. So the harness gets the turn when it is complete.
"""

import asyncio
import codecs
from contextlib import aclosing
from typing import TypeVar

import msgspec

from gateway.engines.overflow import overflow_error, overflow_message
from gateway.engines.protocol import (
    Answered,
    ImagePlan,
    Json,
    PartialTurn,
    Pieces,
    Post,
    Rejected,
    TokenOrder,
    Unfit,
)
from gateway.engines.splice import NO_STREAM, splice
from gateway.engines.vllm.capture import candidates_to_ask
from gateway.engines.vllm.continuing import params_for_the_rest, stop_across_cut
from gateway.engines.vllm.generated import Generated
from gateway.engines.vllm.images import collapsed, image_ranges
from gateway.engines.vllm.token_reply import ChatReplyWriter, Derendered
from gateway.http.pool import UpstreamError

T = TypeVar("T")

GENERATE_PATH = "/inference/v1/generate"
# Where only the request's other keys are needed, this spares the engine its conversation.
_NO_CONVERSATION = {"messages": [{"role": "user", "content": "."}]}
_HANDED_ON = ("model", "cache_salt", "priority", "reasoning_ended", "reasoning_parser_kwargs")


_encode = msgspec.json.encode


class _DerenderAnswer(msgspec.Struct):
    choices: tuple[Derendered]


class _Transfer(msgspec.Struct):
    kv_transfer_params: Json | None = None


class Detokenized(msgspec.Struct):
    prompt: str


class VllmTokenTurn:
    def __init__(self, api_path: str, order: TokenOrder) -> None:
        self._chat_path = f"{api_path}/chat/completions"
        self._order = order
        self._body = order.body.removeprefix(codecs.BOM_UTF8)
        self._params: Json = {}  # the sampling parameters, once render has given them
        self._generated: list[Generated] = []
        self._is_joined = False  # whether `_generated` holds the tokens from before a cut too

    async def run(self, post: Post) -> Answered:
        self._post = post
        rendered = await self._render()
        handed_on = {key: rendered[key] for key in _HANDED_ON if key in rendered}
        if begun := self._order.begun:
            self._params = params_for_the_rest(self._params, len(begun.token_ids))
            await self._generate(handed_on, b"%s,%s" % (self._prompt, _encode(begun.token_ids)[1:-1]))
            await self._join(begun)
        else:
            await self._generate(handed_on, self._prompt)
        writer = ChatReplyWriter(self._order, self._params, self._derender)
        return await writer.write(self._generated, self._request_id, self._model, self._prompt, self._ranges)

    def progress(self) -> PartialTurn | None:
        if len(self._generated) != 1:
            return None
        generated, order = self._generated[0], self._order
        if order.begun and not self._is_joined:
            generated.put_before(order.begun)
            self._is_joined = True
        images = order.images and ImagePlan(order.images.token, order.images.urls, self._ranges)
        return generated.as_begun(self._prompt, images)

    async def _render(self) -> dict[str, msgspec.Raw]:
        """Settles the prompt, the ranges of its images and the sampling parameters. Returns render's answer."""
        order = self._order
        keys = NO_STREAM | {"mm_payload": "none"} | (_NO_CONVERSATION if order.prompt else {})
        request = self._request(keys) if order.prompt else order.with_images(self._request(keys))
        rendered = await self._ask(f"{self._chat_path}/render", request, dict[str, msgspec.Raw])
        self._prompt = order.prompt or bytes(rendered["token_ids"])[1:-1]
        planned = order.images or ImagePlan(0, [])
        self._ranges = planned.ranges if order.prompt else image_ranges(rendered.get("features"))
        if len(self._ranges) != len(planned.urls):  # without its image, the model would answer blind
            raise Unfit(f"the prompt has {len(self._ranges)} images, and the messages {len(planned.urls)}")
        self._params = self._sampling_params(msgspec.json.decode(rendered["sampling_params"]), self._prompt)
        self._model: str | None = msgspec.json.decode(rendered["model"])
        self._request_id: str = msgspec.json.decode(rendered["request_id"])
        return rendered

    async def _join(self, begun: PartialTurn) -> None:
        async def detokenize(ids: list[int]) -> str:
            request = _encode({"model": self._model, "tokens": ids})
            return (await self._ask("/detokenize", [request], Detokenized)).prompt

        [generated], self._is_joined = self._generated, True
        generated.put_before(begun)
        if (stops := self._params.get("stop")) and generated.finish_reason != "abort":
            await stop_across_cut(generated, len(begun.token_ids), stops, detokenize)

    def _request(self, keys: Json) -> list[bytes | memoryview]:
        return splice(self._body, self._order.head, self._order.keys | keys)

    def _sampling_params(self, params: Json, prompt: bytes) -> Json:
        max_tokens, length = self._order.limits
        room = length and length - prompt.count(b",") - 1
        if length and room is not None and room < 1:
            raise Rejected(400, overflow_error(overflow_message(length)))
        # Render leaves out a limit of 16, which is its default, and generate takes that for no limit.
        if limits := [limit for limit in (params.get("max_tokens"), max_tokens, room) if limit]:
            params["max_tokens"] = min(limits)
        wanted = self._order.wanted
        candidates = wanted.recording.top_logprobs and candidates_to_ask(wanted.recording.top_logprobs)
        if params.get("logprobs") != -1:  # which asks for all
            params["logprobs"] = max(params.get("logprobs") or 0, candidates)
        if wanted.recording.routed_experts:
            params["routed_experts_prompt_start"] = wanted.experts_from
        return params

    async def _generate(self, handed_on: Json, prompt: bytes) -> None:
        """Each choice has a call of its own, since up to 0.31 a stream of several may fail."""
        # Streamed, since older releases count the tokens only in a stream.
        keys = handed_on | {
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        asked = self._order.head.keys | self._order.keys
        if isinstance(asked.get("kv_transfer_params"), dict):  # render does not hand it on
            keys["kv_transfer_params"] = await self._transfer_params()
        if images := self._order.images:
            keys["content_parts"] = [{"type": "image_url", "url": url} for url in images.urls]
        self._generated = [Generated() for _ in range(self._params.get("n", 1))]
        seed, calls = self._params.get("seed"), []
        for index, generated in enumerate(self._generated):
            params = self._params | {"n": 1}
            if seed is not None:
                params["seed"] = seed + index  # as vLLM seeds the choices of one request
            calls.append(
                asyncio.create_task(self._sample(generated, prompt, keys | {"sampling_params": params}))
            )
        try:
            await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _transfer_params(self) -> Json | None:
        try:
            return msgspec.json.decode(self._body, type=_Transfer).kv_transfer_params
        except ValueError:  # the body may hold NaN or half an emoji, which vLLM takes and msgspec does not
            body = await self._order.mend(self._body)
            return msgspec.json.decode(body, type=_Transfer).kv_transfer_params

    async def _sample(self, generated: Generated, prompt: bytes, keys: Json) -> None:
        images = self._order.images
        ids = collapsed(prompt, self._ranges, images.token) if images else prompt
        body = [b'{"token_ids":[', ids, b"],", *self._order.with_images([_encode(keys)[1:]])]
        is_proved = not images
        async with aclosing(self._post(GENERATE_PATH, body)) as chunks:
            async for chunk in chunks:
                generated.feed(chunk)
                if not is_proved and generated.token_ids:
                    is_proved = bytes(generated.echoed_prompt or b"")[1:-1] == prompt
                    if not is_proved:
                        raise Unfit("the engine expanded the images to other ids than it had rendered")
        if not generated.finish_reason:
            raise UpstreamError("the stream ended before the turn did")

    async def _derender(self, choice: Json) -> Derendered:
        response = {"choices": [choice | {"index": 0}]}
        opening = _encode({"model": self._model or "", "generate_response": response})[:-1]
        request = self._request(NO_STREAM | _NO_CONVERSATION | {"include_reasoning": True})
        body = [opening, b',"chat_request":', *request, b"}"]
        return (await self._ask(f"{self._chat_path}/derender", body, _DerenderAnswer)).choices[0]

    async def _ask(self, path: str, body: Pieces, shape: type[T]) -> T:
        async with aclosing(self._post(path, body)) as chunks:
            raw = b"".join([chunk async for chunk in chunks])
        try:
            return msgspec.json.decode(raw, type=shape)
        except ValueError as error:
            raise UpstreamError(f"the answer of {path} cannot be read: {error}") from error
