"""Packing a session's turns into masked sequences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gateway.training.labels import LABELS, roles_of
from gateway.training.sample import NO_VERSION, Layout, Run, Sample, TokenSource, id_of, turns_of
from gateway.training.selection import SampleOptions, choose
from gateway.training.trie import as_tree
from storage.rows import StoredSession, Turn


class Packer:
    def __init__(self, session: StoredSession, source: TokenSource) -> None:
        self.left_out: Counter[str] = Counter()  # turns, by reason; complete once `samples` has returned
        self.turns = source.turns
        self._session = session
        self._source = source
        self._roles = roles_of(source.turns)
        self._numbers = {trace_id: number for number, trace_id in enumerate(source.turns)}

    def samples(self, options: SampleOptions, latest_version: int) -> Iterator[Sample]:
        """Chooses now, and packs each sample only when it is wanted."""
        turns = self.turns
        chosen, self.left_out = choose(self._session, turns, options, latest_version)
        paths = paths_through(turns, chosen)
        if options.max_paths is not None:
            paths = self._by_importance(paths)[: options.max_paths]
        holders = Counter(turn.trace_id for path in paths for turn in path)
        self.left_out += Counter(max_paths=len(chosen) - len(holders))
        chosen = [turn for turn in chosen if turn.trace_id in holders]
        if options.weights == "branch_share":
            weights = {trace_id: count / len(paths) for trace_id, count in holders.items()}
        elif options.weights == "rollout_mean":
            weights = dict.fromkeys(holders, 1 / (sum(turn.completion_tokens for turn in chosen) or 1))
        else:
            weights = dict.fromkeys(holders, 1.0)
        batches = {"packed": each_turn_once(paths), "turns": [[turn] for turn in chosen], "tree": [chosen]}
        is_tree = options.layout == "tree"
        return (self._pack(trained, weights, is_tree) for trained in batches[options.layout] if trained)

    def sample(self, sample_id: str) -> Sample:
        """One that was given out before, with uniform weights. Raises LookupError."""
        trained, is_tree = turns_of(sample_id, self.turns)
        is_one_sample = is_tree or len(paths_through(self.turns, trained)) == 1
        if not (is_one_sample and all(turn.is_exact for turn in trained)):
            raise LookupError(sample_id)
        return self._pack(trained, {turn.trace_id: 1.0 for turn in trained}, is_tree)

    def _by_importance(self, paths: list[list[Turn]]) -> list[list[Turn]]:
        """A path ranks by the best that it adds: one that ends in a summary may hold the main agent's work."""
        paths = sorted(paths, key=lambda path: (self._rank(path[-1:]), -len(path)))
        ranks = [self._rank(owned) for owned in each_turn_once(paths)]
        return [paths[index] for index in sorted(range(len(paths)), key=ranks.__getitem__)]

    def _rank(self, turns: list[Turn]) -> int:
        return min(LABELS.index(self._roles[turn.trace_id].label) for turn in turns)

    def _pack(self, trained: list[Turn], weights: Mapping[str, float], is_tree: bool) -> Sample:
        session, source, last = self._session, self._source, trained[-1]
        if is_tree:
            layout = as_tree(trained, source)
        else:
            runs = [Run(turn, turn.prompt_tokens, 0, turn.completion_tokens) for turn in trained]
            layout = Layout(source.sequence(last), runs)
        length = len(layout.token_ids)
        order = {turn.trace_id: index for index, turn in enumerate(trained)}
        sample = Sample(
            sample_id=id_of([self._numbers[trace_id] for trace_id in order], last.trace_id, as_tree=is_tree),
            session_id=session.session_id,
            group=session.group,
            label=LABELS[self._rank(trained)],
            trace_ids=list(order),
            reward=session.reward,
            turn_rewards=[session.turn_rewards.get(trace_id) for trace_id in order],
            may_lack_turns=session.may_lack_turns,
            token_ids=layout.token_ids,
            loss_mask=np.zeros(length, np.uint8),
            logprobs=np.zeros(length),
            weight_versions=np.full(length, NO_VERSION),
            loss_weights=np.zeros(length),
            turn_spans=[],
            position_ids=layout.position_ids,
            segments=layout.segments,
        )
        for turn, position, first, end in layout.runs:
            sampled = slice(position, position + end - first)
            sample.turn_spans.append((sampled.start, sampled.stop, order[turn.trace_id]))
            sample.loss_mask[sampled] = 1
            sample.logprobs[sampled] = source.tokens(turn).logprobs[first:end]
            sample.loss_weights[sampled] = weights[turn.trace_id]
            sample.weight_versions[sampled] = turn.oldest_version
            for span in turn.version_spans:
                covered = slice(max(0, span.start - first), max(0, span.end - first))
                sample.weight_versions[sampled][covered] = span.version
        return sample


def paths_through(turns: Mapping[str, Turn], chosen: Iterable[Turn]) -> list[list[Turn]]:
    """Each longest run of chosen turns whose tokens extend one another. Runs may share their beginning."""
    wanted = {turn.trace_id for turn in chosen}
    inner: set[str] = set()
    paths = []
    for end in reversed(list(turns.values())):
        if end.trace_id in wanted and end.trace_id not in inner:
            path = []
            step: Turn | None = end
            while step is not None:
                if step.trace_id in wanted:
                    path.append(step)
                    inner.add(step.trace_id)
                step = turns.get(step.extends_id or "")
            paths.append(path[::-1])
    return sorted(
        paths, key=lambda path: (path[0].timestamp, -len(path), path[-1].timestamp, path[-1].choice)
    )


def each_turn_once(paths: Iterable[list[Turn]]) -> list[list[Turn]]:
    """A shared turn is trained in the first path that holds it, and is mere context in the others."""
    taken: set[str] = set()
    owned = []
    for path in paths:
        owned.append([turn for turn in path if turn.trace_id not in taken])
        taken.update(turn.trace_id for turn in path)
    return owned
