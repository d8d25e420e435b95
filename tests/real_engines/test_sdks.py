"""The anthropic and Agents SDKs do a tool rollout on real engines."""

import contextlib

import agents
import anthropic
import openai
import pytest

from tests.real_engines.browse_tool import FORCED_CALLS, TOOLS

TURNS = 3

pytestmark = pytest.mark.both_engines


@pytest.fixture(autouse=True)
def forced_calls(gateway, real_engine, session_id):
    pinned = FORCED_CALLS[real_engine.name] | {"user": session_id, "max_tokens": 120}
    gateway.post("/sessions", session_id=session_id, sampling_params=pinned)


def assert_one_exact_sample(gateway, tap, session_id):
    sent = [exchange.tokens()[0] for exchange in tap.exchanges_of(session_id)]
    [sample] = gateway.samples(session_id)
    assert len(sent) == len(sample["trace_ids"]) == TURNS
    assert gateway.get(f"/sessions/{session_id}")["prefix_breaks"] == 0
    assert sample["token_ids"] == sent[-1].prompt_token_ids + sent[-1].completion_token_ids
    trained = [logprob for logprob, mask in zip(sample["logprobs"], sample["loss_mask"], strict=True) if mask]
    assert trained == [logprob for tokens in sent for logprob in tokens.logprobs]


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk(gateway, tap, session_id, stream):
    client = anthropic.Anthropic(base_url=f"{gateway.url}/sessions/{session_id}", api_key="x", max_retries=0)
    function = TOOLS[0]["function"]
    messages = [{"role": "user", "content": "Explore the site."}]
    request = {
        "model": "any-name",
        "messages": messages,
        "tools": [{"name": function["name"], "input_schema": function["parameters"]}],
    }
    counted = client.messages.count_tokens(**request).input_tokens
    for _ in range(TURNS):
        if stream:
            with client.messages.stream(max_tokens=1000, **request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(max_tokens=1000, **request)
        call = reply.content[-1]
        assert (reply.stop_reason, call.name) == ("tool_use", "browse")
        result = {"type": "tool_result", "tool_use_id": call.id, "content": f"{call.input['url']} is empty."}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert_one_exact_sample(gateway, tap, session_id)
    assert counted == gateway.traces(session_id)[0]["token_counts"]["prompt"]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk(gateway, tap, session_id, stream):
    agents.set_tracing_disabled(True)
    opened = []

    @agents.function_tool
    def browse(url: str, headless: bool) -> str:
        """Open a page"""
        opened.append(url)
        return f"{url} is empty."

    client = openai.AsyncOpenAI(
        base_url=f"{gateway.url}/sessions/{session_id}/v1", api_key="x", max_retries=0
    )
    agent = agents.Agent("explorer", tools=[browse], model=agents.OpenAIResponsesModel("any-name", client))
    with contextlib.suppress(agents.MaxTurnsExceeded):  # the grammar lets the model do nothing but call
        if stream:
            async for _ in agents.Runner.run_streamed(agent, "Explore.", max_turns=TURNS).stream_events():
                pass
        else:
            await agents.Runner.run(agent, "Explore.", max_turns=TURNS)
    assert len(opened) == TURNS
    assert_one_exact_sample(gateway, tap, session_id)
