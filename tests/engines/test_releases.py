"""Older and newer releases of vLLM, and its token route as the way to exact tokens."""

import json
import uuid

import pytest

from gateway.engines.vllm.capture import Asked
from gateway.engines.vllm.reply_filter import ServerId, VllmReplyFilter
from gateway.simulator import Options, running, special_tokens_in
from storage.vocabulary import Note
from tests.exact.test_bridge import CALL, Rollout
from tests.exact.test_templates import TOOLS, say
from tests.support.calls import CHAT_STREAM, assert_recorded_exactly
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.dialect_calls import CALLS, DialectCall
from tests.support.gateway import Gateway

TOKEN_ROUTE = {"scale_out": True, "accept_prompt_token_ids": False, "noncanonical": 0.5}
GENERATE = "/inference/v1/generate"
# As in gpt-oss, the model ends its turn with a token that the template writes only after the last message.
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' and not add_generation_prompt else '<|end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|message|>{% endif %}"
)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--stream-keepalive-s=0.02") as started:
        yield started


def streamed(events, key):
    choices = [choice for event in events[:-1] for choice in event["choices"]]
    return "".join(choice["delta"].get(key) or "" for choice in choices)


def stream_turn(rollout, *new):
    """The events of one more turn, without the keep-alives."""
    lines = rollout.send(new, stream=True).raise_for_status().text.splitlines()
    assert [line for line in lines if line][-1] == "data: [DONE]"
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")] + ["[DONE]"]


def assert_exact(gateway, session_id, turns):
    """Each turn's prompt begins with all the tokens of the turn before, so the session is one sample."""
    traces = gateway.traces(session_id)
    assert [trace["bridged"] for trace in traces] == [False] + [True] * (turns - 1)
    for trace in traces:
        assert not trace["prefix_break"]
        assert_sampled_by(trace, 0)
    assert [sample["trace_ids"] for sample in gateway.samples(session_id)] == [
        [t["trace_id"] for t in traces]
    ]


@pytest.mark.parametrize("call", CALLS[2:], ids=str)
def test_a_limit_that_does_not_fit_beside_the_prompt_is_lifted(cluster, session_id, call):
    cluster.add("old", max_model_len=2000, limit_must_fit=True)
    limit = "max_tokens" if call.route == "messages" else "max_output_tokens"
    for number in range(2):
        call.send(cluster.gateway, f"{session_id}-{number}", **{limit: 32_000})
        [trace] = cluster.gateway.traces(f"{session_id}-{number}")
        assert_sampled_by(trace, 0)
        assert Note.MAX_TOKENS_CLAMPED.among(trace["notes"])


def test_a_chat_harness_gets_the_engines_own_refusal_of_its_limit(cluster, session_id):
    cluster.add("old", max_model_len=2000, limit_must_fit=True)
    answer = cluster.start(session_id, max_tokens=1999).result()
    assert answer.status == 400
    assert "you requested 1999 output tokens" in answer.error["message"]


def test_a_stream_that_hides_its_cut_behind_a_call_is_truncated(cluster, session_id):
    sim = cluster.add("old", streams_hide_cuts=True)
    limit = len(sim.tokenizer.encode(CALL)) - 4
    tools = [{"name": "read_file", "input_schema": {"type": "object"}}]
    sim.script(text=CALL, times=2)
    direct = CHAT_STREAM.send_directly(cluster.gateway, sim, CHAT_STREAM.body(tools=TOOLS, max_tokens=limit))
    assert direct.documents[-2]["choices"][0]["finish_reason"] == "tool_calls"
    reply = DialectCall("messages", True).send(cluster.gateway, session_id, tools=tools, max_tokens=limit)
    assert '"stop_reason":"max_tokens"' in reply.text
    assert cluster.gateway.traces(session_id)[0]["status"] == "truncated"


def test_a_stream_that_hides_its_abort_behind_a_call_is_not_trained(cluster, session_id):
    sim = cluster.add("old", streams_hide_cuts=True)
    # For every attempt, since a stream that Pane reads in one piece is redone unseen.
    sim.script(text=CALL, fault="abort", after=len(sim.tokenizer.encode(CALL)) - 4, times=4)
    answer = cluster.start(session_id, CHAT_STREAM, tools=TOOLS).result()
    assert answer.broken or answer.error
    assert [trace["trainable"] for trace in cluster.gateway.traces(session_id)] == [False]


@pytest.mark.parametrize("misled", [False, True])
def test_kept_reasoning_does_not_turn_new_reasoning_into_content(cluster, session_id, misled):
    sim = cluster.add("w", thinking=True, parser_scans_prompt=misled)
    rollout = Rollout(cluster.gateway, sim, session_id).talk(1)
    sim.script(text="<think>look first</think>Done.")
    events = stream_turn(rollout, say("user", "Go on."))
    assert (streamed(events, "reasoning"), streamed(events, "content")) == ("look first", "Done.")
    assert bool(json.loads(rollout.calls()[-1]["body"])["stream"]) is not misled
    assert_exact(cluster.gateway, session_id, 2)


@pytest.mark.parametrize("always_prompts", [False, True])
def test_a_last_turn_that_cannot_be_rendered_is_still_bridged(cluster, session_id, always_prompts):
    sim = cluster.add(
        "new",
        chat_template=HARMONY,
        special_tokens=special_tokens_in(HARMONY),
        eos_token="<|return|>",
        tokenize_always_prompts=always_prompts,
    )
    rollout = Rollout(cluster.gateway, sim, session_id).talk(3)
    assert rollout.bridges() == ["<|start|>user<|message|>Go on.<|end|><|start|>assistant<|message|>"] * 2
    assert_exact(cluster.gateway, session_id, 3)


def test_events_that_name_the_transfer_reach_the_harness_as_they_are(cluster, session_id):
    sim = cluster.add("new", events_name_transfer=True)
    cluster.turn()  # the gateway learns the system fingerprint from a worker's first reply
    through = cluster.start(session_id, CHAT_STREAM).result().documents
    direct = CHAT_STREAM.send_directly(cluster.gateway, sim, CHAT_STREAM.body()).documents
    assert [list(event) for event in through] == [list(event) for event in direct]
    assert [event["choices"] for event in through[:-1]] == [event["choices"] for event in direct[:-1]]
    assert_recorded_exactly(cluster.gateway, sim, session_id)


def test_events_that_name_the_transfer_take_the_fast_pattern(gateway, monkeypatch):
    with running(Options(events_name_transfer=True)) as sim:
        body = CHAT_STREAM.body(logprobs=True, return_token_ids=True)
        event = CHAT_STREAM.send_directly(gateway, sim, body).content.split(b"\n\n")[2] + b"\n\n"
    assert event.endswith(b',"kv_transfer_params":null}\n\n')
    searched = VllmReplyFilter(Asked(), 1, ServerId()).events(event)
    monkeypatch.setattr(VllmReplyFilter, "_hide", lambda *_: pytest.fail("the event was searched key by key"))
    assert VllmReplyFilter(Asked(), 1, ServerId()).plain_event(event) == searched != event


def test_the_token_route_gives_the_rollout_that_the_chat_route_gives(gateway):
    def roll_out(**options):
        with cluster_on(gateway) as cluster:
            sim = cluster.add("w", thinking=True, **TOKEN_ROUTE | options)
            rollout = Rollout(gateway, sim, uuid.uuid4().hex, tools=TOOLS, logprobs=True)
            new, choices = [], []
            for _ in range(4):
                [choice] = rollout.send(new).raise_for_status().json()["choices"]
                message = choice["message"]
                calls = message.get("tool_calls", ())
                rollout.messages += [*new, message]
                new = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
                new = new or [say("user", "Go on.")]
                said = message["content"], message["reasoning"], [call["function"] for call in calls]
                choices.append((choice["finish_reason"], said, choice["logprobs"]))
            assert_exact(gateway, rollout.session_id, 4)
            return choices, [call["path"] for call in rollout.calls()]

    by_tokens, paths = roll_out()
    assert paths == ["/v1/chat/completions", *[GENERATE] * 3]
    assert [choice[0] for choice in by_tokens] == ["tool_calls", "tool_calls", "stop", "stop"]
    assert by_tokens == roll_out(accept_prompt_token_ids=True)[0]


def test_each_dialect_has_exact_tokens_by_the_token_route(cluster):
    sim = cluster.add("w", **TOKEN_ROUTE)
    for call in CALLS:
        session_id = f"{call}-{uuid.uuid4().hex}"
        sim.script(text="First answer.")
        sim.script(text="Second answer.")
        call.send(cluster.gateway, session_id)
        reply = call.send(cluster.gateway, session_id, ["Hello", "First answer.", "Go on."])
        assert '"Second answer."' in reply.text
        assert reply.headers["content-type"].startswith("text/event-stream") is call.stream
        assert sim.requests()[-1]["path"] == GENERATE
        assert_exact(cluster.gateway, session_id, 2)


def test_a_stream_by_the_token_route_is_kept_alive(cluster, session_id):
    sim = cluster.add("w", **TOKEN_ROUTE)
    rollout = Rollout(cluster.gateway, sim, session_id).talk(1)
    sim.script(text="Done.", hold="turn", hold_at=1)
    body = {"messages": [*rollout.messages, say("user", "Go on.")], "stream": True}
    with cluster.gateway.http.stream("POST", CHAT_STREAM.path(session_id), json=body) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        sim.release("turn")
        assert any('"content":"Done."' in line for line in list(lines))
    assert_exact(cluster.gateway, session_id, 2)


@pytest.mark.parametrize("fault", ["abort", "early_end", "reset_after_events"])
def test_a_turn_that_breaks_on_the_token_route_is_redone_unseen(cluster, session_id, fault):
    sim = cluster.add("w", **TOKEN_ROUTE)
    rollout = Rollout(cluster.gateway, sim, session_id).talk(1)
    sim.script(fault=fault)
    sim.script(text="Done.")
    assert streamed(stream_turn(rollout, say("user", "Go on.")), "content") == "Done."
    assert [call["path"] for call in rollout.calls()[1:]] == [GENERATE] * 2
    assert_exact(cluster.gateway, session_id, 2)
