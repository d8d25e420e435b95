"""Placing a turn in its tree: its parent, any prefix break, and the turns that it is stored against."""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as digest_of

from gateway.engines.prompt_ids import PromptIds
from gateway.sessions import id_text, lineage
from gateway.sessions.conversation import Conversation, echo_of
from gateway.sessions.tree import Node, Tree
from storage.rows import PrefixBreak, Turn
from storage.vocabulary import INHERITED_AUDIT_FAILURE, BreakKind, Note, Problem

WINDOW_BEFORE, WINDOW_AFTER = 8, 24  # tokens shown around a break
ECHO_ALTERED = Note.ECHO_ALTERED.because(
    "the harness changed the arguments or the reasoning of the turn before"
)


def link(
    tree: Tree, turn: Turn, conversation: Conversation, prompt: PromptIds, prompt_text: str | None
) -> None:
    """Sets the turn's parent, the turn that its tokens extend, and its prefix break."""
    match = lineage.match_messages(tree, conversation)
    candidates = match.candidates if match else []
    parent = next((node for node in candidates if node.opens(prompt)), None)
    extended = parent
    if len(candidates) > 1 and not turn.bridged:
        turn.notes.append(Note.AMBIGUOUS_PARENT)
    edited = lineage.find_edited(tree, conversation, match)
    summary = None if match else lineage.find_summary(tree, conversation, turn.agent)
    if summary and not (edited and edited[0].follows(summary)):
        turn.summary_id, edited = summary.turn.trace_id, (summary, "compaction")
    if parent is None or edited:
        extended = lineage.match_tokens(tree, prompt)
        parent = parent or (candidates[-1] if candidates else None)
        if prompt_text:
            parent = lineage.match_text(tree, prompt_text)
        if extended and (parent is None or extended.total_bytes >= parent.total_bytes):
            parent = extended
    turn.parent_id = parent.turn.trace_id if parent else None
    turn.extends_id = extended.turn.trace_id if extended else None
    if edited and not edited[0].opens(prompt):
        turn.prefix_break = _break_against(*edited, prompt.text)
    elif parent and parent is not extended:
        turn.prefix_break = _break_against(parent, "unexplained", prompt.text)
    if match and parent and echo_of(conversation.message(match.position)) != parent.echo:
        turn.notes.append(ECHO_ALTERED)
    if parent is None:
        turn.opening = lineage.opening_of(tree, conversation) if turn.route == "chat" else 0
    if any(node and Problem.AUDIT_FAILED.among(node.turn.problems) for node in (parent, extended)):
        turn.problems.append(INHERITED_AUDIT_FAILURE)


def _break_against(node: Node, kind: BreakKind, prompt: bytes) -> PrefixBreak | None:
    expected = node.sequence()
    offset = id_text.shared_bytes(expected, prompt)
    if not prompt or offset == len(expected):
        return None
    return PrefixBreak(
        kind,
        against=node.turn.trace_id,
        position=prompt.count(b",", 0, offset),
        expected_ids=id_text.ids_around(expected, offset, WINDOW_BEFORE, WINDOW_AFTER),
        found_ids=id_text.ids_around(prompt, offset, WINDOW_BEFORE, WINDOW_AFTER),
    )


def share_tokens(tree: Tree, turn: Turn, conversation: Conversation, prompt: PromptIds) -> int:
    """Picks the turn with which this prompt shares most, and returns how many bytes of its text that is."""
    same_request = next(reversed(tree.by_context.get(conversation.whole.meaning, ())), None)
    if turn.extends_id and same_request is None and turn.prefix_break is None:
        base = tree.nodes[turn.extends_id]
        turn.token_base_id, turn.shared_tokens = base.turn.trace_id, base.turn.total_tokens
        return base.total_bytes
    related = (
        turn.extends_id,
        turn.parent_id,
        turn.message_base_id,
        turn.prefix_break and turn.prefix_break.against,
    )
    nodes = {same_request, *tree.recent(2), *(tree.nodes.get(trace_id or "") for trace_id in related)}
    shared = 0
    for node in nodes:
        if node is not None and (length := id_text.shared_bytes(node.sequence(), prompt.text)) > shared:
            shared, turn.token_base_id = length, node.turn.trace_id
    turn.shared_tokens = prompt.text.count(b",", 0, shared)
    return shared


def share_messages(tree: Tree, turn: Turn, conversation: Conversation) -> list[msgspec.Raw]:
    """Points at the messages that are already stored, byte for byte, and returns the others."""
    for count in range(len(conversation.messages), 0, -1):
        if owner := tree.message_owners.get(conversation.prefixes[count].raw):
            turn.message_base_id, turn.shared_messages = owner.turn.trace_id, count
            break
    return list(conversation.messages[turn.shared_messages :])


def preamble_digest(preamble: dict[str, Any]) -> int:
    return digest_of(msgspec.json.encode(preamble))
