"""Routes that read the store. Starlette runs the plain functions among them in threads."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.store import Store, store_of
from gateway.api.views import session_view, trace_views, tree_view
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import MAX_IDS, body_of, encode, json_list, json_reply, post_route, query_of
from gateway.training.selection import SampleOptions
from storage import reading
from storage.history import History


class Page(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    since: Annotated[float, msgspec.Meta(lt=1e18)] | None = None  # the bound keeps NaN out
    limit: Natural | None = None


class TraceQuery(Page):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)] = []


def list_sessions(request: Request) -> Response:
    page = query_of(request, Page)
    sessions = store_of(request).newest_sessions(page.since)
    return json_list(map(session_view, itertools.islice(sessions, page.limit)))


def get_session(request: Request) -> Response:
    return json_reply(session_view(store_of(request).session(request.path_params["session_id"])))


def session_traces(request: Request) -> Response:
    return json_list(_traces(store_of(request), [request.path_params["session_id"]], query_of(request, Page)))


async def query_traces(request: Request) -> Response:
    query = await body_of(request, TraceQuery)
    return await run_in_threadpool(json_list, _traces(store_of(request), query.session_ids, query))


def _traces(store: Store, session_ids: list[str], page: Page) -> Iterator[dict[str, Any]]:
    for session_id in session_ids:
        if reading.find_session(store.db, session_id) is None:
            store.refuse_if_removed("session", session_id)
    for session_id in session_ids:
        history = History(store.db, session_id)
        if not history.turns and reading.find_session(store.db, session_id) is None:
            store.refuse_if_removed("session", session_id)  # just now: better a broken answer than a gap
        turns = [turn for turn in history.turns.values() if turn.timestamp >= (page.since or 0)]
        yield from trace_views(history, reading.find_session(store.db, session_id), turns[: page.limit])


def get_trace(request: Request) -> Response:
    db, trace_id = store_of(request).db, request.path_params["trace_id"]
    session_id = reading.session_of_trace(db, trace_id) or ""
    history = History(db, session_id)
    if trace_id not in history.turns:
        store_of(request).refuse_if_removed("trace", trace_id)
        raise Refusal(404, "trace_not_found", f"No trace has the id {trace_id!r}.")
    [view] = trace_views(history, reading.find_session(db, session_id), [history.turns[trace_id]])
    return json_reply(view)


def session_samples(request: Request) -> Response:
    options, store = query_of(request, SampleOptions), store_of(request)
    packer = store.packer(request.path_params["session_id"])
    reply = json_list(packer.samples(options, store.weight_version()))
    reply.headers["x-pane-left-out"] = encode(dict(packer.left_out)).decode()
    return reply


def session_tree(request: Request) -> Response:
    store = store_of(request)
    session_id = store.session(request.path_params["session_id"]).session_id
    turns = {turn.trace_id: turn for turn in reading.turns_of(store.db, session_id)}
    return json_reply(tree_view(session_id, turns))


ROUTES = [
    Route("/sessions", list_sessions),
    Route("/sessions/{session_id:path}/traces", session_traces),
    Route("/sessions/{session_id:path}/samples", session_samples),
    Route("/sessions/{session_id:path}/tree", session_tree),
    Route("/sessions/{session_id:path}", get_session),
    post_route("/traces/query", query_traces),
    Route("/traces/{trace_id}", get_trace),
]
