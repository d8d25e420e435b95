"""Why logprobs disagree. Each cause needs evidence of its own; without any, it is "unknown"."""

from typing import NamedTuple

import numpy as np

from gateway.training.gaps import MIN_TOKENS, Gaps, Limits, Mask, at_fault
from storage.rows import Logprobs

_MIN_PAIRS = 4
_MIN_CONFIDENT = 12
_SHIFTS = {
    1: "The trainer's logprob of token i stands at position i + 1.",
    -1: "The trainer's logprob of token i stands at position i - 1: logits at i - 1 predict token i.",
}


class Cause(NamedTuple):
    name: str
    detail: str


def off_by_one(gaps: Gaps, part: Mask) -> Cause | None:
    """Whether moving the trainer's logprobs by a position takes most of the gap away."""
    for shift, detail in _SHIFTS.items():
        moved = np.abs(np.roll(gaps.recomputed, -shift) - gaps.sampled)
        unmoved = np.abs(gaps.recomputed - gaps.sampled)
        pairs = part & (np.roll(gaps.span, -shift) == gaps.span) & ~np.isnan(moved + unmoved)
        pairs[-1 if shift > 0 else 0] = False  # np.roll paired this token with the array's other end
        if pairs.sum() >= _MIN_PAIRS and moved[pairs].mean() < unmoved[pairs].mean() / 4:
            return Cause("off_by_one", detail)
    return None


def cause_of(gaps: Gaps, part: Mask, limits: Limits, trainer_version: int | None) -> Cause:
    """`part` holds the tokens that should agree and do not."""
    if shifted := off_by_one(gaps, part):
        return shifted
    if missing := gaps.figures(part).not_finite:
        return Cause(
            "not_finite", f"The trainer's logprob is null, NaN or infinite at {missing} trained tokens."
        )
    if grammar := _grammar(gaps, part, limits):
        return grammar
    gap = np.abs(gaps.recomputed - gaps.sampled)
    wild = part & (gap > limits.max_token_gap)
    if wild.sum() <= max(1, part.sum() // 100) and gaps.agree(part & ~wild, limits):
        return Cause("wild_tokens", f"All agree but {wild.sum()} of {part.sum()} tokens; see `worst`.")
    return (
        _sampling_mask(gaps, part, limits)
        or _tempered(gaps, part, limits)
        or _one_worker(gaps, part, limits)
        or _some_versions(gaps, part, limits, trainer_version)
        or _temperature(gaps.sampled[part], gaps.recomputed[part])
        or _steering(gaps, part, limits)
        or _other_weights(gaps.recomputed[part] - gaps.sampled[part], limits)
        or Cause("unknown", "The gaps fit no known pattern; `pane replay` shows which side the workers take.")
    )


def _grammar(gaps: Gaps, part: Mask, limits: Limits) -> Cause | None:
    """A grammar takes other tokens away, so it can only raise the logprob of the one that was sampled."""
    raised = part & gaps.constrained & (gaps.sampled - gaps.recomputed > limits.max_mean_gap)
    if not raised.any() or not gaps.agree(part & ~raised, limits):
        return None
    if _temperature(gaps.sampled[part], gaps.recomputed[part]):
        return None
    return Cause(
        "constrained",
        f"All agree but {raised.sum()} tokens, which the sampler found likelier, in turns with the note "
        "`constrained`. Apply the same grammar in the trainer, or leave such turns out with `exclude_notes`.",
    )


def _sampling_mask(gaps: Gaps, part: Mask, limits: Limits) -> Cause | None:
    """Like a grammar, a mask can only raise a logprob. It does so on every worker and at every version."""
    masked = part & gaps.renormalised
    raised = masked & (gaps.sampled - gaps.recomputed > limits.max_mean_gap)
    if not raised.any() or not gaps.agree(part & ~raised, limits):
        return None
    if _one_worker(gaps, masked, limits) or _some_versions(gaps, masked, limits, None):
        return None
    return Cause(
        "sampling_mask",
        f"All agree but {raised.sum()} tokens, which the sampler found likelier, in turns with a sampling mask. "
        "Their logprobs are renormalised over the tokens that the sampler kept. Divide the trainer's logits by "
        "the temperature, and pass them through `sample.apply_sampling_mask`.",
    )


def _tempered(gaps: Gaps, part: Mask, limits: Limits) -> Cause | None:
    tempered, others = part & gaps.tempered, part & ~gaps.tempered
    if not tempered.any() or not gaps.agree(others, limits):
        return None
    if others.sum() < MIN_TOKENS and not _temperature(gaps.sampled[tempered], gaps.recomputed[tempered]):
        return None
    return Cause(
        "temperature",
        "Only turns with the note `tempered` disagree. Their logprobs include the temperature, as SGLang's do, "
        "so divide the trainer's logits by it.",
    )


def _steering(gaps: Gaps, part: Mask, limits: Limits) -> Cause | None:
    others = part & ~gaps.steered
    if not (part & gaps.steered).any() or not gaps.agree(others, limits):
        return None
    # With too few other tokens to show that the weights are right, wrong weights are the likelier cause.
    if others.sum() < MIN_TOKENS and _other_weights(gaps.recomputed[part] - gaps.sampled[part], limits):
        return None
    return Cause(
        "steered",
        "Only turns with the note `steered` or `forced_tokens` disagree. Processed logprobs include a bias, "
        "a penalty or a forced token, and the trainer's do not.",
    )


def _one_worker(gaps: Gaps, part: Mask, limits: Limits) -> Cause | None:
    faulty = at_fault(gaps.by(gaps.worker, part), limits)
    if len(faulty) != 1:
        return None
    others = part & (gaps.worker != faulty[0])
    its_versions = np.isin(gaps.version, gaps.version[part & ~others])
    if (others & its_versions).sum() >= MIN_TOKENS and gaps.agree(others, limits):
        name = gaps.worker_ids[faulty[0]]
        return Cause("one_worker", f"Only tokens of the worker {name} disagree; others of its version agree.")
    return None


def _some_versions(gaps: Gaps, part: Mask, limits: Limits, trainer_version: int | None) -> Cause | None:
    faulty = at_fault(gaps.by(gaps.version, part), limits)
    others = part & ~np.isin(gaps.version, faulty)
    if not faulty or others.sum() < MIN_TOKENS or not gaps.agree(others, limits):
        return None
    named = ", ".join(map(str, faulty))
    if trainer_version is None and max(faulty) < gaps.version[others].min():
        detail = f"Only older tokens (version {named}) differ; give `weight_version` to have them excused."
        return Cause("staleness", detail)
    return Cause("other_weights", f"Only tokens of version {named} disagree.")


def _temperature(sampled: Logprobs, recomputed: Logprobs) -> Cause | None:
    """A temperature scales logprobs, and moves those of all tokens with a probability over 0.5 the same way."""
    if len(sampled) < MIN_TOKENS or min(sampled.std(), recomputed.std()) < 0.05:
        return None
    slope, offset = np.polyfit(sampled, recomputed, 1)
    if abs(slope - 1) < 0.05 or np.corrcoef(sampled, recomputed)[0, 1] < 0.8:
        return None
    gap = recomputed - sampled
    is_line = (recomputed - slope * sampled - offset).std() < gap.std() / 3
    confident = gap[(sampled > np.log(0.55)) & (sampled < np.log(0.97))]
    is_one_way = len(confident) >= _MIN_CONFIDENT and (confident * (slope - 1) > 0).mean() >= 0.97
    if not (is_line or is_one_way):
        return None
    return Cause(
        "temperature",
        f"The trainer's logprobs are {'sharper' if slope > 1 else 'flatter'} (slope {slope:.2f}): one side "
        "applies a temperature. vLLM's are raw unless it has --logprobs-mode processed_logprobs; SGLang's include it.",
    )


def _other_weights(gap: Logprobs, limits: Limits) -> Cause | None:
    if len(gap) < MIN_TOKENS:
        return None
    large = np.abs(gap) > limits.max_mean_gap
    throughout = all(quarter.mean() > 0.15 for quarter in np.array_split(large, 4))
    if throughout and 0.1 < (gap[large] > 0).mean() < 0.9:
        return Cause(
            "other_weights",
            "Tokens differ throughout and in both directions, as under other weights. "
            "A wrong attention mask or wrong position ids look the same.",
        )
    return None
