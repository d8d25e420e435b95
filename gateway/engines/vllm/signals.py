"""Reading experts, masks and top logprobs from vLLM's reply. Few turns have any, so they are read apart."""

import base64
import contextlib
import io

import msgspec
import numpy as np

from gateway.engines.json_search import payloads
from gateway.engines.reply import Reply

_ID_PREFIX = "token_id:"


class _Candidate(msgspec.Struct, gc=False):
    logprob: float
    token: str = ""
    token_id: int | None = None  # on the token route of newer releases


class _Entry(msgspec.Struct, gc=False):
    top_logprobs: list[_Candidate] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None  # of a completion


class _Choice(msgspec.Struct):
    index: int = 0
    logprobs: _Logprobs | None = None
    routed_experts: str | None = None
    sampling_mask: list[list[int]] | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None


_read_event = msgspec.json.Decoder(_Event).decode


def read_signals(reply: Reply, raw: bytes, *, streamed: bool) -> None:
    """What cannot be read is left out, which makes the turn untrainable if it was asked for."""
    for payload in payloads(raw) if streamed else [raw]:
        for part in _read_event(payload).choices or ():
            choice = reply.choices[part.index]
            choice.sampling_mask = part.sampling_mask
            if part.routed_experts:
                with contextlib.suppress(ValueError, EOFError):
                    choice.routed_experts = np.load(io.BytesIO(base64.b64decode(part.routed_experts)))
            if part.logprobs:
                choice.candidates = choice.candidates or []
                choice.candidates += map(_by_id, _rows_of(part.logprobs))


def _rows_of(logprobs: _Logprobs) -> list[list[_Candidate]]:
    if logprobs.content is not None:
        return [entry.top_logprobs or [] for entry in logprobs.content]
    return [
        [_Candidate(value, token) for token, value in (row or {}).items()]
        for row in logprobs.top_logprobs or ()
    ]


def _by_id(row: list[_Candidate]) -> list[tuple[int, float]]:
    if not all(each.token_id is not None or each.token.startswith(_ID_PREFIX) for each in row):
        return []
    return [
        (int(each.token[len(_ID_PREFIX) :]) if each.token_id is None else each.token_id, each.logprob)
        for each in row
    ]
