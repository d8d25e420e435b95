"""Opening, finishing, cancelling and deleting sessions."""

import json
import math
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from gateway.client.connection import HttpRequest, Steps, decoding
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.results import Rollout, SessionInfo
from gateway.client.shards import Shards, ask_all

_IDS_PER_CALL = 500  # the longest ids then still fit into a body of 1 MiB
# A replay draws ids until the front puts one on its source's shard. With so many tries, it fails twice in a billion.
_TRIES_PER_SHARD = 20


@dataclass(slots=True)
class Opened:
    id: str
    base_url: str
    api_key: str = field(repr=False)
    harness_url: str | None = None
    finished: bool = False


Chosen = str | Rollout | SessionInfo | Iterable[str | Rollout | SessionInfo]


def distinct(chosen: Chosen) -> list[str]:
    each = [chosen] if isinstance(chosen, str | Rollout | SessionInfo) else chosen
    return list(dict.fromkeys(one if isinstance(one, str) else one.session_id for one in each))


def batches(session_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(session_ids), _IDS_PER_CALL):
        yield session_ids[start : start + _IDS_PER_CALL]


def replay_order(
    replay: Mapping[str, Any] | None, resume: str | None, fork: str | None, at: int | str | None
) -> dict[str, Any] | None:
    """The `replay` field of a new session. `resume` or `fork` fills in its defaults, and `replay` overrides them."""
    if resume is not None and fork is not None:
        raise ValueError("Give resume or fork, not both.")
    if resume is None and fork is None and "session_id" not in (replay or {}):
        if replay is not None or at is not None:
            raise ValueError("Name the session to replay, with resume or fork.")
        return None
    order: dict[str, Any] = {}
    if resume is not None or fork is not None:
        source = fork if resume is None else resume
        order = {"session_id": source, "on_divergence": "follow", "train": resume is not None}
    if at is not None:
        order["trace_id" if isinstance(at, str) else "turns"] = at
    return order | dict(replay or {})


def create(
    shards: Shards,
    session_id: str | None,
    group: str | int | None,
    metadata: dict[str, Any] | None,
    sampling_params: dict[str, Any] | None,
    policy: str | Sequence[str] | None,
    train: bool | None,
    limits: Mapping[str, float | None] | None,
    record: str | Sequence[str] | None,
    replay: dict[str, Any] | None,
) -> Steps[Opened]:
    body: dict[str, Any] = {
        "group": group,
        "metadata": metadata,
        "sampling_params": sampling_params,
        "exist_ok": False,
    }
    # These are sent only when given, since an older gateway refuses a field that it does not know.
    if policy is not None:
        body["policy"] = policy if isinstance(policy, str) else list(policy)
    if train is not None:
        body["train"] = train
    if limits is not None:
        body["limits"] = dict(limits)
    if record is not None:
        body["record"] = [record] if isinstance(record, str) else list(record)
    if replay is None:
        return (yield from _open(shards, session_id, body, None))
    body["replay"] = replay
    home = yield from shards.home_of(replay["session_id"])
    if not shards.front_url or len(shards.urls) == 1:
        return (yield from _open(shards, session_id, body, home))
    # The front picks a shard by the new id, and only the source's shard has the record.
    for _ in range(1 if session_id else _TRIES_PER_SHARD * len(shards.urls)):
        try:
            return (yield from _open(shards, session_id, body, home))
        except PaneError as error:
            if error.code != "session_not_found":
                raise
    message = f"{shards.front_url} did not put the replay on {home}, its source's shard. Let the client choose its id."
    raise PaneError(message, "session_not_found", status=404)


def _open(shards: Shards, given_id: str | None, body: dict[str, Any], home: str | None) -> Steps[Opened]:
    session_id = given_id or str(uuid.uuid4())
    if shards.front_url and not (session_id.isprintable() and session_id == session_id.strip()):
        raise ValueError(f"The id {session_id!r} cannot go in the header by which the front picks its shard.")
    url = shards.front_url or home or shards.place(session_id)
    if given_id and len(shards.urls) > 1 and not shards.front_url:
        yield from shards.check_unused_elsewhere(session_id, url)
    body = {"session_id": session_id} | body
    reply = yield HttpRequest(f"{url}/sessions", body, session_id=session_id if shards.front_url else None)
    if shards.front_url:
        yield from _check_placed(shards, session_id)
    else:
        shards.remember(session_id, url)
    with decoding("a new session"):
        created = json.loads(reply.content)
        # A gateway without an admin key makes no session keys, and SDKs insist on having one.
        key = created["api_key"] or "unused"
        return Opened(
            created["session_id"],
            created.get("base_url") or url + created["url"],
            key,
            created.get("harness_url"),
        )


def _check_placed(shards: Shards, session_id: str) -> Steps[None]:
    """A rollout on a shard that this client does not know would never be in its feed."""
    shards.forget(session_id)
    try:
        url = yield from shards.url_of(session_id)
        if len(shards.urls) == 1:  # `url_of` asks nothing of a single gateway, so ask it here
            yield HttpRequest(url)
    except PaneError as error:
        if error.code != "session_not_found":
            raise
        message = (
            f"{shards.front_url} put the session {session_id!r} on a shard that this client was not given."
        )
        raise PaneError(message, "unknown_shard") from error


def finish(
    shards: Shards,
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
    url = yield from shards.url_of(session_id)
    yield HttpRequest(f"{url}/finish", body)


def cancel(shards: Shards, session_id: str) -> Steps[None]:
    url = yield from shards.url_of(session_id)
    yield HttpRequest(f"{url}/cancel", {})


def leave(shards: Shards, session: Opened) -> Steps[None]:
    """Frees the place of an unfinished session. Finishing it here would put it in the feed without its reward."""
    if session.finished:
        return
    try:
        url = yield from shards.url_of(session.id)
        yield HttpRequest(f"{url}/release", {})
    except PaneError as error:  # raising would hide the exception that ended the block
        message = f"Session {session.id!r} keeps its place until it is finished or idle: {error}"
        warnings.warn(message, PaneWarning, stacklevel=1)


def delete(shards: Shards, session_ids: list[str]) -> Steps[int]:
    """A session whose shard is not known is deleted from all, which is cheaper than looking for it."""
    homes = {session_id: shards.forget(session_id) for session_id in session_ids}
    counts = yield from ask_all(
        shards.urls,
        lambda url: _delete_from(url, [each for each, home in homes.items() if home in (url, None)]),
        "Some of the sessions may be left; delete them again.",
    )
    return sum(counts.values())


def _delete_from(url: str, session_ids: list[str]) -> Steps[int]:
    deleted = 0
    for batch in batches(session_ids):
        reply = yield HttpRequest(f"{url}/sessions/batch_delete", {"session_ids": batch})
        with decoding("deleted sessions"):
            deleted += json.loads(reply.content)["deleted"]
    return deleted


def _finite(reward: SupportsFloat, owner: str) -> float:
    if not math.isfinite(value := float(reward)):
        raise ValueError(f"The reward of {owner} is {value}; it must be a finite number.")
    return value
