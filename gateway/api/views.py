"""Stored rows in the shapes that the trainer's routes promise."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from gateway.api.shapes import Json, field_types, shape
from gateway.dialects.inline_images import put_back
from gateway.engines.request import CORE_SAMPLING
from gateway.training.labels import Label, Role, conversation_paths, roles_of
from gateway.training.sample import Sample
from gateway.training.selection import superseded
from storage.history import History
from storage.rows import StoredSession, Turn
from storage.vocabulary import State

_UNKNOWN_SAMPLING = dict.fromkeys((*CORE_SAMPLING, "logprobs_mode"))
_TURN_FIELDS = """trace_id session_id exchange_id choice route dialect status trainable problems notes finish_reason
    stop_reason http_status worker_id weight_version final_version version_spans cached_tokens timestamp
    latency_ms held_ms first_byte_ms parent_id prefix_break bridged forced signals replay_of trained_in""".split()
_SESSION_FIELDS = """session_id created_at group metadata sampling_params worker_id last_turn_at trace_count
    prefix_breaks context_tokens finished_at reward turn_rewards may_lack_turns policy train record replay
    limits spent_turns spent_tokens ended_by state models oldest_version newest_version untrainable_turns
    completion_tokens problems notes logprob_gap""".split()

# The reply types take their fields' types from the stored rows. The views below build the turns as dicts.
_TURN = {
    name: kind for name, kind in (field_types(Turn) | {"trainable": bool}).items() if name in _TURN_FIELDS
}
_ROLE = {"agent": str, "label": Label, "labelled_by": str, "superseded": bool}
_SESSION = field_types(StoredSession) | {"state": State}
Session: Any = shape("Session", **{name: _SESSION[name] for name in _SESSION_FIELDS})
Trace: Any = shape(
    "Trace",
    **_TURN,
    model=str,
    superseded=bool,
    sampling=Json,
    metadata=Json,
    tools=Any,
    template_arguments=Json,
    messages=list[Json],
    response_message=Json,
    token_counts=dict[str, int],
    prompt_token_ids=list[int],
    completion_token_ids=list[int],
    logprobs=list[float] | None,
)
Node: Any = shape("Node", **_TURN, **_ROLE, prompt_tokens=int, completion_tokens=int, children=list[str])
Path: Any = shape("Path", **_ROLE, trace_ids=list[str])
SampleTurn: Any = shape("SampleTurn", **field_types(Node), model=str)


class Tree(msgspec.Struct):
    session_id: str
    nodes: list[Node]
    paths: list[Path]


class ScoredSample(msgspec.Struct):
    sample: Sample
    turns: list[SampleTurn]


def session_view(session: StoredSession) -> Session:
    return Session(*(getattr(session, name) for name in _SESSION_FIELDS))


def trace_views(
    history: History,
    session: StoredSession | None,
    turns: list[Turn],
    base64_of: Callable[[str], bytes | None],
) -> Iterator[dict[str, Any]]:
    abandoned = superseded(history.turns.values())
    for turn in turns:
        ids, logprobs = history.sequence(turn), history.tokens(turn).logprobs
        template_arguments = dict(history.preamble(turn))
        view = {name: getattr(turn, name) for name in _TURN_FIELDS} | {
            "model": turn.answering_model,
            "superseded": turn.trace_id in abandoned,
            "sampling": _UNKNOWN_SAMPLING | turn.sampling,
            "metadata": session.metadata if session else {},
            "tools": template_arguments.pop("tools", None),
            "template_arguments": template_arguments,
            "messages": [
                _as_sent(message, base64_of) for message in history.messages(turn) if turn.route == "chat"
            ],
            "response_message": history.text(turn).response,
            "token_counts": {"prompt": turn.prompt_tokens, "completion": turn.completion_tokens},
            "prompt_token_ids": ids[: turn.prompt_tokens],
            "completion_token_ids": ids[turn.prompt_tokens :],
            "logprobs": logprobs,
        }
        if turn.route == "completions":
            view["prompt"] = history.prompt_text(turn) or None
        if np.isnan(logprobs).any():  # typed clients take a list of numbers or nothing
            view["logprobs"], view["logprobs_received"] = None, logprobs
        yield view


def tree_view(session_id: str, turns: Mapping[str, Turn]) -> Tree:
    nodes = _nodes_of(turns)
    paths = [
        {name: nodes[path[-1].trace_id][name] for name in (*Role._fields, "superseded")}
        | {"trace_ids": [turn.trace_id for turn in path]}
        for path in conversation_paths(turns)
    ]
    return Tree(session_id, list(nodes.values()), paths)


def sample_turn_views(turns: Mapping[str, Turn]) -> dict[str, dict[str, Any]]:
    """By trace id. Each names its model, since `pane replay` may run after the traces have been deleted."""
    return {name: node | {"model": turns[name].answering_model} for name, node in _nodes_of(turns).items()}


def _nodes_of(turns: Mapping[str, Turn]) -> dict[str, dict[str, Any]]:
    roles, abandoned = roles_of(turns), superseded(turns.values())
    nodes: dict[str, dict[str, Any]] = {
        trace_id: {
            name: getattr(turn, name) for name in (*_TURN_FIELDS, "prompt_tokens", "completion_tokens")
        }
        | roles[trace_id]._asdict()
        | {"superseded": trace_id in abandoned, "children": []}
        for trace_id, turn in turns.items()
    }
    for turn in turns.values():
        if turn.parent_id:
            nodes[turn.parent_id]["children"].append(turn.trace_id)
    return nodes


def _as_sent(message: msgspec.Raw, base64_of: Callable[[str], bytes | None]) -> Any:
    """The message with its images put back. A refused request may hold one that is no object, which is wrapped."""
    if len(pieces := put_back(memoryview(message), base64_of)) > 1:
        message = msgspec.Raw(b"".join(pieces))
    return message if memoryview(message)[0] == ord("{") else {"content": message}
