"""Sessions, traces and weight versions over HTTP, and what bad input is told."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import Gateway

HELLO = [{"role": "user", "content": "Hello"}]


def sent_to(sim, marker):
    [call] = [call for call in sim.requests() if call["headers"].get("x-request-id") == marker]
    return json.loads(base64.b64decode(call["body_base64"]))


@pytest.mark.parametrize("name", ["task/3:rollout/1", "a/v1/b", "é ?#%20", "trailing/"])
def test_an_id_may_hold_any_printable_character(gateway, name):
    created = gateway.post("/sessions", session_id=name, group=4)
    gateway.post(created["url"] + "/chat/completions", messages=HELLO)
    path = created["url"].removesuffix("/v1")
    session = gateway.get(path)
    assert (session["session_id"], session["group"], session["trace_count"]) == (name, "4", 1)
    assert [trace["session_id"] for trace in gateway.get(f"{path}/traces")] == [name]
    assert [sample["session_id"] for sample in gateway.get(f"{path}/samples")] == [name]
    assert gateway.http.delete(path).json() == {"deleted": 1}


def test_a_header_names_the_session_unless_the_path_does(gateway, session_id):
    headers = {"X-Session-ID": f"{session_id}/a:b"}
    gateway.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)
    gateway.chat(session_id, HELLO, headers=headers)
    assert len(gateway.traces(f"{session_id}/a:b")) == len(gateway.traces(session_id)) == 1


def test_a_call_with_no_id_is_recorded_in_a_session_of_its_own(gateway):
    messages = [{"role": "user", "content": "Nobody named me"}]
    gateway.post("/v1/chat/completions", messages=messages)
    [newest] = gateway.get("/sessions", limit=1)
    assert [trace["messages"] for trace in gateway.traces(newest["session_id"])] == [messages]


def test_creating_a_session_again_keeps_its_turns_and_merges_metadata(gateway, session_id):
    gateway.post("/sessions", session_id=session_id, metadata={"a": 1}, sampling_params={"top_p": 0.5})
    gateway.chat(session_id, HELLO)
    gateway.post("/sessions", session_id=session_id, metadata={"b": 2})
    session = gateway.get(f"/sessions/{session_id}")
    assert (session["metadata"], session["sampling_params"]) == ({"a": 1, "b": 2}, {"top_p": 0.5})
    assert session["trace_count"] == 1
    assert not {"live", "key_nonce"} & session.keys()


def test_query_and_batch_delete_touch_only_the_named_sessions(gateway, session_id):
    first, second, kept = (f"{session_id}-{n}" for n in range(3))
    for name in (first, first, second, kept):
        gateway.chat(name, HELLO)
    found = gateway.post("/traces/query", session_ids=[second, "unknown", first])
    assert found == gateway.traces(second) + gateway.traces(first)
    assert len(gateway.post("/traces/query", session_ids=[first, second], limit=1)) == 2
    assert gateway.post("/sessions/batch_delete", session_ids=[first, second, "unknown"]) == {"deleted": 3}
    assert gateway.post("/traces/query", session_ids=[first, second, kept]) == gateway.traces(kept) != []


def test_a_deleted_id_starts_afresh(gateway, session_id):
    gateway.post("/sessions", session_id=session_id, sampling_params={"temperature": 0.25})
    reply = gateway.chat(session_id, HELLO).json()["choices"][0]["message"]
    gateway.http.delete(f"/sessions/{session_id}")
    messages = [*HELLO, reply, *HELLO]
    gateway.chat(session_id, messages)
    [trace] = gateway.traces(session_id)
    assert (trace["messages"], trace["parent_id"], trace["sampling"]["temperature"]) == (messages, None, None)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_pinned_sampling_overrides_the_harness(gateway, sim, session_id, limit):
    gateway.post("/sessions", session_id=session_id, sampling_params={"temperature": 0.25, "max_tokens": 3})
    gateway.chat(session_id, HELLO, {"X-Request-Id": session_id}, temperature=1.5, top_p=0.5, **{limit: 50})
    sent = sent_to(sim, session_id)
    assert (sent["temperature"], sent["top_p"]) == (0.25, 0.5)
    [trace] = gateway.traces(session_id)
    assert [trace["sampling"][name] for name in ("temperature", "top_p", "max_tokens")] == [0.25, 0.5, 3]
    assert (len(trace["completion_token_ids"]), trace["status"], trace["trainable"]) == (3, "truncated", True)


def test_pinned_sampling_cannot_switch_the_capture_off(gateway, session_id):
    pinned = {"logprobs": False, "return_token_ids": False}
    gateway.post("/sessions", session_id=session_id, sampling_params=pinned)
    gateway.chat(session_id, HELLO)
    assert gateway.traces(session_id)[0]["problems"] == []


def test_sampling_that_nobody_sent_is_unknown(gateway, session_id):
    gateway.chat(session_id, HELLO, top_p=0.5)
    sampling = gateway.traces(session_id)[0]["sampling"]
    assert sampling.pop("top_p") == 0.5
    assert {"temperature", "top_k", "logprobs_mode"} <= sampling.keys()
    assert set(sampling.values()) == {None}


def test_the_model_flag_and_the_declared_logprobs_mode(sim, tmp_path, session_id):
    with Gateway(tmp_path, [sim.url], "--model=sim", "--logprobs-mode=processed_logprobs") as gateway:
        gateway.chat(session_id, HELLO, {"X-Request-Id": session_id}, model="gpt-4o").raise_for_status()
        [trace] = gateway.traces(session_id)
    assert sent_to(sim, session_id)["model"] == trace["model"] == "sim"
    assert trace["sampling"]["logprobs_mode"] == "processed_logprobs"
    assert trace["sampling"]["temperature"] is None


def test_a_turn_carries_the_weight_version_of_its_dispatch(gateway, sim, session_id):
    assert gateway.post("/admin/weight_version", weight_version=7) == {"weight_version": 7}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(gateway.chat, session_id, HELLO, sim={"hold": session_id})
        sim.wait(hold=session_id)
        gateway.post("/admin/weight_version", weight_version=8)
        sim.release(session_id)
        reply.result().raise_for_status()
    gateway.chat(session_id, HELLO)
    assert gateway.get("/admin/weight_version") == {"weight_version": 8}
    straddling, later = gateway.traces(session_id)
    assert (straddling["weight_version"], later["weight_version"]) == (7, 8)
    assert (straddling["trainable"], later["trainable"]) == (False, True)


@pytest.mark.parametrize("stream", [False, True])
def test_every_read_sees_the_turn_before_it_without_a_flush(gateway, session_id, stream):
    counts = [
        lambda name: len(gateway.traces(name)),
        lambda name: len(gateway.samples(name)),
        lambda name: gateway.get(f"/sessions/{name}")["trace_count"],
        lambda name: len(gateway.post("/traces/query", session_ids=[name])),
        lambda name: sum(s["trace_count"] for s in gateway.get("/sessions") if s["session_id"] == name),
        lambda name: gateway.http.delete(f"/sessions/{name}").json()["deleted"],
    ]

    def turn_then_read(number):
        gateway.chat(f"{session_id}-{number}", HELLO, stream=stream)
        return counts[number % len(counts)](f"{session_id}-{number}")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(turn_then_read, range(24))) == [1] * 24


def test_a_listed_worker_can_be_posted_back_and_only_its_spec_counts(gateway):
    [listed] = gateway.get("/admin/workers")
    posted = gateway.post("/admin/workers", **listed | {"paused": True, "pause_mode": "turn"})
    assert (posted["worker_id"], posted["paused"], posted["pause_mode"]) == (listed["worker_id"], False, None)


BAD_INPUT = [
    ("POST /sessions", b'{"session_id": ', 400, "truncated"),
    ("POST /sessions", b"[]", 400, "Expected `object`"),
    ("POST /sessions", b'{"session_id": "\xff"}', 400, "UTF-8"),
    ("POST /sessions", b'{"session_id": 5}', 400, "session_id"),
    ("POST /sessions", b'{"session_id": "a\\nb"}', 400, "printable"),
    ("POST /sessions", b'{"session_id": "a/traces"}', 400, "/traces"),
    ("POST /sessions", b'{"session_id": "a/../b"}', 400, ".."),
    ("POST /sessions", b'{"metadata": []}', 400, "metadata"),
    ("POST /sessions", b'{"sampling_params": {"stream": true}}', 400, "stream"),
    ("POST /sessions", b'{"metadata": {"a": "%s"}}' % (b"x" * (1 << 20)), 413, "limit"),
    ("POST /sessions/batch_delete", b"{}", 400, "session_ids"),
    ("POST /sessions/batch_delete", b'{"session_ids": "kept"}', 400, "session_ids"),
    ("POST /traces/query", b'{"session_ids": [1]}', 400, "session_ids"),
    ("POST /admin/weight_version", b'{"weight_version": -1}', 400, "weight_version"),
    ("POST /admin/weight_version", b'{"weight_version": "new"}', 400, "weight_version"),
    ("POST /admin/workers", b"{}", 400, "url"),
    ("POST /admin/workers", b'{"url": "no scheme"}', 400, "http://host:port"),
    ("POST /admin/workers", b'{"url": "no scheme", "version": 1}', 400, "unknown field `version`"),
    ("POST /admin/weight_version", b'{"weight_version": 1, "workers": []}', 400, "workers"),
    ("POST /sessions/batch_delete", b'{"session_ids": ["kept"], "dry_run": true}', 400, "dry_run"),
    ("POST /traces/query", b'{"sessions": ["kept"]}', 400, "sessions"),
    ("POST /sessions/kept/finish?reward=1", b"", 400, "query string (reward)"),
    ("POST /samples?layout=tree", b'{"session_ids": ["kept"]}', 400, "query string (layout)"),
    ("GET /sessions?colour=x", b"", 400, "colour"),
    ("DELETE /admin/workers/nobody", b"", 404, "nobody"),
    ("GET /sessions?limit=-1", b"", 400, "limit"),
    ("GET /sessions?since=yesterday", b"", 400, "since"),
    ("GET /sessions?since=nan", b"", 400, "since"),
    ("GET /sessions/nobody", b"", 404, "nobody"),
    ("GET /sessions/nobody/samples", b"", 404, "nobody"),
    ("GET /sessions/kept/samples?colour=red", b"", 400, "colour"),
    ("GET /traces/nothing", b"", 404, "nothing"),
    ("GET /nowhere", b"", 404, "GET /nowhere"),
    ("PUT /admin/workers", b"{}", 404, "PUT /admin/workers"),
    ("POST /sessions/kept/v1/embeddings", b"{}", 404, "/v1/embeddings"),
    ("POST /sessions/kept/v1/chat/completions", b'{"messages": [', 400, "JSON"),
    ("POST /sessions/kept/v1/chat/completions", b"[1]", 400, "object"),
]


@pytest.fixture(scope="module")
def kept(gateway):
    gateway.chat("kept", HELLO).raise_for_status()
    return gateway.traces("kept")


@pytest.mark.parametrize(("route", "body", "status", "cause"), BAD_INPUT, ids=lambda value: str(value)[:40])
def test_bad_input_is_told_the_cause_and_harms_nothing(gateway, kept, route, body, status, cause):
    reply = gateway.http.request(*route.split(), content=body)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
    assert gateway.traces("kept") == kept


def test_a_session_is_created_before_its_first_turn_ends(gateway, session_id):
    gateway.chat(session_id, [{"role": "user", "content": "Hello"}]).raise_for_status()
    session = gateway.get(f"/sessions/{session_id}")
    assert session["created_at"] <= session["last_turn_at"]
