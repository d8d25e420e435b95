"""Keys, and browsers without them."""

import subprocess
import sys

import httpx
import pytest

from gateway.api import control, routes
from gateway.simulator import Options, running
from tests.support.gateway import Gateway, eventually

KEYS = {"PANE_ADMIN_KEY": "admin-SECRET", "PANE_API_KEY": "shared-SECRET", "PANE_WORKER_KEY": "worker-SECRET"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def worker():
    with running(Options(api_key=KEYS["PANE_WORKER_KEY"])) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def locked(worker, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("locked"), [worker.url], "--log-level=debug", env=KEYS) as started:
        yield started


def key_of(locked, session_id):
    return locked.post("/sessions", session_id=session_id)["api_key"]


def chat(locked, prefix, headers, body=HELLO):
    return httpx.post(f"{locked.url}{prefix}/v1/chat/completions", json=body, headers=headers, verify=False)


def test_no_trainer_route_opens_without_the_admin_key(locked, session_id):
    keys = ("wrong", key_of(locked, session_id), KEYS["PANE_API_KEY"], KEYS["PANE_WORKER_KEY"])
    with httpx.Client(base_url=locked.url, verify=False) as http:
        for route in (*control.ROUTES, *routes.ROUTES):
            if route.path in ("/ui", "/ui/", "/ui/{name}"):  # the page's own files
                continue
            path = route.path_format.format_map(dict.fromkeys(route.param_convertors, session_id))
            for method in route.methods:
                statuses = {
                    http.request(method, path, headers=each).status_code for each in ({}, *map(bearer, keys))
                }
                assert statuses == {200 if path == "/health" else 401}, (method, path)


def test_a_session_key_opens_its_own_model_routes_alone(locked, session_id):
    session_id += "/ü:1.x"
    key, other = key_of(locked, session_id), key_of(locked, "other")
    assert chat(locked, f"/sessions/{session_id}", bearer(key)).status_code == 200
    assert chat(locked, "", {"x-api-key": key}).status_code == 200
    assert chat(locked, "/sessions/other", bearer(key)).status_code == 403
    assert chat(locked, "", bearer(key) | {"x-session-id": "other"}).status_code == 200
    forged = other.rpartition(".")[0] + "." + key.rpartition(".")[2]
    for headers in ({}, bearer(forged), bearer("pane-..."), bearer(KEYS["PANE_ADMIN_KEY"])):
        assert chat(locked, "/sessions/other", headers).status_code == 401
    assert httpx.get(f"{locked.url}/v1/models", verify=False).status_code == 401
    assert (len(locked.traces(session_id)), locked.traces("other")) == (3, [])


def test_a_key_does_not_follow_a_quoted_turn_into_another_session(locked, session_id):
    ask = [{"role": "user", "content": session_id}]
    reply = chat(locked, f"/sessions/{session_id}", bearer(KEYS["PANE_API_KEY"]), {"messages": ask})
    body = {"messages": [*ask, reply.json()["choices"][0]["message"], *ask]}
    chat(locked, "", bearer(key_of(locked, "intruder")), body).raise_for_status()
    assert len(locked.traces(session_id)) == len(locked.traces("intruder")) == 1


def test_a_key_outlives_an_update_and_a_restart_but_not_its_session(locked, session_id):
    key = key_of(locked, session_id)
    locked.restart()
    assert key_of(locked, session_id) == key
    assert chat(locked, "", bearer(key)).status_code == 200
    locked.http.delete(f"/sessions/{session_id}").raise_for_status()
    assert chat(locked, "", bearer(key)).status_code == 401
    assert key_of(locked, session_id) != key
    assert chat(locked, "", bearer(key)).status_code == 401


def test_workers_get_their_own_key_and_no_key_is_kept(locked, worker, session_id):
    key = key_of(locked, session_id)
    chat(locked, "", bearer(key) | {"x-api-key": key, "x-request-id": session_id}).raise_for_status()
    [call] = [call for call in worker.requests() if call["headers"].get("x-request-id") == session_id]
    assert call["headers"]["authorization"] == "Bearer worker-SECRET"
    assert key not in str(call["headers"])
    eventually(lambda: locked.get("/admin/workers")[0]["exact_tokens"])
    shown = str(
        [locked.traces(session_id), locked.get(f"/sessions/{session_id}"), locked.get("/admin/workers")]
    )
    for text in (shown.encode(), *(path.read_bytes() for path in locked.db.parent.iterdir())):
        assert b"SECRET" not in text
        assert key.rpartition(".")[2].encode() not in text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"host": "rebound.example:80", "user-agent": "Mozilla/5.0"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:1", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "behind-a-proxy", "sec-fetch-mode": "cors"}, 200),
    ],
    ids=str,
)
def test_without_a_key_other_sites_are_refused(gateway, headers, status):
    assert gateway.http.post("/sessions", headers=headers).status_code == status
    assert gateway.http.post("/v1/chat/completions", json=HELLO, headers=headers).status_code == status


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--host", "0.0.0.0"], {}, "--insecure"),
        ([], {"PANE_API_KEY": "SECRET"}, "needs a PANE_ADMIN_KEY"),
        ([], {"PANE_API_KEY": "SECRET", "PANE_ADMIN_KEY": "SECRET"}, "differs"),
        ([], {"PANE_ADMIN_KEY": "SECRET with spaces"}, "PANE_ADMIN_KEY"),
    ],
)
def test_an_unsafe_start_is_refused(tmp_path, flags, env, cause):
    command = [sys.executable, "-m", "gateway", "serve", "--port=0", *flags]
    ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=30)
    assert ended.returncode == 2
    assert cause in ended.stderr
    assert "SECRET" not in ended.stderr
