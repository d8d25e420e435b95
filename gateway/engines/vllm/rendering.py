"""Having a worker turn messages into token ids, and giving it ids in place of messages."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from gateway.engines.client import Engine, EngineError
from gateway.engines.request import Request

T = TypeVar("T")

CHAT_TIMEOUT_S = 120.0  # a one-token call queues like any other
TOKENIZE_TIMEOUT_S = 30.0

# Pane's own calls share no cache entries with rollouts, whichever weights they meet.
_ONE_TOKEN = {
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "stream": False,
    "stream_options": None,
    "include_reasoning": True,
    "return_token_ids": True,
    "cache_salt": "pane-probe",
}
_OVERFLOW = re.compile(rb"Input length \((\d+)\) exceeds model's maximum context length \((\d+)\)")


class Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int | None = None


class _Echoed(msgspec.Struct):
    prompt_token_ids: list[int]


class _Detokenized(msgspec.Struct):
    prompt: str


async def tokenize(engine: Engine, **body: Any) -> Tokenized:
    return _read(await engine.fetch("POST", "/tokenize", body, TOKENIZE_TIMEOUT_S), Tokenized, "/tokenize")


async def detokenize(engine: Engine, ids: list[int]) -> str:
    raw = await engine.fetch("POST", "/detokenize", {"tokens": ids})
    return _read(raw, _Detokenized, "/detokenize").prompt


async def chat_prompt(engine: Engine, body: dict[str, Any]) -> list[int]:
    """The prompt that the chat route really builds, from a one-token call."""
    path = f"{engine.api_path}/chat/completions"
    raw = await engine.fetch("POST", path, body | _ONE_TOKEN, CHAT_TIMEOUT_S)
    return _read(raw, _Echoed, path).prompt_token_ids


def _read(raw: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except msgspec.DecodeError as error:
        raise EngineError(f"{path} gave an unexpected answer: {error}", 200) from error


def as_tokenize_keys(template_arguments: dict[str, Any]) -> dict[str, Any]:
    """The chat route hands some top-level keys to the template; /tokenize takes them only as keyword arguments."""
    keys = dict(template_arguments)
    passed = dict(keys.pop("chat_template_kwargs", {}))
    if documents := keys.pop("documents", None):
        passed["documents"] = documents
    if effort := keys.pop("reasoning_effort", None):
        passed["reasoning_effort"] = effort
        passed.setdefault("enable_thinking", effort != "none")
    return keys | {"chat_template_kwargs": passed} if passed else keys


def why_ids_do_not_apply(request: Request) -> str | None:
    options = request.options
    for name in ("echo", "return_prompt_text", "truncate_prompt_tokens", "continue_final_message"):
        if options.get(name):
            return f"the request sets {name}"
    if not options.get("add_generation_prompt", True):
        return "the request turns add_generation_prompt off"
    if not isinstance(options.get("chat_template_kwargs", {}), dict):
        return "chat_template_kwargs is not an object"
    transfer = options.get("kv_transfer_params", {})
    if not isinstance(transfer, dict) or transfer.get("prompt_token_ids") is not None:
        return "the request brings its own prompt ids"
    return None


def prompt_key(request: Request, id_text: Sequence[bytes | memoryview]) -> tuple[bytes, slice]:
    """The key that replaces templating, joined to the client's own, and where the ids' text lies in it."""
    own = {**request.options.get("kv_transfer_params", {})}
    own.pop("prompt_token_ids", None)
    opening = b'"kv_transfer_params":%s%s"prompt_token_ids":[' % (
        msgspec.json.encode(own)[:-1],
        b"," if own else b"",
    )
    key = b"".join((opening, *id_text[:-1], id_text[-1][:-1], b"]}"))
    return key, slice(len(opening), -2)


def in_usual_words(error_body: bytes) -> bytes:
    """vLLM refuses overlong ids in other words than overlong messages, and harnesses compact only on the latter."""
    overflow = _OVERFLOW.search(error_body)
    if overflow is None:
        return error_body
    limit = int(overflow[2])
    message = (
        f"This model's maximum context length is {limit} tokens. However, your prompt contains at least "
        f"{limit + 1} input tokens, which exceeds this limit even without any output tokens. "
        f"Please reduce the length of the input prompt. (parameter=input_tokens, value={limit + 1})"
    )
    error = {"message": message, "type": "BadRequestError", "param": "input_tokens", "code": 400}
    return msgspec.json.encode({"error": error})
