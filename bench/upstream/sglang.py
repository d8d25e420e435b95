"""A turn as SGLang 0.5.23 writes it, with a tool parser switched on."""

import msgspec

from bench.upstream.completion import Completion, Json, Wanted, as_events
from bench.upstream.launch import MODEL

MODEL_INFO = {
    "model_path": "models/canned",
    "served_model_name": MODEL,
    "weight_version": "default",
    "tool_call_parser": "qwen",
}


def whole(turn: Completion, wanted: Wanted) -> bytes:
    message = {"role": "assistant", "content": turn.text, "reasoning_content": None}
    choice = {
        "message": message | ({"tool_calls": [turn.call]} if turn.call else {}),
        "logprobs": {"content": turn.logprob_entries(wanted.alternatives)} if wanted.logprobs else None,
        "finish_reason": turn.finish_reason,
        "matched_stop": None,
    }
    return msgspec.json.encode(
        {
            **turn.envelope("chat.completion"),
            "choices": [{"index": index} | choice for index in range(wanted.choices)],
            "usage": turn.usage(wanted.choices),
            "metadata": {"weight_version": "default"},
            **({"sglext": _ids(turn, wanted.choices)} if wanted.ids else {}),
        }
    )


def events(turn: Completion, wanted: Wanted) -> list[bytes]:
    """The opening event, one for each token, and then one each for the finish, the ids and the usage."""
    envelope = turn.envelope("chat.completion.chunk")

    def chunk(delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": {"reasoning_content": None} | delta, "logprobs": logprobs}
        return {**envelope, "choices": [choice | {"finish_reason": finish_reason, "matched_stop": None}]}

    chunks = [chunk({"role": "assistant", "content": ""})]
    for position, entry in enumerate(turn.logprob_entries()):
        logprobs = {"content": [entry]} if wanted.logprobs else None
        chunks.append(chunk(turn.delta(position, entry["token"]), logprobs))
    chunks.append(chunk({}, finish_reason=turn.finish_reason))
    if wanted.ids:
        chunks.append({**envelope, "choices": [], "usage": None, "sglext": _ids(turn, 1)})
    if wanted.usage:
        chunks.append({**envelope, "choices": [], "usage": turn.usage()})
    return as_events(chunks)


def scores(ids: list[int]) -> Json:
    """The answer of /generate."""
    return {"meta_info": {"input_token_logprobs": [(-(token % 97 + 1) / 16, token, None) for token in ids]}}


def _ids(turn: Completion, choices: int) -> Json:
    return {"input_ids": turn.prompt_ids(), "output_ids": [turn.ids] * choices}
