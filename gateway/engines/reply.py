"""A worker's reply as the rest of Pane sees it, whichever engine gave it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from gateway.engines.prompt_ids import PromptIds
from gateway.engines.values import as_int

Ending = Literal["complete", "truncated", "failed"]

_NO_IDS = PromptIds()


class TokenLimits(NamedTuple):
    """Where the engine cuts a turn off, as far as Pane knows."""

    max_tokens: int | None = None
    context_length: int | None = None

    @classmethod
    def of(cls, max_tokens: object, context_length: int | None) -> "TokenLimits":
        """`max_tokens` is as a request gave it, so it may be anything."""
        return cls(as_int(max_tokens), context_length)

    def reached(self, prompt_tokens: int, completion_tokens: int) -> bool:
        total = prompt_tokens + completion_tokens
        fills_context = total >= (self.context_length or math.inf)
        return fills_context or completion_tokens >= (self.max_tokens or math.inf)


class LabelSpan(NamedTuple):
    """Completion tokens `start` to `end` (exclusive) came from the weights that the engine calls `label`."""

    label: str
    start: int
    end: int

    @classmethod
    def of(cls, span: dict[str, Any]) -> "LabelSpan":
        start, end = (
            value if isinstance(value, int) else -1 for value in (span.get("start"), span.get("end"))
        )
        return cls(str(span.get("version")), start, end)


class Usage(NamedTuple):
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None


@dataclass(slots=True)
class Choice:
    prompt_ids: PromptIds = _NO_IDS
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    logprob_floor: float = -math.inf  # what the engine writes in place of a logprob that it does not have
    misaligned: bool = False  # some event carried unequal numbers of ids and logprobs
    message: dict[str, Any] = field(default_factory=dict)
    ending: Ending = "failed"
    finish_reason: str | None = None  # in the engine's own word
    stop_reason: int | str | None = None  # the stop token or string that the request named
    label_spans: list[LabelSpan] = field(default_factory=list)
    routed_experts: NDArray[Any] | None = None  # (rows, layers, k), or flat if the engine gives no shape
    candidates: list[list[tuple[int, float]]] | None = None  # each token's top ids and logprobs, in any order
    sampling_mask: list[list[int]] | None = None
    masked_logprobs: list[float | None] | None = None  # among the mask's tokens, if `logprobs` are not
    forced: list[tuple[int, int]] | None = None  # the ranges of tokens that were not sampled, if known


@dataclass(slots=True)
class Reply:
    model: str | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    usage: Usage | None = None
    error: str | None = None
    image_ranges: list[tuple[int, int]] | None = None  # the offset and length of each image in the prompt


def version_in(label: str) -> int | None:
    """The version that an engine's label names, if it is a plain number."""
    return int(label) if label.isascii() and label.isdecimal() and len(label) < 16 else None
