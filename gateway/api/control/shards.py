"""Routes between a front and its shards."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.control.workers import DrainRequest, PauseRequest, drain_worker
from gateway.api.shapes import Json, Removed
from gateway.fleet.shards import messages
from gateway.fleet.shards.follower import Follower
from gateway.fleet.shards.messages import FleetView, Load, News
from gateway.fleet.shards.roster import Roster
from gateway.fleet.sync import Stopped
from gateway.http.refusal import Refusal
from gateway.http.routes import RouteTable
from gateway.relay.context import relay_of

ROUTES = RouteTable("relay")


class ListedShard(msgspec.Struct):
    shard_id: str
    url: str
    up: bool


class CatchUp(msgspec.Struct):
    finish_audits: bool = False


class DrainOrder(DrainRequest, kw_only=True):
    worker_id: str


@ROUTES.get("/admin/shards", "List a front's shards; a gateway without any lists none")
async def list_shards(request: Request) -> list[ListedShard]:
    """See [shards](shards.md)."""
    if (roster := relay_of(request).roster) is None:
        return []
    return [ListedShard(each.id, each.url, not roster.is_silent(each)) for each in roster.shards.values()]


@ROUTES.delete("/admin/shards/{shard_id}", "Give up a shard that has stopped for good")
async def remove_shard(request: Request, shard_id: str) -> Removed:
    """The front stops waiting for it."""
    await _roster_of(request).remove(shard_id)
    return Removed(shard_id)


@ROUTES.post(messages.VIEW_PATH)
async def give_view(request: Request, body: Load) -> FleetView:
    return await _roster_of(request).view_for(body, request.client.host if request.client else "")


@ROUTES.post(messages.NEWS_PATH)
async def take_news(request: Request, body: News) -> Json:
    _roster_of(request)  # refuses unless this gateway is a front
    relay = relay_of(request)
    workers, checks = relay.fleet.workers, relay.checks
    await relay.fleet.declare_policy(body.policies)
    await asyncio.gather(
        *(checks.poll(workers[name]) for name in body.to_poll if name in workers),
        *(checks.after_failure(workers[name]) for name in body.failed if name in workers),
        *(
            checks.after_outage(workers[name], cause)
            for name, cause in body.suspected.items()
            if name in workers
        ),
        *(
            checks.versions.take_finding(workers[name], cause)
            for name, cause in body.unannounced.items()
            if name in workers
        ),
    )
    return {}


@ROUTES.post(messages.CATCH_UP_PATH)
async def catch_up(request: Request, body: CatchUp) -> Json:
    await _catch_up(request)
    if body.finish_audits:
        await relay_of(request).checks.let_audits_finish()
    return {}


@ROUTES.post(messages.PAUSE_PATH)
async def pause_shard(request: Request, body: PauseRequest) -> Stopped:
    await _catch_up(request)
    return await relay_of(request).sync.pause(body.mode, body.timeout_s, body.workers, body.model)


@ROUTES.post(messages.DRAIN_PATH, reply=Stopped)
async def drain_on_shard(request: Request, body: DrainOrder) -> Response:
    await _catch_up(request)
    return await drain_worker(relay_of(request), body.worker_id, body)


def _roster_of(request: Request) -> Roster:
    if (roster := relay_of(request).roster) is None:
        raise Refusal(400, "not_a_front", "This gateway is no front, so it has no shards.")
    return roster


async def _catch_up(request: Request) -> None:
    follower = relay_of(request).checks
    if not isinstance(follower, Follower):
        raise Refusal(400, "not_a_shard", "This gateway was started without --join, so it follows no front.")
    if not await follower.catch_up():
        raise Refusal(503, "unavailable", f"The shard cannot follow its front: {follower.fault}.")
