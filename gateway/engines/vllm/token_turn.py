"""A chat turn by vLLM's token route, for what the chat route cannot take or give.

    /v1/chat/completions/render     the request  ->  sampling parameters, and the prompt's ids unless Pane has them
    /inference/v1/generate          those        ->  sampled ids and logprobs
    /v1/chat/completions/derender   those ids    ->  reasoning, text and tool calls

The result is written as the chat route would have written it, so the rest of Pane sees no difference. Derender can
stream too, but each of its calls takes the whole prompt again. So the harness gets the turn when it is complete.
"""

import asyncio
import time
from contextlib import aclosing
from typing import TypeVar

import msgspec

from gateway.dialects.restream import extending
from gateway.engines.overflow import overflow_error, overflow_message
from gateway.engines.protocol import (
    Answered,
    Begun,
    ImagePlan,
    Json,
    Pieces,
    Post,
    Rejected,
    TokenOrder,
    Unfit,
)
from gateway.engines.request import is_true
from gateway.engines.splice import NO_STREAM, splice
from gateway.engines.values import as_int
from gateway.engines.vllm.capture import candidates_to_ask
from gateway.engines.vllm.continuing import params_for_the_rest, stop_across_cut
from gateway.engines.vllm.generated import Generated
from gateway.engines.vllm.images import collapsed, image_ranges
from gateway.http.pool import UpstreamError

T = TypeVar("T")

GENERATE_PATH = "/inference/v1/generate"
# Where only the request's other keys are needed, this spares the engine its conversation.
_NO_CONVERSATION = {"messages": [{"role": "user", "content": "."}]}
_HANDED_ON = ("model", "cache_salt", "priority", "reasoning_ended", "reasoning_parser_kwargs")
_TEXT_KEYS = ("content", "reasoning")

_encode = msgspec.json.encode


class _ParsedChoice(msgspec.Struct):
    message: Json
    logprobs: Json | None = None


class _Parsed(msgspec.Struct):
    choices: tuple[_ParsedChoice]


class _Transfer(msgspec.Struct):
    kv_transfer_params: Json | None = None


class _Detokenized(msgspec.Struct):
    prompt: str


class _Names(msgspec.Struct):
    model: str | None = None
    request_id: str = ""


class VllmTokenTurn:
    def __init__(self, api_path: str, order: TokenOrder) -> None:
        self._chat_path = f"{api_path}/chat/completions"
        self._order = order
        self._own = order.head.keys | order.keys
        self._generated: list[Generated] = []
        self._is_joined = False  # whether that holds the tokens from before a cut too

    async def run(self, post: Post) -> Answered:
        self._post = post
        order = self._order
        keys = NO_STREAM | {"mm_payload": "none"} | (_NO_CONVERSATION if order.prompt else {})
        request = self._request(keys) if order.prompt else order.with_images(self._request(keys))
        rendered = await self._ask(f"{self._chat_path}/render", request, dict[str, msgspec.Raw])
        prompt = order.prompt or bytes(rendered["token_ids"])[1:-1]
        planned = order.images or ImagePlan(0, [])
        self._ranges = planned.ranges if order.prompt else image_ranges(rendered.get("features"))
        if len(self._ranges) != len(planned.urls):  # without its image, the model would answer blind
            raise Unfit(f"the prompt has {len(self._ranges)} images, and the messages {len(planned.urls)}")
        self._params = self._sampling_params(msgspec.json.decode(rendered["sampling_params"]), prompt)
        self._names = _Names(**{key: msgspec.json.decode(rendered[key]) for key in ("model", "request_id")})
        self._prompt, handed_on = prompt, {key: rendered[key] for key in _HANDED_ON if key in rendered}
        if begun := order.begun:
            self._params = params_for_the_rest(self._params, len(begun.token_ids))
            await self._generate(handed_on, b"%s,%s" % (prompt, _encode(begun.token_ids)[1:-1]))
            await self._join(begun)
        else:
            await self._generate(handed_on, prompt)
        return await self._answer(prompt)

    def progress(self) -> Begun | None:
        if len(self._generated) != 1:
            return None
        generated, order = self._generated[0], self._order
        if order.begun and not self._is_joined:
            generated.put_before(order.begun)
            self._is_joined = True
        images = order.images and ImagePlan(order.images.token, order.images.urls, self._ranges)
        return generated.as_begun(self._prompt, images)

    async def _join(self, begun: Begun) -> None:
        async def detokenize(ids: list[int]) -> str:
            request = _encode({"model": self._names.model, "tokens": ids})
            return (await self._ask("/detokenize", [request], _Detokenized)).prompt

        [generated], self._is_joined = self._generated, True
        generated.put_before(begun)
        if (stops := self._params.get("stop")) and generated.finish_reason != "abort":
            await stop_across_cut(generated, len(begun.token_ids), stops, detokenize)

    def _request(self, keys: Json) -> list[bytes | memoryview]:
        order = self._order
        return splice(order.body.removeprefix(b"\xef\xbb\xbf"), order.head, order.keys | keys)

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
        if isinstance(self._own.get("kv_transfer_params"), dict):  # render does not hand it on
            keys["kv_transfer_params"] = msgspec.json.decode(
                self._order.body, type=_Transfer
            ).kv_transfer_params
        if images := self._order.images:
            keys["content_parts"] = [{"type": "image_url", "url": url} for url in images.urls]
        self._generated = [Generated() for _ in range(self._params.get("n", 1))]
        seed, calls = self._params.get("seed"), []
        for index, generated in enumerate(self._generated):
            params = (
                self._params | {"n": 1} | ({} if seed is None else {"seed": seed + index})
            )  # as vLLM seeds them
            calls.append(
                asyncio.create_task(self._sample(generated, prompt, keys | {"sampling_params": params}))
            )
        try:
            await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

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

    def _usage(self) -> Json | None:
        usages = [each.usage for each in self._generated if each.usage]
        if len(usages) < len(self._generated):
            return None
        sampled = sum(usage.get("completion_tokens") or 0 for usage in usages)
        return usages[0] | {
            "completion_tokens": sampled,
            "total_tokens": usages[0].get("prompt_tokens", 0) + sampled,
        }

    async def _answer(self, prompt: bytes) -> Answered:
        shown, recorded = [], []
        for index, sampled in enumerate(self._generated):
            message = self._after_shown(await self._message(sampled), sampled)
            has_called = message.get("tool_calls") and not isinstance(self._own.get("tool_choice"), dict)
            choice = {
                "index": index,
                "message": message,
                "logprobs": None,
                "finish_reason": "tool_calls"
                if has_called and sampled.finish_reason == "stop"
                else sampled.finish_reason,
                "stop_reason": sampled.stop_reason,
                "token_ids": sampled.token_ids,
            }
            entries = await self._recorded_logprobs(sampled)
            recorded.append(
                choice
                | {
                    "logprobs": {"content": entries},
                    "weight_versions": sampled.weight_versions,
                }
                | {"routed_experts": sampled.routed_experts, "sampling_mask": sampled.sampling_mask or None}
            )
            if is_true(self._own.get("logprobs")) and sampled.token_ids:
                choice["logprobs"] = await self._spelled_logprobs(sampled)
            if self._own.get("routed_experts_prompt_start") is not None:
                choice["routed_experts"] = sampled.routed_experts
            shown.append(choice)
        head = {"id": self._names.request_id, "object": "chat.completion", "created": int(time.time())}
        head["model"] = self._names.model
        # This route runs the ids that it is given. Where it does not echo them, the usage confirms their number.
        tail = {
            "usage": self._usage(),
            "prompt_token_ids": self._generated[0].echoed_prompt or msgspec.Raw(b"[%s]" % prompt),
        }
        record = head | {"choices": recorded, "image_ranges": self._ranges} | tail
        return Answered(200, _encode(head | {"choices": shown} | tail), _encode(record))

    def _after_shown(self, message: Json, sampled: Generated) -> Json:
        if (shown := self._order.shown) is None or sampled.finish_reason == "abort":
            return message
        if extended := extending(shown, message):
            return extended
        if sampled.finish_reason == "length":  # a call that is cut short parses only in a stream
            return shown
        raise Unfit("the whole turn does not begin with what the harness has had of it")

    async def _message(self, sampled: Generated) -> Json:
        """Derender spells out every token, whereas the chat route leaves out the token or string that stopped it."""
        ids = sampled.token_ids
        if sampled.finish_reason == "stop":
            if self._params.get("stop") and not isinstance(sampled.stop_reason, int):
                message = await self._parse(ids)
                if stop := self._cut_at_stop(message):
                    sampled.stop_reason = stop  # older releases do not name it
                    return message
            ids = ids[:-1]
        if not ids or sampled.finish_reason == "abort":
            return {"role": "assistant", "content": ""}
        return await self._parse(ids)

    def _cut_at_stop(self, message: Json) -> str | None:
        for key in _TEXT_KEYS:
            text = message.get(key) or ""
            if found := [(text.index(stop), stop) for stop in self._params["stop"] if stop in text]:
                at, stop = min(found)
                message[key] = text[:at] + stop * bool(self._params.get("include_stop_str_in_output"))
                return str(stop)
        return None

    async def _parse(self, ids: list[int]) -> Json:
        return (await self._derender({"token_ids": ids})).message

    async def _recorded_logprobs(self, sampled: Generated) -> list[msgspec.Raw] | list[Json]:
        """The tokens that a thinking budget forces are found by their spelling, which generate does not give."""
        if self._params.get("thinking_token_budget") is None or not sampled.logprobs:
            return sampled.logprobs
        spelled = (await self._spelled_logprobs(sampled) or {}).get("content") or []
        if len(spelled) != len(sampled.logprobs):
            return sampled.logprobs
        return [
            msgspec.json.decode(entry) | {"token": named["token"]}
            for entry, named in zip(sampled.logprobs, spelled, strict=True)
        ]

    async def _spelled_logprobs(self, sampled: Generated) -> Json | None:
        choice = {"token_ids": sampled.token_ids, "logprobs": {"content": sampled.logprobs}}
        logprobs, count = (await self._derender(choice)).logprobs, as_int(self._own.get("top_logprobs")) or 0
        for entry in logprobs["content"] if logprobs and count >= 0 else ():
            entry["top_logprobs"] = entry["top_logprobs"][:count]
        return logprobs

    async def _derender(self, choice: Json) -> _ParsedChoice:
        response = {"choices": [choice | {"index": 0}]}
        opening = _encode({"model": self._names.model or "", "generate_response": response})[:-1]
        request = self._request(NO_STREAM | _NO_CONVERSATION | {"include_reasoning": True})
        return (
            await self._ask(
                f"{self._chat_path}/derender", [opening, b',"chat_request":', *request, b"}"], _Parsed
            )
        ).choices[0]

    async def _ask(self, path: str, body: Pieces, shape: type[T]) -> T:
        async with aclosing(self._post(path, body)) as chunks:
            raw = b"".join([chunk async for chunk in chunks])
        try:
            return msgspec.json.decode(raw, type=shape)
        except ValueError as error:
            raise UpstreamError(f"the answer of {path} cannot be read: {error}") from error
