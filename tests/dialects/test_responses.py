"""The Responses API, through the openai SDK and the Agents SDK."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response

from gateway.dialects.responses import RESPONSES
from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.chat_reader import VllmChatReader
from gateway.http.refusal import Refusal
from gateway.simulator import Options, running
from tests.support.cluster import assert_sampled_by
from tests.support.gateway import Gateway, eventually

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "parameters": SCHEMA}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ, PATCH]}
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
TASK = {"role": "user", "content": "Look around."}

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def agents():
    import agents  # slow, and every test process would pay for it at the top of the file

    agents.set_tracing_disabled(True)
    return agents


@pytest.fixture(scope="module")
def sim():
    with running(Options(thinking=True, noncanonical=0.3, weights="v0", max_model_len=8192)) as simulator:
        yield simulator


@pytest.fixture
def client(gateway, session_id):
    with gateway.openai(session_id) as opened:
        yield opened


def ask(client, stream, items, **keys):
    """The response, checked against the SDK's types and, if streamed, against its own deltas."""
    if not stream:
        raw = client.responses.with_raw_response.create(model="gpt-5", input=items, **keys)
        return Response.model_validate_json(raw.text)
    with client.responses.stream(model="gpt-5", input=items, **keys) as opened:
        events = list(opened)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = Response.model_validate(events[-1].response.to_dict(warnings=False))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    for item in response.output:
        deltas = [
            event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id
        ]
        whole = item.to_dict()
        assert "".join(deltas) == (
            whole.get("arguments") or whole.get("input") or whole["content"][0]["text"]
        )
    return response


def calls_in(response):
    return [item for item in response.output if item.type.endswith("_call")]


def answered(response):
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"}
        for call in calls_in(response)
    ]
    return [item.to_dict() for item in response.output] + results


def written_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def sent_to(sim):
    return json.loads(base64.b64decode(sim.requests()[-1]["body_base64"]))


def assert_one_exact_sample(gateway, session_id, turns):
    traces = gateway.traces(session_id)
    assert [(trace["trainable"], trace["prefix_break"]) for trace in traces] == [(True, None)] * turns
    [sample] = gateway.samples(session_id)
    trained = [id_ for id_, mask in zip(sample["token_ids"], sample["loss_mask"], strict=True) if mask]
    assert trained == [id_ for trace in traces for id_ in trace["completion_token_ids"]]
    return traces


@streamed_or_not
def test_a_tool_rollout_is_one_sample_with_true_usage(gateway, client, session_id, stream):
    items, responses = [TASK], []
    for _ in range(4):
        responses.append(ask(client, stream, items, tools=[READ], instructions="Be brief."))
        items += answered(responses[-1])
        if not calls_in(responses[-1]):
            items += [{"role": "developer", "content": "Hurry."}, {"role": "user", "content": "And then?"}]

    assert [len(calls_in(response)) for response in responses] == [1, 1, 0, 0]
    traces = assert_one_exact_sample(gateway, session_id, 4)
    for response, trace in zip(responses, traces, strict=True):
        said, usage = trace["response_message"], response.usage
        assert (response.status, response.model, trace["dialect"]) == ("completed", "gpt-5", "responses")
        assert (response.output[0].content[0].text, response.output_text) == (
            said["reasoning"],
            said["content"],
        )
        assert usage.input_tokens == len(trace["prompt_token_ids"])
        assert usage.output_tokens == len(trace["completion_token_ids"])
        assert usage.input_tokens_details.cached_tokens == trace["cached_tokens"]
    assert traces[-1]["cached_tokens"] > 0
    assert traces[-1]["messages"][-1] == {"role": "user", "content": "Hurry.\n\nAnd then?"}


@streamed_or_not
def test_the_agents_sdk_finishes_across_a_weight_swap(agents, gateway, sim, session_id, stream):
    first = gateway.get("/admin/weight_version")["weight_version"] or 0
    versions = [first]

    def swap_to(version):
        gateway.post("/admin/pause")
        sim.configure(weights=f"v{version}")
        gateway.post("/admin/resume", weight_version=version)

    @agents.function_tool
    def read(path: str) -> str:
        versions.append(versions[-1] + 1)
        swap_to(versions[-1])
        return f"{path} is empty"

    async def run():
        url = f"{gateway.url}/sessions/{session_id}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            model = agents.OpenAIResponsesModel("gpt-5", client)
            agent = agents.Agent(name="reader", instructions="Be brief.", tools=[read], model=model)
            if not stream:
                return await agents.Runner.run(agent, "Look around.")
            result = agents.Runner.run_streamed(agent, "Look around.")
            async for _ in result.stream_events():
                pass
            return result

    swap_to(first)
    result = asyncio.run(run())

    traces = assert_one_exact_sample(gateway, session_id, 3)
    assert result.final_output == traces[-1]["response_message"]["content"]
    for trace, version in zip(traces, versions, strict=True):
        assert_sampled_by(trace, version)


@streamed_or_not
def test_parallel_calls_of_namespaced_and_custom_tools(gateway, sim, client, session_id, stream):
    tools = [FILES, PATCH, {"type": "web_search"}]
    sim.script(
        text=written_call("files__read", '{"path": "a"}')
        + written_call("files__patch", '{"input": "é\\n"}')
        + written_call("patch", '{"diff": 1}')
        + written_call("unknown", "[1]")
    )
    response = ask(client, stream, [TASK], tools=tools)
    ask(client, stream, [TASK, *answered(response)], tools=tools)

    calls = [call.to_dict() for call in calls_in(response)]
    assert [
        (c["type"], c.get("namespace"), c["name"], c.get("arguments", c.get("input"))) for c in calls
    ] == [
        ("function_call", "files", "read", '{"path": "a"}'),
        ("custom_tool_call", "files", "patch", "é\n"),
        ("custom_tool_call", None, "patch", '{"diff": 1}'),
        ("function_call", None, "unknown", "[1]"),
    ]
    first, _ = assert_one_exact_sample(gateway, session_id, 2)
    assert [call["id"] for call in first["response_message"]["tool_calls"]] == [c["call_id"] for c in calls]
    assert [tool["function"]["name"] for tool in first["tools"]] == ["files__read", "files__patch", "patch"]
    assert "a+" in first["tools"][2]["function"]["description"]
    assert "left_out: tool of type web_search" in first["notes"]


def test_a_call_with_broken_json_can_be_answered(gateway, sim, client, session_id):
    sim.script(text=written_call("read", '{"path": oops}'))
    response = ask(client, True, [TASK], tools=[READ])
    ask(client, True, [TASK, *answered(response)], tools=[READ])

    first, _ = assert_one_exact_sample(gateway, session_id, 2)
    [call], [sampled] = calls_in(response), first["response_message"]["tool_calls"]
    assert (call.call_id, call.arguments) == (sampled["id"], sampled["function"]["arguments"])
    assert call.arguments.startswith('{"path": oops}')


@streamed_or_not
def test_a_cut_turn_is_incomplete(client, stream):
    response = ask(client, stream, "Hello", max_output_tokens=5)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 5


def test_settings_reach_the_engine(sim, client):
    wanted = {"name": "place", "schema": SCHEMA, "strict": True}
    ask(
        client,
        False,
        "Hello",
        tools=[READ],
        tool_choice={"type": "function", "name": "read"},
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", **wanted}},
        reasoning={"effort": "low"},
        temperature=0.5,
    )
    sent = sent_to(sim)
    assert sent["response_format"] == {"type": "json_schema", "json_schema": wanted}
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "read"}}
    assert (sent["parallel_tool_calls"], sent["reasoning_effort"], sent["temperature"]) == (False, "low", 0.5)


@pytest.mark.parametrize(
    ("keys", "code", "named"),
    [
        ({"previous_response_id": "resp_1"}, "not_supported", "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "not_supported", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "not_supported", "input_file"),
        ({"input": [{"role": "system", "content": [PICTURE]}]}, "not_supported", "input[0]"),
        ({"tool_choice": {"type": "web_search"}}, "not_supported", "tool_choice"),
        ({"input": [{"type": "function_call_output", "call_id": "c7", "output": ""}]}, "bad_request", "c7"),
        ({"input": []}, "bad_request", "input"),
        ({"input": 3}, "bad_request", "input"),
        ({"tools": [FILES, READ | {"name": "files__read"}]}, "bad_request", "tools[1]"),
        ({"input": "word " * 9000}, "context_length_exceeded", "8192"),
    ],
)
def test_refusals_name_their_cause(client, keys, code, named):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="gpt-5", input="Hello", extra_body=keys)
    assert raised.value.code == code
    assert named in raised.value.body["message"]


@pytest.mark.parametrize("fault", ["abort", "early_end", "reset_after_events"])
def test_a_broken_stream_fails_and_finishes_no_item(sim, client, session_id, fault):
    sim.script(fault=fault, after=6, match=session_id, hold=session_id, hold_at=3)
    kinds = []
    with pytest.raises(openai.APIError):
        for event in client.responses.create(model="gpt-5", input=session_id, stream=True):
            kinds.append(event.type)
            sim.release(session_id)  # only now, or the turn could be redone unseen
    assert kinds[-1] == "response.failed"
    assert not {"response.output_item.done", "response.completed"} & set(kinds)


def test_a_held_stream_is_kept_alive_with_events(sim, tmp_path, session_id):
    kinds = []

    def read(client):
        with client.responses.stream(model="gpt-5", input=session_id) as stream:
            for event in stream:
                kinds.append(event.type)
            return stream.get_final_response()

    with Gateway(tmp_path, [sim.url], "--stream", "whole", "--stream-keepalive-s", "0.02") as gateway:
        sim.script(text="Hello there", hold="turn", hold_at=1, match=session_id)
        with gateway.openai(session_id) as client, ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read, client)
            try:
                eventually(lambda: len(kinds) > 3 or reading.done())
                assert set(kinds) == {"response.created", "response.in_progress"}
            finally:
                sim.release("turn")
            assert reading.result(30).output_text == "Hello there"
    assert kinds.count("response.created") == 1


def test_an_image_in_a_tool_output_follows_it_as_the_users():
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": [PICTURE]}
    *_, result, shown = RESPONSES.to_chat({"input": [TASK, call, output]}).chat["messages"]
    assert (result["role"], shown["role"]) == ("tool", "user")
    assert shown["content"] == [{"type": "image_url", "image_url": {"url": PICTURE["image_url"]}}]


def recorded(name):
    return [json.loads(line) for line in (FIXTURES / "harnesses" / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["codex", "codex-subagent", "openai-agents-responses"])
def test_recorded_requests_only_ever_grow(name):
    last, compared = {}, 0
    for request in recorded(name):
        chat = RESPONSES.to_chat(request["body"]).chat
        roles = [message["role"] for message in chat["messages"]]
        assert roles[:2] == ["system", "user"] and "system" not in roles[1:]
        thread = request["headers"].get("thread-id")
        if before := last.get(thread):
            known = len(before["messages"])
            assert json.dumps(chat["messages"][:known]) == json.dumps(before["messages"])
            assert chat["tools"] == before["tools"]
            assert roles[known] == "assistant" and roles[known:].count("assistant") == 1
            compared += 1
        last[thread] = chat
    assert compared >= 2


def spoiled(value):
    """Every copy of `value` in which one member has the wrong type."""
    yield from (None, 7, "x", [], {}, [[]])
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: other} for other in spoiled(member))
    elif isinstance(value, list):
        for at, member in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in spoiled(member))


def test_malformed_requests_raise_nothing_but_refusals():
    body = recorded("openai-agents-responses")[1]["body"] | {
        "tools": [FILES],
        "tool_choice": {"type": "custom", "namespace": "files", "name": "patch"},
        "text": {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}},
    }
    statuses = set()
    for request in filter(lambda request: isinstance(request, dict), spoiled(body)):
        try:
            RESPONSES.to_chat(request)
            statuses.add(200)
        except Refusal as refusal:
            statuses.add(refusal.status)
    assert statuses == {200, 400}


def test_a_stream_of_real_vllm_is_translated():
    reply = json.loads((FIXTURES / "vllm" / "tool-call-stream.json").read_text())["reply"]
    writer = RESPONSES.translator(RESPONSES.to_chat({"input": "Hello"}).context)
    last = (
        writer.events(reply.encode(), VllmChatReader(TokenLimits())).splitlines()[-2].removeprefix(b"data: ")
    )
    response = Response.model_validate(json.loads(last)["response"])
    [call] = calls_in(response)
    assert (response.status, call.name) == ("completed", "browse")
    assert f'"id":"{call.call_id}"' in reply
    assert set(json.loads(call.arguments)) == {"url", "headless"}
