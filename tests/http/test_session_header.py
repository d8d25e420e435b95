"""Replies on the model routes name their session."""

from urllib.parse import quote, unquote

import pytest

from tests.support.calls import each_form

HEADER = "x-pane-session-id"
HELLO = {"model": "any", "max_tokens": 50, "messages": [{"role": "user", "content": "Hello"}]}


@each_form()
def test_a_caller_on_plain_v1_can_attach_a_reward(gateway, form):
    reply = gateway.http.post(f"/v1/{form.route}", json=form.body()).raise_for_status()
    gateway.post(f"/sessions/{reply.headers[HEADER]}/finish", reward=0.5)
    assert [sample["reward"] for sample in gateway.samples(reply.headers[HEADER])] == [0.5]


@pytest.mark.parametrize("name", ["task:1/try-2", "é 👋 100%?#"])
def test_any_id_fits_in_the_header(gateway, name):
    reply = gateway.http.post(f"/sessions/{quote(name)}/v1/messages", json=HELLO).raise_for_status()
    assert unquote(reply.headers[HEADER]) == name
    assert len(gateway.traces(reply.headers[HEADER])) == 1


def test_a_subagent_is_told_its_parents_session(gateway, session_id):
    headers = {"x-session-id": "subagent", "x-parent-session-id": session_id}
    assert gateway.http.post("/v1/messages", json=HELLO, headers=headers).headers[HEADER] == session_id


def test_a_refusal_names_the_session_if_the_request_did(gateway, session_id):
    named = gateway.http.post("/v1/chat/completions", content=b"[", headers={"x-session-id": session_id})
    unnamed = gateway.http.post("/v1/chat/completions", content=b"[")
    assert (named.status_code, named.headers[HEADER]) == (400, session_id)
    assert (unnamed.status_code, HEADER in unnamed.headers) == (400, False)


def test_an_id_cannot_add_a_header(gateway):
    reply = gateway.http.post("/sessions/a%0D%0Ax-added:1/v1/messages", json=HELLO)
    assert (reply.status_code, "x-added" in reply.headers) == (400, False)
