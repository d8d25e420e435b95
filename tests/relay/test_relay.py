"""A harness cannot tell Pane from the worker, and the record holds what the worker sampled."""

import gzip
import itertools
import json
import zlib

import pytest
import zstandard

from tests.support.calls import (
    CHAT,
    CHAT_STREAM,
    COMPLETIONS,
    COMPLETIONS_STREAM,
    assert_recorded_exactly,
    each_form,
    tapped,
)

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALLS = "".join(
    f'<tool_call>\n{{"name": "look", "arguments": {{"at": "{at}"}}}}\n</tool_call>' for at in "ab"
)
THOUGHT = "<think>Let me see 👋</think>Looking."
# Text that looks like the keys which Pane searches a reply for.
DECOY = 'a "token_ids":[1], "logprobs":{ "finish_reason":"abort" "delta":{} \\" 👋\n\ndata: [DONE]'
# The first stream from a worker may lack system_fingerprint, which Pane learns from a reply.
_VARYING = {"id", "created", "prompt_tokens_details", "system_fingerprint"}


def comparable(value):
    """Without what differs between two calls. An absent key and a null one read the same."""
    if isinstance(value, dict):
        return {k: comparable(v) for k, v in value.items() if v is not None and k not in _VARYING}
    return [comparable(item) for item in value] if isinstance(value, list) else value


def assert_transparent(gateway, sim, form, session_id, body):
    direct = form.send_directly(gateway, sim, body)
    relayed = form.send(gateway, session_id, body)
    assert (relayed.status, relayed.broken) == (direct.status, False)
    assert relayed.headers["content-type"] == direct.headers["content-type"]
    assert comparable(relayed.documents) == comparable(direct.documents)
    return relayed


def askings(form):
    logprobs = [{"logprobs": None}, {"logprobs": 0}, {"logprobs": 2}]
    if form.chat:
        off = {"logprobs": False, "top_logprobs": None}
        logprobs = [off, {"logprobs": True}, {"logprobs": True, "top_logprobs": 2}]
    options = [logprobs, [{"return_token_ids": False}, {"return_token_ids": True}]]
    if form.stream:
        options.append([{"stream_options": {"include_usage": asked}} for asked in (False, True)])
    if form.chat:
        options.append([{}, {"include_reasoning": False}])
    combined = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*options)]
    return [{}, *combined]


@each_form()
def test_the_client_gets_what_it_asked_for_and_the_record_is_full(gateway, sim, form, session_id):
    for number, keys in enumerate(askings(form)):
        body = form.body(sim={"text": THOUGHT + CALLS}, **keys) | ({"tools": TOOLS} if form.chat else {})
        assert assert_transparent(gateway, sim, form, f"{session_id}-{number}", body).status == 200
        assert_recorded_exactly(gateway, sim, f"{session_id}-{number}")


@each_form([CHAT, CHAT_STREAM])
def test_null_top_logprobs_leaves_the_client_its_logprobs(gateway, sim, form, session_id):
    answer = form.send(gateway, session_id, form.body(logprobs=True, top_logprobs=None))
    assert b'"logprob"' in answer.content
    assert_recorded_exactly(gateway, sim, session_id)


@each_form()
@pytest.mark.parametrize("n", [1, 4])
def test_text_that_looks_like_the_protocol_is_left_alone(gateway, sim, form, session_id, n):
    assert_transparent(gateway, sim, form, session_id, form.body(DECOY, n=n, sim={"text": DECOY}))
    traces = assert_recorded_exactly(gateway, sim, session_id)
    assert [trace["response_message"]["content"] for trace in traces] == [DECOY] * n


@each_form([COMPLETIONS, COMPLETIONS_STREAM])
@pytest.mark.parametrize("prompt", [[5, 6, 7], ["One", "Two more"], [[5, 6], [7]]], ids=str)
def test_every_shape_of_prompt_gives_a_trace_per_choice(gateway, sim, form, session_id, prompt):
    assert_transparent(gateway, sim, form, session_id, form.body(prompt, n=2))
    assert_recorded_exactly(gateway, sim, session_id)


@each_form([CHAT, CHAT_STREAM])
@pytest.mark.parametrize("shown", [True, False])
def test_reasoning_and_tool_calls_are_merged(gateway, form, session_id, shown):
    body = form.body(tools=TOOLS, include_reasoning=shown, sim={"text": THOUGHT + CALLS})
    assert (b'"reasoning":"' in form.send(gateway, session_id, body).content) == shown
    (trace,) = gateway.traces(session_id)
    message = trace["response_message"]
    assert (message["reasoning"], message["content"]) == ("Let me see 👋", "Looking.")
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message["tool_calls"]]
    assert calls == [("look", {"at": "a"}), ("look", {"at": "b"})]
    assert len({call["id"] for call in message["tool_calls"]}) == 2
    assert (trace["status"], trace["finish_reason"]) == ("complete", "tool_calls")


def with_key(body, raw):
    return json.dumps(body).encode()[:-1] + b"," + raw + b"}"


SPELLINGS = {
    "unknown-key": lambda body: with_key(body, b'"x":1.10,"y":{"stream":"\\u0041"}'),
    "duplicate-key": lambda body: with_key(body, b'"logprobs":null,"logprobs":null'),
    "bom": lambda body: json.dumps(body).encode("utf-8-sig"),
    "nan": lambda body: with_key(body, b'"x":NaN'),
    "pretty": lambda body: b"\r\n" * 40 + json.dumps(body, indent=2).encode() + b" \n",
    "huge": lambda body: with_key(body, b'"x":"%s"' % (b"a" * 3_000_000)),
}


@each_form()
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_body_reaches_the_worker_byte_for_byte(gateway, sim, form, session_id, spelling):
    body = SPELLINGS[spelling](form.body())
    assert assert_transparent(gateway, sim, form, session_id, body).status == 200
    assert_recorded_exactly(gateway, sim, session_id)
    assert tapped(sim, session_id)[0]["body"].startswith(body.rstrip()[:-1])
    sim.reset()  # a huge body would slow every later look at the tap


@each_form()
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_wide_encodings(gateway, sim, form, session_id, encoding):
    body = json.dumps(form.body("こんにちは 👋"), ensure_ascii=False).encode(encoding)
    assert form.send(gateway, session_id, body).status == 200
    (trace,) = assert_recorded_exactly(gateway, sim, session_id)
    assert "こんにちは 👋" in sim.tokenizer.decode(trace["prompt_token_ids"])


@each_form()
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("zstd", zstandard.compress), ("deflate", zlib.compress)],
)
def test_a_compressed_request(gateway, sim, form, session_id, encoding, compress):
    body = compress(json.dumps(form.body()).encode())
    headers = {"content-encoding": encoding}
    for damaged in (body[:20], b"not compressed"):
        assert form.send(gateway, session_id, damaged, headers).status == 400
    assert form.send(gateway, session_id, body, headers).status == 200
    assert_recorded_exactly(gateway, sim, session_id)
    assert "content-encoding" not in tapped(sim, session_id)[0]["headers"]


@each_form()
def test_half_an_emoji_gets_the_workers_own_answer(gateway, sim, form, session_id):
    answer = assert_transparent(gateway, sim, form, session_id, form.body("cut \ud83d"))
    (trace,) = gateway.traces(session_id)
    assert trace["status"] == ("complete" if answer.status == 200 else "failed")


@each_form()
@pytest.mark.parametrize(
    "keys",
    [
        {"max_tokens": 10**7},
        {"model": "other"},
        {"model": 7},
        {"n": "many"},
        {"n": -(10**30)},
        {"messages": 5, "prompt": {"a": 1}},
        {"messages": [5, None], "prompt": [["a"], 5]},
        {"stream_options": "yes"},
        {"sim": {"fault": "error", "status": 429}},
        {"sim": {"fault": "error", "status": 500}},
    ],
    ids=str,
)
def test_the_workers_refusal_is_passed_on_and_recorded(gateway, sim, form, session_id, keys):
    answer = assert_transparent(gateway, sim, form, session_id, form.body() | keys)
    assert answer.status >= 400
    assert len(tapped(sim, session_id)) == 1
    (trace,) = gateway.traces(session_id)
    assert (trace["status"], trace["trainable"]) == ("failed", False)
    assert str(answer.status) in trace["problems"][0]


@each_form([CHAT, COMPLETIONS])
@pytest.mark.parametrize("body", [b"{}", b" { \n } "])
def test_an_empty_object_stays_valid_json(gateway, sim, form, session_id, body):
    assert form.send(gateway, session_id, body).status == 400
    assert json.loads(tapped(sim, session_id)[0]["body"])["return_token_ids"] is True


@each_form([CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b'{"a":1,}',
        b"{}{}",
        b"[]",
        b"[{}]",
        b'"}"',
        b"null",
        b"NaN",
        b"\xff\xfe{",
        b'{"a":' * 50_000,
    ],
    ids=lambda body: repr(body[:10]),
)
def test_what_is_not_a_json_object_is_refused(gateway, sim, form, session_id, body):
    answer = form.send(gateway, session_id, body)
    assert (answer.status, answer.error["code"]) == (400, "bad_json")
    assert not tapped(sim, session_id)


def test_a_session_is_named_by_path_or_header(gateway, session_id):
    odd = f"{session_id}/task:1"
    gateway.http.post(CHAT.path(odd), json=CHAT.body("one")).raise_for_status()
    headers = {"x-session-id": odd}
    gateway.http.post("/v1/chat/completions", json=CHAT.body("two"), headers=headers).raise_for_status()
    assert [trace["messages"][0]["content"] for trace in gateway.traces(odd)] == ["one", "two"]
    assert gateway.http.post("/v1/chat/completions", json=CHAT.body()).status_code == 200
    assert gateway.get(f"/sessions/{odd}/v1/models")["data"][0]["id"] == "sim"
