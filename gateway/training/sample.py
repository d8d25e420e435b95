"""What a trainer gets, and the id by which it can be asked for again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from storage.rows import Ids, Logprobs, Tokens, Turn

NO_VERSION = -1  # at masked positions


class TokenSource(Protocol):
    turns: dict[str, Turn]  # in the order recorded

    def sequence(self, turn: Turn) -> Ids: ...
    def tokens(self, turn: Turn) -> Tokens: ...


@dataclass(slots=True)
class Segment:
    """Its tokens attend to those before them in it, and to all of its parent and of that one's ancestors."""

    start: int
    end: int
    parent: int  # an index into the segments, or -1


class Run(NamedTuple):
    """Tokens `first` to `last` (exclusive) of a turn's completion, which stand at `position` in a sample."""

    turn: Turn
    position: int
    first: int
    last: int


class Layout(NamedTuple):
    token_ids: Ids
    runs: list[Run]
    position_ids: Ids | None = None
    segments: list[Segment] | None = None


@dataclass(slots=True)
class Sample:
    """Position i of every array describes token i."""

    sample_id: str
    session_id: str
    group: str | None
    label: str
    trace_ids: list[str]  # the turns whose sampled tokens are unmasked here
    reward: float | None
    turn_rewards: list[float | None]  # one for each of those turns
    may_lack_turns: bool
    token_ids: Ids
    loss_mask: NDArray[np.uint8]
    logprobs: Logprobs
    weight_versions: NDArray[np.int64]
    loss_weights: NDArray[np.float64]
    turn_spans: list[tuple[int, int, int]]  # start, end, and which of those turns sampled the tokens between
    position_ids: Ids | None  # these two in the tree layout alone
    segments: list[Segment] | None


def id_of(numbers: Sequence[int], last_trace_id: str, *, as_tree: bool) -> str:
    """The last turn, and a bit for each turn trained, counted back from it in the order recorded.

    Turns are only ever added, so the id names the same sample whatever options made it and whatever comes later.
    """
    last = max(numbers)
    return f"{last_trace_id}.{'t' * as_tree}{sum(1 << last - number for number in numbers):x}"


def turns_of(sample_id: str, turns: dict[str, Turn]) -> tuple[list[Turn], bool]:
    """The turns that the sample trains, and whether it is a tree. Raises LookupError."""
    last_trace_id, _, bits = sample_id.rpartition(".")
    try:
        earlier = list(turns.values())[: list(turns).index(last_trace_id) + 1]
        mask = int(bits.removeprefix("t"), 16)
    except ValueError as error:
        raise LookupError(sample_id) from error
    if mask <= 0 or not mask & 1 or mask >> len(earlier):
        raise LookupError(sample_id)
    trained = [turn for back, turn in enumerate(reversed(earlier)) if mask >> back & 1]
    return trained[::-1], bits.startswith("t")
