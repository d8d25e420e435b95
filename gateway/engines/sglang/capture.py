"""The keys that make SGLang give ids, logprobs and usage, and which of those the harness asked for itself."""

from dataclasses import dataclass

from gateway.engines.protocol import Json, Wanted
from gateway.engines.request import RequestHead, is_true
from gateway.engines.splice import NO_STREAM
from gateway.engines.values import as_int


@dataclass(slots=True)
class Asked:
    """What the harness wants to see in the reply."""

    logprobs: bool
    usage: bool
    input_ids: bool  # these two in `sglext`
    output_ids: bool
    choice_ids: bool  # in each choice
    # These three say what to take out of an unstreamed reply that was asked for signals.
    hides_meta_info: bool = False
    hides_experts: bool = False
    top_logprobs: int | None = None  # how many of them to leave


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
    # SGLang lists an adapter as a model, but gives a request for that name to the base model.
    if wanted.adapter:
        added["lora_path"] = wanted.adapter
    options = own.get("stream_options") or {}
    if unstreamed:
        added |= NO_STREAM
    elif head.stream and isinstance(options, dict) and not asked.usage:
        added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
    return added, asked


def add_signal_keys(added: Json, asked: Asked, head: RequestHead, wanted: Wanted) -> int:
    """Returns the first row of routed experts that the engine will give."""
    own, recording = head.keys, wanted.recording
    if head.route == "chat":  # meta_info has the signals of each choice, and the ids of the top logprobs
        added["return_meta_info"], asked.hides_meta_info = True, not is_true(own.get("return_meta_info"))
    if recording.sampling_mask:
        added["return_sampling_mask"] = True
    if recording.top_logprobs > (own_count := as_int(own.get("top_logprobs")) or 0):
        added["top_logprobs"], asked.top_logprobs = recording.top_logprobs, own_count
    if not recording.routed_experts:
        return 0
    if is_true(own.get("return_routed_experts")):
        return as_int(own.get("routed_experts_start_len")) or 0
    added |= {"return_routed_experts": True, "routed_experts_start_len": wanted.experts_from}
    asked.hides_experts = True
    return wanted.experts_from
