"""Which agent made each turn, whether the turn is a summary, and the paths through a session's tree."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from storage.rows import Turn
from storage.vocabulary import ASIDE, MAIN

Label = Literal["main", "summary", "subagent", "subagent_summary", "aside", "other_model"]
LABELS: tuple[Label, ...] = get_args(Label)  # the most important first


class Role(NamedTuple):
    agent: str
    label: Label
    labelled_by: str  # "pane_header", "harness_header", "policy" or "shape"


def roles_of(turns: Mapping[str, Turn]) -> dict[str, Role]:
    """Each turn's agent and label. A request's headers decide if it has any; else the session's shape does:

        turn 1   "Fix the bug"                 main        the first conversation is the main agent's
        turn 2   "Search the repository"       subagent    a conversation that opens differently
        turn 3   turn 1, then "Summarise"      summary     turn 4 opens by quoting its reply
        turn 4   "So far: <reply of turn 3>"   main        a turn has the agent of the turn that it follows

    If turn 3's own conversation went on as well, its reply was a task for a subagent, and not a summary.

    An aside, or a call to a model outside the policy, has a label of its own and changes no other turn's.
    A judge that quotes the final answer does not make that answer a summary.
    """
    rollout = [turn for turn in turns.values() if not turn.outside_rollout]
    continued = {turn.parent_id for turn in rollout if turn.summary_id is None}
    summaries = {turn.summary_id for turn in rollout} - continued
    agents_by_opening = {_main_opening(turns, summaries): MAIN}
    agents: dict[str, str] = {}
    roles: dict[str, Role] = {}
    for turn in turns.values():
        delegated = turn.summary_id is not None and turn.summary_id not in summaries
        earlier = turn.parent_id or (turn.prefix_break and not delegated and turn.prefix_break.against)
        if earlier and not turn.parent_id and turns[earlier].outside_rollout:
            earlier = None
        if turn.agent:
            agent = turn.agent
        elif earlier:
            agent = agents[earlier]
        elif turn.trace_id in summaries or turn.kind == "summary":
            agent = MAIN
        else:
            agent = agents_by_opening.setdefault(turn.opening, f"subagent-{len(agents_by_opening)}")
        agents[turn.trace_id] = agent
        if outside := turn.outside_rollout:
            name = turn.agent if turn.agent and turn.agent != MAIN else outside
            roles[turn.trace_id] = Role(name, outside, "pane_header" if outside == ASIDE else "policy")
            continue
        by_shape = turn.kind is None and turn.trace_id in summaries
        is_summary = by_shape or turn.kind == "summary"
        labelled_by = "shape" if by_shape else turn.marked_by or "shape"
        roles[turn.trace_id] = Role(agent, _label_of(agent, is_summary), labelled_by)
    return roles


def _label_of(agent: str, is_summary: bool) -> Label:
    if agent == MAIN:
        return "summary" if is_summary else "main"
    return "subagent_summary" if is_summary else "subagent"


def _main_opening(turns: Mapping[str, Turn], summaries: set[str | None]) -> int | None:
    """How the main agent's conversation opens. It need not be the earliest: a harness may first ask the model
    for a title. So a conversation with tools is preferred to one without.
    """
    # A turn outside the rollout counts if the policy goes on from it: another model may open the conversation.
    leads_to_policy: set[str | None] = set()
    roots = []
    for turn in reversed(list(turns.values())):
        if turn.trace_id in leads_to_policy or not turn.outside_rollout:
            leads_to_policy.add(turn.parent_id)
            if turn.parent_id is None and turn.agent in (None, MAIN) and turn.trace_id not in summaries:
                roots.append(turn)
    first = min(
        reversed(roots),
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
    """The paths from each root to each leaf, the main agent's first.

    A turn also counts as a leaf if all its children have another label, as when only a summary follows it.
    """
    roles = roles_of(turns)
    continued = {
        turn.parent_id
        for turn in turns.values()
        if turn.parent_id and roles[turn.parent_id].label == roles[turn.trace_id].label
    }
    paths = [path_to(turns, leaf) for leaf in turns.values() if leaf.trace_id not in continued]
    return sorted(paths, key=lambda path: LABELS.index(roles[path[-1].trace_id].label))
