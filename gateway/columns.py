"""The fields of a sample, and among them the registry of its per-token columns.

The store, the server and the client all read this module, so it imports nothing but NumPy.

To add a column, add one field to `SampleFields`, and fill it where samples are packed:

    entropies: Annotated[NDArray[np.float64] | None, Column(np.float64)] = None

Arrow, Parquet, JSON and the client then carry it. Every new field needs a default, which is what the client
shows when an older gateway does not send the field.
"""

from dataclasses import dataclass, field
from typing import Annotated, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

NO_VERSION = -1  # the weight version of a masked position


@dataclass(frozen=True, slots=True)
class Column:
    dtype: type[np.generic]
    dimensions: int = 1  # 2 for a row of numbers for each token, and so on
    masked: float | None = None  # if set, packing starts the column with this value at every position


@dataclass(slots=True, eq=False, kw_only=True)
class SampleFields:
    """What the gateway's `Sample` and the client's have in common.

    The store writes `token_ids` and `logprobs` in the types given here, so those types must never change.
    """

    sample_id: str
    session_id: str
    group: str | None
    label: str
    trace_ids: list[str]  # the turns whose sampled tokens are unmasked here
    reward: float | None
    turn_rewards: list[float | None]  # one for each of those turns
    may_lack_turns: bool
    token_ids: Annotated[NDArray[np.int32], Column(np.int32)]
    loss_mask: Annotated[NDArray[np.uint8], Column(np.uint8, masked=0)]
    logprobs: Annotated[NDArray[np.float64], Column(np.float64, masked=0.0)]
    weight_versions: Annotated[NDArray[np.int64], Column(np.int64, masked=NO_VERSION)]
    loss_weights: Annotated[NDArray[np.float64], Column(np.float64, masked=0.0)]
    turn_spans: list[tuple[int, int, int]]  # start, end, and which of those turns sampled the tokens between
    position_ids: Annotated[NDArray[np.int32] | None, Column(np.int32)]  # sent in the tree layout alone
    model: str | None = None  # the one model that sampled its trained tokens
    in_policy: bool | None = None  # True if that model is in a declared policy; None if none was declared
    notes: list[str] = field(default_factory=list)  # the causes of its trained turns' notes, each once


COLUMNS: dict[str, Column] = {
    name: get_args(annotation)[1]
    for name, annotation in get_type_hints(SampleFields, include_extras=True).items()
    if get_origin(annotation) is Annotated
}
