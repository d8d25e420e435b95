"""Routes on snapshots, and on one sample by its id."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.pinning import unpin
from gateway.api.store import store_of
from gateway.http.refusal import Refusal
from gateway.http.routes import json_reply
from storage import reading, snapshots


def list_snapshots(request: Request) -> Response:
    return json_reply(snapshots.newest_first(store_of(request).db))


def get_snapshot(request: Request) -> Response:
    name = request.path_params["snapshot_id"]
    if document := snapshots.find(store_of(request).db, name):
        return Response(document, media_type="application/json")
    raise _no_snapshot(name)


async def delete_snapshot(request: Request) -> Response:
    name = request.path_params["snapshot_id"]
    if not await unpin(request, name):
        raise _no_snapshot(name)
    return json_reply({"removed": name})


def _no_snapshot(name: str) -> Refusal:
    return Refusal(404, "snapshot_not_found", f"No snapshot has the id {name!r}.")


def get_sample(request: Request) -> Response:
    """Its snapshot if it has one, and else the live sample in a snapshot's shape."""
    store, name = store_of(request), request.path_params["sample_id"]
    if document := snapshots.find(store.db, name):
        return Response(document, media_type="application/json")
    trace_id = name.rpartition(".")[0]
    session_id = reading.session_of_trace(store.db, trace_id)
    if session_id is None:
        store.refuse_if_removed("trace", trace_id)
        raise Refusal(404, "sample_not_found", f"No sample or snapshot has the id {name!r}.")
    [(sample, turns)] = store.samples_by_id(session_id, [name])
    return json_reply({"sample": sample, "turns": turns})


ROUTES = [
    Route("/snapshots", list_snapshots),
    Route("/snapshots/{snapshot_id}", get_snapshot),
    Route("/snapshots/{snapshot_id}", delete_snapshot, methods=["DELETE"]),
    Route("/samples/{sample_id}", get_sample),
]
