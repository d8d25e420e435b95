"""Which earlier turn a request continues, and which it would have continued but for an edit."""

from typing import NamedTuple

from gateway.recorder.conversation import Conversation, echo_of, text_of
from gateway.recorder.tree import Node, Tree, text_mark
from storage.rows import BreakKind

_RECENT_TURNS = 32
_MIN_EXCERPT_CHARS = 12


class Match(NamedTuple):
    candidates: list[Node]  # more than one only if their tokens differ
    position: int  # of the assistant message that echoes them


def match_messages(tree: Tree, conversation: Conversation) -> Match | None:
    """The latest recorded turn that the conversation holds, with everything before it unchanged."""
    for position in conversation.reply_positions():
        echoed = tree.by_continuation.get(conversation.prefixes[position + 1].meaning, ())
        if candidates := [node for node in echoed if node.setting == conversation.setting]:
            return Match(_narrowed(candidates, conversation, position), position)
    return None


def _narrowed(candidates: list[Node], conversation: Conversation, position: int) -> list[Node]:
    if len(candidates) == 1:
        return candidates
    echo, before = echo_of(conversation.message(position)), conversation.prefixes[position]
    for fits in (
        lambda node: node.context.raw == before.raw,
        lambda node: echo.reasoning and node.echo.reasoning == echo.reasoning,
        lambda node: node.echo.arguments == echo.arguments,
        lambda node: node.turn.status in ("complete", "truncated"),
    ):
        candidates = list(filter(fits, candidates)) or candidates
    # Of twins, take the last: if one is a retry, that is the one whose reply arrived.
    return list({node.sequence(): node for node in candidates}.values())


def match_tokens(tree: Tree, prompt: bytes) -> Node | None:
    """The longest turn that the prompt's ids extend."""
    shorter = [node for node in reversed(tree.nodes.values()) if node.total_bytes <= len(prompt)]
    shorter.sort(key=lambda node: -node.total_bytes)
    return next((node for node in shorter if node.opens(prompt)), None)


def match_text(tree: Tree, prompt: str) -> Node | None:
    """The longest completions turn that the prompt's text extends."""
    marked = [(node.text_mark, node) for node in tree.recent(_RECENT_TURNS) if node.text_mark]
    marked.sort(key=lambda pair: -pair[0][0])
    return next((node for mark, node in marked if text_mark(prompt[: mark[0]]) == mark), None)


def find_edited(tree: Tree, conversation: Conversation, match: Match | None) -> tuple[Node, BreakKind] | None:
    """The turn that this request follows on from without continuing it, and how the harness changed it."""
    positions = conversation.reply_positions()
    if not positions:
        return _find_summary(tree, conversation)
    last = positions[0]
    if match is not None and match.position == last:
        return None
    before, through = conversation.prefixes[last], conversation.prefixes[last + 1]
    if same_messages := tree.by_continuation.get(through.meaning):
        return same_messages[-1], "tools_changed"
    if same_reply := tree.by_reply.get(through.said or 0):
        return same_reply, "compaction" if last < same_reply.message_count else "harness_edit"
    if same_context := tree.by_context.get(before.meaning):
        return same_context, "harness_edit"
    return _find_summary(tree, conversation)


def _find_summary(tree: Tree, conversation: Conversation) -> tuple[Node, BreakKind] | None:
    """A new, shorter conversation that opens by quoting a recent reply."""
    count = len(conversation.messages)
    recent = [
        node
        for node in tree.recent(_RECENT_TURNS)
        if len(node.excerpt) >= _MIN_EXCERPT_CHARS and node.message_count > count and not node.calls
    ]
    if recent:
        opening = "\n".join(text_of(conversation.message(at)) for at in range(min(count, 8)))
        for node in recent:
            if node.excerpt in opening:
                return node, "compaction"
    return None
