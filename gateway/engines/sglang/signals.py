"""Reading routed experts, sampling masks and top logprobs from SGLang's unstreamed reply."""

import base64
import contextlib
from typing import Any

import msgspec
import numpy as np

from gateway.engines.reply import Reply


class _Meta(msgspec.Struct):
    routed_experts: str | None = None
    output_top_logprobs: list[list[tuple[float | None, int, Any]] | None] | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    output_token_sampling_logprobs: list[Any] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    meta_info: _Meta | None = None


class _Whole(msgspec.Struct):
    choices: list[_Choice] = []
    sglext: _Meta | None = None  # has the first choice's experts, where the choices have no meta_info


def read_signals(reply: Reply, raw: bytes) -> None:
    """What cannot be read is left out, which makes the turn untrainable if it was asked for."""
    whole = msgspec.json.decode(raw, type=_Whole)
    for part in whole.choices:
        choice = reply.choices[part.index]
        meta = part.meta_info or (whole.sglext if part.index == 0 else None)
        if meta is None:
            continue
        if meta.routed_experts:
            with contextlib.suppress(ValueError):
                choice.routed_experts = np.frombuffer(base64.b64decode(meta.routed_experts), "<i4")
        choice.candidates = [
            [(token, logprob) for logprob, token, _ in row or () if logprob is not None]
            for row in meta.output_top_logprobs or ()
        ]
        choice.sampling_mask = meta.output_token_sampling_mask
        choice.masked_logprobs = [
            value if isinstance(value, int | float) else None
            for value in meta.output_token_sampling_logprobs or ()
        ]
