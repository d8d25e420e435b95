"""The second listener, which has only the model routes."""

import httpx
import pytest

from gateway.api import control, routes
from gateway.runtime.errors import UsageError
from tests.support.gateway import Gateway

pytestmark = pytest.mark.slow  # they start gateways with a second port

ADMIN = {"PANE_ADMIN_KEY": "admin"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def two_ports(sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("two"), [sim.url], "--harness-port=0", env=ADMIN) as started:
        yield started


def call(method, url, key, body=None):
    return httpx.request(method, url, json=body, headers={"x-api-key": key}, verify=False, timeout=60)


def chat(url, key):
    return call("POST", f"{url}/v1/chat/completions", key, HELLO)


def test_it_serves_model_calls_to_holders_of_a_key(two_ports, session_id):
    (url,) = two_ports.harness_urls
    key = two_ports.post("/sessions", session_id=session_id)["api_key"]
    assert [chat(url, each).status_code for each in ("", "admin", key)] == [401, 401, 200]
    assert [call("GET", f"{url}/v1/models", each).status_code for each in ("", key)] == [401, 200]
    assert [trace["trainable"] for trace in two_ports.traces(session_id)] == [True]


def test_it_has_no_other_route_even_for_the_trainer(two_ports):
    for route in (*control.ROUTES, *routes.ROUTES):
        reply = call(route.method, two_ports.harness_urls[0] + route.path_format, "admin")
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "unknown_route"), route.path


def test_it_outlives_the_relay(two_ports, session_id):
    key = two_ports.post("/sessions", session_id=session_id)["api_key"]
    relay = two_ports.child("relay")
    relay.kill()
    relay.wait(30)
    assert chat(two_ports.harness_urls[0], key).status_code == 200


def test_each_shard_has_one(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--shards=2", "--harness-port=0", env=ADMIN) as sharded:
        assert len({*sharded.shard_urls, *sharded.harness_urls}) == 4
        for number, (url, harness_url) in enumerate(
            zip(sharded.shard_urls, sharded.harness_urls, strict=True)
        ):
            key = call("POST", f"{url}/sessions", "admin", {"session_id": f"s{number}"}).json()["api_key"]
            assert chat(harness_url, key).headers["x-pane-session-id"] == f"s{number}"


@pytest.mark.parametrize(
    ("flag", "needed"),
    [("--harness-port=0", "PANE_ADMIN_KEY"), ("--harness-host=127.0.0.1", "--harness-port")],
)
def test_the_start_says_what_is_missing(tmp_path, flag, needed):
    with pytest.raises(UsageError, match=f"needs {needed}"):
        Gateway(tmp_path, [], flag).start()
