"""Reading from a request what the record needs, leaving each message as raw JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.http.body import as_strict_json

# Left out of a request, these come from the model's generation_config.json, so they are unknown.
CORE_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed")
_SAMPLING = (
    *CORE_SAMPLING,
    *"""n max_completion_tokens min_tokens presence_penalty frequency_penalty length_penalty stop stop_token_ids
    ignore_eos include_stop_str_in_output logit_bias allowed_token_ids bad_words use_beam_search
    thinking_token_budget tool_choice response_format structured_outputs""".split(),
)
TEMPLATE_ARGUMENTS = (
    "chat_template",
    "chat_template_kwargs",
    "documents",
    "reasoning_effort",
    "add_special_tokens",
)
_SWITCHES = (
    "model",
    "echo",
    "add_generation_prompt",
    "continue_final_message",
    "truncate_prompt_tokens",
    "return_prompt_text",
    "kv_transfer_params",
)
_NULL = msgspec.Raw(b"null")

_Body = msgspec.defstruct(
    "_Body",
    [
        ("messages", list[msgspec.Raw] | None, None),
        ("tools", msgspec.Raw, _NULL),
        ("prompt", msgspec.Raw, _NULL),
        *((name, Any, None) for name in (*_SAMPLING, *TEMPLATE_ARGUMENTS, *_SWITCHES)),
    ],
)
_read_body = msgspec.json.Decoder(_Body).decode


@dataclass(slots=True)
class Request:
    messages: Sequence[msgspec.Raw]
    tools: msgspec.Raw | None
    prompt: msgspec.Raw
    options: dict[str, Any]  # the other known keys that are not null

    @property
    def model(self) -> str:
        return str(self.options.get("model", ""))

    @property
    def has_tools(self) -> bool:
        return self.tools is not None and b"{" in bytes(memoryview(self.tools)[:64])

    @property
    def has_grammar(self) -> bool:
        wanted = self.options.get("response_format")
        formatted = isinstance(wanted, dict) and wanted.get("type") != "text"
        forced_call = self.options.get("tool_choice", "auto") not in ("auto", "none")
        return formatted or forced_call or bool(self.options.get("structured_outputs"))

    @property
    def template_arguments(self) -> dict[str, Any]:
        return {name: self.options[name] for name in TEMPLATE_ARGUMENTS if self.options.get(name)}

    @property
    def sampling(self) -> dict[str, Any]:
        sampling = {name: value for name, value in self.options.items() if name in _SAMPLING}
        if "max_completion_tokens" in sampling:
            sampling["max_tokens"] = sampling.pop("max_completion_tokens")
        return sampling

    def text_prompts(self) -> list[str]:
        """The prompts of a completions request; none if they are token ids."""
        try:
            prompts = msgspec.json.decode(self.prompt, type=str | list[str])
        except msgspec.ValidationError:
            return []
        return [prompts] if isinstance(prompts, str) else list(prompts)


def read_request(body: bytes, overrides: dict[str, Any]) -> Request:
    """Raises ValueError if the body needs `mend` first."""
    fields = msgspec.structs.asdict(_read_body(body)) | overrides
    messages, tools, prompt = fields.pop("messages"), fields.pop("tools"), fields.pop("prompt")
    options = {name: value for name, value in fields.items() if value is not None}
    return Request(messages or [], None if tools == _NULL else tools, prompt, options)


def mend(body: bytes) -> bytes:
    """Makes readable whatever JSON object a client has sent."""
    fields = msgspec.json.decode(as_strict_json(body), type=dict[str, msgspec.Raw])
    messages = bytes(fields.get("messages", b"[]"))
    if not messages.startswith(b"["):
        fields["messages"] = msgspec.Raw(b"[%s]" % messages)
    return msgspec.json.encode(fields)
