"""Every key of SGLang's chat and completions requests. A test holds this table against the engine's own schema."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from gateway.engines.key_kinds import (
    IGNORED,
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

KEYS: KeyTable = {
    "temperature": sampling(Annotated[float, Meta(ge=0, lt=1e308)]),
    "top_p": sampling(Annotated[float, Meta(gt=0, le=1)]),
    "top_k": sampling(CountOrAll),
    "min_p": sampling(Annotated[float, Meta(ge=0, le=1)]),
    "seed": sampling(Int64),
    "n": sampling(Positive, neutral=(1,), nullable=False, translatable=False),
    "max_tokens": sampling(Positive),
    "max_completion_tokens": sampling(Positive),
    "stop": sampling(Text | list[Text]),
    "stop_regex": sampling(Text | list[Text]),
    "stop_token_ids": sampling(list[Count]),
    "ignore_eos": sampling(bool, nullable=False),
    #
    "presence_penalty": tilts(Penalty, neutral=(0,), nullable=False),
    "frequency_penalty": tilts(Penalty, neutral=(0,), nullable=False),
    "repetition_penalty": tilts(Annotated[float, Meta(gt=0, le=2)], neutral=(1,)),
    "min_tokens": tilts(Count, neutral=(0,), nullable=False),
    "watermark": tilts(Object, stored=False),  # it may hold a secret key
    "logit_bias": steers(dict[TokenIdText, float], when=has_bias),
    "custom_logit_processor": steers(stored=False),
    "custom_params": steers(Object, neutral=({},), stored=False),
    #
    "response_format": constrains(
        Format, when=lambda request: has_format(request.options), skim_as=Typed | Other, stored=True
    ),
    **dict.fromkeys(("regex", "ebnf", "json_schema"), constrains(str, neutral=("",), stored=True)),
    "tool_choice": constrains(
        Literal["none", "auto", "required"] | Object, neutral=("none", "auto"), skim_as=Any, stored=True
    ),
    "tools": constrains(when=may_call_strictly, pinnable=False),
    "parallel_tool_calls": constrains(bool, neutral=(True,), when=may_call, nullable=False),
    #
    # SGLang reads "base:adapter", and `lora_path`, as an adapter's name.
    "model": Key(Effect.HIDES_MODEL, str, when=lambda request: ":" in request.model),
    "lora_path": Key(Effect.HIDES_MODEL, pinnable=False),
    "messages": prompt(pinnable=False),
    "prompt": prompt(pinnable=False),
    "suffix": prompt(str),
    "chat_template_kwargs": prompt(Object, for_template=True),
    "reasoning_effort": prompt(str | float, for_template=True),
    **dict.fromkeys(("reasoning", "thinking", "task"), prompt()),
    "continue_final_message": prompt(bool, nullable=False),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch"), prompt(int)),
    **dict.fromkeys(("images_config", "video_config", "mm_processor_kwargs"), prompt(Object)),
    "use_audio_in_video": prompt(bool, nullable=False),
    "input_ids": overrides_prompt(skim_as=Typed | Other, pinnable=False),
    "session_params": overrides_prompt(Object, pinnable=False),
    #
    "stream": harmless(bool, nullable=False, pinnable=False),
    "stream_options": harmless(Object, skim_as=Any, pinnable=False),
    "echo": harmless(bool, neutral=(False,), skim_as=Any, translatable=False),
    "logprobs": harmless(bool | Count, skim_as=Any),
    "top_logprobs": harmless(Count, skim_as=Any),
    "cache_salt": harmless(str, skim_as=Any),
    "routed_experts_start_len": harmless(Count, nullable=False, skim_as=Any),
    "sampling_logprobs_mode": harmless(Literal["selected", "support"]),
    **dict.fromkeys(
        """return_token_ids return_input_ids_in_sglext return_output_ids_in_sglext return_meta_info
        return_routed_experts return_sampling_mask""".split(),
        harmless(bool, skim_as=Any),
    ),
    **dict.fromkeys(
        """return_prompt_token_ids return_cached_tokens_details return_spec_tokens_details separate_reasoning
        return_flat_raw_top_logprobs_b64 return_flat_raw_output_top_logprobs stream_reasoning no_stop_trim
        skip_special_tokens""".split(),
        harmless(bool, nullable=False),
    ),
    **dict.fromkeys(
        """return_hidden_states best_of user session_id rid extra_key priority custom_labels
        data_parallel_rank routed_dp_rank disagg_prefill_dp_rank bootstrap_host bootstrap_port bootstrap_room
        """.split(),
        harmless(),
    ),
    **IGNORED,
}
