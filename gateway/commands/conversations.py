"""A session's conversations, as the rows that Hugging Face's chat templates and TRL's SFT trainer take."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from gateway.client.admin import AdminClient
from gateway.client.connection import Json


class ChosenSession(msgspec.Struct):
    """What an export needs to know of a session."""

    session_id: str
    group: str | None
    metadata: Json
    reward: float | None
    finished_at: float | None
    may_lack_turns: bool
    train: bool = True


class _Trace(msgspec.Struct):
    model: str
    messages: list[Json]
    response_message: Json
    tools: Any
    template_arguments: Json


def conversations(gateway: AdminClient, session: ChosenSession) -> tuple[list[Json], dict[str, int]]:
    """A row for each path through the session's tree, and the turns that no row holds, by reason."""
    tree = gateway.page_data("outline", session=session.session_id)
    nodes = {node["trace_id"]: node for node in tree["nodes"]}
    reasons = {trace_id: _why_not_last(node, session) for trace_id, node in nodes.items()}
    paths = _cut_back([path["trace_ids"] for path in tree["paths"]], reasons)
    rows = []
    for path in paths:
        last = gateway.trace(path[-1], _Trace)
        rows.append(
            {
                "messages": [_for_templates(message) for message in (*last.messages, last.response_message)],
                "tools": last.tools or [],
                "chat_template_kwargs": last.template_arguments.get("chat_template_kwargs") or {},
                "reward": session.reward,
                "metadata": session.metadata,
                "session_id": session.session_id,
                "group": session.group,
                "label": nodes[path[-1]]["label"],
                "model": last.model,
                "trace_ids": path,
                "trainable": all(nodes[trace_id]["trainable"] for trace_id in path),
                "may_lack_turns": session.may_lack_turns,
            }
        )
    written = {trace_id for path in paths for trace_id in path}
    return rows, Counter(reason for trace_id, reason in reasons.items() if reason and trace_id not in written)


def _why_not_last(node: Json, session: ChosenSession) -> str | None:
    """Why a conversation may not end with this turn, or None if it may.

    A template puts an end-of-turn token after the last reply, so that reply must be one that the model ended itself.
    """
    if not session.train:
        return "aside"
    if node["label"] in ("aside", "other_model"):
        return str(node["label"])
    if node["route"] != "chat":
        return "no_messages"
    if node["superseded"]:
        return "superseded"
    # An older gateway does not say which replies ended after the finish, so there the clock must do.
    if node.get("after_finish", node["timestamp"] > (session.finished_at or math.inf)):
        return "after_finish"
    return None if node["status"] == "complete" else str(node["status"])


def _cut_back(paths: list[list[str]], reasons: dict[str, str | None]) -> list[list[str]]:
    """Each path up to its last turn that may end a conversation, unless another path holds all of that.

    a b c    c failed     cut back to a b, which the next path holds
    a b d                 kept
    """
    by_end: dict[str, list[str]] = {}
    for path in paths:
        while path and reasons[path[-1]]:
            path.pop()
        if path:
            by_end.setdefault(path[-1], path)
    continued = {trace_id for path in by_end.values() for trace_id in path[:-1]}
    return [path for end, path in by_end.items() if end not in continued]


def _for_templates(message: Json) -> Json:
    """An engine makes these changes to OpenAI's form before it applies a chat template, and a trainer does not."""
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    content = plain.setdefault("content", "")
    if isinstance(content, list) and all(_is_text(part) for part in content):
        plain["content"] = "\n".join(part["text"] for part in content)
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    for call in plain.get("tool_calls", ()):
        # Arguments that are no JSON stay as the model wrote them.
        with suppress(msgspec.DecodeError, LookupError, TypeError):
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"] or "{}")
    return plain


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
