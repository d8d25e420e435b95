"""Each trainer route, with the types that it reads and answers. /openapi.json is made from this."""

from typing import Any, NamedTuple

import msgspec

from gateway.api import bulk, feed, logprob_check, report, sessions
from gateway.api.control import workers
from gateway.api.control.sessions import NewSession, Outcome, SessionIds
from gateway.api.views import PLAIN_FACTS, SESSION_FIELDS
from gateway.fleet.sync import Resumed, Stopped
from gateway.fleet.worker import ListedWorker
from gateway.training.labels import Label
from gateway.training.logprob_check import Report
from gateway.training.sample import Sample
from gateway.training.selection import SampleOptions
from probes.stalls import Stall
from storage import rows
from storage.snapshots import Heading

Json = dict[str, Any]


class Operation(NamedTuple):
    summary: str
    reply: Any  # a type, or the media type of a reply that is not JSON
    body: Any = None
    query: Any = None


def _shape(name: str, /, **fields: Any) -> Any:
    return msgspec.defstruct(name, list(fields.items()))


def _fields(struct: type[msgspec.Struct]) -> Json:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


_TURN = {
    name: kind for name, kind in (_fields(rows.Turn) | {"trainable": bool}).items() if name in PLAIN_FACTS
}
_ROLE = {"agent": str, "label": Label, "labelled_by": str, "superseded": bool}
Session = _shape("Session", **{name: _fields(rows.StoredSession)[name] for name in SESSION_FIELDS})
Trace = _shape(
    "Trace",
    **_TURN,
    model=str,
    superseded=bool,
    sampling=Json,
    metadata=Json,
    tools=Any,
    template_arguments=Json,
    messages=list[Json],
    response_message=Json,
    token_counts=dict[str, int],
    prompt_token_ids=list[int],
    completion_token_ids=list[int],
    logprobs=list[float] | None,
)
Node = _shape("Node", **_TURN, **_ROLE, prompt_tokens=int, completion_tokens=int, children=list[str])
Path = _shape("Path", **_ROLE, trace_ids=list[str])
Worker = _shape("Worker", **_fields(ListedWorker) | {"worker_id": str, "weight_version": int})
Health = _shape(
    "Health",
    status=str,
    fault=str | None,
    weight_version=int,
    paused=bool,
    paused_s=float,
    pause_alarm=bool,
    held_requests=int,
)
Deleted = _shape("Deleted", deleted=int)
Removed = _shape("Removed", removed=str)
Error = _shape("Error", error=_shape("ErrorDetail", message=str, type=str, param=None, code=str))


def _list(item: Any) -> Any:
    return list[item]


Scored = _shape("ScoredSample", sample=Sample, turns=_list(_shape("SampleTurn", **_fields(Node), model=str)))

OPERATIONS = {
    "POST /sessions": Operation(
        "Create or update a session",
        _shape("Created", session_id=str, url=str, api_key=str | None),
        NewSession,
    ),
    "GET /sessions": Operation("List sessions, newest first", _list(Session), query=sessions.Page),
    "GET /sessions/{session_id}": Operation("Get a session", Session),
    "DELETE /sessions/{session_id}": Operation("Delete a session", Deleted),
    "POST /sessions/batch_delete": Operation("Delete sessions", Deleted, SessionIds),
    "POST /sessions/{session_id}/finish": Operation(
        "Store the reward and enter the feed",
        _shape("Finished", session_id=str, finished=bool),
        Outcome,
    ),
    "POST /sessions/{session_id}/release": Operation(
        "Free a session's place without finishing it", _shape("Released", session_id=str, released=bool)
    ),
    "GET /sessions/{session_id}/traces": Operation(
        "List a session's turns", _list(Trace), query=sessions.Page
    ),
    "GET /sessions/{session_id}/samples": Operation("Pack a session", list[Sample], query=SampleOptions),
    "GET /sessions/{session_id}/tree": Operation(
        "Get a session's tree", _shape("Tree", session_id=str, nodes=_list(Node), paths=_list(Path))
    ),
    "POST /sessions/{session_id}/logprob_check": Operation(
        "Hold the trainer's logprobs against the sampler's", Report, logprob_check.CheckRequest
    ),
    "GET /traces/{trace_id}": Operation("Get a turn", Trace),
    "POST /traces/query": Operation("List the turns of many sessions", _list(Trace), sessions.TraceQuery),
    "POST /samples": Operation("Pack many sessions as Arrow", bulk.ARROW_STREAM, bulk.SampleQuery),
    "GET /samples/{sample_id}": Operation("Get a sample, from its snapshot if it has one", Scored),
    "GET /snapshots": Operation("List the samples that failed a check", list[Heading]),
    "GET /snapshots/{snapshot_id}": Operation("Get a snapshot", Scored),
    "DELETE /snapshots/{snapshot_id}": Operation("Delete a snapshot", Removed),
    "GET /finished": Operation(
        "Follow the finished sessions",
        _shape("FeedPage", sessions=_list(Session), cursor=int),
        query=feed.FeedQuery,
    ),
    "GET /report": Operation(
        "Split rollout time and cost",
        _shape("TimeReport", rollouts=int, wall_s=float, gpus=float, time=Json, cost=Json | None, more=bool),
        query=report.ReportQuery,
    ),
    "GET /admin/workers": Operation("List the workers", _list(Worker)),
    "POST /admin/workers": Operation("Add a worker", Worker, ListedWorker),
    "DELETE /admin/workers/{worker_id}": Operation("Remove a worker", Removed),
    "POST /admin/workers/{worker_id}/drain": Operation("Take a worker out", Stopped, workers.DrainRequest),
    "POST /admin/workers/{worker_id}/restore": Operation(
        "Bring a worker back", Worker, workers.RestoreRequest
    ),
    "GET /admin/weight_version": Operation("Get the latest weight version", workers.WeightVersion),
    "POST /admin/weight_version": Operation(
        "Set it without a pause", workers.WeightVersion, workers.WeightVersion
    ),
    "POST /admin/pause": Operation(
        "Close the gate, and wait until a swap is safe", Stopped, workers.PauseRequest
    ),
    "POST /admin/resume": Operation("Open the gate under new weights", Resumed, workers.ResumeRequest),
    "POST /admin/flush": Operation("Wait until finished turns are committed", _shape("Flushed", status=str)),
    "POST /admin/reclaim": Operation(
        "Give free pages back and truncate the WAL",
        _shape("Reclaimed", before=dict[str, int], after=dict[str, int], wal_truncated=bool),
    ),
    "GET /admin/stalls": Operation("List event-loop stalls, newest first", list[Stall]),
    "GET /admin/processes": Operation("List the gateway's processes", list[Json]),
    "GET /health": Operation("Say whether turns can be recorded; needs no key", Health),
    "GET /health/workers": Operation(
        "Count the healthy workers", _shape("FleetHealth", workers=_list(Worker), healthy=int, total=int)
    ),
    "GET /metrics": Operation("Get metrics for Prometheus", "text/plain"),
    "GET /openapi.json": Operation("Get this description", Json),
}
