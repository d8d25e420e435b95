"""Unusual but valid sequences of turns still make one sample."""

import json

import pytest

from tests.support.calls import documents_in


def post(gateway, session_id, route, **body):
    return gateway.http.post(f"/sessions/{session_id}/v1/{route}", json=body)


def test_two_responses_in_a_row_stay_two_turns(gateway, sim, session_id):
    items = [{"role": "user", "content": "Count"}]
    for text in ("One.", "Two.", "Three."):
        sim.script(text=text)
        items += post(gateway, session_id, "responses", input=items).json()["output"]
    traces = gateway.traces(session_id)
    assert [message["content"] for message in traces[2]["messages"]] == ["Count", "One.", "Two."]
    assert traces[2]["parent_id"] == traces[1]["trace_id"]


def test_an_unfinished_whole_response_is_an_error(gateway, sim, session_id):
    sim.script(fault="missing_choice")
    assert post(gateway, session_id, "responses", input="Hi").status_code == 503


@pytest.mark.parametrize("stream", [False, True])
def test_a_blank_message_has_a_block_that_harnesses_keep(gateway, sim, session_id, stream):
    messages = [{"role": "user", "content": "Hi"}]
    sim.script(text=" ")
    reply = post(gateway, session_id, "messages", messages=messages, max_tokens=9, stream=stream)
    assert '"thinking"' in reply.text
    kept = [{"type": "thinking", "thinking": "", "signature": "pane"}]
    messages += [{"role": "assistant", "content": kept}, {"role": "user", "content": "Go on"}]
    post(gateway, session_id, "messages", messages=messages, max_tokens=9).raise_for_status()
    assert len(gateway.samples(session_id)) == 1


def test_a_late_tool_result_keeps_its_place(gateway, sim, session_id):
    call = f"<tool_call>{json.dumps({'name': 'look', 'arguments': {}})}</tool_call>"
    items, tools = [{"role": "user", "content": "Look"}], [{"type": "function", "name": "look"}]
    for turn, text in enumerate((call * 2, "Waiting.", "Done.")):
        if turn:
            items.append({"type": "function_call_output", "call_id": items[turn]["call_id"], "output": "ok"})
        sim.script(text=text)
        items += documents_in(post(gateway, session_id, "responses", input=items, tools=tools).content)[0][
            "output"
        ]
    assert len(gateway.samples(session_id)) == 1
