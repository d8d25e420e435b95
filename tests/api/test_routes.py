"""What follows from the routes' declarations."""

import pytest

from gateway.api import routes
from gateway.http.routes import RULES_PATH


@pytest.mark.parametrize(
    ("method", "path", "flush", "session_id"),
    [
        ("GET", "/sessions/a/b/traces", "session", "a/b"),
        ("HEAD", "/sessions/a/samples", "session", "a"),
        ("GET", "/sessions/a/tree", "session", "a"),
        ("POST", "/sessions/a/logprob_check", "session", "a"),
        ("GET", "/sessions/a/b", "all", "a/b"),
        ("POST", "/samples", "listed", None),
        ("GET", "/finished", "nothing", None),
        ("GET", "/admin/stalls", "nothing", None),
        ("GET", "/admin/processes", "nothing", None),
        ("GET", "/ui/main.js", "nothing", None),
    ],
)
def test_a_read_waits_only_for_the_turns_that_it_can_show(method, path, flush, session_id):
    rule = next(route.rule for route in routes.ROUTES if route.rule.match(method, path))
    assert (rule.flush, rule.match(method, path).groupdict().get("session_id")) == (flush, session_id)


def test_the_rules_are_served_to_the_relay_alone(gateway):
    reply = gateway.http.get(RULES_PATH)
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "unknown_route")
