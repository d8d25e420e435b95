"""The trainer's routes that read."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.api import bulk, feed, logprob_check, monitoring, report, sessions, snapshots
from gateway.http.routes import json_reply


def describe(request: Request) -> Response:
    from gateway.api.openapi import document  # only now, since it imports the relay's routes too

    return json_reply(document())


# `sessions` comes last: any path under /sessions/ can be taken for a session's id.
ROUTES = [
    Route("/openapi.json", describe),
    *monitoring.ROUTES,
    *feed.ROUTES,
    *bulk.ROUTES,
    *logprob_check.ROUTES,
    *snapshots.ROUTES,
    *report.ROUTES,
    *sessions.ROUTES,
]
