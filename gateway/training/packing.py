"""Packing turns into masked sequences."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from storage.rows import Ids, Logprobs, Tokens, Turn

NO_VERSION = -1  # at masked positions


class TokenSource(Protocol):
    def sequence(self, turn: Turn) -> Ids: ...
    def tokens(self, turn: Turn) -> Tokens: ...


@dataclass(slots=True)
class Sample:
    """Position i of every array describes token i."""

    sample_id: str
    session_id: str
    trace_ids: list[str]  # the turns whose sampled tokens are unmasked here
    reward: float | None
    token_ids: Ids
    loss_mask: NDArray[np.uint8]
    logprobs: Logprobs
    weight_versions: NDArray[np.int64]
    loss_weights: NDArray[np.float64]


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


def pack(trained: list[Turn], source: TokenSource, reward: float | None) -> Sample:
    """The last turn's tokens, with the completions of all `trained` turns unmasked."""
    last = trained[-1]
    length = last.total_tokens
    sample = Sample(
        sample_id=last.trace_id,
        session_id=last.session_id,
        trace_ids=[turn.trace_id for turn in trained],
        reward=reward,
        token_ids=source.sequence(last),
        loss_mask=np.zeros(length, np.uint8),
        logprobs=np.zeros(length),
        weight_versions=np.full(length, NO_VERSION),
        loss_weights=np.zeros(length),
    )
    for turn in trained:
        sampled = slice(turn.prompt_tokens, turn.total_tokens)
        sample.loss_mask[sampled] = 1
        sample.logprobs[sampled] = source.tokens(turn).logprobs
        sample.weight_versions[sampled] = turn.oldest_version
        for span in turn.version_spans:
            sample.weight_versions[sampled][span.start : span.end] = span.version
        sample.loss_weights[sampled] = 1.0
    return sample
