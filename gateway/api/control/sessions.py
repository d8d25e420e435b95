"""Routes that change sessions or the store."""

import uuid
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.engines.splice import UNPINNABLE
from gateway.http.refusal import Refusal
from gateway.http.routes import MAX_IDS, body_of, json_reply, post_route
from gateway.ipc.calls import FinishSession, Reclaim, SaveSession
from gateway.relay.context import relay_of
from gateway.relay.sessions import MAX_ID_CHARS


class NewSession(msgspec.Struct, forbid_unknown_fields=True):  # a misspelt key would pin nothing
    session_id: str | None = None
    metadata: dict[str, Any] | None = None
    sampling_params: dict[str, Any] | None = None
    exist_ok: bool = True
    group: Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARS)] | int | None = None


class SessionIds(msgspec.Struct, forbid_unknown_fields=True):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


class Outcome(msgspec.Struct, forbid_unknown_fields=True):
    reward: float | None = None
    turn_rewards: dict[str, float] | None = None
    metadata: dict[str, Any] | None = None


async def create_session(request: Request) -> Response:
    new = await body_of(request, NewSession)
    if reserved := sorted(UNPINNABLE.intersection(new.sampling_params or ())):
        raise Refusal(400, "bad_request", f"sampling_params cannot set {', '.join(reserved)}.")
    call = SaveSession(
        session_id=new.session_id or str(uuid.uuid4()),
        group=None if new.group is None else str(new.group),
        metadata=new.metadata or {},
        sampling_params=new.sampling_params or {},
    )
    relay = relay_of(request)
    key = relay.access.key_for(await relay.sessions.create(call, exist_ok=new.exist_ok))
    url = f"/sessions/{quote(call.session_id, '/:')}/v1"
    return json_reply({"session_id": call.session_id, "url": url, "api_key": key})


async def delete_session(request: Request) -> Response:
    session_id = request.path_params["session_id"]
    return json_reply({"deleted": await relay_of(request).sessions.delete([session_id])})


async def delete_sessions(request: Request) -> Response:
    chosen = await body_of(request, SessionIds)
    return json_reply({"deleted": await relay_of(request).sessions.delete(chosen.session_ids)})


async def finish_session(request: Request) -> Response:
    outcome, session_id = await body_of(request, Outcome), request.path_params["session_id"]
    call = FinishSession(
        session_id=session_id,
        reward=outcome.reward,
        turn_rewards=outcome.turn_rewards or {},
        metadata=outcome.metadata or {},
    )
    await relay_of(request).sessions.finish(call)
    return json_reply({"session_id": session_id, "finished": True})


async def release_session(request: Request) -> Response:
    session_id = request.path_params["session_id"]
    await relay_of(request).sessions.release(session_id)
    return json_reply({"session_id": session_id, "released": True})


async def flush(request: Request) -> Response:
    await relay_of(request).flush()
    return json_reply({"status": "flushed"})


async def reclaim(request: Request) -> Response:
    return json_reply(await relay_of(request).recorder.ask(Reclaim(), dict))


ROUTES = [
    post_route("/sessions", create_session),
    post_route("/sessions/batch_delete", delete_sessions),
    Route("/sessions/{session_id:path}", delete_session, methods=["DELETE"]),
    post_route("/sessions/{session_id:path}/finish", finish_session),
    post_route("/sessions/{session_id:path}/release", release_session),
    post_route("/admin/flush", flush),
    post_route("/admin/reclaim", reclaim),
]
