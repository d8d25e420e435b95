"""What only SGLang does, on real SGLang."""

import uuid

import httpx
import pytest

from gateway.engines.registry import engine_at
from tests.real_engines.browse_tool import FORCED_CALLS, TOOLS
from tests.real_engines.sglang import KV_TOKENS
from tests.real_engines.test_reply_shape import CHAT, TEXT, USAGE, outline
from tests.real_engines.trainer import training
from tests.real_engines.vllm import MODEL
from tests.support.gateway import Gateway, eventually

QUESTION = CHAT["messages"]
TOO_LONG = [{"role": "user", "content": "red " * 9000}]
PLAIN = {
    "chat": CHAT,
    "chat-two-choices": CHAT | {"n": 2},
    "chat-own-logprobs": CHAT | {"logprobs": True, "top_logprobs": 2},
    "chat-own-ids": CHAT | {"return_output_ids_in_sglext": True},
    "chat-tool-call": {"messages": QUESTION, "tools": TOOLS, "max_tokens": 120, **FORCED_CALLS["sglang"]},
    "text": TEXT,
    "text-own-ids": TEXT | {"return_token_ids": True},
    "text-echo": TEXT | {"echo": True},
}
REQUESTS = {
    **PLAIN,
    **{f"{name}-streamed": request | {"stream": True} for name, request in PLAIN.items()},
    "chat-streamed-with-usage": CHAT | {"stream": True} | USAGE,
    "text-streamed-with-usage": TEXT | {"stream": True} | USAGE,
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, sglang_url):
    with Gateway(tmp_path_factory.mktemp("gateway"), [sglang_url]) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def trainer(sglang_url):
    with training(sglang_url, "sglang") as trainer:
        yield trainer


def ask(gateway, session_id, **options):
    gateway.chat(session_id, **CHAT | {"temperature": 1} | options).raise_for_status()
    return gateway.traces(session_id)[-1]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_reply_has_the_shape_of_a_direct_one(gateway, sglang_url, name):
    route = "chat/completions" if "messages" in REQUESTS[name] else "completions"
    relayed, direct = (
        httpx.post(
            f"{url}/v1/{route}",
            json={"model": MODEL, "temperature": 0, "cache_salt": uuid.uuid4().hex} | REQUESTS[name],
            timeout=120,
            trust_env=False,
        ).raise_for_status()
        for url in (f"{gateway.url}/sessions/{name}", sglang_url)
    )
    added, lost = outline(relayed) - outline(direct), outline(direct) - outline(relayed)
    assert not (added or lost), f"the gateway added {sorted(added)} and lost {sorted(lost)}"


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", {"messages": TOO_LONG}, "maximum context length is 8192 tokens"),
        ("messages", {"messages": TOO_LONG, "max_tokens": 32000}, "prompt is too long"),
        ("responses", {"input": TOO_LONG}, "context_length_exceeded"),
    ],
    ids=["chat", "messages", "responses"],
)
def test_an_overflow_has_the_words_that_harnesses_compact_on(gateway, session_id, route, body, words, stream):
    body = body | {"model": MODEL, "stream": stream}
    assert words in gateway.http.post(f"/sessions/{session_id}/v1/{route}", json=body).text


@pytest.mark.parametrize(("max_tokens", "stream"), [(8190, True), (64000, False), (64000, True)])
def test_a_messages_request_may_ask_for_more_than_fits(gateway, session_id, max_tokens, stream):
    gateway.post("/sessions", session_id=session_id, sampling_params={"regex": "red|blue"})
    body = {"model": "any-name", "messages": QUESTION, "max_tokens": max_tokens, "stream": stream}
    assert "end_turn" in gateway.http.post(f"/sessions/{session_id}/v1/messages", json=body).text
    assert [trace["trainable"] for trace in gateway.traces(session_id)] == [True]


def test_a_fleet_of_both_engines_recognises_each(tmp_path, vllm_url, sglang_url):
    with Gateway(tmp_path, [vllm_url, sglang_url]) as gateway:
        workers = gateway.get("/admin/workers")
        assert [worker["engine"] for worker in workers] == ["vllm", "sglang"]
        traces = [ask(gateway, f"session-{number}", stream=number > 1) for number in range(4)]
        assert {trace["worker_id"] for trace in traces} == {worker["worker_id"] for worker in workers}
        assert all(trace["trainable"] for trace in traces)


def test_a_turn_says_when_its_logprobs_include_a_temperature(gateway, trainer, session_id):
    plain, tempered = ask(gateway, session_id), ask(gateway, session_id, temperature=0.5)
    assert (plain["notes"], tempered["notes"]) == ([], ["tempered: its logprobs include the temperature 0.5"])
    errors = trainer.errors([plain, tempered])
    assert errors[plain["trace_id"]].max() < 0.001 < errors[tempered["trace_id"]].max()


def test_pane_reads_the_kv_capacity(gateway):
    assert eventually(lambda: gateway.get("/admin/workers")[0]["kv_capacity_tokens"]) == KV_TOKENS


async def test_the_count_of_work_never_falls(gateway, sglang_url, trainer, session_id):
    """A fall would be taken for a restart."""
    monitor, counts = engine_at(sglang_url, None, name="sglang").monitor, []
    for step in (
        lambda: ask(gateway, session_id),
        lambda: trainer.post("/flush_cache?timeout=30"),
        lambda: trainer.restore(trainer.label()),
        lambda: ask(gateway, session_id),
    ):
        step()
        counts.append((await monitor.report(None)).tokens_computed)
    assert counts == sorted(counts)
    assert 0 < counts[0] < counts[-1]


def test_the_model_keeps_its_name_after_an_update(tmp_path, gateway, sglang_url, trainer, session_id):
    gateway.post("/admin/pause")
    trainer.load(11)
    assert gateway.post("/admin/resume", weight_version=11)["warnings"] == []
    assert trainer.http.get("/v1/models").json()["data"][0]["id"] != MODEL
    assert [model["id"] for model in gateway.get("/v1/models")["data"]] == [MODEL]
    trace = ask(gateway, session_id, model=MODEL)
    assert (trace["weight_version"], trace["trainable"]) == (11, True)
    with Gateway(tmp_path, [sglang_url]) as latecomer:
        assert [model["id"] for model in latecomer.get("/v1/models")["data"]] == [MODEL]


def test_an_unannounced_update_makes_turns_untrainable_until_a_version_is_given(gateway, trainer, session_id):
    assert ask(gateway, f"{session_id}-before")["trainable"]
    trainer.load(0, weight_version="step-80", flush_cache=True)
    for stream in (True, False):
        assert ask(gateway, session_id, stream=stream)["problems"][0].startswith("mixed_versions")
    gateway.post("/admin/weight_version", weight_version=80)
    trace = ask(gateway, session_id)
    assert (trace["weight_version"], trace["trainable"]) == (80, True)
