"""A run's figures. Each store gives parts that can be added up, and `rows_of` makes the answer from them."""

import functools
from typing import Annotated

import msgspec
from starlette.requests import Request

from gateway.api.queries import refuse_repeats
from gateway.api.store import Store, store_of
from gateway.http.routes import RouteTable
from gateway.queries.figures import DEFAULT_ROWS, Stats, Totals, rows_of
from gateway.training.packing import sizes_of
from storage import totals
from storage.codec import to_json
from storage.queries import Filters, metadata_path
from storage.reading import transaction

MAX_REMEMBERED_SIZES = 65_536

ROUTES = RouteTable("api")


class StatsQuery(Filters, kw_only=True):
    by: str | None = None
    bucket_s: Annotated[float, msgspec.Meta(ge=0.001, le=1e9)] = 60.0
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = DEFAULT_ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by and self.by.startswith(totals.METADATA):
            metadata_path(self.by.removeprefix(totals.METADATA))
        elif self.by not in (None, *totals.KEYS):
            raise ValueError(f"by is {self.by!r}, but it takes {', '.join(totals.KEYS)} or metadata.KEY")


@ROUTES.get("/stats", "Sum up the sessions that the filters choose")
def get_stats(request: Request, query: StatsQuery) -> Stats:
    """See [figures](queries.md#figures)."""
    return rows_of([_parts(request, query, with_groups=False)], query.by, query.limit)


@ROUTES.get("/stats/parts")
def get_parts(request: Request, query: StatsQuery) -> list[Totals]:
    """For a front that merges shards. A group may span shards, so each group's rewards come too."""
    return _parts(request, query, with_groups=True)


def _parts(request: Request, query: StatsQuery, *, with_groups: bool) -> list[Totals]:
    refuse_repeats(request)
    store = store_of(request)
    store.wait_for_summaries()
    with transaction(db := store.db):
        sums = totals.totals(db, query, query.by, query.bucket_s, query.limit + 1, with_groups=with_groups)
        parts = msgspec.convert(sums, list[Totals])
        by_key = {to_json(part.key): part for part in parts}
        for key, change in totals.changed_sessions(db, query, query.by, query.bucket_s):
            if part := by_key.get(to_json(key)):
                packed, unpacked = _sizes_after(store, change)
                part.sums["packed_tokens"] += packed
                part.sums["unpacked_tokens"] += unpacked
    return parts


@functools.lru_cache(MAX_REMEMBERED_SIZES)
def _sizes_after(store: Store, change: int) -> tuple[int, int]:
    """A change's number is never used again, so a live session is measured anew only once it has changed."""
    read = totals.changed_session(store.db, change)
    return sizes_of(read.session, read.turns())
