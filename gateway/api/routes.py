"""The routes that the api process serves. Those of the relay are in `control`."""

from starlette.requests import Request

from gateway.api import (
    bulk,
    feed,
    logprob_check,
    media,
    monitoring,
    openapi,
    page,
    queries,
    report,
    sessions,
    snapshots,
    stats,
)
from gateway.api.shapes import Json
from gateway.http.routes import RULES_PATH, RouteRule, RouteTable

ROUTES = RouteTable("api")
for module in (
    page,
    monitoring,
    feed,
    bulk,
    logprob_check,
    snapshots,
    media,
    report,
    stats,
    queries,
    sessions,
):
    ROUTES.extend(module.ROUTES)

FOR_THE_RELAY = RouteTable("api")  # the relay learns no rule for these, so no outside request reaches them


@ROUTES.get("/openapi.json", "Describe the trainer's routes in OpenAPI 3.1", flush="nothing")
def describe(request: Request) -> Json:
    from gateway.api import control  # it loads the relay's code, which this process has no other use for

    return openapi.document([*control.ROUTES, *ROUTES])


@FOR_THE_RELAY.get(RULES_PATH)
async def route_rules(request: Request) -> list[RouteRule]:
    return [route.rule for route in ROUTES]
