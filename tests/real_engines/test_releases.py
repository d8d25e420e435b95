"""What differs between vLLM's releases, and must not differ for a harness."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.real_engines.browse_tool import FORCED_CALL, TOOLS
from tests.real_engines.trainer import Trainer
from tests.real_engines.vllm import MODEL, is_before
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.core

HELLO = [{"role": "user", "content": "Hello"}]
ONE_LETTER = {"structured_outputs": {"regex": "A"}}
OPEN_CALL = r'<tool_call>\n\{"name": "browse", "arguments": \{"url": "[0-9]{900}'
ENDLESS_CALL = {"structured_outputs": {"regex": OPEN_CALL}, "temperature": 0}
MESSAGES_TOOL = {"name": "browse", "input_schema": TOOLS[0]["function"]["parameters"]}
# For each dialect: its route, a request with a tool, and the words by which it calls a turn complete.
DIALECTS = {
    "messages": ("messages", {"messages": HELLO, "tools": [MESSAGES_TOOL]}, '"stop_reason":"tool_use"'),
    "responses": (
        "responses",
        {"input": "Hello", "tools": [{"type": "function", **TOOLS[0]["function"]}]},
        "response.completed",
    ),
    "chat": ("chat/completions", {"messages": HELLO, "tools": TOOLS}, '"finish_reason":"tool_calls"'),
}


@pytest.fixture(scope="module")
def engine(vllm_url):
    with httpx.Client(base_url=vllm_url, timeout=120, trust_env=False) as http:
        yield Trainer(http, None)


@pytest.fixture(scope="module")
def live(tmp_path_factory, vllm_url):
    with Gateway(tmp_path_factory.mktemp("live"), [vllm_url]) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def by_tokens(tmp_path_factory, engine):
    """A gateway whose worker's chat route never sees carried ids, so that every release is like those before 0.27."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            body.pop("kv_transfer_params", None)
            reply = engine.http.request(self.command, self.path, json=body or None)
            self.send_response_only(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            with Gateway(tmp_path_factory.mktemp("by-tokens"), [url]) as gateway:
                yield gateway
        finally:
            server.shutdown()


def pin(gateway, session_id, keys):
    gateway.post("/sessions", session_id=session_id, sampling_params=keys)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_a_messages_request_may_ask_for_more_tokens_than_fit(live, session_id, stream):
    pin(live, session_id, ONE_LETTER)
    request = {"model": MODEL, "messages": HELLO, "max_tokens": 32000, "stream": stream}
    reply = live.http.post(f"/sessions/{session_id}/v1/messages", json=request)
    assert '"stop_reason":"end_turn"' in reply.text
    trace = live.traces(session_id)[-1]
    assert (trace["response_message"]["content"], trace["trainable"]) == ("A", True)


def stream_endless_call(gateway, session_id, dialect, max_tokens):
    route, request, _ = DIALECTS[dialect]
    pin(gateway, session_id, ENDLESS_CALL)
    limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": max_tokens}
    body = request | limit | {"model": MODEL, "stream": True}
    return gateway.http.stream("POST", f"/sessions/{session_id}/v1/{route}", json=body)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_streamed_call_that_hits_the_limit_is_not_complete(live, session_id, dialect):
    with stream_endless_call(live, session_id, dialect, 50) as reply:
        shown = reply.read().decode()
    assert "browse" in shown
    assert [trace["status"] for trace in live.traces(session_id)] == ["truncated"]
    if dialect != "chat":  # which passes the engine's own word on
        assert DIALECTS[dialect][2] not in shown


def test_a_streamed_call_that_the_engine_aborts_is_not_complete(tmp_path, vllm_url, engine):
    def read(dialect):
        shown = []
        with (
            stream_endless_call(gateway, dialect, dialect, 800) as reply,
            suppress(httpx.RemoteProtocolError),
        ):
            shown.extend(reply.iter_text())
        return "".join(shown)

    with Gateway(tmp_path, [vllm_url]) as gateway, ThreadPoolExecutor() as pool, engine.slowed(0.02):
        readers = {dialect: pool.submit(read, dialect) for dialect in DIALECTS}
        eventually(lambda: engine.metric("num_requests_running") >= len(DIALECTS), 60)
        in_the_arguments = engine.metric("generation_tokens_total") + 60 * len(DIALECTS)
        eventually(lambda: engine.metric("generation_tokens_total") >= in_the_arguments, 60)
        try:
            engine.post("/pause?mode=abort")
        finally:
            engine.post("/resume")
        for dialect, reader in readers.items():
            shown = reader.result()
            [trace] = gateway.traces(dialect)
            # Older releases may send the abort with a token. Then only the broken arguments show a cut.
            if not (is_before(0, 31) and trace["status"] == "truncated"):
                assert (trace["status"], trace["trainable"]) == ("aborted", False)
                assert DIALECTS[dialect][2] not in shown


def after_one_turn(gateway, session_id, text, **keys):
    first = gateway.chat(session_id, HELLO, model=MODEL, **ONE_LETTER, **keys).raise_for_status().json()
    answer = {"role": "assistant", "content": first["choices"][0]["message"]["content"]}
    return [*HELLO, answer, {"role": "user", "content": text}]


def seen_in(reply):
    """What a harness makes of a reply, apart from its random ids."""
    assert reply.status_code == 200, reply.text
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if "{" in line]
    seen = {}
    for event in map(json.loads, lines):
        if usage := event.get("usage"):
            seen["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        for part in event["choices"]:
            choice = seen.setdefault(part["index"], {"text": "", "calls": "", "logprobs": []})
            message = part.get("message") or part["delta"]
            choice["text"] += message.get("content") or ""
            for call in message.get("tool_calls") or ():
                choice["calls"] += "".join(call["function"].get(key) or "" for key in ("name", "arguments"))
            choice["logprobs"] += (part.get("logprobs") or {}).get("content") or ()
            if part.get("finish_reason"):
                choice["end"] = part["finish_reason"], part.get("stop_reason")
    return seen


SENTENCE = {"structured_outputs": {"regex": "Red, green and blue"}}
TURNS = {
    "text": SENTENCE,
    "tool call": FORCED_CALL | {"tools": TOOLS},
    "stop string": SENTENCE | {"stop": ["een"]},
    "16 tokens": {"max_tokens": 16, "ignore_eos": True},
    "logprobs": {"max_tokens": 4, "logprobs": True, "top_logprobs": 2},
    "two choices": {"n": 2, "temperature": 1} | ONE_LETTER,
}


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("turn", TURNS)
def test_the_token_route_gives_what_the_chat_route_gives(by_tokens, engine, session_id, turn, stream):
    tools = {"tools": TOOLS} if "tools" in TURNS[turn] else {}
    request = {"model": MODEL, "temperature": 0, "max_tokens": 120} | TURNS[turn]
    request["messages"] = after_one_turn(by_tokens, session_id, "Go on.", **tools)
    if stream:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    relayed = by_tokens.chat(session_id, **request, cache_salt=uuid.uuid4().hex)
    direct = engine.http.post("/v1/chat/completions", json=request | {"cache_salt": uuid.uuid4().hex})
    assert seen_in(relayed) == seen_in(direct)
    assert relayed.headers["content-type"].startswith("text/event-stream") == stream
    later = by_tokens.traces(session_id)[1:]
    assert [(trace["bridged"], trace["problems"]) for trace in later] == [(True, [])] * request.get("n", 1)


def test_an_overflow_on_the_token_route_has_the_words_that_harnesses_compact_on(by_tokens, session_id):
    messages = after_one_turn(by_tokens, session_id, "red " * 9000)
    refusal = by_tokens.chat(session_id, messages, model=MODEL)
    assert refusal.status_code == 400
    assert "maximum context length is 8192 tokens" in refusal.json()["error"]["message"]
