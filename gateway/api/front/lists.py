"""The front's answers that are put together from all shards."""

from collections import Counter
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.front.shards import PACKING_TIMEOUT_S, shards_missing, shards_of, target_of
from gateway.api.queries import NEXT_HEADER, SessionsQuery, cursor_after
from gateway.api.report import ReportPart, ReportQuery, report_of
from gateway.api.stats import StatsQuery
from gateway.http.refusal import Refusal
from gateway.queries.figures import Totals, rows_of
from gateway.queries.ordering import sort_key


async def sessions(request: Request, query: SessionsQuery) -> Response:
    """A cursor names a place in the order, so every shard takes the same one."""
    answers = await shards_of(request).repeat_to_all(request)
    found = sorted(
        (each for part in answers.documents() for each in part), key=lambda each: sort_key(each, query.sort)
    )
    page = found[: query.limit]
    reply = answers.reply(page)
    some_shard_has_more = any(NEXT_HEADER in each.headers for each in answers.by_shard.values())
    if page and (len(found) > len(page) or some_shard_has_more):
        reply.headers[NEXT_HEADER] = cursor_after(page[-1], query.sort)
    return reply


async def stats(request: Request, query: StatsQuery) -> Response:
    answers = await shards_of(request).ask_all("GET", target_of(request, b"/stats/parts"))
    parts = msgspec.convert(answers.documents(), list[list[Totals]])
    return answers.reply(rows_of(parts, query.by, query.limit))


async def report(request: Request, query: ReportQuery) -> Response:
    answers = await shards_of(request).ask_all(
        "GET", target_of(request, b"/report/parts"), b"", PACKING_TIMEOUT_S
    )
    return answers.reply(report_of(msgspec.convert(answers.documents(), list[ReportPart]), query))


async def stats_parts(request: Request) -> Response:
    answers = await shards_of(request).repeat_to_all(request)
    return answers.reply([totals for part in answers.documents() for totals in part])


async def refuse_parts(request: Request) -> Response:
    """The front's own store is empty, and its parts would pass for a run without rollouts."""
    raise Refusal(400, "not_a_shard", "Only a shard gives parts. Leave /parts out to get the whole answer.")


async def snapshots(request: Request) -> Response:
    answers = await shards_of(request).repeat_to_all(request)
    found = [each for part in answers.documents() for each in part]
    return answers.reply(sorted(found, key=lambda each: -each["created_at"]))


async def flush(request: Request) -> dict[str, str]:
    answers = await shards_of(request).repeat_to_all(request)
    if answers.missing:
        raise shards_missing(answers.missing, "so its turns may not be committed")
    answers.documents()  # raises if a shard refused
    return {"status": "flushed"}


async def reclaim(request: Request) -> Response:
    answers = await shards_of(request).repeat_to_all(request, PACKING_TIMEOUT_S)
    parts = answers.documents()
    sums: dict[str, Any] = {"before": Counter(), "after": Counter()}
    for part in parts:
        for moment, sizes in sums.items():
            sizes.update(part[moment])
    sums = {moment: dict(sizes) for moment, sizes in sums.items()}
    return answers.reply(sums | {"wal_truncated": all(part["wal_truncated"] for part in parts)})
