"""The keys of vLLM's chat and completions requests."""

from collections.abc import Mapping
from typing import Any, TypedDict

from gateway.engines.request import CORE_SAMPLING, RequestKeys


class _Typed(TypedDict, total=False):
    """Read as this, an object keeps only its type, so a large schema costs the relay nothing."""

    type: Any


_Shallow = _Typed | str | list[Any] | float | bool | None

KEYS = RequestKeys(
    skimmed={
        **dict.fromkeys(
            """stream_options return_token_ids return_weight_versions logprobs top_logprobs include_reasoning
            cache_salt tool_choice echo""".split(),
            Any,
        ),
        "response_format": _Shallow,
        "structured_outputs": _Shallow,
    },
    sampling=(
        *CORE_SAMPLING,
        *"""n max_completion_tokens min_tokens presence_penalty frequency_penalty length_penalty stop
        stop_token_ids ignore_eos include_stop_str_in_output logit_bias allowed_token_ids bad_words
        use_beam_search thinking_token_budget tool_choice response_format structured_outputs""".split(),
    ),
    template_arguments="chat_template chat_template_kwargs documents reasoning_effort add_special_tokens".split(),
    other="""echo add_generation_prompt continue_final_message truncate_prompt_tokens return_prompt_text
        kv_transfer_params""".split(),
    unpinnable=("include_reasoning", "kv_transfer_params"),
)


def has_grammar(keys: Mapping[str, Any]) -> bool:
    wanted = keys.get("response_format")
    formatted = isinstance(wanted, dict) and wanted.get("type") != "text"
    forced_call = keys.get("tool_choice") not in (None, "auto", "none")
    return formatted or forced_call or keys.get("structured_outputs") is not None
