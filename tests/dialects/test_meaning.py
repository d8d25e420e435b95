"""What the model is shown, and what the harness gets, mean what the other side said."""

import asyncio

import openai
import pytest

from gateway.dialects.call_ids import ReplyCalls, ids_to_avoid, worker_id
from gateway.dialects.chat import ToolCallPiece
from gateway.dialects.messages import MESSAGES
from gateway.dialects.responses import RESPONSES
from gateway.http.refusal import Refusal
from gateway.simulator import Options, running
from tests.dialects.test_dialect_turns import ASKS, CALL, each_dialect, events_in, post

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
USER = {"role": "user", "content": "Look"}
# Like Kimi's and Mistral's, this template prints the id of each result.
PRINTS_IDS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_call_id %}[{{ m.tool_call_id }}]{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def sim():
    with running(Options(chat_template=PRINTS_IDS, noncanonical=0.5)) as simulator:
        yield simulator


def output_of(route, reply, stream):
    """The blocks of a message, or the items of a response."""
    reply.raise_for_status()
    if not stream:
        return reply.json()["content" if route == "messages" else "output"]
    events = events_in(reply.content)
    if route == "responses":
        return events[-1]["response"]["output"]
    return [event["content_block"] for event in events if "content_block" in event]


def result(route, call_id, text):
    if route == "responses":
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    return {"type": "tool_result", "tool_use_id": call_id, "content": text}


def call(call_id, name="look"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"}


def outline(*items):
    """Each chat message after the first, as its role or the id that it answers, and its text."""
    messages = RESPONSES.to_chat({"input": [USER, *items]}).chat["messages"][1:]
    return [(message.get("tool_call_id", message["role"]), message["content"]) for message in messages]


@each_dialect
@streamed_or_not
@pytest.mark.parametrize("fault", ["repeat_call_ids", None])
def test_call_ids_are_unique_and_results_reach_the_model_in_call_order(
    gateway, sim, session_id, route, stream, fault
):
    history, given = [USER], []
    key = "messages" if route == "messages" else "input"
    for turn in range(4):
        sim.script(text=CALL * 2, fault=fault)
        reply = post(gateway, session_id, route, **ASKS[route] | {key: history}, stream=stream)
        output = output_of(route, reply, stream)
        a, b = (item.get("call_id") or item["id"] for item in output)
        given += a, b
        results = [result(route, b, f"B{turn}"), result(route, a, f"A{turn}")]
        if route == "messages":
            history += {"role": "assistant", "content": output}, {"role": "user", "content": results}
        else:
            history += output + results
    traces = gateway.traces(session_id)
    made = [each["id"] for trace in traces for each in trace["response_message"]["tool_calls"]]
    assert len(set(given)) == 8
    unchanged = 2 if fault else 8
    assert given[:unchanged] == made[:unchanged]
    assert [trace["bridged"] for trace in traces] == [False, True, True, True]
    [sample] = gateway.samples(session_id)
    shown = sim.tokenizer.decode(sample["token_ids"])
    places = [shown.index(f"[{made[at]}]{'AB'[at % 2]}{at // 2}") for at in range(6)]
    assert places == sorted(places)


@pytest.mark.parametrize("made", ["functions.look:0", "Ab3dE6gH9", ""])
def test_any_repeated_id_is_made_unique_and_comes_back_as_it_was(made):
    calls = ReplyCalls(ids_to_avoid([made]))
    for index in range(2):
        calls.add(ToolCallPiece(index, made))
    given = [calls.harness_id(index) for index in (0, 1, 0)]
    assert given[0] == given[2] and len({made, *given}) == 3
    assert set(map(worker_id, given)) == {made}


@streamed_or_not
@pytest.mark.parametrize("without_id", ["message", "function_call", "reasoning"])
def test_a_reply_is_one_turn_whichever_item_loses_its_id(gateway, sim, session_id, stream, without_id):
    items = [USER]
    for _ in range(3):
        sim.script(text=f"<think>Where?</think>Let me see.{CALL}")
        reply = post(gateway, session_id, "responses", **ASKS["responses"] | {"input": items}, stream=stream)
        output = output_of("responses", reply, stream)
        next(item for item in output if item["type"] == without_id).pop("id")
        items += [*output, result("responses", output[-1]["call_id"], "ok")]
    roles = [message["role"] for message in gateway.traces(session_id)[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "tool"]
    assert [len(sample["trace_ids"]) for sample in gateway.samples(session_id)] == [3]


def test_the_calls_of_one_reply_stay_one_turn_with_a_result_between_them():
    a, b = (call(name) | {"id": f"fc_{'0' * 24}_{at}"} for at, name in enumerate("ab"))
    items = a, result("responses", "a", "A"), b, result("responses", "b", "B")
    assert outline(*items) == [("assistant", ""), ("a", "A"), ("b", "B")]


def test_an_output_without_a_call_id_finds_its_call():
    def output(text, **fields):
        return {"type": "function_call_output", "output": text, **fields}

    calls = call("a"), call("b"), call("c", "read")
    outputs = output("C", name="read"), output("B"), output("A", call_id="a"), output("News", name="feed")
    assert outline(*calls, *outputs)[1:] == [("a", "A"), ("b", "B"), ("c", "C"), ("user", "News")]


@each_dialect
@streamed_or_not
@pytest.mark.parametrize("pins", [{}, {"max_tokens": 50}], ids=["unpinned", "pinned"])
def test_a_request_for_no_output_gets_none_and_trains_nothing(gateway, sim, session_id, route, stream, pins):
    gateway.post("/sessions", session_id=session_id, sampling_params=pins)
    nothing = {"max_tokens": 0} if route == "messages" else {"prompt_cache_options": {"prewarm": True}}
    reply = post(gateway, session_id, route, **ASKS[route], **nothing, stream=stream)
    assert output_of(route, reply, stream) == []
    assert '"output_tokens":0' in reply.text
    assert ('"stop_reason":"max_tokens"' if route == "messages" else '"status":"completed"') in reply.text
    assert gateway.samples(session_id) == []
    post(gateway, session_id, route, **ASKS[route]).raise_for_status()
    warm_up, real = gateway.traces(session_id)
    assert not warm_up["trainable"] and warm_up["prompt_token_ids"] == real["prompt_token_ids"]
    assert [sample["trace_ids"] for sample in gateway.samples(session_id)] == [[real["trace_id"]]]


def allowing(mode, names):
    tools = [{"type": "function", "name": name} for name in "abc"]
    allowed = [{"type": "function", "name": name} for name in names]
    choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
    return RESPONSES.to_chat({"input": "Look", "tools": tools, "tool_choice": choice})


@pytest.mark.parametrize(
    ("mode", "names", "shown", "choice"),
    [
        ("auto", "abc", "abc", "auto"),
        ("auto", "ca", "ac", "auto"),
        ("auto", "", "abc", "none"),
        ("required", "ab", "ab", "required"),
        ("required", "b", "abc", {"type": "function", "function": {"name": "b"}}),
    ],
)
def test_only_allowed_tools_can_be_called(mode, names, shown, choice):
    translation = allowing(mode, names)
    assert "".join(tool["function"]["name"] for tool in translation.chat["tools"]) == shown
    assert translation.chat["tool_choice"] == choice
    assert bool(translation.notes) == (shown != "abc")


@pytest.mark.parametrize(("names", "cause"), [("z", "'z' is not among"), ("", "no function")])
def test_allowed_tools_that_cannot_be_called_are_refused(names, cause):
    with pytest.raises(Refusal) as refused:
        allowing("required", names)
    assert cause in refused.value.message


def test_responses_takes_instructions_alone_and_tools_in_the_input():
    assert RESPONSES.to_chat({"instructions": "Go"}).chat["messages"] == [{"role": "system", "content": "Go"}]
    more = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "read"}]}
    translation = RESPONSES.to_chat(ASKS["responses"] | {"input": [more, USER], "reasoning": {"mode": "pro"}})
    assert [tool["function"]["name"] for tool in translation.chat["tools"]] == ["look", "read"]
    assert "left_out: reasoning.mode" in translation.notes


TEXT = [{"type": "text", "text": "Body"}]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"content": "Body", "status": "failed"}, "Error:\nBody"),
        (
            {"content": [{"type": "search_result", "title": "T", "source": "S", "content": TEXT}]},
            "T\nS\nBody",
        ),
        (
            {"content": [{"type": "document", "title": "T", "source": {"type": "content", "content": TEXT}}]},
            "T\nBody",
        ),
    ],
    ids=["failed", "search result", "document"],
)
def test_a_tool_result_keeps_what_it_says(fields, shown):
    turn = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [result("messages", "a", "") | fields]},
    ]
    assert MESSAGES.to_chat({"messages": [USER, *turn]}).chat["messages"][-1]["content"] == shown


@streamed_or_not
@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_the_agents_sdk_runs_every_call_of_a_worker_that_repeats_ids(gateway, sim, session_id, api, stream):
    import agents  # slow, and every test process would pay for it at the top of the file

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def look(at: str) -> str:
        return f"Saw {at}"

    async def run():
        url = f"{gateway.url}/sessions/{session_id}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            agent = agents.Agent(
                name="a", tools=[look], model=getattr(agents, api)(sim.options.model, client)
            )
            if not stream:
                await agents.Runner.run(agent, "Look")
                return
            async for _ in agents.Runner.run_streamed(agent, "Look").stream_events():
                pass

    pages = "first", "second", "third"
    for page in pages:
        sim.script(text=CALL.replace("first", page), fault="repeat_call_ids")
    sim.script(text="Done.")
    asyncio.run(run())
    [sample] = gateway.samples(session_id)
    for page in pages:
        assert f"[call_0]Saw the {page} page" in sim.tokenizer.decode(sample["token_ids"])
