"""Routes that read sessions, their turns and their samples."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.store import store_of
from gateway.api.views import Session, Trace, Tree, session_view, trace_views, tree_view
from gateway.http.bounds import MAX_IDS, Natural
from gateway.http.json import encode
from gateway.http.refusal import Refusal
from gateway.http.replies import json_list, json_reply
from gateway.http.routes import RouteTable
from gateway.training.sample import Sample
from gateway.training.selection import SampleOptions, sound_turns
from storage import reading
from storage.history import History

ROUTES = RouteTable("api")


class Page(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    since: Annotated[float, msgspec.Meta(lt=1e18)] | None = None  # the bound keeps NaN out
    limit: Natural | None = None
    sound: bool | None = None  # by default, as the setting `sound_traces` says


class TraceQuery(Page):
    session_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)] = []


@ROUTES.get(
    "/sessions/{session_id:path}/traces",
    "List a session's turns",
    flush="session",
    hands_out_turns=True,
    reply=list[Trace],
)
def session_traces(request: Request, session_id: str, query: Page) -> Response:
    """They come in the order recorded. An unknown session has none. See [`sound`](rllm.md#fetch-only-sound-traces)."""
    return json_list(_traces(request, [session_id], query))


@ROUTES.post("/traces/query", "List the turns of many sessions", hands_out_turns=True, reply=list[Trace])
def query_traces(request: Request, body: TraceQuery) -> Response:
    """`limit` applies to each session."""
    return json_list(_traces(request, body.session_ids, body))


def _traces(request: Request, session_ids: list[str], page: Page) -> Iterator[dict[str, Any]]:
    store = store_of(request)
    only_sound = request.app.state.sound_traces if page.sound is None else page.sound
    for session_id in session_ids:
        if reading.find_session(store.db, session_id) is None:
            store.refuse_if_removed("session", session_id)
    for session_id in session_ids:
        history = History.read(store.db, session_id)
        session = reading.find_session(store.db, session_id)
        if not history.turns and session is None:
            store.refuse_if_removed("session", session_id)  # removed mid-reply: an error beats a silent gap
        turns = list(history.turns.values())
        if only_sound:
            turns = sound_turns(session, history.turns) if session else []
        turns = [turn for turn in turns if turn.timestamp >= (page.since or 0)]
        images = partial(store.image_as_base64, session_id)
        yield from trace_views(history, session, turns[: page.limit], images)


@ROUTES.get("/traces/{trace_id}", "Get a turn", hands_out_turns=True, reply=Trace)
def get_trace(request: Request, trace_id: str) -> Response:
    db = store_of(request).db
    session_id = reading.session_of_trace(db, trace_id) or ""
    history = History.read(db, session_id)
    if trace_id not in history.turns:
        store_of(request).refuse_if_removed("trace", trace_id)
        raise Refusal(404, "trace_not_found", f"No trace has the id {trace_id!r}.")
    images = partial(store_of(request).image_as_base64, session_id)
    [view] = trace_views(history, reading.find_session(db, session_id), [history.turns[trace_id]], images)
    return json_reply(view)


@ROUTES.get(
    "/sessions/{session_id:path}/samples",
    "Pack a session into samples",
    flush="session",
    hands_out_turns=True,
    reply=list[Sample],
)
def session_samples(request: Request, session_id: str, query: SampleOptions) -> Response:
    store = store_of(request)
    # A query keeps only the last value of a repeated name, but HTTP clients write a list that way.
    query.exclude_notes = ",".join(request.query_params.getlist("exclude_notes"))
    try:
        query.check_notes()
    except ValueError as error:
        raise Refusal(400, "bad_request", f"Bad query: {error}") from error
    packer = store.packer(session_id)
    reply = json_list(packer.samples(query, store.latest_versions()))
    reply.headers["x-pane-left-out"] = encode(dict(packer.left_out)).decode()
    return reply


@ROUTES.get("/sessions/{session_id:path}/tree", "Get a session's tree", flush="session")
def session_tree(request: Request, session_id: str) -> Tree:
    """See [trees and labels](reference/samples.md#trees-and-labels)."""
    store = store_of(request)
    store.session(session_id)  # refuses an unknown id
    return tree_view(session_id, {turn.trace_id: turn for turn in reading.turns_of(store.db, session_id)})


# Declared last, since an id may hold slashes and this path therefore fits the routes above too.
@ROUTES.get("/sessions/{session_id:path}", "Get a session")
def get_session(request: Request, session_id: str) -> Session:
    return session_view(store_of(request).session(session_id))
