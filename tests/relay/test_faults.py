"""A worker or a client that fails never leaves a turn that looks good."""

import json
import socket

import pytest

from tests.support.calls import (
    CHAT,
    CHAT_STREAM,
    COMPLETIONS_STREAM,
    assert_recorded_exactly,
    each_form,
    tapped,
)
from tests.support.gateway import eventually

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "' + "far away " * 30 + '"}}\n</tool_call>'


@each_form()
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("drop_ids", "usage_mismatch"),
        ("no_ids", "ids_missing"),
        ("no_logprobs", "logprobs_missing"),
        ("floored_logprob", "bad_logprob"),
        ("null_logprob", "bad_logprob"),
        ("positive_logprob", "bad_logprob"),
    ],
)
def test_unproved_tokens_are_recorded_but_not_trained(gateway, form, session_id, fault, problem):
    answer = form.send(gateway, session_id, form.body(sim={"fault": fault, "after": 5}))
    assert (answer.status, answer.broken) == (200, False)
    (trace,) = gateway.traces(session_id)
    assert (trace["status"], trace["trainable"]) == ("complete", False)
    assert problem in [text.partition(":")[0] for text in trace["problems"]]
    assert gateway.samples(session_id) == []
    if fault == "drop_ids":
        assert len(trace["completion_token_ids"]) == len(trace["logprobs"]) == 5


@each_form()
def test_a_missing_choice_is_named(gateway, sim, form, session_id):
    answer = form.send(gateway, session_id, form.body(n=4, sim={"fault": "missing_choice"}))
    assert (answer.status, answer.broken) == (200, False)
    traces, choices = gateway.traces(session_id), tapped(sim, session_id)[0]["choices"]
    assert [trace["status"] for trace in traces] == ["complete", "failed", "complete", "complete"]
    assert "no choice 1" in traces[1]["problems"][0]
    for index in (0, 2, 3):
        assert traces[index]["completion_token_ids"] == choices[index]["token_ids"]


LOSSES = ["reset_before_headers", "reset_after_headers", "reset_after_events", "early_end", "abort"]


@each_form()
@pytest.mark.parametrize("fault", LOSSES)
def test_a_lost_turn_never_ends_cleanly(gateway, form, session_id, fault):
    answer = form.send(gateway, session_id, form.body(sim={"fault": fault}))
    assert (answer.status, answer.broken) in ([(503, False), (200, True)] if form.stream else [(503, False)])
    assert answer.error["code"] == "turn_lost"
    assert b"[DONE]" not in answer.content
    (trace,) = gateway.traces(session_id)
    assert (trace["status"], trace["trainable"]) == ("aborted" if fault == "abort" else "failed", False)


@pytest.mark.parametrize(
    ("form", "fault"),
    [*((CHAT, fault) for fault in LOSSES), *((CHAT_STREAM, f) for f in LOSSES[:2])],
    ids=str,
)
def test_a_turn_lost_unseen_is_done_again(gateway, sim, form, session_id, fault):
    sim.script(fault=fault, match=session_id)
    answer = form.send(gateway, session_id, form.body(session_id))
    assert (answer.status, answer.broken) == (200, False)
    assert len(tapped(sim, session_id)) == 2
    assert_recorded_exactly(gateway, sim, session_id)


@each_form()
def test_a_turn_cut_by_the_limit_is_truncated_and_trainable(gateway, sim, form, session_id):
    form.send(gateway, session_id, form.body(max_tokens=3))
    assert assert_recorded_exactly(gateway, sim, session_id)[0]["status"] == "truncated"


@each_form([CHAT, CHAT_STREAM])
@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
def test_a_tool_call_cut_by_the_limit_is_truncated(gateway, sim, form, session_id, key):
    limit = len(sim.tokenizer.encode(CALL)) - 10
    form.send(gateway, session_id, form.body(tools=TOOLS, sim={"text": CALL}, **{key: limit}))
    assert assert_recorded_exactly(gateway, sim, session_id)[0]["status"] == "truncated"


def start_call(gateway, form, session_id, body):
    content = json.dumps(body)
    head = f"POST {form.path(session_id)} HTTP/1.1\r\nhost: pane\r\nx-request-id: {session_id}\r\n"
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=20)
    client.sendall(f"{head}content-length: {len(content)}\r\n\r\n{content}".encode())
    return client


@pytest.mark.parametrize(
    ("form", "hold_at", "count"),
    [(CHAT, None, 25), (CHAT_STREAM, None, 25), (COMPLETIONS_STREAM, 0, 25), (CHAT_STREAM, 3, 100)],
    ids=str,
)
def test_clients_that_leave_free_the_worker(gateway, sim, session_id, form, hold_at, count):
    body = form.body(sim={"hold": session_id, "hold_at": hold_at})
    clients = [start_call(gateway, form, session_id, body) for _ in range(count)]
    sim.wait(hold=session_id, count=count)
    assert gateway.get("/admin/workers")[0]["active_requests"] == count
    for client in clients:
        if hold_at:
            assert client.recv(15) == b"HTTP/1.1 200 OK"
        client.close()
    eventually(lambda: sum(call["cancelled"] for call in tapped(sim, session_id)) == count)
    assert gateway.get("/admin/workers")[0]["active_requests"] == 0
    traces = gateway.traces(session_id)
    assert [(trace["status"], trace["trainable"]) for trace in traces] == [("client_gone", False)] * count


def test_a_client_that_leaves_halfway_through_its_request_costs_nothing(gateway, sim, session_id):
    logged = len(gateway.log_path.read_text())
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        head = f"POST {CHAT.path(session_id)} HTTP/1.1\r\nhost: pane\r\ncontent-length: 99\r\n\r\n{{}}"
        client.sendall(head.encode())
    CHAT.send(gateway, session_id, CHAT.body())
    assert_recorded_exactly(gateway, sim, session_id)
    assert " ERROR " not in gateway.log_path.read_text()[logged:]
