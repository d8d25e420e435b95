"""rllm-model-gateway's own clients, unchanged, against Pane."""

import inspect
import time

import httpx
import openai
import pytest

from gateway.simulator import running
from tests.support.gateway import Gateway

HELLO = [{"role": "user", "content": "Hello"}]


class Awaited:
    """Lets one test drive either client."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return call


@pytest.fixture(params=["GatewayClient", "AsyncGatewayClient"])
async def client(request, gateway):
    import rllm_model_gateway.client  # slow, and every test process would pay for it at the top of the file

    client = Awaited(getattr(rllm_model_gateway.client, request.param)(gateway.url))
    yield client
    await client.close()


async def test_a_rollout_from_creation_to_deletion(client, sim, session_id):
    session_id = f"task/7:{session_id}"
    assert await client.create_session(session_id, metadata={"task": 7}) == session_id
    with openai.OpenAI(base_url=await client.get_session_url(session_id), api_key="unused") as harness:
        reply = harness.chat.completions.create(
            model="sim", messages=HELLO, extra_headers={"X-Request-Id": session_id}
        )
    [sent] = [call for call in sim.requests() if call["headers"].get("x-request-id") == session_id]
    [choice] = sent["choices"]

    [trace] = await client.get_session_traces(session_id)
    assert (trace.session_id, trace.model, trace.metadata) == (session_id, "sim", {"task": 7})
    assert trace.messages == HELLO
    assert trace.response_message["content"] == reply.choices[0].message.content
    assert trace.prompt_token_ids == choice["prompt_token_ids"]
    assert trace.completion_token_ids == choice["token_ids"]
    assert trace.logprobs == choice["logprobs"]
    assert trace.finish_reason == "stop"
    usage = reply.usage
    assert trace.token_counts == {"prompt": usage.prompt_tokens, "completion": usage.completion_tokens}
    assert await client.get_trace(trace.trace_id) == trace

    info = await client.get_session_info(session_id)
    assert (info["session_id"], info["trace_count"], info["metadata"]) == (session_id, 1, {"task": 7})

    assert await client.delete_session(session_id) == 1
    assert await client.get_session_traces(session_id) == []
    for lookup in (client.get_session_info(session_id), client.get_trace(trace.trace_id)):
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            await lookup


async def test_sessions_are_listed_newest_first(client):
    await client.create_session()
    since = time.time()
    first, second = await client.create_session(), await client.create_session()
    assert [found["session_id"] for found in await client.list_sessions(since=since)] == [second, first]
    assert [found["session_id"] for found in await client.list_sessions(limit=1)] == [second]


async def test_traces_take_since_and_limit(client, gateway, session_id):
    for _ in range(3):
        gateway.chat(session_id, HELLO)
    traces = await client.get_session_traces(session_id)
    assert len(traces) == 3
    assert await client.get_session_traces(session_id, limit=2) == traces[:2]
    assert await client.get_session_traces(session_id, since=traces[1].timestamp) == traces[1:]


async def test_faulty_turns_still_fit_the_clients_types(client, gateway, session_id):
    gateway.chat(session_id, HELLO, sim={"fault": "null_logprob"})
    gateway.chat(session_id, HELLO, sim={"fault": "error", "status": 400})
    gateway.chat(session_id, ["not a message"])
    gateway.post(f"/sessions/{session_id}/v1/completions", prompt="Once upon")
    null, refused, malformed, completion = await client.get_session_traces(session_id)
    assert null.logprobs is None
    assert refused.completion_token_ids == malformed.completion_token_ids == []
    assert completion.completion_token_ids


async def test_workers_are_added_listed_and_removed(client, sim):
    with running() as other:
        worker_id = await client.add_worker(other.url, model_name="sim", weight=3)
        [added] = [worker for worker in await client.list_workers() if worker.worker_id == worker_id]
        assert (added.api_url, added.model_name, added.weight) == (f"{other.url}/v1", "sim", 3)
        assert (added.healthy, added.active_requests) == (True, 0)
        await client.remove_worker(worker_id)
    assert [worker.url for worker in await client.list_workers()] == [sim.url]
    with pytest.raises(httpx.HTTPStatusError, match="404"):
        await client.remove_worker(worker_id)


async def test_flush_and_health(client):
    assert await client.flush() is True
    assert (await client.health())["status"] == "ok"


def take_unsound_turns(gateway, session_id):
    """Among them are two sound ones, whose prompts are "first" and "second"."""

    def ask(text, **keys):
        gateway.chat(session_id, [{"role": "user", "content": text}], **keys).raise_for_status()

    ask("no logprob", sim={"fault": "null_logprob"})
    ask("first")
    ask("an aside", headers={"X-Pane-Kind": "aside"})
    ask("forced", sim={"text": "<think>one two three four</think>Done."}, thinking_token_budget=1)
    ask("second")
    gateway.post(f"/sessions/{session_id}/finish", reward=1)
    ask("after the finish")


def prompts(traces):
    return [dict(trace)["messages"][0]["content"] for trace in traces]


def test_the_trace_routes_give_only_sound_traces_when_asked(gateway, session_id):
    take_unsound_turns(gateway, session_id)
    path = f"/sessions/{session_id}/traces"
    assert len(gateway.get(path)) == 6
    assert prompts(gateway.get(path, sound=True)) == ["first", "second"]
    assert prompts(gateway.post("/traces/query", session_ids=[session_id], sound=True, limit=1)) == ["first"]
    assert gateway.get("/sessions/unknown/traces", sound=True) == []


def test_a_setting_does_so_for_the_client_that_cannot_ask(sim, tmp_path):
    from rllm_model_gateway.client import GatewayClient

    with Gateway(tmp_path, [sim.url], "--sound-traces") as gateway, GatewayClient(gateway.url) as client:
        take_unsound_turns(gateway, "rollout")
        traces = client.get_session_traces("rollout")
        assert prompts(traces) == ["first", "second"]
        assert not hasattr(traces[0], "trainable")
        assert len(gateway.get("/sessions/rollout/traces", sound=False)) == 6
