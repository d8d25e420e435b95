"""The tree layout: all of a session's paths in one sample, with their shared tokens written once.

Prompt tokens are in lower case here, and sampled tokens in upper case. Turns 2 and 3 both extend turn 1:

    turn 1   a b C                token_ids      a b C   d E   f G
    turn 2   a b c d E            position_ids   0 1 2   3 4   3 4
    turn 3   a b c f G            segment        0       1     2
                                  its parent     -1      0     0

The turns go into a trie, which is then written depth first. A segment ends at each fork.
"""

from dataclasses import dataclass, field

import numpy as np

from gateway.training.sample import Layout, Run, Segment, TokenSource
from storage.rows import Ids, Turn


@dataclass(slots=True, eq=False)
class _Edge:
    ids: Ids
    media: int = 0  # of the prompt that they are in: two images of one size have the same ids
    turn: Turn | None = None  # the turn that sampled these ids; None if they are prompt tokens
    first: int = 0  # where these ids begin in that turn's completion
    children: list["_Edge"] = field(default_factory=list)


def as_tree(trained: list[Turn], source: TokenSource) -> Layout:
    """A prompt reuses any equal tokens that the trie has. A completion always gets an edge of its own, even
    if another turn sampled the same tokens, because each position can hold only one logprob.
    """
    root = _Edge(np.empty(0, np.int32))
    ends: dict[str | None, _Edge] = {}  # by trace id, the edge at which the turn's completion ends
    for turn in trained:
        base = source.turns.get(turn.extends_id or "")
        while base and base.trace_id not in ends:
            base = source.turns.get(base.extends_id or "")
        ids = source.sequence(turn)
        edge, known = (ends[base.trace_id], base.total_tokens) if base else (root, 0)
        edge = _follow(edge, ids[known : turn.prompt_tokens], turn.media_digest)
        ends[turn.trace_id] = _Edge(ids[turn.prompt_tokens :].copy(), turn.media_digest, turn)
        edge.children.append(ends[turn.trace_id])
    return _flattened(root)


def _follow(edge: _Edge, ids: Ids, media: int) -> _Edge:
    """Walks down from `edge` along `ids`, splitting and adding edges as needed. Returns the last edge."""
    while len(ids):
        shared, index = max(
            (
                (_shared(child.ids, ids), -at)
                for at, child in enumerate(edge.children)
                if child.media == media
            ),
            default=(0, 0),
        )
        if not shared:
            edge.children.append(_Edge(ids.copy(), media))
            return edge.children[-1]
        child = edge.children[-index]
        if shared < len(child.ids):  # split it; `child` becomes the tail, because `ends` may point to it
            edge.children[-index] = _Edge(child.ids[:shared], media, child.turn, child.first, [child])
            child.ids, child.first = child.ids[shared:], child.first + shared
        edge, ids = edge.children[-index], ids[shared:]
    return edge


def _shared(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def _flattened(root: _Edge) -> Layout:
    pieces, positions, runs = [], [], []
    segments: list[Segment] = []
    written = 0
    waiting = [(child, -1, 0) for child in reversed(root.children)]
    while waiting:
        edge, parent, depth = waiting.pop()
        start = written
        while True:  # a segment runs on to the next fork
            pieces.append(edge.ids)
            if edge.turn:
                runs.append(Run(edge.turn, written, edge.first, edge.first + len(edge.ids)))
            written += len(edge.ids)
            if len(edge.children) != 1:
                break
            edge = edge.children[0]
        positions.append(np.arange(depth, depth + written - start, dtype=np.int32))
        waiting += [(child, len(segments), depth + written - start) for child in reversed(edge.children)]
        segments.append(Segment(start, written, parent))
    return Layout(np.concatenate(pieces), runs, np.concatenate(positions), segments)
