"""Samples as a trainer holds them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gateway.columns import COLUMNS, SampleFields

_ABSURD = 1e30  # a dtype's minimum stands in for minus infinity; the gateway draws the same line


class SampleOptions(TypedDict, total=False):
    layout: Literal["packed", "turns", "tree"]
    weights: Literal["uniform", "branch_share", "rollout_mean"]
    max_paths: int | None
    max_tokens: int | None
    min_version: int
    max_staleness: int | None
    status: Literal["complete", "truncated"] | None
    include_superseded: bool
    include_mixed: bool
    exclude_notes: str | Sequence[str]


class Segment(NamedTuple):
    """A stretch of a tree sample that has no fork in it."""

    start: int
    end: int
    parent: int  # an index into the segments, or -1


@dataclass(slots=True, eq=False, kw_only=True)
class Sample(SampleFields):
    """Position i of every array describes token i; nothing is shifted."""

    position_ids: NDArray[np.int32]  # never None here: outside the tree layout they are 0, 1, 2, ...
    segments: list[Segment] | None  # in the tree layout alone

    def attention_mask(self) -> NDArray[np.bool_]:
        """`mask[i, j]` says whether token i attends to token j. It takes a byte for each pair."""
        segments, length = self._stretches(), len(self.token_ids)
        mask = np.zeros((length, length), np.bool_)
        for start, end, parent in segments:
            if parent >= 0:
                mask[start:end] = mask[segments[parent].end - 1]
            mask[start:end, start:end] = np.tri(end - start, dtype=np.bool_)
        return mask

    def logit_positions(self) -> NDArray[np.int64]:
        """For each token, the position whose logits predict it, or -1 if nothing comes before it."""
        segments = self._stretches()
        positions = np.arange(-1, len(self.token_ids) - 1, dtype=np.int64)
        for start, _, parent in segments:
            positions[start] = segments[parent].end - 1 if parent >= 0 else -1
        return positions

    def apply_sampling_mask(self, logits: Any) -> Any:
        """A copy in which the tokens that the sampler cut have minus infinity.

        `logits` is a NumPy array or a torch tensor, with one row for each trained token: the row that predicts it.
        """
        if self.sampling_mask_ids is None or self.sampling_mask_offsets is None:
            raise ValueError(f"Sample {self.sample_id} has no sampling masks; record `sampling_mask`.")
        sizes = np.diff(self.sampling_mask_offsets)
        if logits.ndim != 2 or len(logits) != len(sizes):
            raise ValueError(
                f"Sample {self.sample_id} has {len(sizes)} trained tokens, and needs a row of logits for each, "
                f"not the shape {tuple(logits.shape)}."
            )
        kept = np.repeat(np.arange(len(sizes)), sizes), self.sampling_mask_ids.astype(np.int64)
        masked = logits - np.inf  # makes the copy in either library, on the same device
        masked[kept] = logits[kept]
        return masked

    def _stretches(self) -> list[Segment]:
        return self.segments or [Segment(0, len(self.token_ids), -1)]


FIELD_NAMES = frozenset(field.name for field in fields(Sample))


class Samples(list[Sample]):
    """A list that also counts, by reason, the turns that it leaves out."""

    def __init__(self, samples: Iterable[Sample] = (), left_out: Mapping[str, int] | None = None) -> None:
        super().__init__(samples)
        self.left_out = dict(left_out or {})
        self.empty_sessions: list[str] = []  # asked for, but with no sample
        self.rewards: dict[str, float | None] = {}  # of each session asked for, in that order


def sample_from(row: Mapping[str, Any]) -> Sample:
    """From a row of JSON or of Arrow.

    A field that only a newer gateway knows is ignored. A field that an older gateway lacks keeps its default.
    """
    values = {name: value for name, value in row.items() if name in FIELD_NAMES}
    for name, column in COLUMNS.items():
        if values.get(name) is not None:
            values[name] = np.asarray(values[name], column.dtype)
    if values["position_ids"] is None:
        length = len(values["token_ids"])
        values["position_ids"] = _plain_positions(length.bit_length())[:length]
    values["turn_spans"] = [tuple(map(int, span)) for span in row["turn_spans"]]
    if row["segments"] is not None:
        values["segments"] = [Segment(each["start"], each["end"], each["parent"]) for each in row["segments"]]
    return Sample(**values)


@functools.cache
def _plain_positions(bits: int) -> NDArray[np.int32]:
    """0, 1, 2, ... up to 2 ** bits. All samples that are not trees share these arrays, so they are read-only."""
    positions = np.arange(1 << bits, dtype=np.int32)
    positions.flags.writeable = False
    return positions


def checked_logprobs(samples: Sequence[Sample], logprobs: Sequence[ArrayLike]) -> list[NDArray[np.float64]]:
    """A trainer's logprobs, with 0 in place of whatever it had at masked positions."""
    if len(samples) != len(logprobs):
        raise ValueError(f"There are {len(samples)} samples, but {len(logprobs)} arrays of logprobs.")
    checked = []
    for sample, given in zip(samples, logprobs, strict=True):
        values = np.asarray(given, np.float64)
        if values.shape != sample.token_ids.shape:
            raise ValueError(
                f"Sample {sample.sample_id} has {len(sample.token_ids)} tokens, but its logprobs have the shape "
                f"{values.shape}. Position i must describe token i, prompt included."
            )
        values = np.where(sample.loss_mask, values, 0.0)
        if len(bad := np.flatnonzero(~(np.abs(values) < _ABSURD))):
            raise ValueError(
                f"The logprob at position {bad[0]} of sample {sample.sample_id} is {values[bad[0]]}; "
                f"{len(bad)} of its trained tokens have none that is finite."
            )
        checked.append(values)
    return checked
