"""Finding sessions: filters, sorts and cursors."""

import base64
import itertools
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.store import store_of
from gateway.api.views import Session, session_view
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.replies import json_list
from gateway.http.routes import RouteTable
from gateway.queries.ordering import place_of
from storage import queries
from storage.queries import SORT_COLUMNS, Filters, Place
from storage.reading import PAGE_ROWS, transaction

NEXT_HEADER = "x-pane-next"
_SORTS_ON_SUMMARIES = ("tokens", "untrainable", "weight_version")

ROUTES = RouteTable("api")


class SessionsQuery(Filters, kw_only=True):
    sort: str = "-created_at"
    limit: Natural | None = None
    after: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sort.removeprefix("-") not in SORT_COLUMNS:
            raise ValueError(
                f"sort is {self.sort!r}, but it takes {', '.join(SORT_COLUMNS)}, each with or without -"
            )
        self.place()

    def place(self) -> Place | None:
        if self.after is None:
            return None
        try:
            text = base64.urlsafe_b64decode(self.after + "==")
            sort, value, session_id = msgspec.json.decode(text, type=tuple[str, float | None, str])
        except ValueError:
            raise ValueError(f"after is no cursor from the header {NEXT_HEADER}") from None
        if sort != self.sort:
            raise ValueError(f"after is a cursor for sort={sort}, not for sort={self.sort}")
        return value, session_id

    def needs_summaries(self) -> bool:
        return self.sort.removeprefix("-") in _SORTS_ON_SUMMARIES or super().needs_summaries()


def cursor_after(session: Mapping[str, Any], sort: str) -> str:
    """A cursor names a place in the order, not a row. So it stays good after a deletion, and on any shard."""
    return _cursor(place_of(session, sort), sort)


def _cursor(place: Place, sort: str) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode((sort, *place))).decode().rstrip("=")


def refuse_repeats(request: Request) -> None:
    """Of a repeated filter only the last value would count. `since` and `limit` may repeat, as they once could."""
    for name in request.query_params.keys() - {"since", "limit"}:
        if len(set(request.query_params.getlist(name))) > 1:
            hint = " Put commas between its names." * (name == "has")
            raise Refusal(400, "bad_request", f"Bad query: {name} is given twice.{hint}")


@ROUTES.get("/sessions", "Find sessions, by default newest first", reply=list[Session])
def list_sessions(request: Request, query: SessionsQuery) -> Response:
    """If `limit` cut the list, the header `X-Pane-Next` holds a [cursor](queries.md#sorting-and-paging) for `after`."""
    refuse_repeats(request)
    store, limit = store_of(request), query.limit
    if query.needs_summaries():
        store.wait_for_summaries()
    with transaction(store.db):  # so that the first rows still pass the filters that chose them
        found = queries.places(store.db, query, query.sort, query.place(), limit and limit + 1)
        places = found[:limit]
        first = queries.sessions_at(store.db, places[:PAGE_ROWS])
    # The answer moves between threads, so `store.db` is looked up anew for each batch.
    starts = range(PAGE_ROWS, len(places), PAGE_ROWS)
    rest = (queries.sessions_at(store.db, places[start : start + PAGE_ROWS]) for start in starts)
    reply = json_list(map(session_view, itertools.chain(first, itertools.chain.from_iterable(rest))))
    if len(found) > len(places):
        reply.headers[NEXT_HEADER] = _cursor(places[-1], query.sort)
    return reply
