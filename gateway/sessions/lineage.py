"""The searches that find which earlier turn a request continues. `parents.link` weighs their results.

A harness sends each reply back in its next request. That copy is the reply's echo.

    turn A    user "Hi"                                 -> "Hello"
    turn B    user "Hi"                                 -> "Hey"
    request   user "Hi", assistant "Hey", user "Go on"

The request echoes B's reply after B's own messages, so it continues B. Had the harness also changed "Hi", no turn
would match, and `find_edited` would name B as the turn that was edited.

Siblings, like A and B, are turns that answer the same messages. When their replies read the same too, the
reasoning and the tool arguments in the echo tell them apart.
"""

from collections.abc import Sequence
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
    """Finds the last assistant message that echoes a recorded turn, with every message before it unchanged."""
    for position in conversation.reply_positions():
        candidates = narrowed(echoed_at(tree, conversation, position), conversation, position)
        candidates = _on_this_branch(tree, conversation, candidates)
        if len(candidates) > 1:
            # Among turns with identical tokens, keep the latest. After a retry, that is the reply the harness got.
            candidates = list({node.sequence_digest(): node for node in candidates}.values())
        if candidates:
            return Match(candidates, position)
    return None


def _on_this_branch(tree: Tree, conversation: Conversation, candidates: list[Node]) -> list[Node]:
    """Siblings have the same ancestors, so one walk through the ancestors decides for them all."""
    histories = [(node.turn.parent_id, node.context.echoes, node.message_count) for node in candidates]
    elsewhere = {
        history: _echoes_a_sibling(tree, conversation, node)
        for history, node in dict(zip(histories, candidates, strict=True)).items()
    }
    return [node for history, node in zip(histories, candidates, strict=True) if not elsewhere[history]]


def _echoes_a_sibling(tree: Tree, conversation: Conversation, node: Node) -> bool:
    """Whether the conversation is on another branch: it echoes a sibling of one of this turn's ancestors."""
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
    """The turns whose request and reply mean the same as the messages up to and including `position`."""
    return [
        node for node in _same_messages(tree, conversation, position) if node.setting == conversation.setting
    ]


def _same_messages(tree: Tree, conversation: Conversation, position: int) -> list[Node]:
    before, through = conversation.prefixes[position : position + 2]
    prefilled = tree.prefilled.get(before.meaning, ())
    return tree.by_continuation.get(through.meaning) or _completed(prefilled, conversation, position)


def _completed(nodes: Sequence[Node], conversation: Conversation, position: int) -> list[Node]:
    """Those of the turns whose prefill and reply, joined, are the message at `position`."""
    message = conversation.message(position) if nodes else {}
    return [node for node in nodes if node.completes(message)]


def narrowed(candidates: list[Node], conversation: Conversation, position: int) -> list[Node]:
    """Tells apart siblings that have the same text and call ids, which some tool parsers repeat.

    The tests are tried in order. A test that no candidate passes is skipped.
    """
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


def match_tokens(tree: Tree, conversation: Conversation, prompt: PromptIds) -> Node | None:
    """The longest turn that the prompt's ids extend."""
    likely = [node for node in tree.ending_within(prompt) if node.may_open(conversation)]
    # Taken from the shortest to the longest, all these digests cost one pass over the prompt.
    digests = {end: prompt.digest(end) for end in dict.fromkeys(node.total_bytes for node in likely)}
    likely.sort(key=lambda node: (node.total_bytes, node.number), reverse=True)
    return next((node for node in likely if node.sequence_digest() == digests[node.total_bytes]), None)


def match_text(tree: Tree, prompt: str) -> Node | None:
    """The longest completions turn that the prompt's text extends."""
    marked = [(node.text_mark, node) for node in tree.recent(_RECENT_TURNS) if node.text_mark]
    marked.sort(key=lambda pair: -pair[0][0])
    return next((node for mark, node in marked if text_mark(prompt[: mark[0]]) == mark), None)


def find_edited(tree: Tree, conversation: Conversation, match: Match | None) -> tuple[Node, BreakKind] | None:
    """If the last assistant message matches no turn exactly, finds the turn it came from and what was changed."""
    for last in conversation.reply_positions():
        if match is not None and match.position == last:
            return None
        edited = _edited_at(tree, conversation, last)
        may_be_prefill = last == len(conversation.messages) - 1
        if edited or not may_be_prefill:
            return edited
    return None


def _edited_at(tree: Tree, conversation: Conversation, last: int) -> tuple[Node, BreakKind] | None:
    before, through = conversation.prefixes[last], conversation.prefixes[last + 1]
    if same_messages := _same_messages(tree, conversation, last):
        node = narrowed(same_messages, conversation, last)[-1]
        return node, "tools_changed" if node.turn.model == conversation.model else "model_changed"
    # Only a conversation that has lost replies is compacted. One that has lost a passing reminder is edited.
    if same_reply := tree.by_reply.get(through.said or 0):
        node = narrowed(same_reply, conversation, last)[-1]
        replies = node.context.replies - (node.after_prefill is not None)  # a prefill is not a reply
        return node, "compaction" if before.replies < replies else "harness_edit"
    if joined := _completed(tree.recent(_RECENT_TURNS), conversation, last):
        return joined[0], "compaction" if through.replies < joined[0].context.replies else "harness_edit"
    same_context = tree.by_context.get(before.meaning)
    if not same_context and last < len(conversation.messages) - 1:
        same_context = tree.prefilled.get(before.meaning)
    if same_context:
        calls = [(call.id, call.name) for call in calls_of(conversation.message(last))]
        same_calls = [node for node in same_context if node.calls == calls]
        return narrowed(same_calls or same_context, conversation, last)[-1], "harness_edit"
    return None


def find_summary(tree: Tree, conversation: Conversation, agent: str | None) -> Node | None:
    """Detects compaction: finds a recent reply that the first messages quote in place of the earlier history."""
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
        # The message must be newer than the reply. Otherwise the model was only repeating its prompt.
        quoted = any(node.excerpt in text and (owner is None or owner.follows(node)) for text, owner in texts)
        if quoted and (shrinks or known_start or node.turn.kind == "summary"):
            return node
    return None


def opening_of(tree: Tree, conversation: Conversation) -> int:
    """A digest that identifies the conversation of a turn without a parent.

    A harness may drop a bad first reply and ask again with more messages. Such a request begins with the whole of
    an earlier request, and gets that request's digest.
    """
    for prefix in conversation.prefixes[1:]:
        if (asked := tree.by_context.get(prefix.meaning)) and asked[0].turn.opening:
            return asked[0].turn.opening
    return conversation.whole.meaning
