"""SGLang workers, in the set-ups that the tests with a real engine cannot reach."""

import json

import pytest

from gateway.engines.listing import read_models
from gateway.engines.registry import engine_at
from gateway.simulator import Options, Simulator, running
from storage.vocabulary import Problem
from tests.engines.test_releases import assert_exact, streamed
from tests.exact.test_bridge import Rollout
from tests.support.calls import CHAT_STREAM, FORMS, assert_recorded_exactly, tapped
from tests.support.cluster import assert_sampled_by
from tests.support.dialect_calls import DialectCall
from tests.support.gateway import eventually

SHOWS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def gateway(plain_gateway):
    yield plain_gateway
    plain_gateway.clear()


def sent(sim, session_id):
    return json.loads(tapped(sim, session_id)[-1]["body"])


def test_each_form_is_recorded_and_the_harness_sees_nothing_added(cluster, session_id):
    sim = cluster.add("s", engine="sglang")
    for form in FORMS:
        through = cluster.start(f"{session_id}-{form}", form).result().documents
        direct = form.send_directly(cluster.gateway, sim, form.body()).documents
        assert_recorded_exactly(cluster.gateway, sim, f"{session_id}-{form}")
        ours, theirs = (
            [each["choices"] for each in reply if each != "[DONE]"] for reply in (through, direct)
        )
        assert ours == theirs
        assert not any("sglext" in each for each in through)


def test_health_is_never_called_since_it_runs_the_model(cluster):
    sim = cluster.add("s", engine="sglang")
    sim.script(fault="error")
    assert cluster.start("failing").result().status == 500
    cluster.swap(1)
    assert_sampled_by(cluster.turn(), 1)
    assert sim.state()["health_calls"] == 0


def test_a_session_keeps_its_exact_tokens_as_it_moves_between_engines(cluster, session_id):
    sims = {name: cluster.add(name, engine=name, noncanonical=0.5) for name in ("vllm", "sglang")}
    rollout, route = Rollout(cluster.gateway, None, session_id), ["vllm", "sglang", "vllm", "sglang"]
    for name in route:
        [other] = sims.keys() - {name}
        cluster.drain(other)
        rollout.talk(1)
        cluster.restore(other)
    assert rollout.facts("worker_id") == route
    assert_exact(cluster.gateway, session_id, 4)
    assert "kv_transfer_params" not in sent(sims["sglang"], session_id)
    assert "input_ids" not in sent(sims["vllm"], session_id)


def test_each_rank_is_a_worker(cluster):
    sim = Simulator(Options(engine="sglang", ranks=2, weights="v0"))
    for rank in range(2):
        cluster.gateway.post("/admin/workers", url=f"{sim.url}?rank={rank}", worker_id=f"r{rank}")
        eventually(lambda rank=rank: cluster.worker(f"r{rank}")["exact_tokens"])
    try:
        answers = {name: cluster.start_running(sim, name) for name in ("ranked-a", "ranked-b")}
        sim.release()
        placed = {
            cluster.trace_of(name, answer)["worker_id"]: tapped(sim, name)[-1]["data_parallel_rank"]
            for name, answer in answers.items()
        }
        assert placed == {"r0": 0, "r1": 1}
    finally:
        cluster.gateway.clear()
        sim.close()


def test_an_adapter_that_is_named_as_the_model_samples_the_turn(cluster, session_id):
    sim = cluster.add("s", engine="sglang", adapters=("tuned=/a",))
    trace = cluster.turn(session_id, model="tuned")
    assert sent(sim, session_id)["lora_path"] == trace["model"] == "tuned"
    assert tapped(sim, session_id)[-1]["weights"] == "v0+/a"
    assert_recorded_exactly(cluster.gateway, sim, session_id)


@pytest.mark.parametrize("keys", [{"lora_path": "tuned"}, {"model": "sim:tuned"}], ids=str)
def test_an_adapter_that_is_chosen_another_way_is_not_trained(cluster, session_id, keys):
    sim = cluster.add("s", engine="sglang", adapters=("tuned=/a",))
    trace = cluster.turn(session_id, **keys)
    assert tapped(sim, session_id)[-1]["weights"] == "v0+/a"
    assert not trace["trainable"]
    assert Problem.MODEL_UNKNOWN.among(trace["problems"])


def test_an_unknown_name_is_recorded_as_the_base_model(cluster):
    cluster.add("s", engine="sglang")
    trace = cluster.turn(model="gpt-4o")
    assert trace["model"] == "sim"
    assert_sampled_by(trace, 0)


def test_a_model_keeps_its_name_when_an_update_renames_it(cluster, session_id):
    sim = cluster.add("s", engine="sglang")
    cluster.pause()
    cluster.gateway.http.post(
        f"{sim.url}/update_weights_from_disk", json={"model_path": "v1"}
    ).raise_for_status()
    cluster.resume(1)
    trace = cluster.turn(session_id, model="sim")
    assert trace["model"] == "sim"
    assert_sampled_by(trace, 1)


async def test_an_update_in_the_middle_of_a_report_is_seen_as_a_renaming(monkeypatch):
    with running(Options(engine="sglang")) as sim:
        engine = engine_at(sim.url, None, name="sglang")
        updates = [{"model_path": "v1"}]

        async def read_after_update(client, into):
            while updates:
                await client.call("POST", "/update_weights_from_disk", updates.pop())
            await read_models(client, into)

        monkeypatch.setattr("gateway.engines.sglang.report.read_models", read_after_update)
        report = await engine.monitor.report(None)
        engine.client.pool.close_idle(0)
    assert report.named_by_path  # which makes the fleet keep the name that it knew


def test_a_server_without_parsers_loses_no_logprob(cluster, session_id):
    sim = cluster.add("s", engine="sglang", parsers=False)
    body = CHAT_STREAM.body(logprobs=True)
    direct = CHAT_STREAM.send_directly(cluster.gateway, sim, body).documents
    through = CHAT_STREAM.send(cluster.gateway, session_id, body).documents
    [trace] = assert_recorded_exactly(cluster.gateway, sim, session_id)
    assert sum(bool(event["choices"][0]["logprobs"]) for event in direct[:-1]) == len(trace["logprobs"]) - 1
    assert streamed(through, "content") == streamed(direct, "content") != ""


def test_translated_reasoning_reaches_the_template(cluster, session_id):
    sim = cluster.add("s", engine="sglang", chat_template=SHOWS_REASONING)
    blocks = [
        {"type": "thinking", "thinking": "look first", "signature": ""},
        {"type": "text", "text": "Hi."},
    ]
    DialectCall("messages", False).send(cluster.gateway, session_id, ["Hello", blocks, "Go on."])
    [trace] = cluster.gateway.traces(session_id)
    assert "<think>look first</think>Hi." in sim.tokenizer.decode(trace["prompt_token_ids"])


@pytest.mark.parametrize("fault", ["early_end", "reset_after_events"])
def test_a_broken_stream_has_no_ids(cluster, session_id, fault):
    sim = cluster.add("s", engine="sglang")
    sim.script(fault=fault, after=4)
    answer = cluster.start(session_id, CHAT_STREAM).result()
    assert answer.broken or answer.error
    [trace] = cluster.gateway.traces(session_id)
    assert not (trace["trainable"] or trace["completion_token_ids"] or trace["prompt_token_ids"])
