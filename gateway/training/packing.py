"""Packing a session's turns into masked sequences.

Prompt tokens are in lower case here, and sampled tokens in upper case. Turns 2 and 3 both extend turn 1:

    turn 1   a b C                sample 1   a b C d E    trains turns 1 and 2
    turn 2   a b c d E            loss mask  0 0 1 0 1
    turn 3   a b c f G            sample 2   a b c f G    trains turn 3
                                  loss mask  0 0 0 0 1

Each path of turns that extend one another becomes one sample, which has the tokens of the path's last turn.
When two paths share a turn, the first sample trains it. The other sample holds the same tokens, masked.
That is the `packed` layout. `turns` gives each turn a sample of its own, and `tree` is described in trie.py.
In every layout a sample trains the turns of one model only.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gateway.columns import COLUMNS
from gateway.training.labels import LABELS, roles_of
from gateway.training.sample import Layout, Run, Sample, TokenSource, id_of, turns_of
from gateway.training.selection import LatestVersions, SampleOptions, choose, count_sampled, sampled_ranges
from gateway.training.signals import add_signals, media_of
from gateway.training.trie import as_tree
from storage.rows import StoredSession, Turn
from storage.vocabulary import cause_of


class Packer:
    def __init__(self, session: StoredSession, source: TokenSource, *, with_signals: bool = True) -> None:
        self._with_signals = with_signals
        self.left_out: Counter[str] = Counter()  # turns, by reason; complete once `samples` has returned
        self.turns = source.turns
        self._session = session
        self._source = source
        self._roles = roles_of(source.turns)
        self._numbers = {trace_id: number for number, trace_id in enumerate(source.turns)}

    def samples(self, options: SampleOptions, latest: LatestVersions) -> Iterator[Sample]:
        """Chooses the turns at once, but packs each sample only when the iterator reaches it."""
        turns = self.turns
        chosen, self.left_out = choose(self._session, turns, options, latest)
        # With many forks the paths are far longer than the session, so they are listed only if they are used.
        uses_paths = options.layout == "packed" or options.max_paths or options.weights == "branch_share"
        paths = paths_through(turns, chosen) if uses_paths else []
        if options.max_paths is not None:
            paths = self._by_importance(paths)[: options.max_paths]
            kept = {turn.trace_id for path in paths for turn in path}
            self.left_out += Counter(max_paths=len(chosen) - len(kept))
            chosen = [turn for turn in chosen if turn.trace_id in kept]
        if options.weights == "branch_share":
            holders = Counter(turn.trace_id for path in paths for turn in path)
            weights = {trace_id: count / len(paths) for trace_id, count in holders.items()}
        else:
            weight = 1 / (sum(map(count_sampled, chosen)) or 1) if options.weights == "rollout_mean" else 1.0
            weights = {turn.trace_id: weight for turn in chosen}
        turns_of_each_sample = {
            "packed": each_turn_once(paths),
            "turns": [[turn] for turn in chosen],
            "tree": _by_model(chosen),
        }[options.layout]
        is_tree = options.layout == "tree"
        return (self._pack(trained, weights, is_tree) for trained in turns_of_each_sample if trained)

    def sample(self, sample_id: str) -> Sample:
        """Packs the sample with this id again, with uniform loss weights. Raises LookupError."""
        trained, is_tree = turns_of(sample_id, self.turns)
        is_one_sample = len(_by_model(trained) if is_tree else paths_through(self.turns, trained)) == 1
        if not (is_one_sample and all(turn.is_exact and count_sampled(turn) for turn in trained)):
            raise LookupError(sample_id)
        return self._pack(trained, {turn.trace_id: 1.0 for turn in trained}, is_tree)

    def _by_importance(self, paths: list[list[Turn]]) -> list[list[Turn]]:
        """The main agent's paths first, in the order of `LABELS`. Among equals the path that ends the rollout
        comes first, since it holds the answer that earned the reward; then the longest.

        A path ranks by the best label among the turns that it would train. Its last turn is not enough to go
        by, because a path that ends in a summary may be the only one to hold some of the main agent's turns.
        """
        ends = sorted((path[-1] for path in paths), key=lambda turn: self._numbers[turn.trace_id])
        last_call = {self._rank([end]): end.exchange_id for end in ends}  # for each label

        def importance(path: list[Turn]) -> tuple[int, bool, int]:
            rank = self._rank(path[-1:])
            return rank, path[-1].exchange_id != last_call[rank], -len(path)

        paths = sorted(paths, key=importance)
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
        all_masked: dict[str, Any] = {
            name: np.full(len(layout.token_ids), column.masked, column.dtype)
            for name, column in COLUMNS.items()
            if column.masked is not None
        }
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
            turn_spans=[],
            position_ids=layout.position_ids,
            segments=layout.segments,
            model=last.answering_model,
            in_policy=all(turn.in_policy for turn in trained) or None,
            notes=sorted({cause_of(note) for turn in trained for note in turn.notes}),
            media=media_of(trained, layout, self.turns),
            **all_masked,
        )
        runs = list(_without_forced(layout.runs))
        if self._with_signals and any(turn.signals for turn in trained):
            add_signals(sample, trained, layout, runs, source)
        for turn, position, first, end in runs:
            sampled = slice(position, position + end - first)
            sample.turn_spans.append((sampled.start, sampled.stop, order[turn.trace_id]))
            sample.loss_mask[sampled] = 1
            sample.logprobs[sampled] = source.tokens(turn).logprobs[first:end]
            sample.loss_weights[sampled] = weights[turn.trace_id]
            sample.weight_versions[sampled] = turn.oldest_version
            for span in turn.version_spans:  # these count from the completion's start, not the run's
                covered = slice(max(0, span.start - first), max(0, span.end - first))
                sample.weight_versions[sampled][covered] = span.version
        return sample


def _without_forced(runs: list[Run]) -> Iterator[Run]:
    for run in runs:
        for first, end in sampled_ranges(run.turn, run.first, run.end):
            yield Run(run.turn, run.position + first - run.first, first, end)


def _by_model(turns: Iterable[Turn]) -> list[list[Turn]]:
    models: dict[str, list[Turn]] = {}
    for turn in turns:
        models.setdefault(turn.answering_model, []).append(turn)
    return list(models.values())


def paths_through(turns: Mapping[str, Turn], chosen: Iterable[Turn]) -> list[list[Turn]]:
    """Each longest chain of chosen turns whose tokens extend one another. Chains may share their first turns.

    A chain passes over a turn that is not chosen: if 3 extends 2 and 2 extends 1, choosing 1 and 3 gives [1, 3].
    It passes over another model's turn in the same way.
    """
    wanted = {turn.trace_id for turn in chosen}
    inner: set[str] = set()
    paths = []
    for end in reversed(list(turns.values())):
        if end.trace_id in wanted and end.trace_id not in inner:
            path = []
            step: Turn | None = end
            while step is not None:
                if step.trace_id in wanted and step.answering_model == end.answering_model:
                    path.append(step)
                    inner.add(step.trace_id)
                step = turns.get(step.extends_id or "")
            paths.append(path[::-1])
    return sorted(
        paths, key=lambda path: (path[0].timestamp, -len(path), path[-1].timestamp, path[-1].choice)
    )


def sizes_of(session: StoredSession, turns: Mapping[str, Turn]) -> tuple[int, int]:
    """The tokens in the session's default samples, and the tokens that the same turns have one by one."""
    chosen, _ = choose(session, turns, SampleOptions(), LatestVersions())
    # A turn ends a sample unless a later turn of its model extends it. Counting those takes linear time, while
    # listing the paths with `paths_through` may take quadratic time.
    extended: set[tuple[str, str]] = set()
    packed = 0
    for end in reversed(chosen):
        model = end.answering_model
        packed += 0 if (end.trace_id, model) in extended else end.total_tokens
        step = turns.get(end.extends_id or "")
        while step and (step.trace_id, model) not in extended:
            extended.add((step.trace_id, model))
            step = turns.get(step.extends_id or "")
    return packed, sum(turn.total_tokens for turn in chosen)


def each_turn_once(paths: Iterable[list[Turn]]) -> list[list[Turn]]:
    """The turns that each path trains: [[1, 2], [1, 3]] gives [[1, 2], [3]]."""
    taken: set[str] = set()
    owned = []
    for path in paths:
        owned.append([turn for turn in path if turn.trace_id not in taken])
        taken.update(turn.trace_id for turn in path)
    return owned
