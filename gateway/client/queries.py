"""Finding sessions and their traces, and summing them up, over all shards."""

import json
import warnings
from typing import Any
from urllib.parse import quote

import msgspec

from gateway.client.connection import HttpRequest, Json, Steps, decoding
from gateway.client.errors import PaneWarning
from gateway.client.filters import Filters, query_of
from gateway.client.results import SessionInfo
from gateway.client.shards import Shards, ask_all, ask_each, failure_of, session_url
from gateway.queries.figures import DEFAULT_ROWS, Totals, rows_of
from gateway.queries.ordering import sort_key

PAGE_SESSIONS = 1000


def sessions(shards: Shards, filters: Filters, sort: str, limit: int | None) -> Steps[list[SessionInfo]]:
    """The first `limit` of all shards are among the first `limit` of each."""
    if limit is not None and limit < 0:
        raise ValueError(f"A limit is 0 or more, not {limit}.")
    query = query_of(filters) | {"sort": sort}
    parts = yield from ask_all(
        shards.urls, lambda url: _listed(url, query, limit), "Not every shard has listed its sessions."
    )
    with decoding("sessions"):
        found = [session for part in parts.values() for session in part]
        found.sort(key=lambda session: sort_key(session, sort))
        return msgspec.convert(found[:limit], list[SessionInfo])


def _listed(url: str, query: Json, limit: int | None) -> Steps[list[Json]]:
    found: dict[str, Json] = {}  # by id, since a session that changes meanwhile can be on two pages
    while True:
        wanted = PAGE_SESSIONS if limit is None else min(limit - len(found), PAGE_SESSIONS)
        reply = yield HttpRequest(f"{url}/sessions", query=query | {"limit": wanted})
        with decoding("sessions"):
            found |= {session["session_id"]: session for session in json.loads(reply.content)}
        if len(found) == limit or "x-pane-next" not in reply.headers:
            return list(found.values())
        query = query | {"after": reply.headers["x-pane-next"]}


def stats(
    shards: Shards, filters: Filters, by: str | None, bucket_s: float | None, limit: int | None
) -> Steps[list[Json]]:
    most = DEFAULT_ROWS if limit is None else limit
    options = {"by": by, "bucket_s": bucket_s, "limit": most}
    query = query_of(filters) | {name: value for name, value in options.items() if value is not None}
    if len(shards.urls) == 1:
        answer = yield from _get(f"{shards.urls[0]}/stats", "the figures", query)
    else:
        parts = yield from ask_all(
            shards.urls,
            lambda url: _get(f"{url}/stats/parts", "the figures", query),
            "Not every shard has given its figures.",
        )
        with decoding("the figures"):
            totals = msgspec.convert(list(parts.values()), list[list[Totals]])
            answer = msgspec.to_builtins(rows_of(totals, by, most))
    with decoding("the figures"):
        rows: list[Json] = answer["rows"]
        if answer["more"] and limit is None:
            message = (
                f"stats(by={by!r}) has more than these {len(rows)} rows. Filter it, or pass a higher limit."
            )
            warnings.warn(message, PaneWarning, stacklevel=1)
    return rows


def session(shards: Shards, session_id: str) -> Steps[SessionInfo]:
    url = yield from shards.url_of(session_id)
    found = yield from _get(url, "a session")
    with decoding("a session"):
        return msgspec.convert(found, SessionInfo)


def traces(
    shards: Shards, session_ids: list[str], since: float | None, limit: int | None
) -> Steps[list[Json]]:
    query = {name: value for name, value in {"since": since, "limit": limit}.items() if value is not None}
    homes = yield from shards.find(session_ids)
    found: list[Json] = []
    for session_id in session_ids:
        turns = yield from _get(f"{session_url(homes[session_id], session_id)}/traces", "traces", query)
        if not turns:  # an unknown id gives no turns too, so look the session up, which then raises
            yield from session(shards, session_id)
        found += turns
    return found


def trace(shards: Shards, trace_id: str) -> Steps[Json]:
    """A trace's id does not tell its shard, so all are asked."""
    answers: dict[str, Json]
    answers, failures = yield from ask_each(
        shards.urls, lambda url: _get(f"{url}/traces/{quote(trace_id, safe='')}", "a trace")
    )
    if answers:
        return next(iter(answers.values()))
    if silent := {url: error for url, error in failures.items() if error.status not in (404, 410)}:
        raise failure_of(silent, f"The trace {trace_id!r} may be on a shard that cannot be asked.")
    raise max(failures.values(), key=lambda error: error.status == 410)


def _get(url: str, what: str, query: Json | None = None) -> Steps[Any]:
    reply = yield HttpRequest(url, query=query)
    with decoding(what):
        return json.loads(reply.content)
