"""Routes on snapshots, and on one sample by its id."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.shapes import Removed
from gateway.api.store import store_of
from gateway.api.views import ScoredSample
from gateway.http.refusal import Refusal
from gateway.http.replies import json_reply
from gateway.http.routes import RouteTable
from gateway.ipc.calls import DeleteSnapshot
from storage import reading, snapshots

ROUTES = RouteTable("api")


@ROUTES.get("/snapshots", "List the samples that failed a check")
def list_snapshots(request: Request) -> list[snapshots.Heading]:
    """These [snapshots](reference/logprob-check.md#snapshots) come newest first."""
    return snapshots.newest_first(store_of(request).db)


@ROUTES.get("/snapshots/{snapshot_id}", "Get a snapshot", reply=ScoredSample)
def get_snapshot(request: Request, snapshot_id: str) -> Response:
    if document := snapshots.find(store_of(request).db, snapshot_id):
        return Response(document, media_type="application/json")
    raise _no_snapshot(snapshot_id)


@ROUTES.delete("/snapshots/{snapshot_id}", "Delete a snapshot")
async def delete_snapshot(request: Request, snapshot_id: str) -> Removed:
    if not await request.app.state.recorder.ask(DeleteSnapshot(snapshot_id)):
        raise _no_snapshot(snapshot_id)
    return Removed(snapshot_id)


def _no_snapshot(name: str) -> Refusal:
    return Refusal(404, "snapshot_not_found", f"No snapshot has the id {name!r}.")


@ROUTES.get(
    "/samples/{sample_id}",
    "Get a sample, from its snapshot if it has one",
    hands_out_turns=True,
    reply=ScoredSample,
)
def get_sample(request: Request, sample_id: str) -> Response:
    """If it has several, the newest is used."""
    store = store_of(request)
    if document := snapshots.find(store.db, sample_id):
        return Response(document, media_type="application/json")
    trace_id = sample_id.rpartition(".")[0]
    session_id = reading.session_of_trace(store.db, trace_id)
    if session_id is None:
        store.refuse_if_removed("trace", trace_id)
        raise Refusal(404, "sample_not_found", f"No sample or snapshot has the id {sample_id!r}.")
    [(sample, turns)] = store.samples_by_id(session_id, [sample_id], with_signals=True)
    return json_reply(ScoredSample(sample, turns))
