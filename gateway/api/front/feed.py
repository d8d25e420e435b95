"""The front's feed. All that it knows of a reader is in that reader's cursor."""

import asyncio
import base64
import time
import zlib

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.feed import FeedQuery
from gateway.api.front.shards import noting_missing, shards_missing, shards_of
from gateway.api.views import Session
from gateway.client.connection import AsyncConnection
from gateway.client.errors import PaneError
from gateway.client.merging import Merger
from gateway.fleet.shards.roster import Roster
from gateway.http.refusal import Refusal
from gateway.http.replies import json_reply
from gateway.http.routes import RouteTable
from storage.rows import LostRollout

POLL_S = 0.1
MAX_CURSOR_BYTES = 64 << 20

ROUTES = RouteTable("relay")  # a front's cursor is text, so these are declared anew


class FrontFeedQuery(FeedQuery, kw_only=True):
    after: str = "0"  # type: ignore[assignment]


class FrontFeedPage(msgspec.Struct):
    sessions: list[Session]
    cursor: str
    lost: list[LostRollout] = []
    more_lost: bool = False


@ROUTES.get("/finished", "Follow the finished sessions", reply=FrontFeedPage)
async def follow(request: Request, query: FrontFeedQuery) -> Response:
    roster, deadline = shards_of(request).roster, time.monotonic() + query.wait_s
    connection: AsyncConnection = request.app.state.connection
    urls = _urls_of(roster)
    try:
        merger = Merger(urls, _unpacked(query.after), query.group_size)
    except (ValueError, zlib.error) as error:
        raise Refusal(
            400, "bad_request", f"The cursor {query.after[:100]!r} is not from this front."
        ) from error
    while True:
        try:
            page = await connection.run(merger.page(query.limit))
        except PaneError as error:
            raise Refusal(error.status or 503, error.code, str(error)) from error
        if page.sessions or page.lost or page.more_lost:
            break
        # A reader takes an empty page for the feed's end, so these two cases must be errors.
        if page.outages:
            raise shards_missing(page.outages, "and the others have nothing more for now")
        if request.app.state.stopping:
            raise Refusal(503, "unavailable", "The gateway is stopping; ask again.")
        if time.monotonic() >= deadline or urls != _urls_of(roster) or await request.is_disconnected():
            break
        await asyncio.sleep(POLL_S)
    extras = {
        name: value for name, value in (("lost", page.lost), ("more_lost", bool(page.more_lost))) if value
    }
    reply = json_reply({"sessions": page.sessions, "cursor": _packed(merger.cursor), **extras})
    return noting_missing(reply, page.outages)


@ROUTES.post(
    "/finished", "Follow the finished sessions with a cursor too long for a URL", reply=FrontFeedPage
)
async def follow_by_post(request: Request, body: FrontFeedQuery) -> Response:
    """A cursor lists the groups that are not yet whole, and thousands of those do not fit into a URL."""
    return await follow(request, body)


def _urls_of(roster: Roster) -> dict[str, str]:
    return {name: shard.url for name, shard in roster.shards.items()}


def _packed(cursor: str) -> str:
    return base64.urlsafe_b64encode(zlib.compress(cursor.encode(), 1)).decode().rstrip("=")


def _unpacked(cursor: str) -> str:
    if cursor == "0":
        return cursor
    return zlib.decompressobj().decompress(base64.urlsafe_b64decode(cursor + "=="), MAX_CURSOR_BYTES).decode()
