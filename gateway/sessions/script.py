"""Which recorded turn answers a replayed session's request.

    recorded   1  user "Fix it"                                    -> call ls
               2  user "Fix it", call ls, tool "a.py 10:02"        -> call cat
    asked         user "Fix it"                                       equals 1
                  user "Fix it", call ls, tool "a.py 17:45"           continues 1, so its counterpart is 2; it differs
                  ... call cat, tool "print()"                        continues 2, which nothing follows: no counterpart

A request that continues no turn, such as a subagent's first, is held against the recorded ones that could come next,
and its counterpart is the most alike. So subagents may run in any order.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gateway.engines.request import Request
from gateway.http.body import canonical
from gateway.sessions import lineage
from gateway.sessions.conversation import EMPTY, Conversation, extend_prefixes, setting_of
from gateway.sessions.tree import Node, Tree
from gateway.training.selection import superseded
from storage.history import History
from storage.rows import Turn

LEAST_LIKENESS = 0.5  # of the words in the last message, for a request that continues no turn to be followed
MAX_COMPARED = 64
_EXCERPT_BEFORE, _EXCERPT_AFTER = 60, 200


def replayable(turns: Sequence[Turn]) -> list[list[Turn]]:
    """The chat calls whose reply the harness had and kept, each as its choices."""
    abandoned = superseded(turns)
    calls: defaultdict[str, list[Turn]] = defaultdict(list)
    for turn in turns:
        calls[turn.exchange_id].append(turn)
    return [
        choices
        for choices in calls.values()
        if all(each.status in ("complete", "truncated") and each.route == "chat" for each in choices)
        and choices[0].trace_id not in abandoned
    ]


class Mismatch(NamedTuple):
    message: int | None
    recorded: str
    received: str


@dataclass(slots=True)
class Counterpart:
    choices: list[Node]
    is_equal: bool
    mismatch: Mismatch | None = None  # None if it differs only where an earlier request already did
    can_follow: bool = True


class Script:
    def __init__(self, history: History, recorded: Tree, trace_ids: Collection[str], replayed: Tree) -> None:
        """`replayed` is the tree of the session that is being answered."""
        self.history, self.recorded = history, recorded
        self.copies = {node.turn.replay_of: node for node in replayed.nodes.values() if node.turn.replay_of}
        self.waiting: dict[str, list[Node]] = {}  # the calls not yet replayed, by exchange id
        self._children: defaultdict[str | None, list[Node]] = defaultdict(list)
        for trace_id, node in recorded.nodes.items():
            if trace_id in trace_ids and trace_id not in self.copies:
                self.waiting.setdefault(node.turn.exchange_id, []).append(node)
                self._children[node.turn.parent_id].append(node)

    def counterpart(
        self, replayed: Tree, request: Request, conversation: Conversation, choices: int
    ) -> Counterpart | None:
        same_messages = self._ready(self.recorded.by_context.get(conversation.whole.meaning, ()))
        same_messages.sort(key=lambda node: node.context.echoes != conversation.whole.echoes)
        for node in same_messages:
            if not self._other_options(node, request, choices):
                return Counterpart(self.waiting[node.turn.exchange_id], is_equal=True)
        parent, start = _continued_in(replayed, conversation)
        if parent:
            candidates = self._ready(self._children[parent.turn.replay_of]) if parent.turn.replay_of else []
        else:
            firsts = (choices[0] for choices in self.waiting.values())
            count = len(conversation.messages)
            candidates = self._ready(
                node for node in firsts if not node.context.replies or node.message_count == count
            )
        if not candidates:
            return None
        likeness = {node: self._likeness(node, request, conversation) for node in candidates[:MAX_COMPARED]}
        node = max(likeness, key=likeness.__getitem__)
        recorded = self.waiting[node.turn.exchange_id]
        mismatch = _first_mismatch(self.history.messages(node.turn), conversation.messages, start)
        if not mismatch and (not parent or len(recorded) != choices):
            mismatch = self._other_options(node, request, choices)
        # A turn's tokens stand for its images, so other images cannot be passed over.
        fits = len(recorded) == choices and node.context.media == conversation.whole.media
        is_alike = parent is not None or (likeness[node][0] and likeness[node][1] >= LEAST_LIKENESS)
        return Counterpart(recorded, is_equal=False, mismatch=mismatch, can_follow=fits and is_alike)

    def _ready(self, nodes: Iterable[Node]) -> list[Node]:
        """Those that wait, and whose parent does not."""
        return [
            node for node in nodes if self._waits(node.turn.trace_id) and not self._waits(node.turn.parent_id)
        ]

    def _waits(self, trace_id: str | None) -> bool:
        node = self.recorded.nodes.get(trace_id or "")
        return node is not None and node.turn.exchange_id in self.waiting

    def _likeness(
        self, node: Node, request: Request, conversation: Conversation
    ) -> tuple[bool, float, float]:
        """Whether it has the same form, and how alike its last and its first message are."""
        recorded, received = self.history.messages(node.turn), conversation.messages
        if not (recorded and received):
            return False, 0, 0
        same_form = len(recorded) == len(received) and node.turn.with_tools == request.has_tools
        return same_form, _shared_words(recorded[-1], received[-1]), _shared_words(recorded[0], received[0])

    def _other_options(self, node: Node, request: Request, choices: int) -> Mismatch | None:
        if (recorded_choices := len(self.waiting[node.turn.exchange_id])) != choices:
            return Mismatch(None, f"n = {recorded_choices}", f"n = {choices}")
        if node.setting == setting_of(node.turn.model, request.tools, request.template_arguments):
            return None
        received = request.template_arguments | (
            {"tools": msgspec.json.decode(request.tools)} if request.tools else {}
        )
        return _excerpts(
            None, canonical(self.history.preamble(node.turn)).decode(), canonical(received).decode()
        )


def _continued_in(replayed: Tree, conversation: Conversation) -> tuple[Node | None, int]:
    """The turn that the last assistant message echoes, and the position after that message."""
    for position in conversation.reply_positions():
        if echoed := replayed.by_continuation.get(conversation.prefixes[position + 1].meaning):
            return lineage.narrowed(echoed, conversation, position)[-1], position + 1
        if position < len(conversation.messages) - 1:  # a last one may be a prefill
            break
    return None, 0


def _first_mismatch(
    recorded: Sequence[msgspec.Raw], received: Sequence[msgspec.Raw], start: int
) -> Mismatch | None:
    for position in range(start, max(len(recorded), len(received))):
        one, other = recorded[position : position + 1], received[position : position + 1]
        if extend_prefixes([EMPTY], one)[-1].meaning != extend_prefixes([EMPTY], other)[-1].meaning:
            return _excerpts(
                position,
                *(canonical(msgspec.json.decode(each[0])).decode() if each else "" for each in (one, other)),
            )
    return None


def _excerpts(message: int | None, recorded: str, received: str) -> Mismatch:
    at = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, recorded, received)))
    shown = slice(max(0, at - _EXCERPT_BEFORE), at + _EXCERPT_AFTER)
    return Mismatch(message, recorded[shown], received[shown])


def _shared_words(one: msgspec.Raw, other: msgspec.Raw) -> float:
    words, other_words = (
        set(bytes(message).replace(b"\\n", b" ").replace(b'"', b" ").split()) for message in (one, other)
    )
    return len(words & other_words) / len(words | other_words)
