"""Anthropic's Messages API, through its SDK."""

import base64
import json
from pathlib import Path

import pytest

from gateway.dialects.messages import MESSAGES
from gateway.simulator import Options, running
from tests.support.gateway import Gateway

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [{"name": "bash", "description": "Runs a command.", "input_schema": SCHEMA}]
ASK = [{"role": "user", "content": "List the files."}]
CACHED = {"cache_control": {"type": "ephemeral"}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def sim():
    with running(Options(thinking=True, noncanonical=0.2, max_model_len=4096)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def anthropic():
    import anthropic  # slow, and every test process would pay for it at the top of the file

    return anthropic


@pytest.fixture(scope="module")
def sdk(anthropic):
    with anthropic.Anthropic(
        api_key="unused", base_url="http://127.0.0.1", max_retries=0, timeout=30
    ) as shared:
        yield shared


@pytest.fixture
def client(sdk, gateway, session_id):
    return sdk.with_options(base_url=f"{gateway.url}/sessions/{session_id}")


def ask(client, stream=False, **request):
    request = {"model": "claude-any", "max_tokens": 32_000, "messages": ASK} | request
    if not stream:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()


def answered(reply, **result):
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "a.txt", **result}
        for block in reply.content
        if block.type == "tool_use"
    ]
    return [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def written_call(arguments, name="bash"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def last_turn(sim):
    """An audit may follow it."""
    return [call for call in sim.requests() if call["cache_salt"] != "pane-probe"][-1]


def last_sent(sim):
    return json.loads(base64.b64decode(last_turn(sim)["body_base64"]))


def assert_one_exact_sample(gateway, sim, session_id, turns):
    traces = gateway.traces(session_id)
    assert [bool(trace["prefix_break"]) for trace in traces] == [False] * turns
    (sample,) = gateway.samples(session_id)
    last = last_turn(sim)
    assert sample["token_ids"] == last["prompt_token_ids"] + last["choices"][0]["token_ids"]
    assert sum(sample["loss_mask"]) == sum(len(trace["completion_token_ids"]) for trace in traces)
    return traces


@both_ways
def test_a_tool_rollout_across_a_weight_swap_is_one_sample(gateway, sim, client, session_id, stream):
    version = 2 if stream else 1
    messages, replies = [*ASK, {"role": "system", "content": "Be brief."}], []
    for turn in range(3):
        if turn == 2:
            gateway.post("/admin/pause")
            gateway.post("/admin/resume", weight_version=version)
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version={turn};"}
        system = [billing, {"type": "text", "text": "You are an agent. " * 10, **CACHED}]
        replies.append(ask(client, stream, messages=messages, tools=TOOLS, system=system))
        messages += answered(replies[-1])

    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    traces = assert_one_exact_sample(gateway, sim, session_id, 3)
    assert traces[1]["weight_version"] != traces[2]["weight_version"] == version
    assert {"left_out: the billing line", "left_out: cache_control"} <= set(traces[0]["notes"])
    assert replies[1].usage.cache_read_input_tokens > 0
    for reply, trace in zip(replies, traces, strict=True):
        said, usage = trace["response_message"], reply.usage
        assert (reply.content[0].thinking, reply.content[1].text) == (said["reasoning"], said["content"])
        assert [(block.id, block.input) for block in reply.content[2:]] == [
            (call["id"], json.loads(call["function"]["arguments"])) for call in said.get("tool_calls") or ()
        ]
        assert usage.input_tokens + usage.cache_read_input_tokens == len(trace["prompt_token_ids"])
        assert (usage.output_tokens, reply.model) == (len(trace["completion_token_ids"]), "claude-any")


@both_ways
def test_parallel_and_malformed_calls_can_be_answered(gateway, sim, client, session_id, stream):
    sim.script(text=written_call('{"command": "é"}') + written_call("[1]") + written_call("{}", "unknown"))
    reply = ask(client, stream, tools=TOOLS)
    assert [(block.name, block.input) for block in reply.content] == [
        ("bash", {"command": "é"}),
        ("bash", {"invalid_arguments": "[1]"}),
        ("unknown", {}),
    ]
    ask(client, stream, tools=TOOLS, messages=ASK + answered(reply, is_error=True))
    first, second = assert_one_exact_sample(gateway, sim, session_id, 2)
    assert first["response_message"]["tool_calls"][1]["function"]["arguments"] == "[1]"
    assert [message["content"] for message in second["messages"][2:]] == ["Error:\na.txt"] * 3


def test_a_cut_call_is_not_completed_by_the_sdk(sim, client):
    sim.script(text=written_call('{"command": "ls", "then": "%s"}' % ("and more " * 200)))
    reply = ask(client, True, tools=TOOLS, max_tokens=80)
    assert (reply.stop_reason, list(reply.content[0].input)) == ("max_tokens", ["invalid_arguments"])


@both_ways
def test_stop_reasons(sim, client, stream):
    sim.script(text="one END two")
    reply = ask(client, stream, stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence, reply.content[0].text) == ("stop_sequence", "END", "one ")
    assert ask(client, stream, max_tokens=3).stop_reason == "max_tokens"


def test_settings_reach_the_worker_and_omissions_are_noted(gateway, sim, client, session_id):
    ask(
        client,
        tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "tool", "name": "bash", "disable_parallel_tool_use": True},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body={"temperature": 0.5},
    )
    sent = last_sent(sim)
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["bash"]
    assert (sent["tool_choice"]["function"], sent["parallel_tool_calls"]) == ({"name": "bash"}, False)
    assert (sent["response_format"]["json_schema"]["schema"], sent["temperature"]) == (SCHEMA, 0.5)
    notes = set(gateway.traces(session_id)[0]["notes"])
    assert {"left_out: hosted tool web_search_20250305", "left_out: output_config.effort"} <= notes


def test_results_follow_their_call_and_their_images_follow_them():
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    call = {"type": "tool_use", "id": "a", "name": "bash", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "shot"}, picture],
    }
    turn = [("assistant", [call]), ("system", "Careful."), ("user", [result])]
    body = {"messages": ASK + [{"role": role, "content": content} for role, content in turn]}
    shown = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert MESSAGES.to_chat(body).chat["messages"][2:] == [
        {"role": "tool", "tool_call_id": "a", "content": "shot"},
        {"role": "user", "content": [{"type": "text", "text": "Careful."}, shown]},
    ]


def test_the_worker_is_asked_to_continue_a_last_assistant_message(sim, client):
    ask(client, messages=[*ASK, {"role": "assistant", "content": "They are"}])
    assert sim.tokenizer.decode(sim.requests()[-1]["prompt_token_ids"]).endswith("assistant\nThey are")


def test_count_tokens_agrees_with_usage(client):
    usage = ask(client, tools=TOOLS).usage
    counted = client.messages.count_tokens(model="claude-any", messages=ASK, tools=TOOLS)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def saying(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "role"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"container": "box"}, "container"),
        ({"tools": [{"name": "bash"}]}, "input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        (saying({"type": "hologram"}), "hologram"),
        (saying({"type": "document", "source": {"type": "base64", "data": "AAAA"}}), "document"),
        (saying({"type": "tool_result", "tool_use_id": "orphan"}), "orphan"),
        (saying({"type": "text", "text": "word " * 9000}), "prompt is too long"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(anthropic, client, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refused:
        ask(client, **fields)
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert named in body["error"]["message"]


@pytest.mark.parametrize("fault", ["abort", "early_end", "reset_after_events"])
def test_a_broken_stream_never_ends_as_a_success(gateway, sim, session_id, fault):
    sim.script(text="word " * 50, fault=fault, after=8, hold=session_id, hold_at=3)
    body = {"model": "claude-any", "max_tokens": 500, "messages": ASK, "stream": True}
    kinds = []
    with gateway.http.stream("POST", f"/sessions/{session_id}/v1/messages", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("event: "):
                kinds.append(line.removeprefix("event: "))
                sim.release(session_id)  # only now, or the turn could be redone unseen
            if "error" in kinds:
                break
    assert (kinds[0], kinds[-1]) == ("message_start", "error")
    assert "message_delta" not in kinds


def test_a_held_stream_is_kept_alive_and_redone_unseen(sim, sdk, session_id, tmp_path):
    with Gateway(tmp_path, [sim.url], "--stream", "whole", "--stream-keepalive-s", "0.02") as gateway:
        client = sdk.with_options(base_url=f"{gateway.url}/sessions/{session_id}")
        sim.script(text="A lost attempt at it", fault="abort", hold=session_id, hold_at=1)
        sim.script(text="Kept")
        # The headers come with the first keep-alive, so the call is still held here.
        with client.messages.stream(model="claude-any", max_tokens=100, messages=ASK) as events:
            sim.wait(hold=session_id)
            sim.release(session_id)
            assert events.get_final_text() == "Kept"


@pytest.mark.parametrize(
    ("name", "continued"), [("anthropic-sdk", 3), ("claude-code", 4), ("claude-code-subagent", 3)]
)
def test_recorded_requests_translate_to_a_growing_conversation(name, continued):
    lines = (FIXTURES / "harnesses" / f"{name}.jsonl").read_text().splitlines()
    latest, seen = {}, 0
    for body in filter(None, (json.loads(line)["body"] for line in lines)):
        chat = MESSAGES.to_chat(body).chat
        roles = [message["role"] for message in chat["messages"]]
        assert "system" not in roles[1:]
        assert "user user" not in " ".join(roles)
        task = json.dumps(body["messages"][0])
        if before := latest.get(task):
            length = len(before["messages"])
            assert json.dumps(chat["messages"][:length]) == json.dumps(before["messages"])
            assert json.dumps(chat["tools"]) == json.dumps(before["tools"])
            assert (roles[length], roles[length:].count("assistant")) == ("assistant", 1)
            seen += 1
        latest[task] = chat
    assert seen == continued


def test_a_base_url_meant_for_openai_is_refused_and_opens_no_other_session(
    anthropic, sdk, gateway, session_id
):
    created = gateway.post("/sessions", session_id=session_id)
    with pytest.raises(anthropic.BadRequestError, match="/v1 twice"):
        ask(sdk.with_options(base_url=gateway.url + created["url"]))
    assert gateway.http.get(f"/sessions/{session_id}/v1").status_code == 404
