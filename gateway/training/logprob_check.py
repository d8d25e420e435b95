"""The logprob check: whether the trainer and the sampler computed the same policy."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gateway.training.gap_causes import Cause, cause_of, off_by_one
from gateway.training.gaps import MIN_TOKENS, Figures, Gaps, Limits, Mask, Scored, ratio_of

WORST_TOKENS = 10


class SampleFigures(Figures, kw_only=True):
    sample_id: str
    ok: bool
    ratio: float  # of the whole sequence: the trainer's probability over the sampler's
    token_ratio: float  # its geometric mean over tokens


class WorstToken(msgspec.Struct):
    sample_id: str
    position: int
    token_id: int
    trace_id: str
    worker_id: str
    weight_version: int
    sampled: float
    recomputed: float | None
    gap: float | None


class Report(Figures, kw_only=True):
    ok: bool
    cause: str | None
    detail: str | None
    weight_version: int | None
    stale_tokens: int
    limits: Limits
    worst: list[WorstToken]
    samples: list[SampleFigures]
    by_worker: dict[str, Figures]
    by_version: dict[int, Figures]
    snapshots: list[str] = []
    snapshot_error: str | None = None


def check(scored: Sequence[Scored], gaps: Gaps, limits: Limits, trainer_version: int | None) -> Report:
    """The figures cover every trained token. Tokens of older weights may differ, provided that current ones agree."""
    every = np.ones(len(gaps.sampled), np.bool_)
    stale = gaps.version < (trainer_version or 0)
    judged, cause = _verdict(gaps, stale, limits, trainer_version)
    ok = cause is None
    if ok and not gaps.agree(stale, limits):
        cause = Cause("staleness", f"Tokens older than version {trainer_version} differ; current ones agree.")
    blamed = {
        index
        for index in range(len(scored))
        if not (ok or gaps.agree(judged & (gaps.sample == index), limits))
    }
    return Report(
        **msgspec.structs.asdict(gaps.figures(every)),
        ok=ok,
        cause=cause.name if cause else None,
        detail=cause.detail if cause else None,
        weight_version=trainer_version,
        stale_tokens=int(stale.sum()),
        limits=limits,
        worst=_worst(scored, gaps, every if ok else judged),
        samples=[
            SampleFigures(
                **msgspec.structs.asdict(own),
                sample_id=scored[index].sample.sample_id,
                ok=index not in blamed,
                ratio=ratio_of(own.log_ratio),
                token_ratio=ratio_of(own.log_ratio / max(1, own.tokens - own.not_finite)),
            )
            for index, own in gaps.by(gaps.sample, every).items()
        ],
        by_worker={gaps.worker_ids[index]: own for index, own in gaps.by(gaps.worker, every).items()},
        by_version=gaps.by(gaps.version, every),
    )


def _verdict(gaps: Gaps, stale: Mask, limits: Limits, version: int | None) -> tuple[Mask, Cause | None]:
    """The tokens on which the verdict rests, and the cause if they disagree."""
    judged = ~stale | np.isnan(gaps.recomputed)  # older weights can explain a gap, but not a NaN
    if not gaps.agree(judged, limits):
        return judged, cause_of(gaps, judged, limits, version)
    if gaps.agree(stale, limits):
        return judged, None
    if shifted := off_by_one(gaps, stale):
        return stale, shifted
    if (~stale).sum() < MIN_TOKENS:
        detail = f"Too few tokens are of version {version} to show that age is the only cause."
        return stale, Cause("all_stale", detail)
    return judged, None


def _worst(scored: Sequence[Scored], gaps: Gaps, part: Mask) -> list[WorstToken]:
    gap = np.nan_to_num(np.abs(gaps.recomputed - gaps.sampled), nan=np.inf)
    worst = []
    for at in np.flatnonzero(part)[np.argsort(-gap[part], kind="stable")[:WORST_TOKENS]]:
        sample, position, known = scored[gaps.sample[at]].sample, int(gaps.position[at]), gap[at] < np.inf
        worst.append(
            WorstToken(
                sample.sample_id,
                position,
                int(sample.token_ids[position]),
                sample.trace_ids[gaps.turn[at]],
                gaps.worker_ids[gaps.worker[at]],
                int(gaps.version[at]),
                float(gaps.sampled[at]),
                float(gaps.recomputed[at]) if known else None,
                float(gap[at]) if known else None,
            )
        )
    return worst
