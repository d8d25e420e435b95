"""A turn as vLLM writes it."""

import msgspec

from bench.upstream.completion import Completion, Json, Wanted, as_events

_FINGERPRINT = "vllm-0.32.0-03098b37"


def whole(turn: Completion, wanted: Wanted) -> bytes:
    """The choices are all alike, as at temperature 0."""
    message = {
        "role": "assistant",
        "content": turn.text,
        **dict.fromkeys(["refusal", "annotations", "audio", "function_call"]),
        **({"tool_calls": [turn.call]} if turn.call else {}),
        "reasoning": None,
    }
    choice = {
        "index": 0,
        "message": message,
        "logprobs": {"content": turn.logprob_entries(wanted.alternatives)} if wanted.logprobs else None,
        "finish_reason": turn.finish_reason,
        "stop_reason": None,
        "token_ids": turn.ids if wanted.ids else None,
        "routed_experts": None,
    }
    usage = turn.usage(wanted.choices)
    usage["prompt_tokens_details"]["multimodal_tokens"] = None
    return msgspec.json.encode(
        {
            **turn.envelope("chat.completion"),
            "choices": [choice | {"index": index} for index in range(wanted.choices)],
            "service_tier": None,
            "system_fingerprint": _FINGERPRINT,
            "usage": {**usage, "completion_tokens_details": None},
            "prompt_logprobs": None,
            "prompt_token_ids": turn.prompt_ids() if wanted.ids else None,
            **dict.fromkeys(["prompt_text", "kv_transfer_params", "ec_transfer_params", "metrics"]),
        }
    )


def events(turn: Completion, wanted: Wanted) -> list[bytes]:
    """The opening event, one for each token, the usage if asked for, and `[DONE]`, as vLLM 0.35 writes them."""
    envelope = turn.envelope("chat.completion.chunk")
    role = {"role": "assistant", "content": ""}
    chunks: list[Json] = [
        {
            **envelope,
            "choices": [{"index": 0, "delta": role, "logprobs": None, "finish_reason": None}],
            "prompt_token_ids": turn.prompt_ids() if wanted.ids else None,
            "prompt_text": None,
        }
    ]
    for position, entry in enumerate(turn.logprob_entries()):
        choice = {
            "index": 0,
            "delta": turn.delta(position, entry["token"]),
            "logprobs": {"content": [entry]} if wanted.logprobs else None,
            "finish_reason": None,
        }
        if position == len(turn.ids) - 1:
            choice.update(finish_reason=turn.finish_reason, stop_reason=None)
        choice["token_ids"] = [turn.ids[position]] if wanted.ids else None
        chunks.append({**envelope, "choices": [choice], "kv_transfer_params": None})
    if wanted.usage:
        chunks.append({**envelope, "choices": [], "usage": turn.usage()})
    chunks[-1]["system_fingerprint"] = _FINGERPRINT
    return as_events(chunks)
