"""What a trainer gets, and the id by which it can be asked for again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gateway.columns import SampleFields
from storage.rows import Ids, Signals, Tokens, Turn


class TokenSource(Protocol):
    turns: dict[str, Turn]  # in the order recorded

    def sequence(self, turn: Turn) -> Ids: ...
    def tokens(self, turn: Turn) -> Tokens: ...
    def signals(self, turn: Turn) -> Signals: ...


# The client's Segment is a tuple, which JSON would write as a list instead of an object.
@dataclass(slots=True)
class Segment:
    """A stretch of a tree sample. A token attends to earlier tokens of its segment, and to all its ancestors."""

    start: int
    end: int
    parent: int  # an index into the segments, or -1


class Run(NamedTuple):
    """Tokens `first` to `end` (exclusive) of a turn's completion, which stand at `position` in a sample."""

    turn: Turn
    position: int
    first: int
    end: int


class Layout(NamedTuple):
    token_ids: Ids
    runs: list[Run]
    position_ids: Ids | None = None
    segments: list[Segment] | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class Sample(SampleFields):
    """Position i of every array describes token i."""

    segments: list[Segment] | None  # in the tree layout alone


def id_of(numbers: Sequence[int], last_trace_id: str, *, as_tree: bool) -> str:
    """The last trained turn's trace id, then a bit mask of the trained turns in hexadecimal.

        turns as recorded   A  B  C  D  E
        trained             x     x  x        numbers = [0, 2, 3]
        bits, ending at D   1  0  1  1        the id is "D.b", or "D.tb" in the tree layout

    A session only ever gains turns, so an id names the same tokens whatever is recorded later.
    """
    trained = set(numbers)
    bits = "".join("1" if number in trained else "0" for number in range(min(trained), max(trained) + 1))
    return f"{last_trace_id}.{'t' * as_tree}{int(bits, 2):x}"


def turns_of(sample_id: str, turns: dict[str, Turn]) -> tuple[list[Turn], bool]:
    """Undoes `id_of`: the turns that the sample trains, and whether it is a tree. Raises LookupError."""
    last_trace_id, _, bits = sample_id.rpartition(".")
    try:
        earlier = list(turns.values())[: list(turns).index(last_trace_id) + 1]
        mask = int(bits.removeprefix("t"), 16)
    except ValueError as error:
        raise LookupError(sample_id) from error
    if mask <= 0 or not mask & 1 or mask >> len(earlier):
        raise LookupError(sample_id)
    trained = [turn for turn, bit in zip(earlier, f"{mask:0{len(earlier)}b}", strict=True) if bit == "1"]
    return trained, bits.startswith("t")
