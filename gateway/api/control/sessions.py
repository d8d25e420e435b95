"""Routes that change sessions or the store."""

import uuid
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request

from gateway.engines.pins import check_pins
from gateway.engines.signals import recording_of, why_no_mask
from gateway.http.bounds import MAX_IDS
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.http.url import http_url
from gateway.ipc.calls import NO_LIMITS, FinishSession, Limits, Reclaim, Reclaimed, ReplayOrder, SaveSession
from gateway.relay.context import relay_of
from gateway.relay.sessions import MAX_ID_CHARS

ROUTES = RouteTable("relay")

MAX_POLICY_MODELS = 256
ModelName = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_CHARS)]
ModelNames = Annotated[list[ModelName], msgspec.Meta(min_length=1, max_length=MAX_POLICY_MODELS)]


# These refuse unknown fields: a misspelt sampling_params would otherwise pin nothing.
class NewSession(msgspec.Struct, forbid_unknown_fields=True):
    session_id: str | None = None
    metadata: dict[str, Any] | None = None
    sampling_params: dict[str, Any] | None = None
    exist_ok: bool = True
    group: Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARS)] | int | None = None
    policy: ModelName | ModelNames | None = None
    train: bool | None = None
    limits: Limits | None = None
    record: str | list[str] | None = None
    replay: ReplayOrder | None = None


class SessionIds(msgspec.Struct, forbid_unknown_fields=True):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


class Outcome(msgspec.Struct, forbid_unknown_fields=True):
    reward: float | None = None
    turn_rewards: dict[str, float] | None = None
    metadata: dict[str, Any] | None = None


class Created(msgspec.Struct):
    session_id: str
    url: str
    api_key: str | None
    harness_url: str | None  # the whole base URL on the harness port, if there is one
    base_url: str | msgspec.UnsetType = msgspec.UNSET  # from a front: the whole base URL on the shard


class Deleted(msgspec.Struct):
    deleted: int


class Finished(msgspec.Struct):
    session_id: str
    finished: bool


class Released(msgspec.Struct):
    session_id: str
    released: bool


class Cancelled(msgspec.Struct):
    session_id: str
    cancelled: bool


class Flushed(msgspec.Struct):
    status: str


@ROUTES.post("/sessions", "Create or update a session")
async def create_session(request: Request, body: NewSession) -> Created:
    """See [`policy` and `train`](training.md#choosing-what-is-trained), [`limits`](training.md#budgets),
    [`record`](signals.md) and [`replay`](replay.md#over-http). A new session is trained unless `train` is false.

    `url` is the path of the session's base URL. `harness_url` is the whole base URL on `--harness-port`, or null.
    `api_key` is null without an admin key. Only a [front](shards.md#using-the-front) answers `base_url`, the whole
    URL on the session's shard.
    """
    relay = relay_of(request)
    if body.sampling_params:
        check_pins(body.sampling_params, {worker.engine.name for worker in relay.fleet.workers.values()})
    call = SaveSession(
        session_id=body.session_id or str(uuid.uuid4()),
        group=None if body.group is None else str(body.group),
        metadata=body.metadata or {},
        sampling_params=body.sampling_params or {},
        policy=[body.policy] if isinstance(body.policy, str) else body.policy or [],
        train=body.train,
        limits=body.limits or NO_LIMITS,
        record=[body.record] if isinstance(body.record, str) else body.record,
    )
    _check_record(relay.settings.record if call.record is None else call.record, call.sampling_params)
    await relay.fleet.declare_policy(call.policy or [])
    if body.replay:
        await relay.confirm_versions({body.replay.session_id})
    key = relay.access.key_for(await relay.sessions.create(call, body.replay, exist_ok=body.exist_ok))
    path = f"/sessions/{quote(call.session_id, '/:')}/v1"
    return Created(call.session_id, path, key, _harness_url(request, path))


def _check_record(entries: list[str], pins: dict[str, Any]) -> None:
    """`top_k` need not be pinned for a sampling mask, since each request may bring its own."""
    try:
        if recording_of(entries).sampling_mask and (fault := why_no_mask({"top_k": 1} | pins)):
            raise ValueError(fault)
    except ValueError as error:
        raise Refusal(400, "bad_request", f"Bad value for record: {error}.") from error


def _harness_url(request: Request, path: str) -> str | None:
    """If the harness port listens on all addresses, its URL gets the host name that the trainer has just used."""
    relay = relay_of(request)
    if relay.harness_port is None:
        return None
    settings = relay.settings
    host = settings.host if settings.harness_host is None else settings.harness_host
    if host in ("", "0.0.0.0", "::"):
        host = request.url.hostname or host
    return http_url(host, relay.harness_port) + path


@ROUTES.delete("/sessions/{session_id:path}", "Delete a session")
async def delete_session(request: Request, session_id: str) -> Deleted:
    """`deleted` counts its traces. A running turn is [not recorded](reference/sessions.md#deleting-a-session)."""
    return Deleted(await relay_of(request).sessions.delete([session_id]))


@ROUTES.post("/sessions/batch_delete", "Delete sessions")
async def delete_sessions(request: Request, body: SessionIds) -> Deleted:
    """`deleted` counts their traces."""
    return Deleted(await relay_of(request).sessions.delete(body.session_ids))


@ROUTES.post("/sessions/{session_id:path}/finish", "Store the reward and enter the feed")
async def finish_session(request: Request, session_id: str, body: Outcome) -> Finished:
    call = FinishSession(
        session_id=session_id,
        reward=body.reward,
        turn_rewards=body.turn_rewards or {},
        metadata=body.metadata or {},
    )
    await relay_of(request).sessions.finish(call)
    return Finished(session_id, finished=True)


@ROUTES.post("/sessions/{session_id:path}/release", "Free a session's place without finishing it")
async def release_session(request: Request, session_id: str) -> Released:
    """A [place](reference/workers.md#placement) is the session's share of a worker."""
    await relay_of(request).sessions.release(session_id)
    return Released(session_id, released=True)


@ROUTES.post("/sessions/{session_id:path}/cancel", "Cut a session's running turns and refuse later ones")
async def cancel_session(request: Request, session_id: str) -> Cancelled:
    """This does not finish the session. See [cancelling](training.md#cancelling)."""
    await relay_of(request).sessions.cancel(session_id)
    return Cancelled(session_id, cancelled=True)


@ROUTES.post("/admin/flush", "Wait until finished turns are committed")
async def flush(request: Request) -> Flushed:
    await relay_of(request).flush()
    return Flushed("flushed")


@ROUTES.post("/admin/reclaim", "Give free pages back and truncate the WAL")
async def reclaim(request: Request) -> Reclaimed:
    """See [upkeep](reference/storage.md#upkeep)."""
    return await relay_of(request).recorder.ask(Reclaim())
