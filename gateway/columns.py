"""The fields of a sample, and among them the registry of its per-token columns.

The store, the server and the client all read this module, so it imports nothing but NumPy.

To add a column, add one field to `SampleFields`, and fill it where samples are packed:

    entropies: Annotated[NDArray[np.float64] | None, Column(np.float64)] = None

Arrow, Parquet, JSON and the client then carry it. Every new field needs a default, which is what the client
shows when an older gateway does not send the field.
"""

from dataclasses import dataclass, field
from typing import Annotated, TypedDict, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

NO_VERSION = -1  # the weight version of a masked position


@dataclass(frozen=True, slots=True)
class Column:
    dtype: type[np.generic]
    dimensions: int = 1  # 2 for a row of numbers for each token, and so on
    masked: float | None = None  # if set, packing starts the column with this value at every position


class SampleMedia(TypedDict):
    """An image of a sample, or another part that is not text."""

    sha256: str | None  # None if Pane does not have its bytes
    mime: str
    offset: int | None  # its tokens in the sample; both are None if the engine does not tell
    length: int | None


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
    media: list[SampleMedia] = field(default_factory=list)

    # The signals. Each is None unless every trained turn recorded it.
    # (tokens - 1, layers, k): the experts that each token went through, and the weight version that chose them.
    routed_experts: Annotated[NDArray[np.int16] | None, Column(np.int16, dimensions=3)] = None
    routing_versions: Annotated[NDArray[np.int64] | None, Column(np.int64)] = None
    # (trained tokens, K), the likeliest first.
    top_token_ids: Annotated[NDArray[np.int32] | None, Column(np.int32, dimensions=2)] = None
    top_logprobs: Annotated[NDArray[np.float32] | None, Column(np.float32, dimensions=2)] = None
    # The sampler chose trained token n among `ids[offsets[n] : offsets[n + 1]]`.
    sampling_mask_ids: Annotated[NDArray[np.int32] | None, Column(np.int32)] = None
    sampling_mask_offsets: Annotated[NDArray[np.int64] | None, Column(np.int64)] = None


COLUMNS: dict[str, Column] = {
    name: get_args(annotation)[1]
    for name, annotation in get_type_hints(SampleFields, include_extras=True).items()
    if get_origin(annotation) is Annotated
}
