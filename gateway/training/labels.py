"""Whose turn each is, and the paths through a session's tree."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from storage.rows import Turn
from storage.vocabulary import MAIN

Label = Literal["main", "summary", "subagent", "subagent_summary"]
LABELS: tuple[Label, ...] = ("main", "summary", "subagent", "subagent_summary")


class Role(NamedTuple):
    agent: str
    label: Label
    labelled_by: str  # "pane_header", "harness_header" or "shape"


def roles_of(turns: Mapping[str, Turn]) -> dict[str, Role]:
    """Headers decide where there are any. Otherwise a turn belongs with the one that it follows on from,
    the first conversation is the main agent's, and a reply that opens a later conversation was a summary.
    """
    continued = {turn.parent_id for turn in turns.values() if turn.summary_id is None}
    summaries = {turn.summary_id for turn in turns.values()} - continued  # else it was a task handed on
    agents_by_opening = {_main_opening(turns, summaries): MAIN}
    roles: dict[str, Role] = {}
    for turn in turns.values():
        delegated = turn.summary_id is not None and turn.summary_id not in summaries
        earlier = turn.parent_id or (turn.prefix_break and not delegated and turn.prefix_break.against)
        if turn.agent:
            agent = turn.agent
        elif earlier:
            agent = roles[str(earlier)].agent
        elif turn.trace_id in summaries or turn.kind == "summary":
            agent = MAIN
        else:
            agent = agents_by_opening.setdefault(turn.opening, f"subagent-{len(agents_by_opening)}")
        by_shape = turn.kind is None and turn.trace_id in summaries
        is_summary = by_shape or turn.kind == "summary"
        label = LABELS[2 * (agent != MAIN) + is_summary]
        roles[turn.trace_id] = Role(agent, label, "shape" if by_shape else turn.marked_by or "shape")
    return roles


def _main_opening(turns: Mapping[str, Turn], summaries: set[str | None]) -> int | None:
    """A harness may ask for a title first, so a conversation with tools goes before one without."""
    roots = [
        turn
        for turn in turns.values()
        if turn.parent_id is None and turn.agent in (None, MAIN) and turn.trace_id not in summaries
    ]
    first = min(
        roots,
        key=lambda turn: (turn.agent is None, not turn.prompt_tokens, not turn.with_tools, turn.timestamp),
        default=None,
    )
    return first.opening if first else None


def path_to(turns: Mapping[str, Turn], turn: Turn) -> list[Turn]:
    path = [turn]
    while parent_id := path[-1].parent_id:
        path.append(turns[parent_id])
    return path[::-1]


def conversation_paths(turns: Mapping[str, Turn]) -> list[list[Turn]]:
    """From each root to each leaf. A path also ends where its agent went on only to be summarised."""
    roles = roles_of(turns)
    continued = {
        turn.parent_id
        for turn in turns.values()
        if turn.parent_id and roles[turn.parent_id].label == roles[turn.trace_id].label
    }
    paths = [path_to(turns, leaf) for leaf in turns.values() if leaf.trace_id not in continued]
    return sorted(paths, key=lambda path: LABELS.index(roles[path[-1].trace_id].label))
