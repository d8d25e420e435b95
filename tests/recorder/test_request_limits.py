"""A request that would cause too much work is refused, in every dialect, and what users bring is not."""

import gzip
import json
import random

import pytest

from gateway.engines.limits import MAX_KEYS, MAX_PARTS, Heavy, Limits, check_values
from gateway.engines.skimming import skim_chat
from gateway.http.refusal import Refusal
from gateway.ipc.bodies import read_body
from gateway.ipc.calls import ReadBody
from tests.support.gateway import eventually
from tests.support.memory import peak_mib
from tests.support.metrics import Scrape

pytestmark = pytest.mark.timeout(90)

HI = {"role": "user", "content": "Hi"}
LIMITS = Limits(max_body_bytes=128 << 20, max_messages=50_000, max_tools=5_000, max_choices=1024)
ROUTES = {"chat/completions": "messages", "messages": "messages", "responses": "input"}


def read(body, route="chat/completions", limits=LIMITS):
    return read_body(ReadBody(route, "", json.dumps(body).encode()), limits)


def tools(count, route="chat/completions"):
    named = [{"name": f"tool_{n}", "parameters": {}, "input_schema": {}} for n in range(count)]
    if route == "chat/completions":
        return [{"type": "function", "function": tool} for tool in named]
    return [tool | {"type": "function"} for tool in named] if route == "responses" else named


@pytest.mark.parametrize("encoding", ["", "gzip"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_a_million_empty_messages_are_refused(own_gateway, session_id, route, encoding):
    body = b'{"max_tokens":5,"%s":[%s{}]}' % (ROUTES[route].encode(), b"{}," * 999_999)
    reply = own_gateway.http.post(
        f"/sessions/{session_id}/v1/{route}",
        content=gzip.compress(body) if encoding else body,
        headers={"content-encoding": encoding},
    )
    assert (reply.status_code, "(max_messages)" in reply.json()["error"]["message"]) == (400, True)
    assert own_gateway.chat(session_id, [HI]).status_code == 200
    assert len(own_gateway.traces(session_id)) == 1
    assert peak_mib(own_gateway) < 400


@pytest.mark.slow
def test_a_request_with_a_30_mb_stop_stores_little(own_gateway, session_id):
    stop = random.Random(0).randbytes(15_000_000).hex()
    reply = own_gateway.chat(session_id, [HI], stop=stop, temperature=-1)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "request_too_complex")
    assert "`stop`" in reply.text
    own_gateway.post("/admin/flush")
    assert sum(path.stat().st_size for path in own_gateway.db.parent.glob("pane.db*")) < 5_000_000
    assert peak_mib(own_gateway) < 400


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (lambda: {"n": 1025}, "max_choices"),
        (lambda: {"tools": [0] * 5001}, "max_tools"),
        (lambda: {"messages": [0] * 50_001}, "max_messages"),
        (
            lambda: {"messages": [{"role": "user", "content": ["a"] * (MAX_PARTS + 1)}]},
            "parts in one message",
        ),
        (lambda: {"messages": [HI | {"extra": [0] * 300_000}]}, "values in one message"),
        (lambda: dict.fromkeys(map(str, range(MAX_KEYS)), 0), "top-level keys"),
        (lambda: {"extra": [0] * 4_000_000}, "JSON values"),
        (lambda: {"tool_choice": "x" * 300_000}, "`tool_choice`"),
        (lambda: {"n": 1000, "stop": "x" * 100_000}, "sampling parameters"),
    ],
)
def test_each_limit_is_named(own_gateway, session_id, keys, words):
    reply = own_gateway.chat(session_id, **{"messages": [HI]} | keys())
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)
    assert peak_mib(own_gateway) < 400


def test_prompts_count_as_choices():
    assert read({"prompt": ["a"] * 512, "n": 2}, "completions").head.prompts == 512
    with pytest.raises(Refusal, match="max_choices"):
        read({"prompt": ["a"] * 513, "n": 2}, "completions")


@pytest.mark.parametrize("route", ROUTES)
def test_5000_turns_and_500_tools_are_ordinary(route):
    body = {ROUTES[route]: [HI, {"role": "assistant", "content": "Yes"}] * 5000 + [HI], "max_tokens": 5}
    assert read(body | {"tools": tools(500, route)}, route).head.has_replies
    with pytest.raises(Refusal, match="max_tools"):
        read(body | {"tools": tools(5001, route)}, route)


def test_messages_that_are_stepped_over_still_count():
    limits, seen, long = LIMITS._replace(max_messages=6), None, {"role": "user", "content": "x" * 20_000}
    for count in range(1, 7):
        _, seen = skim_chat(json.dumps({"messages": [long] * count}).encode(), seen, limits)
        assert seen.messages == count
    with pytest.raises(Refusal, match="max_messages"):
        skim_chat(json.dumps({"messages": [long] * 7}).encode(), seen, limits)


def test_the_relay_leaves_a_dense_body_to_a_helper():
    with pytest.raises(Heavy):
        skim_chat(json.dumps({"messages": [HI], "stream": [[[]]] * 30_000}).encode(), None, LIMITS)


def test_values_are_counted_outside_strings_only():
    text = json.dumps(['\\",[{' * 400_000, "\\", {"a": [], "b": {}}, 1]).encode()
    check_values(text, 6)
    with pytest.raises(Refusal):
        check_values(text, 5)


def test_a_heavy_conversation_is_recorded_and_continued(own_gateway, session_id):
    messages = [{"role": "user", "content": str(number)} for number in range(1100)]
    for _ in range(2):
        reply = own_gateway.chat(session_id, messages, padding="," * 70_000).raise_for_status().json()
        messages += [reply["choices"][0]["message"], HI]
    first, second = own_gateway.traces(session_id)
    assert (second["messages"], second["parent_id"]) == (messages[:-2], first["trace_id"])
    assert (second["trainable"], Scrape(own_gateway)("pane_set_aside_total")) == (True, 0)


def test_a_helper_is_replaced_and_ends_with_its_parent(own_gateway, session_id):
    def heavy_turn():
        return own_gateway.chat(session_id, [HI], padding="," * 70_000).status_code

    assert heavy_turn() == 200
    for helper in own_gateway.child("relay").children():
        helper.kill()
    assert heavy_turn() == 200
    helpers = own_gateway.child("relay").children()
    own_gateway.child("relay").kill()
    assert helpers
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in helpers))
