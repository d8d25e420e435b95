"""Looking into one session."""

from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.media import get_media
from gateway.api.page.transcript import exchange_of, token_window
from gateway.api.shapes import Json
from gateway.api.store import store_of
from gateway.api.views import session_view, tree_view
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.training.labels import path_to
from gateway.training.packing import paths_through
from gateway.training.selection import (
    LatestVersions,
    SampleOptions,
    came_after_finish,
    choose,
    count_sampled,
    reasons_left_out,
)
from gateway.training.timing import timing_of
from storage import media, reading
from storage.history import History
from storage.rows import StoredSession, Turn

ROUTES = RouteTable("api")


class SessionQuery(msgspec.Struct):
    session: str


class ConversationQuery(SessionQuery):
    trace: str | None = None
    start: Natural = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 20
    max_chars: Natural = 2000


class ImageQuery(SessionQuery):
    sha256: str


class TokensQuery(SessionQuery):
    trace: str
    start: Natural = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 1024


@ROUTES.get("/ui/api/outline")
def outline(request: Request, query: SessionQuery) -> Json:
    """`?session` answers `{session, nodes, paths, timing, packing}`, without any message or token.

    `nodes` and `paths` are those of the tree route. A node also has its `model`, `after_finish`, and in
    `left_out` the first reason why it is not trained, or null.
    `timing` is `{span: [start, end], model_s, held_s, environment_s}`, or null without turns.
    `packing` is `{samples, tokens, unpacked_tokens, trained_tokens, left_out}` under the default options;
    its `left_out` counts turns by reason.
    """
    store = store_of(request)
    session = store.session(query.session)
    turns = {turn.trace_id: turn for turn in reading.turns_of(store.db, session.session_id)}
    tree = tree_view(session.session_id, turns)
    reasons = reasons_left_out(session, turns, SampleOptions(), LatestVersions())
    return {
        "session": session_view(session),
        "nodes": [
            node
            | {
                "model": turn.answering_model,
                "after_finish": came_after_finish(turn, session),
                "left_out": reasons.get(turn.trace_id),
            }
            for node, turn in zip(tree.nodes, turns.values(), strict=True)
        ],
        "paths": tree.paths,
        "timing": timing_of(session, list(turns.values()))._asdict() if turns else None,
        "packing": _packing(session, turns),
    }


@ROUTES.get("/ui/api/conversation")
def conversation(request: Request, query: ConversationQuery) -> Json:
    """`?session&trace&start&limit&max_chars` answers `{total, turns}`: `limit` turns from the `start`th on.

    They are those from the root to `trace`, or without it all of the session's, in the order recorded.
    Each is `{trace_id, messages, reply}`, where `messages` are only those that its parent did not have.
    A message or a reply is `{role, parts}`. A part is `{kind, name, text, chars}`: `kind` is `text`, `reasoning`,
    `tool_call` or `image`, `name` is the tool's or the image's SHA-256, and `text` is the first `max_chars`
    (0: all) of `chars` characters.
    """
    store = store_of(request)
    history = History.read(store.db, store.session(query.session).session_id)
    turns = list(history.turns.values())
    if query.trace:
        turns = path_to(history.turns, turn_of(history, query.trace))
    shown = turns[query.start : query.start + query.limit]
    return {"total": len(turns), "turns": [exchange_of(history, turn, query.max_chars) for turn in shown]}


@ROUTES.get("/ui/api/tokens")
def tokens(request: Request, query: TokensQuery) -> Json:
    """`?session&trace&start&limit` answers `{total, start, ids, logprobs, spans}` of a prompt and its completion.

    `spans` lists every sampled run of the whole sequence as `{trace_id, start, end, trained}`.
    A logprob is null outside them, and where the worker gave none.
    """
    store = store_of(request)
    session = store.session(query.session)
    history = History.read(store.db, session.session_id, with_text=False)
    trained = {turn.trace_id for turn in choose(session, history.turns, SampleOptions(), LatestVersions())[0]}
    return token_window(history, turn_of(history, query.trace), trained, query.start, query.limit)


@ROUTES.get("/ui/api/image", flush="nothing")
def image(request: Request, query: ImageQuery) -> Response:
    """`?session&sha256` answers the bytes of an image that the session holds."""
    # A harness may write the name of another session's image into its text.
    if not media.is_held(store_of(request).db, query.session, query.sha256):
        raise Refusal(404, "media_not_found", "The session does not hold this image.")
    return get_media(request, query.sha256)


def turn_of(history: History, trace_id: str) -> Turn:
    if trace_id not in history.turns:
        raise Refusal(404, "trace_not_found", f"The session has no trace with the id {trace_id!r}.")
    return history.turns[trace_id]


def _packing(session: StoredSession, turns: dict[str, Turn]) -> dict[str, Any]:
    chosen, left_out = choose(session, turns, SampleOptions(), LatestVersions())
    paths = paths_through(turns, chosen)
    return {
        "samples": len(paths),
        "tokens": sum(path[-1].total_tokens for path in paths),
        "unpacked_tokens": sum(turn.total_tokens for turn in chosen),
        "trained_tokens": sum(map(count_sampled, chosen)),
        "left_out": dict(left_out),
    }
