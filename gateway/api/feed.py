"""The feed of finished rollouts."""

import asyncio
import time
from typing import Annotated

import msgspec
from starlette.requests import Request

from gateway.api.views import Session, session_view
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.ipc.calls import MarkHandedOut
from storage.feed import DeletedMember, Feed
from storage.rows import LostRollout

POLL_S = 0.025

ROUTES = RouteTable("api")


class FeedQuery(msgspec.Struct, forbid_unknown_fields=True):
    after: Natural = 0
    wait_s: Annotated[float, msgspec.Meta(ge=0, le=600)] = 0.0
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000
    group_size: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1
    deleted: bool = False  # for a reader that puts groups together over shards, and so must count these too


class FeedPage(msgspec.Struct, omit_defaults=True):
    sessions: list[Session]
    cursor: int
    lost: list[LostRollout] = []  # those that this page would hold, had retention not removed them
    more_lost: bool = False  # retention removed others too, whose names it has forgotten
    deleted: list[DeletedMember] = []


# A finish is committed before it is answered, so nothing needs flushing.
@ROUTES.get("/finished", "Follow the finished sessions", flush="nothing", long_poll=True)
async def finished(request: Request, query: FeedQuery) -> FeedPage:
    """See [the feed](training.md#rewards-and-the-feed).

    `lost` and `more_lost` come only if [rollouts were lost](training.md#lost-rollouts). `deleted` is for a reader
    that puts groups together over shards, and so must also count their deleted members.
    """
    feed: Feed = request.app.state.feed
    deadline, cursor = time.monotonic() + query.wait_s, query.after
    latest = await feed.latest_cursor()
    if cursor > latest:  # waiting until the feed gets there would skip every session before it
        raise Refusal(400, "bad_request", f"The cursor {cursor} is not from this database.")
    lost: list[LostRollout] = []
    sessions: list[Session] = []
    deleted: list[DeletedMember] = []
    while True:
        # Scan on past a page that has only losses: a reader takes an answer without sessions for the feed's end.
        page = None
        if latest > cursor:
            page = await feed.finished_after(cursor, query.limit, query.group_size, query.deleted)
        if page and page.cursor > cursor:
            cursor = page.cursor
            lost += page.lost
            deleted = page.deleted
            if not (page.sessions or deleted):
                continue
            sessions = list(map(session_view, page.sessions.values()))
            request.app.state.recorder.tell(MarkHandedOut(list(page.sessions)))
        if sessions or lost or deleted or time.monotonic() >= deadline or await request.is_disconnected():
            return FeedPage(sessions, cursor, lost, await feed.forgot_losses_after(query.after), deleted)
        await asyncio.sleep(POLL_S)
        latest = await feed.latest_cursor()
