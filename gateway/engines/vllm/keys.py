"""Every key of vLLM's chat and completions requests. A test holds this table against the engine's own schema."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from gateway.engines.key_kinds import (
    IGNORED,
    AnyList,
    Count,
    CountOrAll,
    Format,
    Int64,
    Object,
    Other,
    Penalty,
    Positive,
    Text,
    TokenIdText,
    Typed,
    constrains,
    harmless,
    has_bias,
    has_format,
    may_call,
    may_call_strictly,
    overrides_prompt,
    prompt,
    sampling,
    steers,
    tilts,
)
from gateway.engines.key_table import Effect, Key, KeyTable


class _Transfer(TypedDict, total=False):
    prompt_token_ids: AnyList | Typed | str | float | bool | None


_Salt = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def has_grammar(keys: Mapping[str, Any]) -> bool:
    """Whether a grammar holds the whole reply, and not only the tool calls that the model chooses to make."""
    forced_call = keys.get("tool_choice") not in (None, "auto", "none")
    return has_format(keys) or forced_call or keys.get("structured_outputs") is not None


def has_own_prompt_ids(keys: Mapping[str, Any]) -> bool:
    transfer = keys.get("kv_transfer_params")
    return isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None


KEYS: KeyTable = {
    "temperature": sampling(Annotated[float, Meta(ge=0, le=2)], skim_as=Any),
    "top_p": sampling(Annotated[float, Meta(gt=0, le=1)]),
    "top_k": sampling(CountOrAll, skim_as=Any),
    "min_p": sampling(Annotated[float, Meta(ge=0, le=1)]),
    "seed": sampling(Int64),
    "n": sampling(Annotated[int, Meta(ge=1, le=16_384)], neutral=(1,), translatable=False),
    "max_tokens": sampling(Positive),
    "max_completion_tokens": sampling(Positive),
    "stop": sampling(Text | list[Text]),
    "stop_token_ids": sampling(list[Count]),
    "ignore_eos": sampling(bool, nullable=False),
    "repetition_detection": sampling(dict[str, Count]),
    "length_penalty": sampling(float, nullable=False),  # only beam search reads it
    #
    "presence_penalty": tilts(Penalty, neutral=(0,)),
    "frequency_penalty": tilts(Penalty, neutral=(0,)),
    "repetition_penalty": tilts(Annotated[float, Meta(gt=0, lt=1e308)], neutral=(1,)),
    "min_tokens": tilts(Count, neutral=(0,), nullable=False),
    "watermarking": tilts(bool, neutral=(False,)),
    "logit_bias": steers(dict[TokenIdText, float], when=has_bias),
    "allowed_token_ids": steers(Annotated[list[Count], Meta(min_length=1)]),
    "bad_words": steers(list[Text], neutral=([],), nullable=False),
    "use_beam_search": steers(bool, neutral=(False,), nullable=False),
    "vllm_xargs": steers(Object, neutral=({},), stored=False),  # goes to custom logits processors
    "thinking_token_budget": Key(Effect.FORCES, CountOrAll, neutral=(-1,), from_text=False, stored=True),
    #
    "response_format": constrains(
        Format, when=lambda request: has_format(request.options), skim_as=Typed | Other, stored=True
    ),
    "structured_outputs": constrains(
        Annotated[Object, Meta(min_length=1)], skim_as=Typed | Other, stored=True
    ),
    "tool_choice": constrains(
        Literal["none", "auto", "required"] | Object, neutral=("none", "auto"), skim_as=Any, stored=True
    ),
    "tools": constrains(when=may_call_strictly, pinnable=False),
    "parallel_tool_calls": constrains(bool, neutral=(True,), when=may_call),
    #
    "model": prompt(str),
    "messages": prompt(pinnable=False),
    "prompt": prompt(pinnable=False),
    "suffix": prompt(str),
    "chat_template": prompt(str, for_template=True),
    "chat_template_kwargs": prompt(Object, for_template=True),
    "documents": prompt(list[dict[str, str]], for_template=True),
    "reasoning_effort": prompt(_Effort, for_template=True),
    "add_special_tokens": prompt(bool, nullable=False, for_template=True),
    "add_generation_prompt": prompt(bool, nullable=False),
    "continue_final_message": prompt(bool, nullable=False),
    "media_io_kwargs": prompt(Object),
    "mm_processor_kwargs": prompt(Object),
    "ec_transfer_params": prompt(Object),
    "truncation_side": prompt(Literal["left", "right"]),
    "truncate_prompt_tokens": overrides_prompt(CountOrAll),
    "prompt_embeds": overrides_prompt(),
    "kv_transfer_params": overrides_prompt(
        Object,
        when=lambda request: bool(request.messages) and has_own_prompt_ids(request.options),
        skim_as=_Transfer | Other,
        pinnable=False,
    ),
    #
    "stream": harmless(bool, pinnable=False),
    "stream_options": harmless(Object, skim_as=Any, pinnable=False),
    "stream_interval": harmless(Positive),
    "include_reasoning": harmless(bool, nullable=False, skim_as=Any, pinnable=False),
    "echo": harmless(bool, neutral=(False,), skim_as=Any, translatable=False),
    "logprobs": harmless(bool | CountOrAll, skim_as=Any),
    "top_logprobs": harmless(CountOrAll, from_text=False, skim_as=Any),
    "logprob_token_ids": harmless(Annotated[list[Count], Meta(max_length=128)], skim_as=Any),
    "prompt_logprobs": harmless(CountOrAll, from_text=False),
    "return_token_ids": harmless(bool, skim_as=Any),
    "return_weight_versions": harmless(bool, skim_as=Any),
    "return_tokens_as_token_ids": harmless(bool),
    "return_token_offsets": harmless(bool),
    "return_prompt_text": harmless(bool),
    "return_mm_kwargs": harmless(bool),
    "mm_payload": harmless(Literal["tensors", "none"]),
    "routed_experts_prompt_start": harmless(Count, nullable=False, skim_as=Any),
    "include_stop_str_in_output": harmless(bool, nullable=False, stored=True),
    "skip_special_tokens": harmless(bool, nullable=False),
    "spaces_between_special_tokens": harmless(bool, nullable=False),
    "cache_salt": harmless(_Salt, skim_as=Any),
    "priority": harmless(Int64, nullable=False),
    "request_id": harmless(str, nullable=False),
    "session_id": harmless(str),
    "user": harmless(str),
    **IGNORED,
}
