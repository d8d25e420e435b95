"""Faults below the level of a well-behaved server, from a scripted socket."""

import asyncio
import gc
import gzip
import json
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import uvloop
import zstandard

from gateway.http.pool import IDLE_S, Pool, UpstreamError
from gateway.http.server import KEEP_ALIVE_S
from gateway.simulator import Options
from tests.support.calls import CHAT, CHAT_STREAM, COMPLETIONS_STREAM, each_form
from tests.support.gateway import Gateway
from tests.support.upstream import CLOSE, LAST_CHUNK, RESET, STREAM_HEAD, Upstream, chunk, whole

FIXTURES = Path(__file__).parents[1] / "fixtures" / "vllm"
LIMIT = 100_000
ATTEMPTS = 2
STREAMS = [CHAT_STREAM, COMPLETIONS_STREAM]
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":3}}\n\n'
DONE = b"data: [DONE]\n\n"


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(upstream, tmp_path_factory):
    flags = f"--max-body-bytes={LIMIT}", f"--max-attempts={ATTEMPTS}"
    with Gateway(tmp_path_factory.mktemp("gateway"), [upstream.url], *flags) as started:
        yield started


def recorded(form):
    reply = json.loads((FIXTURES / f"{form}.json").read_text())["reply"].encode()
    return reply.replace(DONE, USAGE + DONE) if form is COMPLETIONS_STREAM else reply


def events_of(form):
    """They end with the finish reason, the usage and [DONE]."""
    return [chunk(event + b"\n\n") for event in recorded(form).split(b"\n\n")[:-1]]


def good(form):
    return [STREAM_HEAD, *events_of(form), LAST_CHUNK] if form.stream else [whole(recorded(form))]


def outcomes(gateway, session_id):
    return [(trace["status"], trace["trainable"]) for trace in gateway.traces(session_id)]


@each_form()
@pytest.mark.parametrize(
    ("status", "body"),
    [(400, b'{"error": {"message": "too long", "token_ids":[1]}}'), (502, b"<h1>\xff"), (429, b"")],
)
def test_an_error_keeps_its_status_body_and_headers(gateway, upstream, form, session_id, status, body):
    marker = upstream.script(
        whole(body, status, b"content-type: a/b\r\nretry-after: 7\r\nx-a: 1\r\nx-a: 2\r\n")
    )
    answer = form.send(gateway, session_id, form.body(), marker)
    assert (answer.status, answer.content) == (status, body)
    assert [answer.headers[name] for name in ("content-type", "retry-after", "x-a")] == ["a/b", "7", "1, 2"]
    assert outcomes(gateway, session_id) == [("failed", False)]


def test_request_headers_and_query_are_kept_but_not_the_harnesss_key(gateway, upstream, session_id):
    marker = upstream.script(*good(CHAT))
    headers = marker | {"x-vllm-priority": "3", "authorization": "Bearer mine", "accept-encoding": "gzip"}
    gateway.http.post(
        CHAT.path(session_id) + "?a=b%20c", json=CHAT.body(), headers=headers
    ).raise_for_status()
    (seen,) = upstream.seen(marker)
    assert (seen.target, seen.headers["x-vllm-priority"]) == ("/v1/chat/completions?a=b%20c", "3")
    assert not seen.headers.keys() & {"authorization", "accept-encoding"}


@pytest.mark.parametrize("prefix", ["", "/v1", "/sessions/s", "/sessions/s/v1", "/v1/models/%2e%2e/%2e%2e"])
def test_an_engines_controls_are_not_relayed(gateway, upstream, prefix):
    marker = upstream.script(whole(b"{}"))
    for control in ("pause", "reset_prefix_cache", "collective_rpc", "load_lora_adapter", "is_paused"):
        for method in ("GET", "POST"):
            assert gateway.http.request(method, f"{prefix}/{control}", headers=marker).status_code in (
                404,
                405,
            )
    assert upstream.seen(marker) == []


@pytest.mark.parametrize(
    ("encoding", "encode", "status"),
    [
        ("", bytes, 413),
        ("", lambda body: iter([body]), 413),
        ("gzip", gzip.compress, 413),
        ("zstd", zstandard.compress, 413),
        ("br", gzip.compress, 415),
    ],
)
def test_a_body_over_the_limit_is_refused(gateway, upstream, session_id, encoding, encode, status):
    marker = upstream.script(*good(CHAT))
    body = encode(json.dumps(CHAT.body("a" * LIMIT)).encode())
    answer = CHAT.send(gateway, session_id, body, marker | {"content-encoding": encoding})
    assert answer.status == status
    assert (str(LIMIT) if status == 413 else "'br'") in answer.error["message"]
    assert upstream.seen(marker) == []


@pytest.mark.parametrize("key", [b'"n":1e30', b'"n":%d' % 10**30])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_an_absurd_number_of_choices_is_over_the_limit(gateway, session_id, start, key):
    answer = CHAT.send(gateway, session_id, start + b'{"messages":[],"stream":true,%s}' % key)
    assert (answer.status, answer.error["code"]) == (400, "request_too_complex")


@pytest.mark.parametrize("key", [b'"stream_options":{"x":%d}' % 10**30, b'"model":"\\ud83d"'])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_absurd_values_are_the_workers_to_refuse(gateway, upstream, session_id, start, key):
    body = start + b'{"messages":[],"stream":true,%s}' % key
    answer = CHAT.send(gateway, session_id, body, upstream.script(whole(b"no", 400)))
    assert (answer.status, answer.content) == (400, b"no")
    assert outcomes(gateway, session_id) == [("failed", False)]


@each_form()
@pytest.mark.parametrize("ending", [RESET, CLOSE])
def test_a_reused_connection_that_closes_is_retried_unseen(gateway, upstream, form, session_id, ending):
    form.send(gateway, f"{session_id}-warm", form.body(), upstream.script(*good(form)))
    marker = upstream.script(*good(form), first=[ending])
    answer = form.send(gateway, session_id, form.body(), marker)
    assert (answer.status, answer.broken) == (200, False)
    assert [seen.reused for seen in upstream.seen(marker)] == [True, False]
    assert outcomes(gateway, session_id) == [("truncated", True)]


def test_on_both_hops_the_sender_drops_an_idle_connection_first():
    assert Options().keep_alive_s > IDLE_S
    assert openai.DEFAULT_CONNECTION_LIMITS.keepalive_expiry < KEEP_ALIVE_S


def test_an_abandoned_reply_is_freed_without_the_garbage_collector(upstream):
    async def abandon():
        [marker] = upstream.script(STREAM_HEAD, chunk(b"x" * 3_000_000)).values()
        response = await Pool(upstream.url).request(b"GET", b"/", [(b"x-request-id", marker.encode())])
        response.close()
        return weakref.ref(response)

    gc.disable()
    try:
        assert uvloop.run(abandon())() is None
    finally:
        gc.enable()


def test_a_connection_lost_before_its_first_request_is_an_upstream_error():
    async def call(listener):
        connection = await Pool(f"http://127.0.0.1:{listener.getsockname()[1]}")._connect()
        listener.accept()[0].close()
        while connection.usable:
            await asyncio.sleep(0)
        await asyncio.wait_for(connection.start([b"GET / HTTP/1.1\r\n\r\n"]), 5)

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UpstreamError):
        uvloop.run(call(listener))


@each_form([CHAT, CHAT_STREAM])
@pytest.mark.parametrize(
    "steps",
    [
        [b"SSH-2.0-OpenSSH\r\n"],
        [whole(b"")],
        [whole(b"<html>Sign in</html>")],
        [whole(b'{"choices":[{"message":{"content":"cut"}')],
        [STREAM_HEAD, LAST_CHUNK],
        [STREAM_HEAD, chunk(DONE), LAST_CHUNK],
        [STREAM_HEAD, chunk(b'data: {"cho'), CLOSE],
    ],
    ids=["not-http", "empty", "html", "cut-json", "no-events", "only-done", "half-an-event"],
)
def test_a_reply_that_holds_no_turn_is_retried_then_refused(gateway, upstream, form, session_id, steps):
    marker = upstream.script(*steps)
    answer = form.send(gateway, session_id, form.body(), marker)
    assert (answer.status, answer.error["code"]) == (503, "turn_lost")
    assert "retry-after" in answer.headers
    assert len(upstream.seen(marker)) == ATTEMPTS
    assert outcomes(gateway, session_id) == [("failed", False)]


@each_form(STREAMS)
@pytest.mark.parametrize(
    "ending", [[CLOSE], [LAST_CHUNK], [chunk(DONE), LAST_CHUNK], [chunk(b'data: {"cho'), CLOSE]], ids=repr
)
def test_a_stream_that_breaks_in_view_ends_in_an_error(gateway, upstream, form, session_id, ending):
    marker = upstream.script(STREAM_HEAD, *events_of(form)[:2], *ending)
    answer = form.send(gateway, session_id, form.body(), marker)
    assert (answer.status, answer.broken, answer.error["code"]) == (200, True, "turn_lost")
    assert "[DONE]" not in answer.documents
    assert len(upstream.seen(marker)) == 1
    assert outcomes(gateway, session_id) == [("failed", False)]


@each_form(STREAMS)
def test_the_workers_own_error_event_is_passed_on(gateway, upstream, form, session_id):
    error = b'data: {"error": {"message": "engine died"}}\n\n' + DONE
    marker = upstream.script(STREAM_HEAD, *events_of(form)[:2], chunk(error), LAST_CHUNK)
    assert form.send(gateway, session_id, form.body(), marker).content.endswith(error)
    (trace,) = gateway.traces(session_id)
    assert trace["status"] == "failed"
    assert "engine died" in trace["problems"][0]


@pytest.mark.parametrize("padding", [0, 40_000, 3_000_000, 17_000_000])
def test_a_reply_of_any_length_is_whole_or_redone(gateway, upstream, session_id, padding):
    reply = whole(recorded(CHAT).replace(b'"choices"', b'"padding":"%s","choices"' % (b"x" * padding)))
    marker = upstream.script(reply[:100], reply[100:], first=[reply[:-1], CLOSE])
    for _ in range(2):
        answer = CHAT.send(gateway, session_id, CHAT.body(), marker)
        assert json.loads(answer.content)["padding"] == "x" * padding
    assert [seen.reused for seen in upstream.seen(marker)][2:] == [True]
    assert outcomes(gateway, session_id) == [("truncated", True)] * 2


def test_interim_replies_and_a_body_ended_by_closing(gateway, upstream, session_id):
    marker = upstream.script(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n", recorded(CHAT), CLOSE)
    assert CHAT.send(gateway, session_id, CHAT.body(), marker).status == 200
    assert outcomes(gateway, session_id) == [("truncated", True)]


@each_form(STREAMS)
def test_a_client_that_leaves_on_the_finish_reason_has_a_whole_turn(gateway, upstream, form, session_id):
    *turn, usage, done = events_of(form)
    tail = threading.Event()
    marker = upstream.script(STREAM_HEAD, *turn, tail, usage, done, LAST_CHUNK)
    with gateway.http.stream("POST", form.path(session_id), json=form.body(), headers=marker) as response:
        assert any('"finish_reason":"length"' in line for line in response.iter_lines())
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(outcomes, gateway, session_id)
        with pytest.raises(TimeoutError):
            read.result(0.1)
        tail.set()
        assert read.result() == [("truncated", True)]
