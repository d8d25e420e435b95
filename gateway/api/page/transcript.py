"""A session as a person reads it: what each turn added, in messages and in tokens."""

from collections.abc import Container, Iterator
from typing import Any

import msgspec
import numpy as np

from gateway.dialects.inline_images import names_in
from storage.history import History
from storage.rows import Turn


def exchange_of(history: History, turn: Turn, max_chars: int) -> dict[str, Any]:
    return {
        "trace_id": turn.trace_id,
        "messages": [_readable(message, max_chars) for message in _new_messages(history, turn)],
        "reply": _readable({"role": "assistant"} | history.text(turn).response, max_chars),
    }


def token_window(
    history: History, turn: Turn, trained: Container[str], start: int, limit: int
) -> dict[str, Any]:
    ids = history.sequence(turn)
    logprobs = np.full(len(ids), np.nan)  # NaN is written as null
    spans = []
    step: Turn | None = turn
    while step:
        first, end = step.prompt_tokens, step.total_tokens
        spans.append(
            {"trace_id": step.trace_id, "start": first, "end": end, "trained": step.trace_id in trained}
        )
        # With too many or too few logprobs, there is no telling which token each belongs to.
        if len(received := history.tokens(step).logprobs) == end - first:
            logprobs[first:end] = received
        step = history.turns.get(step.extends_id or "")
    shown = slice(start, start + limit)
    return {
        "total": len(ids),
        "start": start,
        "ids": ids[shown],
        "logprobs": logprobs[shown],
        "spans": spans[::-1],
    }


def _new_messages(history: History, turn: Turn) -> list[Any]:
    parent = history.turns.get(turn.parent_id or "")
    if turn.route == "completions":
        known = ""
        if parent:
            known = history.prompt_text(parent) + _text(history.text(parent).response.get("content"))
        return [{"role": "prompt", "content": history.prompt_text(turn).removeprefix(known)}]
    messages = history.messages(turn)
    if parent:
        echo = parent.shared_messages + len(history.text(parent).new_messages)
        later = [msgspec.json.decode(message) for message in messages[echo:]]
        if later and isinstance(later[0], dict) and later[0].get("role") == "assistant":
            return later[1:]
    return [msgspec.json.decode(message) for message in messages]


def _readable(message: Any, max_chars: int) -> dict[str, Any]:
    if not isinstance(message, dict):  # a request that the worker refused may have held anything
        message = {"content": message}
    parts = [
        {"kind": kind, "name": name, "text": text[: max_chars or None], "chars": len(text)}
        for kind, name, text in _parts(message)
        if text or name
    ]
    return {"role": _text(message.get("role")), "parts": parts}


def _parts(message: dict[str, Any]) -> Iterator[tuple[str, str | None, str]]:
    yield "reasoning", None, _text(message.get("reasoning") or message.get("reasoning_content"))
    for piece in _as_list(message.get("content")):
        if isinstance(piece, dict) and (names := names_in(msgspec.json.encode(piece.get("image_url")))):
            yield "image", min(names), ""
        else:
            yield "text", None, _text(piece.get("text", piece) if isinstance(piece, dict) else piece)
    for call in _as_list(message.get("tool_calls")):
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            yield "tool_call", _text(function.get("name")), _text(function.get("arguments"))
        else:
            yield "tool_call", None, _text(call)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
