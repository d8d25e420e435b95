"""The trainer's logprobs beside the sampler's, and figures on any part of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.training.sample import Sample
from storage.rows import Logprobs
from storage.vocabulary import Note

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
_Limit = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]

MIN_TOKENS = 32  # a mean over fewer tokens gets a wider limit, and cannot prove that the two sides agree
TURN_LEEWAY = 2.0  # widens the limit for one turn: among thousands, some correct turn is noisy by chance
_MAX_EXPONENT = 50.0  # keeps ratios finite, since JSON has no infinity
_ABSURD = 1e30  # a dtype's minimum, standing in for minus infinity


class Limits(msgspec.Struct, kw_only=True):
    max_mean_gap: _Limit = 0.1
    max_token_gap: _Limit = 2.0


class Scored(NamedTuple):
    sample: Sample
    turns: list[dict[str, Any]]  # one for each of its trace ids, as the routes show them
    logprobs: Logprobs  # the trainer's, with NaN for a null


class Figures(msgspec.Struct, kw_only=True):
    """The gaps are None where no token has a finite logprob."""

    tokens: int
    not_finite: int
    mean_gap: float | None = None
    max_gap: float | None = None
    kl: float | None = None
    log_ratio: float = 0.0

    def within(self, limits: Limits) -> bool:
        noisier = max(1.0, MIN_TOKENS / (self.tokens or 1)) ** 0.5  # noise grows as 1 / sqrt(tokens)
        return (
            not self.not_finite
            and (self.mean_gap or 0) <= limits.max_mean_gap * noisier
            and (self.max_gap or 0) <= limits.max_token_gap
        )


@dataclass(slots=True)
class Gaps:
    """One entry for each trained token of every sample."""

    sample: Numbers
    position: Numbers
    span: Numbers  # equal for the tokens of one unbroken run
    turn: Numbers  # an index into its sample's turns
    worker: Numbers  # an index into `worker_ids`
    version: Numbers
    sampled: Logprobs
    recomputed: Logprobs  # NaN where the trainer's is not finite
    constrained: Mask  # its turn was sampled under a grammar
    steered: Mask  # a bias, a penalty or a forced token acted on its turn
    renormalised: Mask  # its logprob is renormalised over the tokens of its sampling mask
    tempered: Mask  # its logprob includes a temperature other than 1
    worker_ids: list[str]

    @classmethod
    def of(cls, scored: Sequence[Scored]) -> "Gaps":
        workers: dict[str, int] = {}
        columns: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
        for index, (sample, turns, logprobs) in enumerate(scored):
            for start, end, turn in sample.turn_spans:
                notes = turns[turn]["notes"]
                run = {
                    "sample": index,
                    "position": np.arange(start, end),
                    "span": len(columns["span"]),
                    "turn": turn,
                    "worker": workers.setdefault(turns[turn]["worker_id"] or "", len(workers)),
                    "version": sample.weight_versions[start:end],
                    "sampled": sample.logprobs[start:end],
                    "recomputed": logprobs[start:end],
                    "constrained": Note.CONSTRAINED.among(notes),
                    "renormalised": is_renormalised(turns[turn]),
                    "tempered": Note.TEMPERED.among(notes),
                    "steered": Note.STEERED.among(notes) or Note.FORCED_TOKENS.among(notes),
                }
                for name, values in run.items():
                    columns[name].append(np.full(end - start, values))
        gaps = cls(**{name: np.concatenate(runs) for name, runs in columns.items()}, worker_ids=[*workers])
        gaps.recomputed[np.abs(gaps.recomputed) >= _ABSURD] = np.nan
        return gaps

    def figures(self, part: Mask | Numbers) -> Figures:
        every = self.recomputed[part] - self.sampled[part]
        known = every[~np.isnan(every)]
        figures = Figures(tokens=len(every), not_finite=len(every) - len(known))
        if len(known):
            figures.mean_gap, figures.max_gap = float(np.abs(known).mean()), float(np.abs(known).max())
            capped = np.minimum(known, _MAX_EXPONENT)
            figures.kl = float((np.expm1(capped) - capped).mean())  # k3, which is never negative
            figures.log_ratio = float(known.sum())
        return figures

    def by(self, keys: Numbers, part: Mask) -> dict[int, Figures]:
        """The figures of the tokens in `part`, for each value that `keys` has there."""
        order = np.flatnonzero(part)[np.argsort(keys[part], kind="stable")]
        names, starts = np.unique(keys[order], return_index=True)
        return dict(zip(names.tolist(), map(self.figures, np.split(order, starts[1:])), strict=False))

    def agree(self, part: Mask, limits: Limits) -> bool:
        """Each worker, version, sample and turn must agree by itself, since an overall mean can hide one."""
        per_turn = Limits(max_mean_gap=TURN_LEEWAY * limits.max_mean_gap, max_token_gap=limits.max_token_gap)
        groupings = (
            (self.worker, limits),
            (self.version, limits),
            (self.sample, limits),
            (self.span, per_turn),
        )
        return self.figures(part).within(limits) and not any(
            at_fault(self.by(keys, part), within) for keys, within in groupings
        )


def is_renormalised(turn: Mapping[str, Any]) -> bool:
    return "sampling_mask" in turn.get("signals", ())  # an old snapshot lists no signals


def at_fault(groups: Mapping[Any, Figures], limits: Limits) -> list[Any]:
    return [name for name, group in groups.items() if not group.within(limits)]


def ratio_of(log_ratio: float) -> float:
    return float(np.exp(min(log_ratio, _MAX_EXPONENT)))
