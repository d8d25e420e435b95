"""An image is lifted out of its request and stored once. The worker and the trainer still see what was sent."""

import asyncio
import base64
import hashlib
import json
import os
import sqlite3
from contextlib import closing

import pytest
import zstandard

from gateway.relay.images import lift, with_images
from storage import integrity, media
from storage.vocabulary import IMAGE_MARK
from tests.support.cluster import cluster_on
from tests.support.gateway import Gateway, eventually

SESSION_BYTES = 6 << 20


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    flags = ("--max-session-bytes", str(SESSION_BYTES))
    with Gateway(tmp_path_factory.mktemp("images"), [], *flags) as started:
        yield started


@pytest.fixture(scope="module")
def cluster(gateway):
    with cluster_on(gateway) as cluster:
        cluster.add("a")
        yield cluster


pytestmark = pytest.mark.usefixtures("cluster")


def png(size=3000):
    return b"\x89PNG\r\n\x1a\n" + os.urandom(size)


def name_of(image):
    return hashlib.sha256(image).hexdigest()


def url_of(image):
    return "data:image/png;base64," + (image if isinstance(image, str) else base64.b64encode(image).decode())


def showing(*images, text="Look"):
    parts = [{"type": "image_url", "image_url": {"url": url_of(image)}} for image in images]
    return [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]


def go_on(gateway, session_id, messages):
    reply = gateway.chat(session_id, messages).raise_for_status().json()["choices"][0]["message"]
    return [*messages, reply]


def stored(gateway, image):
    reply = gateway.http.get(f"/media/{name_of(image)}")
    return reply.content if reply.status_code == 200 else reply.json()["error"]["code"]


def lifted(body):
    light, images = asyncio.run(lift(body, None))
    assert b"".join(with_images(images, [light])) == body
    return list(images)


@pytest.mark.parametrize("size", [1, 2, 3, 196_599, 196_600, 196_601, 700_000])
def test_lifting_can_be_undone(size):
    image = png(size)
    body = json.dumps(showing(image, image)).encode()
    assert lifted(body) == lifted(body.replace(b"/", b"\\/")) == [name_of(image)]


@pytest.mark.parametrize("text", ["", "QUJD\nQUJD", "QUI", "QUJ=", "QQ==QUJD", "QUJD====", 'QUJD"', "é"])
def test_unusual_base64_stays_in_the_body(text):
    image = png()
    assert lifted(json.dumps(showing(text, image)).encode()) == [name_of(image)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
def test_the_worker_and_the_trace_have_the_image(gateway, cluster, session_id, route, packed):
    image = png()
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    body = {
        "chat/completions": {"messages": showing(image)},
        "messages": {
            "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}],
            "max_tokens": 200,
        },
        "responses": {
            "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url_of(image)}]}]
        },
    }[route]
    content, headers = json.dumps(body).encode(), {"x-request-id": session_id}
    if route == "messages" and not packed:
        count = gateway.http.post("/v1/messages/count_tokens", content=content).raise_for_status()
        assert count.json()["input_tokens"] and stored(gateway, image) == "media_not_found"
    if packed:
        content, headers["content-encoding"] = zstandard.compress(content), "zstd"
    gateway.http.post(
        f"/sessions/{session_id}/v1/{route}", content=content, headers=headers
    ).raise_for_status()

    [trace] = gateway.traces(session_id)
    assert trace["messages"][0]["content"][-1]["image_url"]["url"] == url_of(image)
    [call] = cluster.calls(session_id)
    assert url_of(image) in str(call)
    reply = gateway.http.get(f"/media/{name_of(image)}")
    assert (reply.content, reply.headers["content-type"]) == (image, "image/png")
    [turn] = gateway.get("/ui/api/conversation", session=session_id, trace=trace["trace_id"])["turns"]
    part = turn["messages"][0]["parts"][-1]
    assert (part["kind"], part["name"]) == ("image", name_of(image))


def test_other_bytes_are_never_served_as_a_page(gateway, session_id):
    script = b"<svg><script>alert(1)</script></svg>"
    gateway.chat(session_id, showing(script))
    headers = gateway.http.get(f"/media/{name_of(script)}").headers
    assert (headers["content-type"], headers["x-content-type-options"]) == (
        "application/octet-stream",
        "nosniff",
    )


def test_an_image_goes_with_its_last_session_and_comes_back_with_the_next(gateway, session_id):
    image, other = png(), f"{session_id}-other"
    for each in (session_id, other):
        go_on(gateway, each, showing(image))
    gateway.post("/sessions/batch_delete", session_ids=[other])
    assert stored(gateway, image) == image
    gateway.post("/sessions/batch_delete", session_ids=[session_id])
    assert stored(gateway, image) == "media_not_found"
    go_on(gateway, session_id, showing(image))
    assert stored(gateway, image) == image


def test_a_request_that_names_no_session_finds_it_by_its_images(gateway):
    messages, sessions = [], set()
    for image in (png(), png()):
        messages += showing(image)
        reply = gateway.http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
        messages.append(reply.json()["choices"][0]["message"])
        sessions.add(reply.headers["x-pane-session-id"])
        assert stored(gateway, image) == image
    assert len(sessions) == 1


def test_images_count_once_towards_the_sessions_bytes(gateway, session_id):
    messages = go_on(gateway, session_id, showing(png(SESSION_BYTES * 2 // 3)))
    messages = go_on(gateway, session_id, messages + showing())
    assert [trace["parent_id"] is None for trace in gateway.traces(session_id)] == [True, False]
    go_on(gateway, session_id, showing(png(SESSION_BYTES // 2)))
    eventually(lambda: "session_full" in gateway.chat(session_id, showing()).text)


@pytest.mark.parametrize("mark", [IMAGE_MARK, IMAGE_MARK.replace("-", "\\u002d")])
def test_a_forged_name_stands_for_nothing(gateway, cluster, session_id, mark):
    secret = png()
    go_on(gateway, f"{session_id}-owner", showing(secret))
    messages = showing(png(), IMAGE_MARK + name_of(secret))
    content = json.dumps({"messages": messages}).replace(IMAGE_MARK, mark)
    gateway.http.post(
        f"/sessions/{session_id}/v1/chat/completions", content=content, headers={"x-request-id": session_id}
    )
    [trace] = gateway.traces(session_id)
    assert trace["messages"] == messages
    assert any(note.startswith("media_not_stored") for note in trace["notes"])
    assert url_of(secret) not in str(cluster.calls(session_id))


def test_a_session_goes_on_from_a_turn_that_was_stored_with_its_image_inline(gateway, session_id):
    image = png()
    messages = showing(image)
    reply = gateway.chat(session_id, messages, user=IMAGE_MARK + "0" * 64)  # so nothing is lifted
    assert stored(gateway, image) == "media_not_found"
    go_on(gateway, session_id, [*messages, reply.json()["choices"][0]["message"], *showing()])
    first, second = gateway.traces(session_id)
    assert second["parent_id"] == first["trace_id"]
    assert first["messages"] == second["messages"][:1] == messages


def test_images_outlast_a_recorder_and_a_check_misses_a_lost_one(gateway, session_id):
    first, second = png(), png()
    messages = go_on(gateway, session_id, showing(first))
    gateway.child("recorder").kill()
    go_on(gateway, session_id, messages + showing(second))
    assert [stored(gateway, first), stored(gateway, second)] == [first, second]

    with closing(sqlite3.connect(gateway.db)) as live, closing(sqlite3.connect(":memory:")) as db:
        live.backup(db)
        assert list(integrity.problems(db)) == []
        media.share(db, session_id, "fork")
        media.let_go(db, [session_id])
        db.commit()
        assert media.find(db, name_of(first)) == first
        assert [problem.split()[-1] for problem in integrity.problems(db)] == [
            name_of(first),
            name_of(second),
        ]
