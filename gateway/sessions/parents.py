"""Placing a turn in its session's tree: its parent, and any prefix break.

    turn A   prompt 1 2 3          completion 4 5
    turn B   prompt 1 2 3 4 5 6    the messages echo A's reply
    turn C   prompt 1 2 3 9 5 6    the messages echo A's reply

A turn's parent is the turn whose reply its messages echo, so A is the parent of both B and C. B also extends A: its
prompt begins with all of A's tokens, so one sample can hold both turns. C does not, and gets a prefix break at
position 3. If the messages echo no turn, the parent is the longest turn that the prompt's tokens extend, if any.
A turn never extends one that saw other images, even if the token ids are equal.
"""

from gateway.engines.prompt_ids import PromptIds
from gateway.sessions import id_text, lineage
from gateway.sessions.conversation import Conversation, echo_of
from gateway.sessions.tree import Node, Tree
from storage.rows import PrefixBreak, Turn
from storage.vocabulary import AUDIT_HELD_UP, FOLLOWED, INHERITED_AUDIT_FAILURE, BreakKind, Note, Problem

WINDOW_BEFORE, WINDOW_AFTER = 8, 24  # tokens shown around a break
ECHO_ALTERED = Note.ECHO_ALTERED.because(
    "the harness changed the arguments or the reasoning of the turn before"
)
PROMPT_CUT = Note.EDITED.because("the prompt is as long as truncate_prompt_tokens allows")


def link(
    tree: Tree, turn: Turn, conversation: Conversation, prompt: PromptIds, prompt_text: str | None
) -> None:
    """Sets the turn's parent, the turn that its tokens extend, and its prefix break."""
    match = lineage.match_messages(tree, conversation)
    candidates = match.candidates if match else []
    parent = next((node for node in candidates if node.opens(prompt, conversation)), None)
    extended = parent
    if len(candidates) > 1 and not turn.bridged:
        turn.notes.append(Note.AMBIGUOUS_PARENT)

    # The harness may have edited the history, or replaced it with a summary. If both fit, the later turn counts.
    edited = lineage.find_edited(tree, conversation, match)
    summary = None if match else lineage.find_summary(tree, conversation, turn.agent)
    if summary and not (edited and edited[0].follows(summary)):
        turn.summary_id, edited = summary.turn.trace_id, (summary, "compaction")

    # Where the messages leave doubt, the tokens decide, unless the messages point to a longer turn.
    if parent is None or edited:
        extended = lineage.match_tokens(tree, conversation, prompt)
        parent = parent or (candidates[-1] if candidates else None)
        if prompt_text:
            parent = lineage.match_text(tree, prompt_text)
        if extended and (parent is None or extended.total_bytes >= parent.total_bytes):
            parent = extended
    turn.parent_id = parent.turn.trace_id if parent else None
    turn.extends_id = extended.turn.trace_id if extended else None

    limit = conversation.max_prompt_tokens
    if limit and 0 < limit <= prompt.count():
        turn.notes.append(PROMPT_CUT)
    if edited and not edited[0].opens(prompt, conversation):
        turn.prefix_break = _break_against(*edited, conversation, prompt.text)
    elif parent and parent is not extended:
        turn.prefix_break = broken = _break_against(parent, "unexplained", conversation, prompt.text)
        if broken and (PROMPT_CUT in turn.notes + parent.turn.notes or _cut_to_fit(limit, broken, prompt)):
            broken.kind = "prompt_truncated"
    if match and parent and echo_of(conversation.message(match.position)) != parent.echo:
        turn.notes.append(ECHO_ALTERED)
    if parent is None:
        turn.opening = lineage.opening_of(tree, conversation) if turn.route == "chat" else 0
    if any(node and Problem.AUDIT_FAILED.among(node.turn.problems) for node in (parent, extended)):
        turn.problems.append(INHERITED_AUDIT_FAILURE)
    held_up = [node.turn.problems.count(AUDIT_HELD_UP) for node in (parent, extended) if node]
    turn.problems += [AUDIT_HELD_UP] * max(held_up, default=0)
    if tree.has_followed and FOLLOWED not in turn.notes:
        turn.notes.append(FOLLOWED)
    turn.media_digest = conversation.whole.media


def _cut_to_fit(limit: int | None, broken: PrefixBreak, prompt: PromptIds) -> bool:
    """A negative limit names no length. It was reached if the prompt lacks its start or its end."""
    if limit is None or limit >= 0:
        return False
    return broken.position < WINDOW_BEFORE or broken.position == prompt.count()


def _break_against(
    node: Node, kind: BreakKind, conversation: Conversation, prompt: bytes
) -> PrefixBreak | None:
    """Where the prompt first differs from the node's tokens. None if it has no ids, or does not differ."""
    if not prompt:
        return None
    expected = node.sequence()
    offset = id_text.shared_bytes(expected, prompt)
    if offset == len(expected):
        if node.has_media_of(conversation):
            return None
        # The ids do not show where the image that changed lies.
        return PrefixBreak("harness_edit", node.turn.trace_id, position=0, expected_ids=[], found_ids=[])
    return PrefixBreak(
        kind,
        against=node.turn.trace_id,
        position=prompt.count(b",", 0, offset),
        expected_ids=id_text.ids_around(expected, offset, WINDOW_BEFORE, WINDOW_AFTER),
        found_ids=id_text.ids_around(prompt, offset, WINDOW_BEFORE, WINDOW_AFTER),
    )
