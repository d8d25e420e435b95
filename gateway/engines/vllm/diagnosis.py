"""Finding out what a worker supports, with reads and short generations that leave its other work alone."""

from functools import partial
from typing import Any

from gateway.engines.client import EngineClient, EngineError
from gateway.engines.protocol import Diagnosis, Finding
from gateway.engines.reply import Choice, TokenLimits, Usage
from gateway.engines.soundness import logprob_problems, token_problems
from gateway.engines.vllm.rendering import CHAT_TIMEOUT_S
from gateway.engines.vllm.reply import read_reply
from gateway.engines.vllm.report import served_models

DEV_MODE = "start vLLM with VLLM_SERVER_DEV_MODE=1"
NEWER_VLLM = "no flag adds this: use vLLM 0.32 or newer, and no proxy that drops unknown keys"
TOOL_PARSER = "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"

_CAPTURE = {"return_token_ids": True, "logprobs": True, "temperature": 0, "cache_salt": "pane-probe"}
_GREETING = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4}
_CACHED_WORDS = 1100  # a hit needs a whole block, and hybrid models have blocks of up to about 1,000 tokens
_TOOL_REQUEST = {
    "messages": [{"role": "user", "content": "Call the tool `look` with the note `weather`."}],
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "look",
                "description": "Look something up.",
                "parameters": {
                    "type": "object",
                    "properties": {"note": {"type": "string", "enum": ["weather"]}},
                    "required": ["note"],
                },
            },
        }
    ],
    "chat_template_kwargs": {"enable_thinking": False},
    "max_tokens": 96,
    "stream": True,
    "stream_options": {"include_usage": True},
}


async def token_ids(client: EngineClient) -> Finding:
    choice, usage = await _chat(client, _GREETING)
    counts = (choice.prompt_ids.count(), len(choice.token_ids))
    detail = f"{counts[0]} prompt ids and {counts[1]} sampled ids"
    if counts == (usage.prompt_tokens, usage.completion_tokens):
        return Finding(True, f"{detail}, as usage says")
    return Finding(
        False, f"{detail}, but usage says {usage.prompt_tokens} and {usage.completion_tokens}", NEWER_VLLM
    )


async def logprobs(client: EngineClient) -> Finding:
    choice, usage = await _chat(client, _GREETING)
    if problems := logprob_problems(choice):
        return Finding(False, "; ".join(problems), NEWER_VLLM)
    detail = f"{len(choice.logprobs)} for {usage.completion_tokens} sampled tokens"
    if len(choice.logprobs) == usage.completion_tokens:
        return Finding(True, detail)
    return Finding(False, detail, NEWER_VLLM)


async def streamed_tool_call_ids(client: EngineClient) -> Finding:
    """A parser that holds text back must still send each token's id."""
    try:
        choice, usage = await _chat(client, _TOOL_REQUEST)
    except EngineError as error:
        if error.status != 400:
            raise
        return Finding(False, str(error), TOOL_PARSER)
    call = "a streamed tool call"
    if not choice.message.get("tool_calls"):
        call = "a forced call (the model made none by itself)"
        forced = {"tool_choice": {"type": "function", "function": {"name": "look"}}}
        choice, usage = await _chat(client, _TOOL_REQUEST | forced)
    if not choice.message.get("tool_calls"):
        return Finding(None, "no tool call came back, even when forced", TOOL_PARSER)
    ids, total = len(choice.token_ids), usage.completion_tokens
    detail = f"{ids} ids and {len(choice.logprobs)} logprobs for the {total} tokens of {call}"
    problems = token_problems(choice)
    if ids == total and not problems:
        return Finding(True, detail)
    return Finding(
        False,
        "; ".join([detail, *problems]),
        "use vLLM 0.32 or newer or another --tool-call-parser, or do not stream",
    )


async def cached_token_usage(client: EngineClient) -> Finding:
    length = next(iter((await served_models(client)).values()))
    words = min(_CACHED_WORDS, (length or 1 << 20) // 2)
    request = {"messages": [{"role": "user", "content": " the" * words}], "max_tokens": 1}
    await _chat(client, request)
    _, usage = await _chat(client, request)
    cached = usage.cached_tokens
    if cached is None:
        remedy = "start vLLM with --enable-prompt-tokens-details and --enable-prefix-caching"
        return Finding(False, "usage does not count cached tokens", remedy)
    detail = f"{cached} of a repeated prompt's {usage.prompt_tokens} tokens were cached"
    return (
        Finding(True, detail) if cached else Finding(False, detail, "start vLLM with --enable-prefix-caching")
    )


async def logprobs_mode(client: EngineClient) -> Finding:
    try:
        info = await client.call("GET", "/server_info?config_format=json")
        mode = info["vllm_config"]["model_config"]["logprobs_mode"]
    except EngineError as error:
        if error.status != 404:
            raise
        return Finding(None, "/server_info is not served", DEV_MODE)
    except (LookupError, TypeError):
        return Finding(None, "/server_info does not name it")
    if mode in ("raw_logprobs", "processed_logprobs"):
        when = "before" if mode == "raw_logprobs" else "after"
        return Finding(True, f"{when} temperature and top-p; give `pane serve` --logprobs-mode {mode}")
    return Finding(False, f"{mode} are not logprobs", "start vLLM with --logprobs-mode processed_logprobs")


async def serves_post(client: EngineClient, path: str) -> Finding:
    """Asks with GET, which a route that exists refuses as 405 without acting."""
    try:
        await client.fetch("GET", path)
    except EngineError as error:
        if error.status == 405:
            return Finding(True, f"POST {path} is served (not called)")
        if error.status == 404:
            return Finding(False, f"{path} is not served", DEV_MODE)
        raise
    return Finding(None, f"{path} answers GET, unlike vLLM's")


async def _chat(client: EngineClient, request: dict[str, Any]) -> tuple[Choice, Usage]:
    path = f"{client.api_path}/chat/completions"
    raw = await client.compute(path, request | _CAPTURE, CHAT_TIMEOUT_S)
    try:
        reply = read_reply(raw, TokenLimits(), streamed=bool(request.get("stream")))
    except ValueError as error:
        raise EngineError(f"{path} gave an unexpected answer: {error}", 200) from error
    if 0 not in reply.choices or reply.usage is None:
        raise EngineError(
            f"{path} answered without a choice or usage: {reply.error or 'no error given'}", 200
        )
    return reply.choices[0], reply.usage


DIAGNOSIS = Diagnosis(
    generating={
        "token ids": token_ids,
        "logprobs": logprobs,
        "streamed tool-call ids": streamed_tool_call_ids,
        "cached-token usage": cached_token_usage,
    },
    reading={
        "pause": partial(serves_post, path="/pause"),
        "cache reset": partial(serves_post, path="/reset_prefix_cache"),
        "logprobs mode": logprobs_mode,
    },
    if_ids_are_ignored=NEWER_VLLM,
    if_template_fails="start vLLM with a --chat-template that renders each message in its place",
)
