"""Pausing and resuming one gateway around a change of weights."""

import json
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import msgspec

from gateway.client.connection import Call, Steps, decoding
from gateway.client.errors import PaneWarning
from gateway.client.results import Paused

Mode = Literal["turn", "rollout", "rewind", "continue"]
Kv = Literal["rebuild", "reuse"]


def pause(version: int, mode: Mode, kv: Kv, timeout_s: float, workers: list[str] | None) -> Steps[Paused]:
    """Also checks what the resume will need, which must not be refused once the weights have changed."""
    if isinstance(version, bool) or operator.index(version) < 0:
        raise ValueError(f"A weight version is an integer from 0 up, unlike {version!r}.")
    if kv not in get_args(Kv):
        raise ValueError(f"kv is 'rebuild' or 'reuse', not {kv!r}.")
    body = {"mode": mode, "timeout_s": timeout_s, "workers": workers}
    reply = yield Call("/admin/pause", body, silent_s=timeout_s)
    with decoding("the pause"):
        paused = msgspec.convert(json.loads(reply.content), Paused)
    _pass_on(paused.warnings, f"Pausing for version {version}")
    return paused


def resume(version: int | None, kv: Kv, workers: list[str] | None) -> Steps[None]:
    reply = yield Call("/admin/resume", {"weight_version": version, "kv": kv, "workers": workers})
    with decoding("the resume"):
        resumed = json.loads(reply.content)
        remarks, occasion = resumed["warnings"], f"Resuming at version {resumed['weight_version']}"
    _pass_on(remarks, occasion)


def current_version() -> Steps[int]:
    reply = yield Call("/admin/weight_version")
    with decoding("the weight version"):
        return int(json.loads(reply.content)["weight_version"])


@contextmanager
def updating(version: int) -> Iterator[None]:
    """After a failure nobody knows which weights the workers hold, so only the trainer can resume."""
    try:
        yield
    except BaseException as error:
        error.add_note(
            f"Pane stays paused and has not taken version {version}. Repeat weight_sync({version}), "
            "or call resume(None) if every worker still holds the old weights."
        )
        raise


def _pass_on(remarks: list[str], occasion: str) -> None:
    for remark in remarks:  # the version in the text keeps Python from hiding the next step's as a repeat
        warnings.warn(f"{occasion}: {remark}", PaneWarning, stacklevel=1)
