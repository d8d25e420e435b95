"""Choosing what a turn is stored against, so that the store holds only what is new in it.

    turn A   1 2 3 4 5        no base                stores 1 2 3 4 5
    turn B   1 2 3 4 5 6 7    base A, 5 are shared   stores 6 7
    turn C   1 2 3 4 5 6 9    base B, 6 are shared   stores 9

A turn's base is the earlier turn that shares the longest prefix with its prompt. It need not be the parent: C may be
a second try at B's request, with A as its parent. Only a few likely turns are compared, since a poor choice costs
space and never changes the tokens. Messages and the preamble (tools and template arguments) have bases of their own.
"""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as digest_of

from gateway.engines.prompt_ids import PromptIds
from gateway.sessions import id_text
from gateway.sessions.conversation import Conversation
from gateway.sessions.tree import Tree
from storage.rows import Turn


def share_tokens(tree: Tree, turn: Turn, conversation: Conversation, prompt: PromptIds) -> int:
    """Sets the turn's token base, and returns how many bytes of the prompt's id text the base holds.

    It reads what `parents.link` and `share_messages` set on the turn, so call those first.
    """
    same_request = next(reversed(tree.by_context.get(conversation.whole.meaning, ())), None)
    if turn.extends_id and same_request is None and turn.prefix_break is None:
        # The usual case needs no comparison: the prompt is known to begin with the whole of this turn.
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
            shared, turn.token_base_id = length, node.holder_of(length).turn.trace_id
    turn.shared_tokens = prompt.text.count(b",", 0, shared)
    return shared


def share_messages(tree: Tree, turn: Turn, conversation: Conversation) -> list[msgspec.Raw]:
    """Sets the turn's message base, which holds its first messages byte for byte. Returns the other messages."""
    for count in range(len(conversation.messages), 0, -1):
        if owner := tree.message_owners.get(conversation.prefixes[count].raw):
            turn.message_base_id, turn.shared_messages = owner.turn.trace_id, count
            break
    return list(conversation.messages[turn.shared_messages :])


def preamble_digest(preamble: dict[str, Any]) -> int:
    """The key of `Tree.preamble_owners`, by which turns with the same tools share one stored copy."""
    return digest_of(msgspec.json.encode(preamble))
