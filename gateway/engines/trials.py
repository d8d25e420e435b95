"""The checks of `pane doctor` that run the model. They are short, and leave the worker's other work alone."""

from typing import Any

import msgspec

from gateway.engines.client import COMPUTE_TIMEOUT_S, PROBE_SALT, EngineError, unexpected_answer
from gateway.engines.parsing import read_request
from gateway.engines.protocol import Engine, Finding, Wanted
from gateway.engines.reply import Choice, TokenLimits, Usage
from gateway.engines.skimming import skim
from gateway.engines.soundness import logprob_problems, token_problems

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


async def token_ids(engine: Engine) -> Finding:
    choice, usage = await _chat(engine, _GREETING)
    counts = (choice.prompt_ids.count(), len(choice.token_ids))
    detail = f"{counts[0]} prompt ids and {counts[1]} sampled ids"
    if counts == (usage.prompt_tokens, usage.completion_tokens):
        return Finding(True, f"{detail}, as usage says")
    detail += f", but usage says {usage.prompt_tokens} and {usage.completion_tokens}"
    return Finding(False, detail, engine.diagnosis.if_too_old)


async def logprobs(engine: Engine) -> Finding:
    choice, usage = await _chat(engine, _GREETING)
    if problems := logprob_problems(choice):
        return Finding(False, "; ".join(problems), engine.diagnosis.if_too_old)
    detail = f"{len(choice.logprobs)} for {usage.completion_tokens} sampled tokens"
    if len(choice.logprobs) == usage.completion_tokens:
        return Finding(True, detail)
    return Finding(False, detail, engine.diagnosis.if_too_old)


async def streamed_tool_call_ids(engine: Engine) -> Finding:
    """A parser that holds text back must still send each token's id."""
    try:
        choice, usage = await _chat(engine, _TOOL_REQUEST)
    except EngineError as error:
        if error.status != 400:
            raise
        return Finding(False, str(error), engine.diagnosis.if_no_tool_parser)
    call = "a streamed tool call"
    if not choice.message.get("tool_calls"):
        call = "a forced call (the model made none by itself)"
        forced = {"tool_choice": {"type": "function", "function": {"name": "look"}}}
        choice, usage = await _chat(engine, _TOOL_REQUEST | forced)
    if not choice.message.get("tool_calls"):
        return Finding(None, "no tool call came back, even when forced", engine.diagnosis.if_no_tool_parser)
    ids, total = len(choice.token_ids), usage.completion_tokens
    detail = f"{ids} ids and {len(choice.logprobs)} logprobs for the {total} tokens of {call}"
    problems = token_problems(choice)
    if ids == total and not problems:
        return Finding(True, detail)
    remedy = "use a newer release or another --tool-call-parser, or do not stream"
    return Finding(False, "; ".join([detail, *problems]), remedy)


async def cached_token_usage(engine: Engine) -> Finding:
    length = next(iter((await engine.monitor.models()).values()))
    words = min(_CACHED_WORDS, (length or 1 << 20) // 2)
    request = {"messages": [{"role": "user", "content": " the" * words}], "max_tokens": 1}
    await _chat(engine, request)
    _, usage = await _chat(engine, request)
    if (cached := usage.cached_tokens) is None:
        return Finding(False, "usage does not count cached tokens", engine.diagnosis.if_no_cache_count)
    detail = f"{cached} of a repeated prompt's {usage.prompt_tokens} tokens were cached"
    return Finding(True, detail) if cached else Finding(False, detail, engine.diagnosis.if_no_cache)


async def _chat(engine: Engine, request: dict[str, Any]) -> tuple[Choice, Usage]:
    """Asks as the relay would."""
    path, body = f"{engine.client.api_path}/chat/completions", msgspec.json.encode(request)
    keys = engine.capture(skim(body, "chat"), 1, TokenLimits(), Wanted()).keys
    # Greedy by top_k, because a server that records sampling masks refuses temperature 0.
    keys |= engine.salt_keys(PROBE_SALT, None) | {"temperature": 1, "top_k": 1}
    raw = await engine.client.compute(path, request | keys, COMPUTE_TIMEOUT_S)
    try:
        reply = engine.read_reply(
            raw, read_request(body, {}), TokenLimits(), streamed=bool(request.get("stream"))
        )
    except ValueError as error:
        raise unexpected_answer(path, error) from error
    if 0 not in reply.choices or reply.usage is None:
        raise EngineError(
            f"{path} answered without a choice or usage: {reply.error or 'no error given'}", 200
        )
    return reply.choices[0], reply.usage


TRIALS = {
    "token ids": token_ids,
    "logprobs": logprobs,
    "streamed tool-call ids": streamed_tool_call_ids,
    "cached-token usage": cached_token_usage,
}
