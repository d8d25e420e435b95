"""Callers that hold connections or memory keep neither other rollouts nor the trainer out."""

import contextlib
import functools
import json
import resource
import socket
import subprocess

import httpx
import pytest

from gateway.http.connections import SPARE_CONNECTIONS
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

pytestmark = [pytest.mark.slow, pytest.mark.timeout(90)]

CHAT = "/v1/chat/completions"
MAX_CONNECTIONS, MAX_BUFFERED_BYTES = 8, 1_000_000
FLAGS = (
    f"--max-connections={MAX_CONNECTIONS} --max-buffered-bytes={MAX_BUFFERED_BYTES} --max-session-requests=4"
).split()
KEYS = {"PANE_ADMIN_KEY": "admin", "PANE_API_KEY": "shared"}
HARNESS_KEY = {"authorization": "Bearer shared"}


@pytest.fixture(scope="module", params=[{}, KEYS], ids=["no keys", "keys"])
def small(request, sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("small"), [sim.url], *FLAGS, env=request.param) as started:
        yield started


@pytest.fixture
def send(small):
    """Opens a connection, sends the bytes, and keeps it open until the test ends."""
    with contextlib.ExitStack() as stack:

        def send(data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", small.port), timeout=30))
            with contextlib.suppress(ConnectionError):  # it was refused while it sent
                connection.sendall(data)
            return connection

        yield send
    eventually(lambda: Scrape(small)("pane_buffered_bytes") == 0)
    eventually(lambda: Scrape(small)("pane_requests_open") == 1)  # the scrape itself


def head(path, length, key=""):
    return f"POST {path} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: {length}\r\n\r\n".encode()


def asking(size=0):
    return {"messages": [{"role": "user", "content": "Hi"}], "padding": "x" * size}


def model_call(session_id, size=0):
    body = json.dumps(asking(size)).encode()
    return head(f"/sessions/{session_id}{CHAT}", len(body), "shared") + body


def chat(small, session_id, size=0):
    """On a new connection, as are the trainer's calls below."""
    url = f"{small.url}/sessions/{session_id}{CHAT}"
    return httpx.post(url, json=asking(size), headers=HARNESS_KEY, verify=False, timeout=30)


def trainer(small, path, **body):
    headers = {"authorization": "Bearer admin"}
    return httpx.post(small.url + path, json=body, headers=headers, verify=False, timeout=30).status_code


@contextlib.contextmanager
def paused(small):
    assert trainer(small, "/admin/pause") == 200
    try:
        yield
    finally:
        assert trainer(small, "/admin/resume", weight_version=0) == 200


def wait_until_held(small, count):
    eventually(lambda: small.get("/health")["held_requests"] == count)


def status_of(connection):
    return int(connection.recv(1 << 16).split()[1])


FLOODS = {
    "silent": b"",
    "unfinished head": b"POST /v1/chat",
    "unfinished model call": head(CHAT, 100_000) + b"x" * 20_000,
    "unfinished model call with a key": head(CHAT, 100_000, "shared") + b"x" * 20_000,
    "unfinished pause": head("/admin/pause", 100_000) + b"x" * 20_000,
    "unfinished unknown route": head("/nowhere", 100_000) + b"x" * 20_000,
    "unread replies": b"GET /health HTTP/1.1\r\n\r\n" * 2,
}


@pytest.mark.parametrize("sent", FLOODS.values(), ids=FLOODS)
def test_a_flood_keeps_nobody_out(small, send, session_id, sent):
    for _ in range(MAX_CONNECTIONS + SPARE_CONNECTIONS + 20):
        send(sent)
    with paused(small):
        scrape = Scrape(small)
    assert chat(small, session_id, 100_000).status_code == 200
    for state in ("unproven", "arriving"):
        assert scrape("pane_connections", state=state) < SPARE_CONNECTIONS / 2
    assert scrape("pane_connections_shed_total") > 0


def test_a_flood_does_not_cut_a_call_that_waits(small, send, session_id):
    with paused(small):
        waiting = send(model_call(session_id))
        wait_until_held(small, 1)
        silent = [send(b"") for _ in range(SPARE_CONNECTIONS)]
        assert status_of(silent[0]) == 503
    assert status_of(waiting) == 200


def test_the_oldest_unfinished_body_gives_up_its_memory(small, send, session_id):
    stalled = send(head(CHAT, 2 * MAX_BUFFERED_BYTES, "shared") + b"x" * MAX_BUFFERED_BYTES)
    eventually(lambda: Scrape(small)("pane_buffered_bytes") == MAX_BUFFERED_BYTES)
    assert chat(small, session_id).status_code == 200
    assert status_of(stalled) == 503


def test_the_trainer_gets_through_when_model_calls_fill_every_connection(small, send, session_id):
    with paused(small):
        calls = [send(model_call(f"{session_id}-{number}")) for number in range(MAX_CONNECTIONS)]
        wait_until_held(small, MAX_CONNECTIONS)
        refused = chat(small, session_id)
        assert (refused.status_code, "max_connections" in refused.text) == (503, True)
    assert [status_of(call) for call in calls] == [200] * MAX_CONNECTIONS
    assert chat(small, session_id).status_code == 200


def test_the_trainer_gets_through_when_model_calls_fill_the_memory(small, send, session_id):
    size = MAX_BUFFERED_BYTES - len(json.dumps(asking()))
    with paused(small):
        call = send(model_call(session_id, size))
        wait_until_held(small, 1)
        assert chat(small, f"{session_id}-other").status_code == 503
        assert trainer(small, "/sessions", session_id=f"{session_id}-next") == 200
    assert status_of(call) == 200


@pytest.mark.parametrize(
    ("count", "size", "limit"), [(4, 0, "max_session_requests"), (2, 200_000, "max_buffered_bytes")]
)
def test_a_session_has_only_its_share(small, send, session_id, count, size, limit):
    with paused(small):
        calls = [send(model_call(session_id, size)) for _ in range(count)]
        wait_until_held(small, count)
        refused = chat(small, session_id, size)
        calls.append(send(model_call(f"{session_id}-other", size)))
        wait_until_held(small, count + 1)
    error = refused.json()["error"]
    assert (refused.status_code, error["code"], limit in error["message"]) == (429, "session_busy", True)
    assert (refused.headers["retry-after"], refused.headers["x-pane-session-id"]) == ("2", session_id)
    assert [status_of(call) for call in calls] == [200] * (count + 1)
    assert chat(small, session_id, size).status_code == 200


@pytest.mark.parametrize("end", [b"", b"\r\n"], ids=["unfinished", "answered"])
def test_few_long_heads_are_kept(gateway, end):
    with contextlib.ExitStack() as stack:
        before = Scrape(gateway)("pane_connections_shed_total")
        for _ in range(100):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
            connection.sendall(b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 100 + end)
        eventually(lambda: Scrape(gateway)("pane_connections_shed_total") - before == 100 - 64)
    eventually(lambda: Scrape(gateway)("pane_connections") < 10)


def test_a_flood_does_not_use_up_the_file_descriptors(sim, tmp_path, monkeypatch):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))

    monkeypatch.setattr(subprocess, "Popen", functools.partial(subprocess.Popen, preexec_fn=lower_limit))
    with Gateway(tmp_path, [sim.url]) as limited, contextlib.ExitStack() as stack:
        for _ in range(450):
            stack.enter_context(socket.create_connection(("127.0.0.1", limited.port)))
        assert (chat(limited, "rollout").status_code, trainer(limited, "/admin/pause")) == (200, 200)
