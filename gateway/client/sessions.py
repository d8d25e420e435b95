"""Opening, finishing and deleting sessions on one gateway."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat
from urllib.parse import quote

from gateway.client.connection import Call, Steps, decoding
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.results import Rollout

_IDS_PER_CALL = 500  # the longest ids then still fit into a body of 1 MiB


@dataclass(slots=True)
class Opened:
    id: str
    base_url: str
    api_key: str = field(repr=False)
    finished: bool = False


def path_of(session_id: str, action: str) -> str:
    return f"/sessions/{quote(session_id, safe='')}/{action}"


Chosen = str | Rollout | Iterable[str | Rollout]


def distinct(chosen: Chosen) -> list[str]:
    each = [chosen] if isinstance(chosen, str | Rollout) else chosen
    return list(dict.fromkeys(one if isinstance(one, str) else one.session_id for one in each))


def batches(session_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(session_ids), _IDS_PER_CALL):
        yield session_ids[start : start + _IDS_PER_CALL]


def create(
    url: str,
    session_id: str | None,
    group: str | int | None,
    metadata: dict[str, Any] | None,
    sampling_params: dict[str, Any] | None,
) -> Steps[Opened]:
    body = {
        "session_id": session_id,
        "group": group,
        "metadata": metadata,
        "sampling_params": sampling_params,
        "exist_ok": False,
    }
    reply = yield Call("/sessions", body)
    with decoding("a new session"):
        created = json.loads(reply.content)
        # A gateway without an admin key makes no session keys, and SDKs insist on having one.
        key = created["api_key"] or "unused"
        return Opened(created["session_id"], url + created["url"], key)


def finish(
    session_id: str,
    reward: SupportsFloat | None,
    turn_rewards: Mapping[str, SupportsFloat] | None,
    metadata: dict[str, Any] | None,
) -> Steps[None]:
    body = {
        "reward": None if reward is None else _finite(reward, f"session {session_id!r}"),
        "turn_rewards": {
            turn: _finite(value, f"turn {turn!r}") for turn, value in (turn_rewards or {}).items()
        },
        "metadata": metadata,
    }
    yield Call(path_of(session_id, "finish"), body)


def leave(session: Opened) -> Steps[None]:
    """Frees the place of an unfinished session. Finishing it here would put it in the feed without its reward."""
    if session.finished:
        return
    try:
        yield Call(path_of(session.id, "release"), {})
    except PaneError as error:  # raising would hide the exception that ended the block
        message = f"Session {session.id!r} keeps its place until it is finished or idle: {error}"
        warnings.warn(message, PaneWarning, stacklevel=1)


def delete(session_ids: list[str]) -> Steps[int]:
    deleted = 0
    for batch in batches(session_ids):
        reply = yield Call("/sessions/batch_delete", {"session_ids": batch})
        with decoding("deleted sessions"):
            deleted += json.loads(reply.content)["deleted"]
    return deleted


def _finite(reward: SupportsFloat, owner: str) -> float:
    if not math.isfinite(value := float(reward)):
        raise ValueError(f"The reward of {owner} is {value}; it must be a finite number.")
    return value
