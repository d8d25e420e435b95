"""One model call over HTTP: its reply, the faults that break its connection, and its entry in the tap."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from gateway.simulator import prompts
from gateway.simulator.engine import Generation, SimulatedChoice, SimulatedEngine
from gateway.simulator.policy import plan_reply
from gateway.simulator.protocol import ApiError, GenerationRequest, Json, parse
from gateway.simulator.replies import ChatReply, CompletionReply, SimulatedReply
from gateway.simulator.sglang_replies import (
    SglangChatReply,
    SglangCompletionReply,
    SglangNativeReply,
    read_native,
)
from gateway.simulator.token_route import GENERATE_PATH, GenerateReply, read_generate

ResetConnection = Callable[[Scope], Awaitable[None]]
_ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
_READERS = {GENERATE_PATH: read_generate, "/generate": read_native}
_REPLIES: dict[tuple[str, str], type[SimulatedReply]] = {
    ("vllm", "/v1/chat/completions"): ChatReply,
    ("vllm", "/v1/completions"): CompletionReply,
    ("vllm", GENERATE_PATH): GenerateReply,
    ("sglang", "/v1/chat/completions"): SglangChatReply,
    ("sglang", "/v1/completions"): SglangCompletionReply,
    ("sglang", "/generate"): SglangNativeReply,
}


class SimulatedExchange:
    def __init__(
        self, engine: SimulatedEngine, request: Request, body: bytes, reset: ResetConnection
    ) -> None:
        self._engine, self._body, self._reset_connection = engine, body, reset
        self._path, self._headers = request.scope["path"], dict(request.headers)
        rank = self._headers.get("x-data-parallel-rank", "")
        self._rank = int(rank) if rank.isdecimal() else None
        self._chat = self._path == "/v1/chat/completions"
        self._generation: Generation | None = None
        self._pretokenized = False
        self._status: int | None = None
        self._running = True
        self._cancelled = False
        self._was_reset = False

    def tapped(self) -> Json:
        generation = self._generation
        return {
            "path": self._path,
            "headers": self._headers,
            "body_base64": base64.b64encode(self._body).decode(),
            "prompt_token_ids": generation and generation.prompts[0],
            "pretokenized": self._pretokenized,
            "choices": [_tapped_choice(choice) for choice in generation.choices] if generation else [],
            "model": generation and generation.call.model,
            "weights": generation and generation.weights,
            "weight_version": generation and generation.weight_version,
            "cached_tokens": generation and generation.cached_tokens,
            "cache_salt": generation and generation.call.cache_salt,
            "max_tokens": generation and generation.call.token_limit,
            "data_parallel_rank": self._rank,
            "status": self._status,
            "cancelled": self._cancelled,
            "running": self._running,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # `send` is silent after a disconnect, so `receive` is watched for it.
        answering = asyncio.ensure_future(self._answer(scope, send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if self._was_reset:
                await leaving
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, send: Send) -> None:
        self._engine.counts["requests"] += 1
        try:
            self._generation = generation = self._accept()
            shape = _REPLIES[self._engine.options.engine, self._path]
            reply = shape(self._engine, generation, self._headers.get("x-request-id"))
            if generation.call.stream and reply.fault != "reset_before_headers":
                await self._stream(reply, scope, send)
            else:
                await self._whole(reply, scope, send)
        except ApiError as error:
            body = msgspec.json.encode(error.body_for(self._engine.options.engine))
            await self._start(send, error.status, len(body))
            await _write(send, body, last=True)
        except asyncio.CancelledError:
            self._cancelled = not self._was_reset
            self._engine.counts["cancelled"] += self._cancelled
            raise
        finally:
            self._running = False
            self._engine.notify()

    def _accept(self) -> Generation:
        engine = self._engine
        options, tokenizer = engine.options, engine.tokenizer
        read = _READERS.get(self._path)
        call = read(self._body) if read else parse(self._body, GenerationRequest)
        named_model = call.model
        if options.is_sglang:
            prompts.choose_sglang_model(options, call)
        prompts.check_call(options, call, self._chat)
        if self._chat:
            self._pretokenized = bool(prompts.given_ids(options, call))
            ids = [prompts.chat_prompt(options, tokenizer, call)]
        elif self._path == GENERATE_PATH:
            self._pretokenized, ids = True, [prompts.generate_prompt(options, tokenizer, call)]
        else:
            call.max_tokens = 16 if call.max_tokens is None else call.max_tokens
            ids = prompts.completion_prompts(options, tokenizer, call)
        prompts.check_signals(options, call, len(ids[0]))
        if options.failing or not options.healthy:
            raise ApiError(_ENGINE_DEAD, 500, "InternalServerError")
        if options.nan_logprobs and call.prompt_logprobs is not None:
            raise ApiError("Out of range float values are not JSON compliant: nan")
        script = engine.take_script(call, ids)
        if script.fault == "unhealthy":
            engine.configure(healthy=False)
            raise ApiError(_ENGINE_DEAD, 500, "InternalServerError")
        if script.fault == "error":
            kind = "InternalServerError" if script.status >= 500 else "BadRequestError"
            raise ApiError("The script asked for this error.", script.status, kind)
        choices = [
            SimulatedChoice(index, prompt, plan_reply(options, tokenizer, call, script, prompt, index))
            for index, prompt in enumerate(prompt for prompt in ids for _ in range(call.n or 1))
        ]
        # The tap keeps the raw body, and needs no second copy.
        call.messages = call.content_parts = call.kv_transfer_params = call.input_ids = None
        return Generation(
            call, script, ids, choices, options.weights, options.weight_version, self._rank or 0, named_model
        )

    async def _whole(self, reply: SimulatedReply, scope: Scope, send: Send) -> None:
        async with aclosing(self._engine.generate(reply.generation)) as steps:
            async for _ in steps:
                pass
        if reply.fault == "reset_before_headers":
            return await self._reset(scope)
        body = msgspec.json.encode(reply.whole())
        if reply.fault == "early_end":
            body = body[: len(body) // 2]
        await self._start(send, 200, len(body))
        if reply.fault == "reset_after_events":
            await _write(send, body[: len(body) // 2])
        if reply.fault in ("reset_after_headers", "reset_after_events"):
            return await self._reset(scope)
        return await _write(send, body, last=True)

    async def _stream(self, reply: SimulatedReply, scope: Scope, send: Send) -> None:
        script = reply.generation.script
        cuts = {"reset_after_headers": 0, "reset_after_events": script.after, "early_end": script.after}
        cut_at, sent = cuts.get(script.fault or ""), 0
        if script.hold is None or script.hold_at is not None:
            await self._start(send, 200, None)
        async with aclosing(self._engine.generate(reply.generation)) as steps:
            async for choice in steps:
                if self._status is None:
                    await self._start(send, 200, None)
                for event in reply.events(choice) if choice.index in reply.choices else ():
                    if sent != cut_at:
                        await _write(send, _frame(event))
                        sent += 1
                if sent == cut_at:
                    break
        if cut_at is None:
            for event in reply.closing_events():
                await _write(send, _frame(event))
            await _write(send, b"data: [DONE]\n\n")
        elif script.fault != "early_end":
            return await self._reset(scope)
        return await _write(send, b"", last=True)

    async def _start(self, send: Send, status: int, length: int | None) -> None:
        self._status = status
        if length is None:
            headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        else:
            headers = [(b"content-length", b"%d" % length), (b"content-type", b"application/json")]
        if request_id := self._headers.get("x-request-id"):
            headers.append((b"x-request-id", request_id.encode("latin-1")))
        await send({"type": "http.response.start", "status": status, "headers": headers})

    async def _reset(self, scope: Scope) -> None:
        self._was_reset = True
        await self._reset_connection(scope)


def _frame(event: Json) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


async def _write(send: Send, body: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not last})


def _tapped_choice(choice: SimulatedChoice) -> Json:
    return {
        "index": choice.index,
        "prompt_token_ids": choice.prompt,
        "token_ids": choice.token_ids,
        "logprobs": [step.logprob for step in choice.steps if step.token is not None],
        "candidates": [step.candidates for step in choice.steps],
        "masks": [step.mask for step in choice.steps],
        "text": choice.text,
        "finish_reason": choice.finish_reason,
    }
