"""Which earlier turn a request continues, and which it would have continued but for an edit."""

from typing import NamedTuple

from gateway.engines.prompt_ids import PromptIds
from gateway.sessions.conversation import Conversation, calls_of, echo_of, text_of
from gateway.sessions.tree import Node, Tree, text_mark
from storage.vocabulary import BreakKind

_RECENT_TURNS = 32
_MIN_EXCERPT_CHARS = 12
_OPENING_MESSAGES = 8


class Match(NamedTuple):
    candidates: list[Node]  # more than one only if their tokens differ
    position: int  # of the assistant message that echoes them


def match_messages(tree: Tree, conversation: Conversation) -> Match | None:
    """The latest recorded turn that the conversation holds, with everything before it unchanged."""
    for position in conversation.reply_positions():
        candidates = narrowed(echoed_at(tree, conversation, position), conversation, position)
        candidates = [node for node in candidates if not _echoes_a_sibling(tree, conversation, node)]
        if len(candidates) > 1:
            # Of twins, take the last: if one is a retry, that is the one whose reply arrived.
            candidates = list({node.sequence(): node for node in candidates}.values())
        if candidates:
            return Match(candidates, position)
    return None


def _echoes_a_sibling(tree: Tree, conversation: Conversation, node: Node) -> bool:
    """Whether an earlier reply in the conversation is not this turn's ancestor but a look-alike of it."""
    if node.context.echoes == conversation.prefixes[node.message_count].echoes:
        return False
    while ancestor := tree.nodes.get(node.turn.parent_id or ""):
        node, position = ancestor, ancestor.message_count
        if (
            position < len(conversation.messages)
            and len(alike := echoed_at(tree, conversation, position)) > 1
        ):
            echo = echo_of(conversation.message(position))
            if echo != node.echo and any(echo == sibling.echo for sibling in alike):
                return True
    return False


def echoed_at(tree: Tree, conversation: Conversation, position: int) -> list[Node]:
    echoed = tree.by_continuation.get(conversation.prefixes[position + 1].meaning, ())
    return [node for node in echoed if node.setting == conversation.setting]


def narrowed(candidates: list[Node], conversation: Conversation, position: int) -> list[Node]:
    """Siblings can share text, and some parsers repeat call ids, so whatever else came back is used too."""
    if len(candidates) <= 1:
        return candidates
    echo, before = echo_of(conversation.message(position)), conversation.prefixes[position]
    for fits in (
        lambda node: node.context.echoes == before.echoes,
        lambda node: echo.reasoning and node.echo.reasoning == echo.reasoning,
        lambda node: node.echo.arguments == echo.arguments,
        lambda node: node.turn.status in ("complete", "truncated"),
    ):
        candidates = list(filter(fits, candidates)) or candidates
    return candidates


def match_tokens(tree: Tree, prompt: PromptIds) -> Node | None:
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
    last = next(conversation.reply_positions(), None)
    if last is None or (match is not None and match.position == last):
        return None
    before, through = conversation.prefixes[last], conversation.prefixes[last + 1]
    if same_messages := tree.by_continuation.get(through.meaning):
        return narrowed(same_messages, conversation, last)[-1], "tools_changed"
    if same_reply := tree.by_reply.get(through.said or 0):
        node = narrowed(same_reply, conversation, last)[-1]
        return node, "compaction" if last < node.message_count else "harness_edit"
    if same_context := tree.by_context.get(before.meaning):
        calls = [(call.id, call.name) for call in calls_of(conversation.message(last))]
        same_calls = [node for node in same_context if node.calls == calls]
        return narrowed(same_calls or same_context, conversation, last)[-1], "harness_edit"
    return None


def find_summary(tree: Tree, conversation: Conversation, agent: str | None) -> Node | None:
    """The recent reply that this conversation opens by quoting, in place of the history that led to it."""
    recent = [
        node
        for node in tree.recent(_RECENT_TURNS)
        if len(node.excerpt) >= _MIN_EXCERPT_CHARS and not node.calls and node.turn.agent in (None, agent)
    ]
    if not recent:
        return None
    opening = map(conversation.message, range(min(len(conversation.messages), _OPENING_MESSAGES)))
    texts = [
        (text_of(message), tree.message_owners.get(prefix.raw))
        for message, prefix in zip(opening, conversation.prefixes[1:], strict=False)
        if message.get("role") in ("system", "user")
    ]
    known_start = conversation.prefixes[:2][-1].raw in tree.message_owners
    for node in recent:
        shrinks = node.message_count > len(conversation.messages)
        # If the message was there first, it is the reply that quotes.
        quoted = any(node.excerpt in text and (owner is None or owner.follows(node)) for text, owner in texts)
        if quoted and (shrinks or known_start or node.turn.kind == "summary"):
            return node
    return None


def opening_of(tree: Tree, conversation: Conversation) -> int:
    """What names a root's conversation. A harness that leaves a bad first reply out is still in the same one."""
    for prefix in conversation.prefixes[1:]:
        if (asked := tree.by_context.get(prefix.meaning)) and asked[0].turn.opening:
            return asked[0].turn.opening
    return conversation.whole.meaning
