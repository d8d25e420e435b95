"""Asking a worker for the logprobs of given tokens."""

import uuid

import msgspec

from gateway.engines.client import Engine, EngineError
from gateway.engines.vllm.reply import MISSING_LOGPROB


class _Logprob(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None]


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]


async def score(engine: Engine, model: str | None, ids: list[int], timeout_s: float) -> list[float | None]:
    """Position i describes token i, and is None where the worker gave nothing. No cached state is used."""
    body = {
        "model": model,
        "prompt": ids,
        "max_tokens": 1,
        "prompt_logprobs": 0,
        "cache_salt": uuid.uuid4().hex,
    }
    raw = await engine.fetch("POST", f"{engine.api_path}/completions", body, timeout_s)
    try:
        [choice] = msgspec.json.decode(raw, type=_Reply).choices
    except ValueError as error:
        raise EngineError(f"it gave no prompt_logprobs: {error}", 200) from error
    if len(choice.prompt_logprobs) != len(ids):
        raise EngineError(f"it gave {len(choice.prompt_logprobs)} prompt_logprobs for {len(ids)} tokens", 200)
    found = (
        entry.get(token) if entry else None for token, entry in zip(ids, choice.prompt_logprobs, strict=True)
    )
    return [one.logprob if one and one.logprob != MISSING_LOGPROB else None for one in found]
