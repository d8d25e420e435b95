"""Routes that change what the relay does, and so run in its process. None of them reads the store."""

import uuid
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.routing import MAX_IDS, body_of, json_reply
from gateway.engine.splice import UNPINNABLE
from gateway.errors import Refusal
from gateway.fleet.worker import WorkerSpec
from gateway.link.calls import Reclaim, SaveSession
from gateway.relay.context import relay_of
from gateway.relay.sessions import MAX_ID_CHARS

Version = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]


class NewSession(msgspec.Struct, forbid_unknown_fields=True):  # a misspelt key would pin nothing
    session_id: str | None = None
    metadata: dict[str, Any] | None = None
    sampling_params: dict[str, Any] | None = None
    group: Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARS)] | int | None = None


class SessionIds(msgspec.Struct):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


class WeightVersion(msgspec.Struct):
    weight_version: Version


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
    key = relay.access.key_for(await relay.sessions.create(call))
    url = f"/sessions/{quote(call.session_id, '/:')}/v1"
    return json_reply({"session_id": call.session_id, "url": url, "api_key": key})


async def delete_session(request: Request) -> Response:
    return json_reply(
        {"deleted": await relay_of(request).sessions.delete([request.path_params["session_id"]])}
    )


async def delete_sessions(request: Request) -> Response:
    chosen = await body_of(request, SessionIds)
    return json_reply({"deleted": await relay_of(request).sessions.delete(chosen.session_ids)})


async def list_workers(request: Request) -> Response:
    return json_reply([worker.describe() for worker in relay_of(request).fleet.workers.values()])


async def add_worker(request: Request) -> Response:
    worker = await relay_of(request).fleet.add(await body_of(request, WorkerSpec))
    return json_reply(worker.describe())


async def remove_worker(request: Request) -> Response:
    await relay_of(request).fleet.remove(request.path_params["worker_id"])
    return json_reply({"removed": request.path_params["worker_id"]})


async def get_weight_version(request: Request) -> Response:
    return json_reply(WeightVersion(relay_of(request).fleet.weight_version))


async def set_weight_version(request: Request) -> Response:
    new = await body_of(request, WeightVersion)
    await relay_of(request).fleet.set_weight_version(new.weight_version)
    return json_reply(new)


async def flush(request: Request) -> Response:
    await relay_of(request).flush()
    return json_reply({"status": "flushed"})


async def reclaim(request: Request) -> Response:
    return json_reply(await relay_of(request).recorder.ask(Reclaim(), dict))


ROUTES = [
    Route("/sessions", create_session, methods=["POST"]),
    Route("/sessions/batch_delete", delete_sessions, methods=["POST"]),
    Route("/sessions/{session_id:path}", delete_session, methods=["DELETE"]),
    Route("/admin/workers", list_workers),
    Route("/admin/workers", add_worker, methods=["POST"]),
    Route("/admin/workers/{worker_id:path}", remove_worker, methods=["DELETE"]),
    Route("/admin/weight_version", get_weight_version),
    Route("/admin/weight_version", set_weight_version, methods=["POST"]),
    Route("/admin/flush", flush, methods=["POST"]),
    Route("/admin/reclaim", reclaim, methods=["POST"]),
]
