"""Unusual but valid sequences of turns still make one sample."""

import json

import pytest

from gateway.dialects.messages import MESSAGES
from gateway.dialects.responses import RESPONSES
from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.chat_reader import VllmChatReader
from gateway.engines.vllm.reply import read_reply
from tests.support.calls import documents_in

CALL = '<tool_call>{"name": "look", "arguments": {"at": "the first page"}}</tool_call>'
ASKS = {
    "messages": {
        "messages": [{"role": "user", "content": "Look"}],
        "tools": [{"name": "look", "input_schema": {}}],
    },
    "responses": {"input": "Look", "tools": [{"type": "function", "name": "look"}]},
}
each_dialect = pytest.mark.parametrize("route", ASKS)


def post(gateway, session_id, route, **body):
    return gateway.http.post(f"/sessions/{session_id}/v1/{route}", json=body)


def events_in(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]


def told(route, stream):
    """The text of a stream, and the name and arguments of each call."""
    events = events_in(stream)
    if route == "responses":
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        calls = [item for item in events[-1]["response"]["output"] if "call_id" in item]
        return text, [(call["name"], call["arguments"]) for call in calls]
    deltas = [event["delta"] for event in events if "delta" in event]
    names = [event["content_block"]["name"] for event in events if "name" in event.get("content_block", ())]
    inputs = [delta["partial_json"] for delta in deltas if "partial_json" in delta]
    return "".join(delta.get("text", "") for delta in deltas), list(zip(names, inputs, strict=True))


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


@each_dialect
def test_several_tokens_an_event_tell_the_same(gateway, sim, session_id, route):
    gateway.post("/sessions", session_id=session_id, sampling_params={"stream_interval": 7})
    sim.script(text=f"Let me see what is there.{CALL}{CALL}", times=2)
    single, grouped = (
        post(gateway, id_, route, **ASKS[route], stream=True).content
        for id_ in (f"{session_id}-single", session_id)
    )
    assert len(events_in(grouped)) < len(events_in(single))
    expected = ("Let me see what is there.", [("look", '{"at": "the first page"}')] * 2)
    assert told(route, grouped) == told(route, single) == expected
    assert gateway.traces(session_id)[0]["trainable"]


@each_dialect
def test_the_harness_reads_nulls_and_pieces_of_a_name_as_the_recorder_does(route):
    dialect = MESSAGES if route == "messages" else RESPONSES
    functions = [None, {"name": "lo"}, {"name": "ok"}, {"name": "look", "arguments": "{}"}]
    deltas = [None, *({"tool_calls": [{"index": None, "id": "a", "function": each}]} for each in functions)]
    choices = [None, *([{"delta": delta}] for delta in deltas), [{"finish_reason": "tool_calls"}]]
    events = [json.dumps({"id": None, "model": None, "choices": each}) for each in choices]
    stream = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")).encode()
    [recorded] = read_reply(stream, TokenLimits(), streamed=True).choices[0].message["tool_calls"]
    shown = dialect.translator(dialect.to_chat(ASKS[route]).context).events(
        stream, VllmChatReader(TokenLimits())
    )
    assert told(route, shown)[1] == [tuple(recorded["function"].values())] == [("look", "{}")]


@each_dialect
@pytest.mark.parametrize(
    ("stream", "sampled"),
    [
        (True, CALL.partition(" {")[0]),
        (True, CALL.removesuffix("</tool_call>")),
        (False, CALL.removesuffix("</tool_call>")),
    ],
    ids=["before its arguments", "valid so far", "whole"],
)
def test_a_call_that_the_limit_cut_cannot_be_run(gateway, sim, session_id, route, stream, sampled):
    sim.script(text=sampled + "</tool_call>")
    limit = {"max_tokens" if route == "messages" else "max_output_tokens": len(sim.tokenizer.encode(sampled))}
    reply = post(gateway, session_id, route, **ASKS[route], **limit, stream=stream)
    if stream:
        [(_, arguments)] = told(route, reply.content)[1]
    elif route == "messages":
        arguments = json.dumps(reply.json()["content"][-1]["input"])
    else:
        arguments = reply.json()["output"][-1]["arguments"]
    if route == "messages":
        assert '"stop_reason":"max_tokens"' in reply.text
        assert list(json.loads(arguments)) == ["invalid_arguments"]
    else:
        assert '"reason":"max_output_tokens"' in reply.text
        assert arguments.endswith("[cut off]")
    assert gateway.traces(session_id)[0]["status"] == "truncated"


def test_a_cut_call_of_a_custom_tool_is_never_finished(gateway, sim, session_id):
    sim.script(text=CALL)
    ask = {"input": "Look", "tools": [{"type": "custom", "name": "look"}], "stream": True}
    reply = post(
        gateway, session_id, "responses", **ask, max_output_tokens=len(sim.tokenizer.encode(CALL)) - 4
    )
    events = events_in(reply.content)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done + events[-1]["response"]["output"]] == ["message"] * 2


def test_a_pinned_limit_cuts_a_call_as_the_requests_own_does(gateway, sim, session_id):
    sampled = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n'
    gateway.post(
        "/sessions", session_id=session_id, sampling_params={"max_tokens": len(sim.tokenizer.encode(sampled))}
    )
    sim.script(text=sampled + "</tool_call>")
    reply = post(gateway, session_id, "messages", **ASKS["messages"], max_tokens=1000).json()
    assert (reply["stop_reason"], list(reply["content"][-1]["input"])) == (
        "max_tokens",
        ["invalid_arguments"],
    )
