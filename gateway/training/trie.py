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
    # Of the prompt that these ids are in. Two images of one size have the same ids, and must not share an edge.
    media_digest: int = 0
    turn: Turn | None = None  # the turn that sampled these ids; None if they are prompt tokens
    first: int = 0  # where these ids begin in that turn's completion
    children: list["_Edge"] = field(default_factory=list)
    # Indices into `children`, by the child's media digest and first id. Only completions can begin alike.
    places: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    def add(self, child: "_Edge") -> "_Edge":
        if len(child.ids):
            self.places.setdefault((child.media_digest, int(child.ids[0])), []).append(len(self.children))
        self.children.append(child)
        return child


def as_tree(trained: list[Turn], source: TokenSource) -> Layout:
    """A prompt reuses any equal tokens that the trie has. A completion always gets an edge of its own, even
    if another turn sampled the same tokens, because each position can hold only one logprob.
    """
    root = _Edge(np.empty(0, np.int32))
    wanted = {turn.trace_id for turn in trained}
    # By trace id: the edge at which the turn's completion ends, and the count of tokens up to there.
    # A turn that is not trained has the entry of the turn that it extends.
    ends: dict[str | None, tuple[_Edge, int]] = {}
    for trace_id, turn in source.turns.items():
        edge, known = ends[trace_id] = ends.get(turn.extends_id, (root, 0))
        if trace_id in wanted:
            edge = _follow(edge, _prompt_from(known, turn, source), turn.media_digest)
            completion = _Edge(source.tokens(turn).completion_ids, turn.media_digest, turn)
            ends[trace_id] = edge.add(completion), turn.total_tokens
    return _flattened(root)


def _prompt_from(start: int, turn: Turn, source: TokenSource) -> Ids:
    """The prompt without its first `start` ids. The turns that store only those ids are not read."""
    ids = np.empty(turn.prompt_tokens - start, np.int32)
    end = turn.prompt_tokens
    while end > start:
        if end > turn.shared_tokens:
            own, first = source.tokens(turn), max(start, turn.shared_tokens)
            own_ids = np.concatenate((own.new_prompt_ids, own.completion_ids))
            ids[first - start : end - start] = own_ids[first - turn.shared_tokens : end - turn.shared_tokens]
            end = first
        if end > start:
            turn = source.turns[turn.token_base_id or ""]
    return ids


def _follow(edge: _Edge, ids: Ids, media_digest: int) -> _Edge:
    """Walks down from `edge` along `ids`, splitting and adding edges as needed. Returns the last edge."""
    while len(ids):
        places = edge.places.get((media_digest, int(ids[0])))
        if not places:
            return edge.add(_Edge(ids.copy(), media_digest))
        lengths = [_shared(edge.children[place].ids, ids) for place in places]
        shared = max(lengths)
        place = places[lengths.index(shared)]
        child = edge.children[place]
        if shared < len(child.ids):  # split it; `child` becomes the tail, because `ends` may point to it
            edge.children[place] = _Edge(child.ids[:shared], media_digest, child.turn, child.first)
            child.ids, child.first = child.ids[shared:], child.first + shared
            edge.children[place].add(child)
        edge, ids = edge.children[place], ids[shared:]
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
