"""Turns a request into prompt ids, refusing what the engine refuses."""

from typing import Any

import msgspec

from gateway.simulator.images import expanded, urls_in
from gateway.simulator.options import Options
from gateway.simulator.protocol import (
    ApiError,
    GenerationRequest,
    Json,
    RenderRequest,
    bad_parameter,
    validation_error,
)
from gateway.simulator.template import has_media, render
from gateway.simulator.tokenizer import Tokenizer


def check_model(options: Options, name: str | None) -> None:
    if name and name != options.model and not options.is_sglang and options.adapter_path(name) is None:
        message = f"The model `{name}` does not exist. Valid aliases: {options.model}."
        raise ApiError(message, 404, "NotFoundError", "model")


def check_call(options: Options, call: GenerationRequest, chat: bool) -> None:
    if call.stream_options and not call.stream:
        raise bad_parameter("Stream options can only be defined when `stream=True`.", "stream_options")
    if not (call.messages if chat else call.prompt):
        raise validation_error("missing", "body.messages" if chat else "body.prompt", "Field required")
    if call.logprob_token_ids and (not call.logprobs if chat else call.logprobs is None):
        message = "when using `logprob_token_ids`, `logprobs` must be set to true."
        raise bad_parameter(message, "logprob_token_ids")
    if chat and call.top_logprobs and not call.logprobs:
        raise bad_parameter("when using `top_logprobs`, `logprobs` must be set to true.", "top_logprobs")
    # vLLM reads the value only after those two checks, to which "false" is therefore true.
    try:
        call.logprobs = msgspec.convert(call.logprobs, (bool if chat else bool | int) | None, strict=False)
    except msgspec.ValidationError as error:
        raise validation_error("value_error", "body.logprobs", str(error)) from error
    if any(
        not isinstance(tool.get("function"), dict) or "name" not in tool["function"]
        for tool in call.tools or ()
    ):
        raise validation_error("missing", "body.tools.function.name", "Field required")
    check_model(options, call.model)
    limit = call.token_limit
    if limit is not None and limit < 1 and not (limit == 0 and call.echo and not chat):
        raise bad_parameter(f"max_tokens must be at least 1, got {limit}.", "max_tokens", limit)


def check_signals(options: Options, call: GenerationRequest, length: int) -> None:
    """What only the engine behind the routes refuses."""
    if options.is_sglang:
        return
    if options.sampling_masks and ((call.top_k or 0) < 1 or call.temperature == 0):
        raise ApiError("", 500, "InternalServerError")
    if (start := call.routed_experts_prompt_start) > length:
        message = (
            f"routed_experts_prompt_start must be between 0 and the prompt length ({length}), inclusive."
        )
        raise bad_parameter(message, "routed_experts_prompt_start", start)


def checked_ids(tokenizer: Tokenizer, ids: Any) -> list[int]:
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise ApiError("Token ids must be a list of integers.")
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < len(tokenizer.vocabulary):
            raise ApiError(f"Token id {extreme} is out of vocabulary")
    return ids


def _encode(options: Options, tokenizer: Tokenizer, text: str, add_bos: bool) -> list[int]:
    try:
        return tokenizer.encode(options.bos_token + text if add_bos else text)
    except UnicodeEncodeError as error:
        raise ApiError(str(error)) from error


def tokenize(options: Options, tokenizer: Tokenizer, body: RenderRequest, route_arguments: Json) -> list[int]:
    if body.messages is not None:
        text = render(options, body, route_arguments)
        ids = _encode(options, tokenizer, text, bool(body.add_special_tokens))
        return expanded(tokenizer, ids, urls_in(body.messages)) if options.vision else ids
    if not isinstance(body.prompt, str):
        raise validation_error("missing", "body.prompt", "Field required")
    return _encode(options, tokenizer, body.prompt, body.add_special_tokens is not False)


def _check_length(options: Options, length: int, limit: int | None) -> None:
    """A prompt and `limit` that fit only apart pass: the reply is cut at the context's end."""
    most = options.max_model_len
    if options.is_sglang:
        return _check_sglang_length(most, length, limit or 0)
    if limit and limit > most:
        message = (
            f"max_tokens={limit} cannot be greater than max_model_len={most}. "
            "Please request fewer output tokens."
        )
        raise bad_parameter(message, "max_tokens", limit)
    if length > most:  # vLLM stops tokenizing one past the limit
        message = (
            f"This model's maximum context length is {most} tokens. However, your prompt contains at least "
            f"{most + 1} input tokens, which exceeds this limit even without any output tokens. "
            "Please reduce the length of the input prompt."
        )
        raise bad_parameter(message, "input_tokens", most + 1)
    if options.limit_must_fit and limit and length + limit > most:
        least = most - limit + 1
        message = (
            f"This model's maximum context length is {most} tokens. However, you requested {limit} output tokens "
            f"and your prompt contains at least {least} input tokens, for a total of at least {most + 1} tokens. "
            "Please reduce the length of the input prompt or the number of requested output tokens."
        )
        raise bad_parameter(message, "input_tokens", least)
    return _check_engine_length(options, length)


def _check_sglang_length(most: int, length: int, limit: int) -> None:
    if limit > most:
        raise ApiError(
            f"max_completion_tokens is too large: {limit}.This model supports at most {most} completion tokens."
        )
    if length >= most:
        raise ApiError(
            f"The input ({length} tokens) is longer than the model's context length ({most} tokens)."
        )
    if length + limit > most:
        raise ApiError(
            f"Requested token count exceeds the model's maximum context length of {most} tokens. You requested a "
            f"total of {length + limit} tokens: {length} tokens from the input messages and {limit} tokens for the "
            "completion. Please reduce the number of tokens in the input messages or the completion to fit within "
            "the limit."
        )


def _check_engine_length(options: Options, length: int) -> None:
    most = options.max_model_len
    if length > most:
        raise ApiError(f"Input length ({length}) exceeds model's maximum context length ({most}).")
    if length == most:
        raise bad_parameter("max_tokens must be at least 1, got 0.", "max_tokens", 0)
    if not length:
        raise ApiError("The decoder prompt cannot be empty")


def given_ids(options: Options, call: GenerationRequest) -> Any:
    """The ids that replace a chat request's template, if any."""
    if options.is_sglang:
        return call.input_ids if options.accept_prompt_token_ids else None
    ids = (call.kv_transfer_params or {}).get("prompt_token_ids")
    ignored = not ids or not options.accept_prompt_token_ids or call.echo or has_media(call.messages or [])
    return None if ignored else ids


def gives_ids(options: Options, call: GenerationRequest) -> bool:
    return bool(given_ids(options, call)) if call.messages else isinstance(call.prompt, list)


def choose_sglang_model(options: Options, call: GenerationRequest) -> None:
    """Any name means the base model, even an adapter's. Only "base:adapter" and `lora_path` choose one."""
    adapter = (call.model or "").partition(":")[2] or call.lora_path
    if adapter and options.adapter_path(adapter) is None:
        raise ApiError(f"Got LoRA adapter that has never been loaded: {adapter}")
    call.model = adapter or options.model


def engine_prompt(options: Options, tokenizer: Tokenizer, given: Any) -> list[int]:
    """Ids that go straight to the engine, past the checks of a rendered prompt."""
    ids = checked_ids(tokenizer, given)
    _check_engine_length(options, len(ids))
    return ids


def generate_prompt(options: Options, tokenizer: Tokenizer, call: GenerationRequest) -> list[int]:
    ids = checked_ids(tokenizer, call.prompt)
    if urls := [part["url"] for part in call.content_parts or ()]:
        if not options.vision:
            raise ApiError(f"{options.model} is not a multimodal model")
        ids = expanded(tokenizer, ids, urls, options.surplus_image_tokens)
    return engine_prompt(options, tokenizer, ids)


def chat_prompt(options: Options, tokenizer: Tokenizer, call: GenerationRequest) -> list[int]:
    if options.is_sglang and call.stream and call.return_token_ids:
        message = (
            "return_token_ids is not supported with streaming on /v1/chat/completions. "
            "Please set stream=false when using return_token_ids=true."
        )
        raise ApiError(message, kind="BadRequest")
    if given := given_ids(options, call):
        if options.is_sglang:
            _check_length(options, len(checked_ids(tokenizer, given)), call.token_limit)
        return engine_prompt(options, tokenizer, given)
    names = ("reasoning_effort", "documents", "tool_choice", "response_format")
    arguments = {name: value for name in names if (value := getattr(call, name)) is not None}
    if call.tools:
        arguments.setdefault("tool_choice", "auto")
    if call.reasoning_effort is not None:
        arguments["enable_thinking"] = call.reasoning_effort != "none"
    ids = tokenize(options, tokenizer, call, arguments)
    _check_length(options, len(ids), call.token_limit)
    return ids


def completion_prompts(options: Options, tokenizer: Tokenizer, call: GenerationRequest) -> list[list[int]]:
    several = isinstance(call.prompt, list) and not isinstance(call.prompt[0], int)
    prompts = [
        _encode(options, tokenizer, prompt, call.add_special_tokens is not False)
        if isinstance(prompt, str)
        else checked_ids(tokenizer, prompt)
        for prompt in (call.prompt if several else [call.prompt])
    ]
    for ids in prompts:
        _check_length(options, len(ids), call.token_limit)
    return prompts
