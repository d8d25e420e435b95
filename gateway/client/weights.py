"""Pausing and resuming every shard around a change of weights."""

import json
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import msgspec

from gateway.client.connection import HttpRequest, Steps, decoding
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.results import Paused
from gateway.client.shards import ask_all, ask_each, failure_of

Mode = Literal["turn", "rollout", "rewind", "continue"]
Kv = Literal["rebuild", "reuse"]


def pause(
    urls: list[str],
    version: int,
    mode: Mode,
    kv: Kv,
    timeout_s: float,
    workers: list[str] | None,
    model: str | None,
) -> Steps[Paused]:
    """Checks `version` and `kv` now, though only the resume sends them: by then the weights have changed."""
    if isinstance(version, bool) or operator.index(version) < 0:
        raise ValueError(f"A weight version is an integer from 0 up, unlike {version!r}.")
    if kv not in get_args(Kv):
        raise ValueError(f"kv is 'rebuild' or 'reuse', not {kv!r}.")
    if mode == "continue" and len(urls) > 1:
        raise ValueError(
            "The mode 'continue' needs a single gateway: the first shard to resume would thaw the others' turns."
        )
    body: dict[str, object] = {"mode": mode, "timeout_s": timeout_s, "workers": workers} | _named(model)
    parts, failures = yield from ask_each(urls, lambda url: _pause_one(url, body, timeout_s))
    if failures:  # the others stay paused: this may be the repeat of an update that failed halfway
        raise failure_of(
            failures,
            f"Not every shard has paused, so the weights must not change. Paused: {', '.join(parts) or 'none'}. "
            f"Repeat weight_sync({version}), or call resume(None) if every worker still holds the old weights.",
        )
    paused = Paused(
        workers=list(dict.fromkeys(worker for part in parts.values() for worker in part.workers)),
        finished=sum(part.finished for part in parts.values()),
        cut=sum(part.cut for part in parts.values()),
        frozen=sum(part.frozen for part in parts.values()),
        open_sessions=sum(part.open_sessions for part in parts.values()),
        elapsed_s=max(part.elapsed_s for part in parts.values()),
        warnings=list(dict.fromkeys(remark for part in parts.values() for remark in part.warnings)),
    )
    _pass_on(paused.warnings, f"Pausing for version {version}")
    return paused


def _pause_one(url: str, body: dict[str, object], timeout_s: float) -> Steps[Paused]:
    reply = yield HttpRequest(f"{url}/admin/pause", body, silent_s=timeout_s)
    with decoding("the pause"):
        return msgspec.convert(json.loads(reply.content), Paused)


def resume(
    urls: list[str], version: int | None, kv: Kv, workers: list[str] | None, model: str | None
) -> Steps[None]:
    body: dict[str, object] = {"weight_version": version, "kv": kv, "workers": workers} | _named(model)
    parts, failures = yield from ask_each(urls, lambda url: _resume_one(url, body))
    for remarks, occasion in parts.values():
        _pass_on(remarks, occasion)
    if failures:
        raise failure_of(failures, f"These shards may still be paused; call resume({version}) again.")


def _resume_one(url: str, body: dict[str, object]) -> Steps[tuple[list[str], str]]:
    reply = yield HttpRequest(f"{url}/admin/resume", body)
    with decoding("the resume"):
        resumed = json.loads(reply.content)
        return resumed["warnings"], f"Resuming at version {resumed['weight_version']}"


def current_version(urls: list[str], model: str | None) -> Steps[int]:
    versions = yield from ask_all(
        urls, lambda url: _version_of(url, model), "Not every shard has told its weight version."
    )
    if len(set(versions.values())) > 1:
        message = f"The shards are at different weight versions: {versions}. Resume at the one that the workers hold."
        raise PaneError(message, "version_split", shards=urls)
    return versions[urls[0]]


def _version_of(url: str, model: str | None) -> Steps[int]:
    reply = yield HttpRequest(f"{url}/admin/weight_version", query=_named(model))
    with decoding("the weight version"):
        return int(json.loads(reply.content)["weight_version"])


def _named(model: str | None) -> dict[str, object]:
    """Left out unless it is given, since older gateways refuse the key."""
    return {} if model is None else {"model": model}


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
