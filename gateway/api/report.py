"""Where the time of rollouts goes."""

import itertools
from typing import Annotated

import msgspec
from starlette.requests import Request

from gateway.api.shapes import Json
from gateway.api.store import store_of
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.training.timing import Timing, summary_of, timing_of
from storage import reading

Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]

ROUTES = RouteTable("api")


class ReportQuery(msgspec.Struct, forbid_unknown_fields=True):
    since: Amount | None = None
    group: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 10_000
    gpus: Amount | None = None  # by default, one for each worker that served these rollouts
    gpu_hour: Amount | None = None
    env_hour: Amount | None = None


class TimeReport(msgspec.Struct):
    rollouts: int
    wall_s: float
    gpus: float
    time: Json
    cost: Json | None
    more: bool


class TimedRollout(msgspec.Struct, array_like=True):
    created_at: float
    timing: Timing
    workers: list[str]


class ReportPart(msgspec.Struct):
    rollouts: list[TimedRollout]
    more: bool


@ROUTES.get("/report", "Split rollout time and cost")
def report(request: Request, query: ReportQuery) -> TimeReport:
    """`more` says that `limit` left rollouts out. See [time and cost](training.md#time-and-cost)."""
    return report_of([part_of_report(request, query)], query)


@ROUTES.get("/report/parts")
def part_of_report(request: Request, query: ReportQuery) -> ReportPart:
    """For a front that merges shards."""
    store = store_of(request)
    if (query.gpu_hour is None) != (query.env_hour is None):
        raise Refusal(400, "bad_request", "Shares of the bill need both gpu_hour and env_hour.")
    if query.group is None:
        newest = reading.newest_sessions(store.db, query.since)
    else:
        newest = reading.newest_in_group(store.db, query.group, query.since)
    sessions = (session for session in newest if session.trace_count)
    rollouts = [
        TimedRollout(
            session.created_at,
            timing_of(session, turns),
            list({turn.worker_id for turn in turns if turn.worker_id}),
        )
        for session in itertools.islice(sessions, query.limit)
        if (turns := reading.turns_of(store.db, session.session_id))
    ]
    return ReportPart(rollouts, more=next(sessions, None) is not None)


def report_of(parts: list[ReportPart], query: ReportQuery) -> TimeReport:
    found = sorted((each for part in parts for each in part.rollouts), key=lambda each: -each.created_at)
    newest = found[: query.limit]
    gpus = len({worker for each in newest for worker in each.workers}) if query.gpus is None else query.gpus
    summary = summary_of([each.timing for each in newest], gpus, query.gpu_hour, query.env_hour)
    return TimeReport(**summary, more=len(found) > len(newest) or any(part.more for part in parts))
