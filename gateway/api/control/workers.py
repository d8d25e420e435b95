"""Routes on the workers and their weights."""

from typing import Annotated, Any

import msgspec
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.shapes import Removed, field_types, shape
from gateway.engines.address import split_worker_url
from gateway.fleet.freezing import thaw_removed
from gateway.fleet.state import PauseMode
from gateway.fleet.sync import Kv, Resumed, Stopped
from gateway.fleet.worker import ListedWorker
from gateway.http.bounds import Natural
from gateway.http.replies import json_reply
from gateway.http.routes import RouteTable
from gateway.relay.context import Relay, relay_of
from gateway.relay.warming import warm

MAX_WORKERS_FOR_TEXT = 4

ROUTES = RouteTable("relay")

Timeout = Annotated[float, msgspec.Meta(ge=0, le=86_400)]
ModelName = Annotated[str, msgspec.Meta(min_length=1)]
WorkerIds = Annotated[list[str], msgspec.Meta(min_length=1)]
# In a reply every field is present, and the id and the version are never null.
Worker: Any = shape("Worker", **field_types(ListedWorker) | {"worker_id": str, "weight_version": int})


# These refuse unknown fields: ignoring a misspelt key would change weights in a way that was not meant.
class WeightVersion(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    weight_version: Natural
    model: ModelName | None = None


class ModelQuery(msgspec.Struct):
    model: str | None = None


class PauseRequest(msgspec.Struct, forbid_unknown_fields=True):
    mode: PauseMode = "turn"
    timeout_s: Timeout = 120.0
    workers: WorkerIds | None = None
    model: ModelName | None = None


class ResumeRequest(msgspec.Struct, forbid_unknown_fields=True):
    weight_version: Natural | None  # null says that the weights are unchanged
    kv: Kv = "rebuild"
    workers: WorkerIds | None = None
    model: ModelName | None = None


class DrainRequest(msgspec.Struct, forbid_unknown_fields=True):
    timeout_s: Timeout = 30.0
    warm: bool = False


class RestoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    weight_version: Natural | None = None
    kv: Kv = "rebuild"
    model: ModelName | None = None


def _as_reply(listed: ListedWorker) -> Worker:
    return Worker(**msgspec.structs.asdict(listed))


@ROUTES.get("/admin/workers", "List the workers")
async def list_workers(request: Request) -> list[Worker]:
    return [_as_reply(worker.describe()) for worker in relay_of(request).fleet.workers.values()]


@ROUTES.get("/ui/api/live_workers")
async def live_workers(request: Request, query: ModelQuery) -> list[str]:
    """The roots of a few servers that are up, for the page's token text. Those that serve the model come first."""
    up = [worker for worker in relay_of(request).fleet.workers.values() if worker.healthy]
    up.sort(key=lambda worker: (query.model not in worker.report.models, not worker.in_service))
    roots = dict.fromkeys(split_worker_url(worker.full_url)[0] for worker in up)
    return list(roots)[:MAX_WORKERS_FOR_TEXT]


@ROUTES.post("/admin/workers", "Add a worker", changes_fleet=True)
async def add_worker(request: Request, body: ListedWorker) -> Worker:
    """Pane remembers it across restarts. The other fields of a `Worker` are accepted and ignored."""
    relay = relay_of(request)
    worker = await relay.fleet.add(body.spec())
    await relay.checks.welcome(worker)
    return _as_reply(worker.describe())


@ROUTES.delete("/admin/workers/{worker_id:path}", "Remove a worker", changes_fleet=True)
async def remove_worker(request: Request, worker_id: str) -> Removed:
    """Running requests finish, unless a pause has frozen them, and each session moves with its next request.

    A worker that is named in the settings returns at the next start.
    """
    fleet = relay_of(request).fleet
    await thaw_removed(fleet, await fleet.remove(worker_id))
    return Removed(worker_id)


@ROUTES.get("/admin/weight_version", "Get the latest weight version")
async def get_weight_version(request: Request, query: ModelQuery) -> WeightVersion:
    """It is 0 at first."""
    return WeightVersion(relay_of(request).fleet.latest_version(query.model), query.model)


@ROUTES.post("/admin/weight_version", "Set the weight version without a pause", changes_fleet=True)
async def set_weight_version(request: Request, body: WeightVersion) -> WeightVersion:
    """Turns that start from now on carry that version."""
    await relay_of(request).sync.relabel(body.weight_version, body.model)
    return body


@ROUTES.post("/admin/pause", "Close the gate, and wait until a swap is safe", changes_fleet=True)
async def pause(request: Request, body: PauseRequest) -> Stopped:
    """See [weight sync](weight-sync.md)."""
    return await relay_of(request).sync.pause(body.mode, body.timeout_s, body.workers, body.model)


@ROUTES.post("/admin/resume", "Open the gate under new weights", changes_fleet=True)
async def resume(request: Request, body: ResumeRequest) -> Resumed:
    """`out_of_service` and `unchanged` come only [where they apply](reference/weights.md#fingerprints)."""
    return await relay_of(request).sync.resume(body.weight_version, body.kv, body.workers, body.model)


@ROUTES.post("/admin/workers/{worker_id:path}/drain", "Take a worker out", changes_fleet=True, reply=Stopped)
async def drain(request: Request, worker_id: str, body: DrainRequest) -> Response:
    """It answers once nothing runs there. See [draining](workers.md#lend-a-workers-gpus-to-training)."""
    return await drain_worker(relay_of(request), worker_id, body)


async def drain_worker(relay: Relay, worker_id: str, body: DrainRequest) -> Response:
    worker = relay.fleet.find(worker_id)
    sessions = list(worker.seated)
    reply = json_reply(await relay.sync.drain(worker, body.timeout_s, warm=body.warm))
    reply.background = BackgroundTask(warm, relay, sessions) if body.warm else None
    return reply


@ROUTES.post("/admin/workers/{worker_id:path}/restore", "Bring a worker back", changes_fleet=True)
async def restore(request: Request, worker_id: str, body: RestoreRequest) -> Worker:
    relay = relay_of(request)
    worker = relay.fleet.find(worker_id)
    await relay.sync.restore(worker, body.weight_version, body.kv, body.model)
    return _as_reply(worker.describe())
