"""Routes on the workers and their weights."""

from typing import Annotated

import msgspec
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.fleet.sync import Kv
from gateway.fleet.worker import ListedWorker, PauseMode
from gateway.http.bounds import Natural
from gateway.http.routes import body_of, json_reply, post_route
from gateway.relay.context import relay_of
from gateway.relay.warming import warm

Timeout = Annotated[float, msgspec.Meta(ge=0, le=86_400)]
WorkerIds = Annotated[list[str], msgspec.Meta(min_length=1)]


# A misspelt key in any of these would change weights in another way than was meant.
class WeightVersion(msgspec.Struct, forbid_unknown_fields=True):
    weight_version: Natural


class PauseRequest(msgspec.Struct, forbid_unknown_fields=True):
    mode: PauseMode = "turn"
    timeout_s: Timeout = 120.0
    workers: WorkerIds | None = None


class ResumeRequest(msgspec.Struct, forbid_unknown_fields=True):
    weight_version: Natural | None  # null says that the weights are unchanged
    kv: Kv = "rebuild"
    workers: WorkerIds | None = None


class DrainRequest(msgspec.Struct, forbid_unknown_fields=True):
    timeout_s: Timeout = 30.0
    warm: bool = False


class RestoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    weight_version: Natural | None = None
    kv: Kv = "rebuild"


async def list_workers(request: Request) -> Response:
    return json_reply([worker.describe() for worker in relay_of(request).fleet.workers.values()])


async def add_worker(request: Request) -> Response:
    asked, relay = await body_of(request, ListedWorker), relay_of(request)
    worker = await relay.fleet.add(asked.spec())
    await relay.checks.check(worker, just_added=True)
    relay.fleet.gate.reconsider()
    return json_reply(worker.describe())


async def remove_worker(request: Request) -> Response:
    await relay_of(request).fleet.remove(request.path_params["worker_id"])
    return json_reply({"removed": request.path_params["worker_id"]})


async def get_weight_version(request: Request) -> Response:
    return json_reply(WeightVersion(relay_of(request).fleet.saved.weight_version))


async def set_weight_version(request: Request) -> Response:
    new = await body_of(request, WeightVersion)
    await relay_of(request).sync.relabel(new.weight_version)
    return json_reply(new)


async def pause(request: Request) -> Response:
    asked = await body_of(request, PauseRequest)
    return json_reply(await relay_of(request).sync.pause(asked.mode, asked.timeout_s, asked.workers))


async def resume(request: Request) -> Response:
    asked = await body_of(request, ResumeRequest)
    return json_reply(await relay_of(request).sync.resume(asked.weight_version, asked.kv, asked.workers))


async def drain(request: Request) -> Response:
    asked, relay = await body_of(request, DrainRequest), relay_of(request)
    worker = relay.fleet.find(request.path_params["worker_id"])
    sessions = list(worker.seated)
    reply = json_reply(await relay.sync.drain(worker, asked.timeout_s))
    reply.background = BackgroundTask(warm, relay, sessions) if asked.warm else None
    return reply


async def restore(request: Request) -> Response:
    asked, relay = await body_of(request, RestoreRequest), relay_of(request)
    worker = relay.fleet.find(request.path_params["worker_id"])
    await relay.sync.restore(worker, asked.weight_version, asked.kv)
    return json_reply(worker.describe())


ROUTES = [
    Route("/admin/workers", list_workers),
    post_route("/admin/workers", add_worker),
    post_route("/admin/workers/{worker_id:path}/drain", drain),
    post_route("/admin/workers/{worker_id:path}/restore", restore),
    Route("/admin/workers/{worker_id:path}", remove_worker, methods=["DELETE"]),
    Route("/admin/weight_version", get_weight_version),
    post_route("/admin/weight_version", set_weight_version),
    post_route("/admin/pause", pause),
    post_route("/admin/resume", resume),
]
