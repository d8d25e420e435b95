"""deploy/nginx.conf in real nginx, in front of three shards. Only its addresses are changed."""

import contextlib
import grp
import os
import pwd
import signal
import socket
import subprocess
import uuid
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest

from gateway.client import Client, PaneError
from tests.support.gateway import Gateway, eventually

ROOT = Path(__file__).parents[2]
NGINX = ROOT / ".cache/deploy/bin/nginx"
KEY, HARNESS_KEY = "an-admin-key", "a-harness-key"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    env = {"PANE_ADMIN_KEY": KEY, "PANE_API_KEY": HARNESS_KEY}
    with Gateway(tmp_path_factory.mktemp("shards"), [sim.url], "--shards=3", env=env) as started:
        yield started
    assert started.process.returncode == 0


@pytest.fixture(scope="module")
def front(gateway, tmp_path_factory):
    assert NGINX.exists(), "run scripts/install-deploy-tools.sh"
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in {8080: port, **{8090 + n: gateway.port + n for n in range(3)}}.items():
        assert text.count(f"127.0.0.1:{old} ") == 1
        text = text.replace(f"127.0.0.1:{old} ", f"127.0.0.1:{new} ")
    (folder / "nginx.conf").write_text(text)
    # Started by root, nginx wants a group called nobody, which Debian lacks.
    user = f"user nobody {grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name};" if os.geteuid() == 0 else ""
    command = [NGINX, "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf", "-g", f"daemon off;{user}"]
    headers = {"authorization": f"Bearer {KEY}", "x-api-key": HARNESS_KEY}
    with (
        subprocess.Popen(command) as nginx,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False
        ) as http,
    ):

        def answers():
            assert nginx.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            eventually(answers)
            yield http
        finally:
            nginx.terminate()


@pytest.fixture
def client(gateway, front):
    with Client(gateway.shard_urls, KEY, front_url=str(front.base_url)) as client:
        yield client


def holders(gateway, session_id):
    path = f"/sessions/{quote(session_id, safe='')}"
    return [url for url in gateway.shard_urls if gateway.http.get(url + path).is_success]


def one_on_each_shard(gateway, front):
    found = {}
    while len(found) < 3:
        session_id = uuid.uuid4().hex
        front.post(f"/sessions/{session_id}/v1/chat/completions", json=CHAT).raise_for_status()
        [url] = holders(gateway, session_id)
        found[url] = session_id
    return [found[url] for url in gateway.shard_urls]


@pytest.mark.parametrize("tail", ["", "/7:a b", "?x=1#y", "100%", "%2F+é", "//b/finish", "/v1/x", "/v1", "/"])
def test_every_route_and_spelling_of_a_session_reaches_one_shard(gateway, front, client, tail):
    for _ in range(3):  # a wrong key still hits the right shard one time in three
        with client.session(uuid.uuid4().hex + tail) as session:
            own_key = {"authorization": f"Bearer {session.api_key}", "x-api-key": ""}
            assert session.base_url.startswith(str(front.base_url))
            front.post(f"{session.base_url}/chat/completions", json=CHAT, headers=own_key).raise_for_status()
            front.get(f"{session.base_url}/models", headers=own_key).raise_for_status()
        name, path = session.id.encode(), f"/sessions/{quote(session.id, safe='')}"
        for route, body in [
            ("messages", CHAT | {"model": "any"}),
            ("messages/count_tokens", CHAT | {"model": "any"}),
            ("responses", {"input": "Hi"}),
            ("completions", {"prompt": "Hi"}),
        ]:
            model = {"model": front.get("/v1/models").json()["data"][0]["id"]}
            front.post(f"{path}/v1/{route}", json=body | model, headers=own_key).raise_for_status()
        for headers in [
            {"x-session-id": name, "x-claude-code-session-id": "other"},
            {"x-claude-code-session-id": name},
            {"session-id": name, "thread-id": "thread"},
            {"x-session-id": uuid.uuid4().hex, "x-parent-session-id": name},
        ]:
            front.post("/v1/chat/completions", json=CHAT, headers=headers).raise_for_status()

        assert len(holders(gateway, session.id)) == 1
        assert len(front.get(f"{path}/traces").json()) == 8
        for route in ("", "/tree"):
            assert front.get(path + route).json()["session_id"] == session.id
        sample = front.get(f"{path}/samples").json()[0]
        checked = {"samples": [{key: sample[key] for key in ("sample_id", "logprobs")}]}
        assert front.post(f"{path}/logprob_check", json=checked).json()["ok"]
        front.post(f"{path}/finish", json={"reward": 1}).raise_for_status()
        assert front.delete(path).json() == {"deleted": 8}


def test_a_request_of_no_one_session_is_refused(front):
    for path, headers in [
        ("/v1/chat/completions", {}),
        ("/sessions", {}),
        ("/sessions/batch_delete", {"x-session-id": "a"}),
        ("/admin/pause", {"x-session-id": "a"}),
    ]:
        reply = front.post(path, json=CHAT, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "session_id_needed")


def test_a_large_request_passes_and_its_stream_is_not_held_back(front, sim, session_id):
    body = CHAT | {"stream": True, "user": "x" * (3 << 20), "sim": {"hold": session_id, "hold_at": 2}}
    with front.stream("POST", f"/sessions/{session_id}/v1/chat/completions", json=body, timeout=15) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith("data: {")
        sim.wait(hold=session_id)
        sim.release(session_id)
        assert "data: [DONE]" in list(lines)


@pytest.mark.parametrize("known", [1, 2])
def test_a_client_that_lacks_a_shard_is_told(gateway, front, known):
    session_id = one_on_each_shard(gateway, front)[2]
    front.delete(f"/sessions/{session_id}").raise_for_status()
    client = Client(gateway.shard_urls[:known], KEY, front_url=str(front.base_url))
    with client, pytest.raises(PaneError, match="was not given"), client.session(session_id):
        pass


def test_a_dead_shards_sessions_get_503_until_it_returns(gateway, front, client):
    ids = one_on_each_shard(gateway, front)

    def chat(session_id):
        return front.post(f"/sessions/{session_id}/v1/chat/completions", json=CHAT)

    parent = psutil.Process(gateway.process.pid)
    [victim] = [shard for shard in parent.children() if shard.cmdline()[-1] == "shard 1"]
    parent.suspend()  # so that the shard stays dead for as long as the test needs
    try:
        os.killpg(victim.pid, signal.SIGKILL)
        for _ in range(5):
            reply = chat(ids[1])
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "shard_down")
            assert reply.headers["retry-after"] and reply.headers["content-type"] == "application/json"
        assert chat(ids[0]).is_success and chat(ids[2]).is_success
        with pytest.raises(PaneError) as raised:
            client.samples(ids)
        assert (raised.value.code, raised.value.shards) == ("unreachable", [gateway.shard_urls[1]])
        with pytest.raises(PaneError, match="must not change"), client.weight_sync(1):
            pytest.fail("the weights were changed")
    finally:
        parent.resume()

    eventually(lambda: front.get(f"/sessions/{ids[1]}").is_success, 60)
    with client.weight_sync(1):
        pass
    chat(ids[1]).raise_for_status()
    assert holders(gateway, ids[1]) == [gateway.shard_urls[1]]
    assert [trace["weight_version"] for trace in front.get(f"/sessions/{ids[1]}/traces").json()] == [0, 1]
