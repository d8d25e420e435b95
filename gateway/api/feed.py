"""The feed of finished rollouts."""

import asyncio
import time
from typing import Annotated

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api.store import store_of
from gateway.api.views import session_view
from gateway.http.bounds import Natural
from gateway.http.refusal import Refusal
from gateway.http.routes import json_reply, query_of
from storage import feed

POLL_S = 0.025


class FeedQuery(msgspec.Struct, forbid_unknown_fields=True):
    after: Natural = 0
    wait_s: Annotated[float, msgspec.Meta(ge=0, le=600)] = 0.0
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1000
    group_size: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1


async def finished(request: Request) -> Response:
    query, store = query_of(request, FeedQuery), store_of(request)
    deadline, cursor = time.monotonic() + query.wait_s, query.after
    if cursor > feed.latest_cursor(store.db):  # waiting for it would skip all before it
        raise Refusal(400, "bad_request", f"The cursor {cursor} is not from this database.")
    while True:
        if feed.latest_cursor(store.db) > cursor:
            sessions, reached = await run_in_threadpool(
                lambda after: feed.finished_after(store.db, after, query.limit, query.group_size), cursor
            )
            if sessions:
                return json_reply({"sessions": list(map(session_view, sessions)), "cursor": reached})
            if reached > cursor:
                cursor = reached
                continue
        if time.monotonic() >= deadline or await request.is_disconnected():
            return json_reply({"sessions": [], "cursor": cursor})
        await asyncio.sleep(POLL_S)


ROUTES = [Route("/finished", finished)]
