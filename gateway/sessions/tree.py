"""A session's turns in memory, indexed to find the turn that a request continues and to rebuild its tokens.

A node holds only the ids that its base lacks, as text (see `id_text`):

    node   base   shared_bytes   own_ids    sequence()
    A      none   0              1,2,3,     1,2,3,
    B      A      6              4,5,       1,2,3,4,5,
    C      B      8              9,         1,2,3,4,9,
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest as digest_of
from xxhash import xxh3_128_digest

from gateway.engines.prompt_ids import PromptIds
from gateway.sessions.conversation import (
    Conversation,
    Echo,
    Prefix,
    calls_of,
    echo_of,
    follow,
    said_by,
    text_of,
    verbatim_of,
)
from gateway.sessions.held_ids import HeldIds
from gateway.sessions.rereading import LastRead
from storage.rows import Media, Turn
from storage.vocabulary import FOLLOWED

_NODE_OVERHEAD_BYTES = 2500


@dataclass(slots=True, eq=False)
class Node:
    turn: Turn
    number: int  # its place among the session's turns, in the order in which they were recorded
    setting: int  # a digest of the model, the tools and the template arguments
    context: Prefix  # the digests of all the request's messages
    message_count: int
    calls: list[tuple[str, str]]  # id and name
    echo: Echo
    verbatim: int  # `Prefix.verbatim` of the messages and the reply
    echoes_differ: bool  # whether its messages hold an edited copy of a reply that its parent's tokens hold
    media: tuple[Media, ...]  # of its whole prompt
    holds_reasoning: bool  # whether this turn or one that it extends has any
    excerpt: str  # The end of the reply. A new conversation that quotes it may start from a summary.
    # The prompt and completion ids are the first `shared_bytes` of the base's sequence, then `own_ids`.
    base: "Node | None"
    shared_bytes: int
    own_ids: HeldIds
    # The sequence's digest, as PromptIds.digest computes it. A turn loaded from the store gets it on first use.
    digest: bytes | None = None
    text_mark: tuple[int, int] | None = None  # length and digest of a completions prompt plus its reply
    after_prefill: tuple[int, int] | None = None  # the same of a reply that follows an assistant message
    is_extended: bool = False  # whether a trainable turn has joined its sample

    @property
    def total_bytes(self) -> int:
        return self.shared_bytes + self.own_ids.text_bytes

    def follows(self, other: "Node") -> bool:
        """Whether this turn was recorded later than the other. The choices of one call count as simultaneous."""
        return self.number > other.number and self.turn.exchange_id != other.turn.exchange_id

    def completes(self, message: dict[str, Any]) -> bool:
        """Whether the message is this turn's prefill and its reply, joined: "Answer:" and " 4" as "Answer: 4"."""
        if self.after_prefill is None:
            return False
        text = text_of(message)
        cut = len(text) - self.after_prefill[0]
        return (
            text_mark(text[cut:]) == self.after_prefill
            and said_by({"content": text[:cut]}) == self.context.said
            and [call.id for call in calls_of(message)] == [call_id for call_id, _ in self.calls]
        )

    def has_media_of(self, conversation: Conversation) -> bool:
        """Two images of one size become the same token ids, so equal ids alone do not prove an equal context."""
        count = min(self.message_count, len(conversation.messages))
        return conversation.prefixes[count].media == self.context.media

    def pieces(self) -> list[memoryview]:
        """The parts of the sequence in order, gathered along the chain of bases."""
        pieces, missing = [], self.total_bytes
        node: Node | None = self
        while node is not None and missing:
            if missing > node.shared_bytes:
                pieces.append(memoryview(node.own_ids.text())[: missing - node.shared_bytes])
                missing = node.shared_bytes
            node = node.base
        return pieces[::-1]

    def holder_of(self, length: int) -> "Node":
        """The node on this chain of bases whose own text holds the last of the first `length` bytes.

        As a base it gives the same ids, and `pieces` need not step over the nodes that add nothing to them.
        """
        node = self
        while node.base and node.shared_bytes >= length:
            node = node.base
        return node

    def sequence(self) -> bytes:
        return b"".join(self.pieces())

    def sequence_digest(self) -> bytes:
        base = self.base
        if self.digest is None and base and base.total_bytes == self.total_bytes:
            # Identical siblings are stored against the first of them, so one digest serves them all.
            self.digest = base.digest if base.own_ids.text().endswith(self.own_ids.text()) else None
        self.digest = self.digest or xxh3_128_digest(self.sequence()[:-1])
        return self.digest

    def may_open(self, conversation: Conversation) -> bool:
        """All that `opens` demands apart from equal ids."""
        return bool(self.turn.prompt_tokens and self.turn.completion_tokens) and self.has_media_of(
            conversation
        )

    def opens(self, prompt: PromptIds, conversation: Conversation) -> bool:
        """Whether the conversation's `prompt` begins with this turn's prompt and completion, media included."""
        ending, end = self.own_ids.ending, self.total_bytes
        if not self.may_open(conversation) or prompt[end - len(ending) : end] != ending:
            return False
        return prompt.digest(end) == self.sequence_digest()


def text_mark(text: str) -> tuple[int, int]:
    return len(text), digest_of(text.encode())


def _echoes_differ(parent: Node | None, prefixes: list[Prefix]) -> bool:
    if parent is None:
        return False
    if parent.turn.bridged and parent.echoes_differ:  # a bridge kept the sampled tokens, and so hid the edit
        return True
    echoed = prefixes[parent.message_count + 1 : parent.message_count + 2]
    return any(prefix.said is not None and prefix.verbatim != parent.verbatim for prefix in echoed)


class Tree:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.size_bytes = _NODE_OVERHEAD_BYTES
        self.has_followed = False  # whether a replay has passed over a difference in it
        self.stored_bytes = 0  # what the session takes in the store
        # Chat turns by three digests: of the request's messages and the reply, of the messages, and of the reply.
        self.by_continuation: defaultdict[int, list[Node]] = defaultdict(list)
        self.by_context: defaultdict[int, list[Node]] = defaultdict(list)
        self.by_reply: defaultdict[int, list[Node]] = defaultdict(list)
        # Chat turns whose last message is the assistant's, by the digest of the messages before that one.
        self.prefilled: defaultdict[int, list[Node]] = defaultdict(list)
        # By the digest of a prefix's raw bytes: the turn that stores the prefix's last message.
        self.message_owners: dict[int, Node] = {}
        self.preamble_owners: dict[int, str] = {}
        self.last_read: LastRead | None = None
        self._uncompressed: list[Node] = []  # the nodes added since the last `compress_ids`
        # Turns by the last bytes of their sequence, under the offsets (end, start) at which those bytes lie.
        self._by_ending: dict[tuple[int, int], dict[bytes, list[Node]]] = {}
        self._ending_offsets: list[tuple[int, int]] = []  # the keys of `_by_ending`, sorted

    def add(
        self,
        turn: Turn,
        setting: int,
        prefixes: list[Prefix],
        response: dict[str, Any],
        shared_bytes: int,
        own_text: bytes,
    ) -> Node:
        context, echo = prefixes[-1], echo_of(response)
        base = self.nodes.get(turn.token_base_id or "")
        extended = self.nodes.get(turn.extends_id or "")
        node = Node(
            turn,
            len(self.nodes),
            setting,
            context,
            message_count=len(prefixes) - 1,
            calls=[(call.id, call.name) for call in calls_of(response)],
            echo=echo,
            verbatim=follow(context.verbatim, verbatim_of(response, echo)),
            echoes_differ=_echoes_differ(self.nodes.get(turn.parent_id or ""), prefixes),
            media=(*self.nodes[turn.media_base_id].media, *turn.new_media)
            if turn.media_base_id
            else tuple(turn.new_media),
            holds_reasoning=bool(echo.reasoning or (extended and extended.holds_reasoning)),
            excerpt=text_of(response)[-96:].removesuffix("</summary>").rpartition("\n\n")[2].strip(),
            base=base and base.holder_of(shared_bytes),
            shared_bytes=shared_bytes,
            own_ids=HeldIds(own_text),
        )
        self.nodes[turn.trace_id] = node
        self._uncompressed.append(node)
        self.size_bytes += _NODE_OVERHEAD_BYTES + len(own_text)
        self.has_followed = self.has_followed or FOLLOWED in turn.notes
        self._index_ending(node)
        for prefix in prefixes[turn.shared_messages + 1 :]:
            self.message_owners[prefix.raw] = node
        if turn.route == "chat" and response:
            self.by_context[context.meaning].append(node)
            # Some harnesses send a tool call back without the text that came with it.
            for said in {said_by(response), said_by(response, with_text=False)}:
                self.by_continuation[follow(context.meaning, said)].append(node)
                self.by_reply[said].append(node)
            if context.said is not None and (node.calls or text_of(response)):
                node.after_prefill = text_mark(text_of(response))
                self.prefilled[prefixes[-2].meaning].append(node)
        return node

    def compress_ids(self) -> None:
        for node in self._uncompressed:
            self.size_bytes -= node.own_ids.compress()
        self._uncompressed.clear()

    def _index_ending(self, node: Node) -> None:
        ending = node.own_ids.ending
        offsets = node.total_bytes, node.total_bytes - len(ending)
        if offsets not in self._by_ending:
            insort(self._ending_offsets, offsets)
        self._by_ending.setdefault(offsets, {}).setdefault(ending, []).append(node)

    def ending_within(self, prompt: PromptIds) -> list[Node]:
        """The turns whose last ids stand at the same place in the prompt, shortest first.

        It looks once at each place where a turn ends, however many turns end there.
        """
        within = self._ending_offsets[: bisect_left(self._ending_offsets, (len(prompt) + 1, 0))]
        return [
            node for end, start in within for node in self._by_ending[end, start].get(prompt[start:end], ())
        ]

    def recent(self, count: int) -> list[Node]:
        """The latest turns that have tokens, latest first."""
        found = []
        for node in reversed(self.nodes.values()):
            if node.turn.prompt_tokens:
                found.append(node)
                if len(found) == count:
                    break
        return found
