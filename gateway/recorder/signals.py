"""Checking the signals that a turn was asked for, and putting them into the form that is stored."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.engines.reply import Choice
from gateway.ipc.calls import AttemptFacts
from storage.codec import encode_signals
from storage.rows import Signals, Turn
from storage.vocabulary import Problem


class _Lacking(Exception):
    """The message says what is wrong with a signal."""


def use_masked_logprobs(turn: Turn, attempt: AttemptFacts, choice: Choice) -> None:
    """A turn with a mask always has the logprobs among that mask's tokens, whichever engine sampled it."""
    if attempt.recording.sampling_mask and choice.sampling_mask:
        turn.sampling["logprobs_mode"] = "processed_logprobs"
        if choice.masked_logprobs is not None:
            choice.logprobs = choice.masked_logprobs


def signals_of(turn: Turn, attempt: AttemptFacts, choice: Choice, extended: Turn | None) -> bytes | None:
    """Notes on the turn which signals it has. One that it lacks makes it untrainable."""
    recording, signals = attempt.recording, Signals()
    for name in recording.signals:
        try:
            if name == "routed_experts":
                signals.routed_experts = _experts(turn, attempt, choice, extended)
            elif name == "sampling_mask":
                signals.mask_ids, signals.mask_sizes = _mask(choice)
            else:
                signals.top_token_ids, signals.top_logprobs = _top(choice, recording.top_logprobs)
            turn.signals.append(name)
        except _Lacking as lack:
            turn.problems.append(Problem.SIGNAL_MISSING.because(f"{name}: {lack}"))
    return encode_signals(signals) if turn.signals else None


def _experts(turn: Turn, attempt: AttemptFacts, choice: Choice, extended: Turn | None) -> NDArray[Any]:
    """The rows that the turn which it extends does not have."""
    rows, first, held = choice.routed_experts, attempt.experts_from, extended.expert_rows if extended else 0
    count, per_token = turn.total_tokens - 1 - first, attempt.recording.experts_per_token
    if rows is None or not rows.size:
        raise _Lacking("the reply holds none; the engine needs --enable-return-routed-experts")
    if rows.ndim == 1 and per_token and count > 0 and rows.size % (count * per_token) == 0:
        rows = rows.reshape(count, -1, per_token)
    if rows.ndim != 3 or len(rows) != count:
        raise _Lacking(f"an array of the shape {rows.shape} came for {count} positions")
    if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() > np.iinfo(np.int16).max:
        raise _Lacking("an entry is not the number of an expert")
    if first > held:
        raise _Lacking(f"no recorded turn has the rows before {first}")
    if extended and held and extended.experts_shape != rows.shape[1:]:
        raise _Lacking(
            f"its rows have the shape {rows.shape[1:]}, and the earlier ones {extended.experts_shape}"
        )
    turn.experts_shape = (rows.shape[1], rows.shape[2])
    if extended and held:
        turn.experts_base_id, turn.experts_start = extended.trace_id, held
    return rows[held - first :].astype(np.min_scalar_type(rows.max()), copy=False)


def _mask(choice: Choice) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    masks = choice.sampling_mask
    if not masks:
        raise _Lacking("the reply holds none; vLLM needs --return-sampling-mask")
    if len(masks) != len(choice.token_ids):
        raise _Lacking(f"{len(masks)} came for {len(choice.token_ids)} tokens")
    if not all(token in mask for token, mask in zip(choice.token_ids, masks, strict=True)):
        raise _Lacking("a sampled token is not in its own mask")
    return np.fromiter(itertools.chain.from_iterable(masks), np.int32), np.fromiter(map(len, masks), np.int32)


def _top(choice: Choice, count: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    rows = choice.candidates or []
    if not rows or len(rows) != len(choice.token_ids):
        raise _Lacking(f"{len(rows)} rows came for {len(choice.token_ids)} tokens")
    if (fewest := min(map(len, rows))) < count:
        raise _Lacking(f"a token came with {fewest} of {count}")
    best = np.array([sorted(row, key=lambda candidate: -candidate[1])[:count] for row in rows])
    return best[..., 0].astype(np.int32), best[..., 1].astype(np.float32)
