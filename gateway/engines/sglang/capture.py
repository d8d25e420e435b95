"""The keys that make SGLang give ids, logprobs and usage, and which of those the harness asked for itself."""

from dataclasses import dataclass

from gateway.engines.protocol import Json, Wanted
from gateway.engines.request import RequestHead, is_true
from gateway.engines.splice import NO_STREAM


@dataclass(slots=True)
class Asked:
    """What the harness wants to see in the reply."""

    logprobs: bool
    usage: bool
    input_ids: bool  # these two in `sglext`
    output_ids: bool
    choice_ids: bool  # in each choice


def capture_keys(head: RequestHead, wanted: Wanted, *, unstreamed: bool) -> tuple[Json, Asked]:
    own, is_chat = head.keys, head.route == "chat"
    asked = Asked(
        logprobs=is_true(own.get("logprobs")) if is_chat else own.get("logprobs") is not None,
        usage=head.streams_usage,
        input_ids=is_true(own.get("return_input_ids_in_sglext")),
        output_ids=is_true(own.get("return_output_ids_in_sglext")),
        choice_ids=is_chat or is_true(own.get("return_token_ids")),
    )
    added: Json
    if is_chat:
        added = {"logprobs": True, "return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    else:
        added = {"return_token_ids": True} | ({} if asked.logprobs else {"logprobs": 0})
    if (
        wanted.adapter
    ):  # SGLang lists an adapter as a model, but gives a request for that name to the base model
        added["lora_path"] = wanted.adapter
    options = own.get("stream_options") or {}
    if unstreamed:
        added |= NO_STREAM
    elif head.stream and isinstance(options, dict) and not asked.usage:
        added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
    return added, asked
