"""Past a limit comes a quick refusal that names it. Ordinary variations of valid input change nothing."""

import contextlib
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import Gateway
from tests.support.metrics import Scrape

CHAT = "/v1/chat/completions"
FLAGS = "--max-body-bytes=200000 --max-buffered-bytes=250000 --max-connections=8 --receive-timeout-s=0.8"


@pytest.fixture(scope="module")
def tight(sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("tight"), [sim.url], *FLAGS.split()) as started:
        yield started


def connect(gateway):
    return socket.create_connection(("127.0.0.1", gateway.port), timeout=20)


def answer_to(gateway, data):
    with connect(gateway) as connection:
        connection.sendall(data)
        head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]["message"]


def asking(text, **keys):
    return {"messages": [{"role": "user", "content": text}], **keys}


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/chat", b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"]
)
def test_a_slow_sender_is_cut_off(tight, sent):
    status, message = answer_to(tight, sent)
    assert (status, "receive_timeout_s" in message) == (408, True)


def test_endless_headers_are_refused(tight):
    assert answer_to(tight, b"GET /health HTTP/1.1\r\nx: " + b"a" * 70_000)[0] == 431


def test_endless_trailers_are_refused(tight):
    head = b"POST %s HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: " % CHAT.encode()
    assert answer_to(tight, head + b"a" * 2_000_000)[0] == 431


def test_an_upgrade_is_refused_rather_than_losing_the_body(tight):
    head = b"POST /sessions HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\n"
    assert "Upgrade" in answer_to(tight, head + b"{}")[1]


def test_idle_connections_make_way(tight):
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            connection = stack.enter_context(connect(tight))
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_bodies_are_bounded_alone_unpacked_and_together(tight, sim, session_id):
    large = json.dumps(asking("Hi", padding="x" * 200_000)).encode()
    assert tight.http.post(CHAT, content=large).status_code == 413
    assert (
        tight.http.post(CHAT, content=gzip.compress(large), headers={"content-encoding": "gzip"}).status_code
        == 413
    )
    body = asking("Hi", padding="x" * 150_000)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(
            tight.http.post, CHAT, json=body | {"sim": {"hold": session_id, "token_delay_s": 0.05}}
        )
        sim.wait(hold=session_id)
        refused = tight.http.post(CHAT, json=body)
        sim.release(session_id)
    assert (first.result().status_code, refused.status_code, refused.headers["retry-after"]) == (
        200,
        503,
        "2",
    )
    assert Scrape(tight)("pane_buffered_bytes") == 0


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b'{"messages":' + b"[" * 50_000 + b"]" * 50_000 + b"}", 400),
        ("/sessions", b'{"metadata":{"a":' + b"[" * 200 + b"]" * 200 + b"}}", 400),
        ("/sessions", json.dumps({"metadata": {"a": "x" * 300_000}}), 413),
        ("/sessions", json.dumps({"group": "x" * 513}), 400),
        ("/sessions/batch_delete", json.dumps({"session_ids": ["x"] * 10_001}), 400),
    ],
    ids=["nesting", "metadata nesting", "metadata", "group", "ids"],
)
def test_shapes_are_bounded(gateway, path, body, status):
    assert gateway.http.post(path, content=body).status_code == status
    assert isinstance(gateway.get("/sessions"), list)


@pytest.mark.slow
def test_a_million_token_prompt_with_images_fits(gateway, sim, session_id):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (2 << 20)}}
    body = asking([image] * 8 + [{"type": "text", "text": "Hi"}], padding="word " * 1_000_000)
    assert gateway.http.post(f"/sessions/{session_id}{CHAT}", json=body).status_code == 200
    assert gateway.traces(session_id)[0]["messages"] == body["messages"]


SPELLINGS = {
    "escapes": lambda body: (
        json.dumps(body)
        .replace("messages", "m\\u0065ssages")
        .replace("assistant", "\\u0061ssistant")
        .encode()
    ),
    "crlf": lambda body: ("\r\n" + json.dumps(body, indent="\t").replace("\n", "\r\n") + "\r\n").encode(),
    "bom": lambda body: json.dumps(body, ensure_ascii=False).encode("utf-8-sig"),
    "utf-16": lambda body: json.dumps(body, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_rollout_is_the_same_however_its_json_is_spelled(gateway, session_id, spell):
    def rollout(name, encode):
        gateway.http.post(
            "/sessions", content=encode({"session_id": name, "metadata": {"é": 1}})
        ).raise_for_status()
        body = asking("Héllo 👋", sim={"text": "<think>Hm</think>Yes."})
        for _ in range(2):
            reply = gateway.http.post(f"/sessions/{name}{CHAT}", content=encode(body)).json()
            body["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "More"}]
        facts = ("prompt_token_ids", "logprobs", "messages", "bridged", "problems", "metadata")
        return [[trace[fact] for fact in facts] for trace in gateway.traces(name)]

    assert rollout(session_id, spell) == rollout(
        f"{session_id}-clean", lambda body: json.dumps(body).encode()
    )
