"""Every key of vLLM's chat and completions requests. A test holds this table against the engine's own schema."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from gateway.engines.key_table import Effect, Key, KeyTable
from gateway.engines.request import Request
from gateway.engines.strict_tools import has_strict_tool
from gateway.engines.values import as_float


# Read as one of these three, a large schema or a long list of ids costs the relay nothing.
class _Typed(TypedDict, total=False):
    type: Any


class _AnyList(msgspec.Struct, array_like=True):
    """Takes any array, and keeps none of it."""


class _Transfer(TypedDict, total=False):
    prompt_token_ids: _AnyList | _Typed | str | float | bool | None


class _Format(TypedDict):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]


_Other = str | _AnyList | float | bool | None
_Object = dict[str, Any]
_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_CountOrAll = Annotated[int, Meta(ge=-1)]
_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Text = Annotated[str, Meta(min_length=1)]
_Salt = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")]
_TokenIdText = Annotated[str, Meta(pattern=r"^\s*\+?\d+\s*$")]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def has_grammar(keys: Mapping[str, Any]) -> bool:
    """Whether a grammar holds the whole reply, and not only the tool calls that the model chooses to make."""
    forced_call = keys.get("tool_choice") not in (None, "auto", "none")
    return _has_format(keys) or forced_call or keys.get("structured_outputs") is not None


def has_own_prompt_ids(keys: Mapping[str, Any]) -> bool:
    transfer = keys.get("kv_transfer_params")
    return isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None


def _has_format(keys: Mapping[str, Any]) -> bool:
    wanted = keys.get("response_format")
    return isinstance(wanted, dict) and wanted.get("type") != "text"


def _may_call(request: Request) -> bool:
    return request.has_tools and request.options.get("tool_choice") != "none"


def _may_call_strictly(request: Request) -> bool:
    return request.tools is not None and _may_call(request) and has_strict_tool(request.tools)


def _has_bias(request: Request) -> bool:
    bias = request.options["logit_bias"]
    return isinstance(bias, dict) and any(as_float(value) != 0 for value in bias.values())


_harmless = partial(Key, Effect.HARMLESS)
_sampling = partial(Key, Effect.SAMPLING, stored=True)
_prompt = partial(Key, Effect.PROMPT)
_overrides_prompt = partial(Key, Effect.OVERRIDES_PROMPT)
_constrains = partial(Key, Effect.CONSTRAINS)
_tilts = partial(Key, Effect.TILTS, stored=True)
_steers = partial(Key, Effect.STEERS, stored=True)

KEYS: KeyTable = {
    "temperature": _sampling(Annotated[float, Meta(ge=0, le=2)]),
    "top_p": _sampling(Annotated[float, Meta(gt=0, le=1)]),
    "top_k": _sampling(_CountOrAll),
    "min_p": _sampling(Annotated[float, Meta(ge=0, le=1)]),
    "seed": _sampling(_Int64),
    "n": _sampling(Annotated[int, Meta(ge=1, le=16_384)], neutral=(1,), translatable=False),
    "max_tokens": _sampling(_Positive),
    "max_completion_tokens": _sampling(_Positive),
    "stop": _sampling(_Text | list[_Text]),
    "stop_token_ids": _sampling(list[_Count]),
    "ignore_eos": _sampling(bool, nullable=False),
    "repetition_detection": _sampling(dict[str, _Count]),
    "length_penalty": _sampling(float, nullable=False),  # only beam search reads it
    #
    "presence_penalty": _tilts(_Penalty, neutral=(0,)),
    "frequency_penalty": _tilts(_Penalty, neutral=(0,)),
    "repetition_penalty": _tilts(Annotated[float, Meta(gt=0, lt=1e308)], neutral=(1,)),
    "min_tokens": _tilts(_Count, neutral=(0,), nullable=False),
    "watermarking": _tilts(bool, neutral=(False,)),
    "logit_bias": _steers(dict[_TokenIdText, float], when=_has_bias),
    "allowed_token_ids": _steers(Annotated[list[_Count], Meta(min_length=1)]),
    "bad_words": _steers(list[_Text], neutral=([],), nullable=False),
    "use_beam_search": _steers(bool, neutral=(False,), nullable=False),
    "vllm_xargs": _steers(_Object, neutral=({},), stored=False),  # goes to custom logits processors
    "thinking_token_budget": Key(Effect.FORCES, _CountOrAll, neutral=(-1,), from_text=False, stored=True),
    #
    "response_format": _constrains(
        _Format, when=lambda request: _has_format(request.options), skim_as=_Typed | _Other, stored=True
    ),
    "structured_outputs": _constrains(
        Annotated[_Object, Meta(min_length=1)], skim_as=_Typed | _Other, stored=True
    ),
    "tool_choice": _constrains(
        Literal["none", "auto", "required"] | _Object, neutral=("none", "auto"), skim_as=Any, stored=True
    ),
    "tools": _constrains(when=_may_call_strictly, pinnable=False),
    "parallel_tool_calls": _constrains(bool, neutral=(True,), when=_may_call),
    #
    "model": _prompt(str),
    "messages": _prompt(pinnable=False),
    "prompt": _prompt(pinnable=False),
    "suffix": _prompt(str),
    "chat_template": _prompt(str, for_template=True),
    "chat_template_kwargs": _prompt(_Object, for_template=True),
    "documents": _prompt(list[dict[str, str]], for_template=True),
    "reasoning_effort": _prompt(_Effort, for_template=True),
    "add_special_tokens": _prompt(bool, nullable=False, for_template=True),
    "add_generation_prompt": _prompt(bool, nullable=False),
    "continue_final_message": _prompt(bool, nullable=False),
    "media_io_kwargs": _prompt(_Object),
    "mm_processor_kwargs": _prompt(_Object),
    "ec_transfer_params": _prompt(_Object),
    "truncation_side": _prompt(Literal["left", "right"]),
    "truncate_prompt_tokens": _overrides_prompt(_CountOrAll),
    "prompt_embeds": _overrides_prompt(),
    "kv_transfer_params": _overrides_prompt(
        _Object,
        when=lambda request: bool(request.messages) and has_own_prompt_ids(request.options),
        skim_as=_Transfer | _Other,
        pinnable=False,
    ),
    #
    "stream": _harmless(bool, pinnable=False),
    "stream_options": _harmless(_Object, skim_as=Any, pinnable=False),
    "stream_interval": _harmless(_Positive),
    "include_reasoning": _harmless(bool, nullable=False, skim_as=Any, pinnable=False),
    "echo": _harmless(bool, neutral=(False,), skim_as=Any, translatable=False),
    "logprobs": _harmless(bool | _CountOrAll, skim_as=Any),
    "top_logprobs": _harmless(_CountOrAll, from_text=False, skim_as=Any),
    "logprob_token_ids": _harmless(Annotated[list[_Count], Meta(max_length=128)], skim_as=Any),
    "prompt_logprobs": _harmless(_CountOrAll, from_text=False),
    "return_token_ids": _harmless(bool, skim_as=Any),
    "return_weight_versions": _harmless(bool, skim_as=Any),
    "return_tokens_as_token_ids": _harmless(bool),
    "return_token_offsets": _harmless(bool),
    "return_prompt_text": _harmless(bool),
    "return_mm_kwargs": _harmless(bool),
    "mm_payload": _harmless(Literal["tensors", "none"]),
    "routed_experts_prompt_start": _harmless(_Count, nullable=False),
    "include_stop_str_in_output": _harmless(bool, nullable=False, stored=True),
    "skip_special_tokens": _harmless(bool, nullable=False),
    "spaces_between_special_tokens": _harmless(bool, nullable=False),
    "cache_salt": _harmless(_Salt, skim_as=Any),
    "priority": _harmless(_Int64, nullable=False),
    "request_id": _harmless(str, nullable=False),
    "session_id": _harmless(str),
    "user": _harmless(str),
    # OpenAI's SDKs send these, and vLLM ignores them.
    **dict.fromkeys(
        """metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention verbosity
        modalities prediction web_search_options""".split(),
        _harmless(),
    ),
}
