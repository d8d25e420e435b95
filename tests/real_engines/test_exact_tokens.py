"""Exact tokens on real engines, whose template here prints a sampled `true` as `True`."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

import pytest

from tests.real_engines.harness import call_tools
from tests.real_engines.vllm import MODEL
from tests.support.gateway import Gateway

ROLLOUTS, TURNS = 8, 12
QUESTION = [{"role": "user", "content": "Name a colour."}]

pytestmark = pytest.mark.both_engines
streamed_and_not = pytest.mark.parametrize("run", ["plain", "streamed"])


@pytest.fixture(scope="module")
def rendering_gateway(tmp_path_factory, tap):
    with Gateway(tmp_path_factory.mktemp("rendering"), [tap.url], "--exact-tokens=off") as gateway:
        yield gateway


def sessions_of(run):
    return [f"{run}-{number}" for number in range(ROLLOUTS)]


def roll_out(gateway, engine):
    """The figures by run. All rollouts go at once, because an engine on a CPU gains much from a full batch."""
    runs = ("plain", "streamed")
    with ThreadPoolExecutor(len(runs) * ROLLOUTS) as pool:
        running = [
            pool.submit(call_tools, gateway, session_id, run == "streamed", TURNS, engine)
            for run in runs
            for session_id in sessions_of(run)
        ]
        for future in running:
            future.result()
    return {run: figures_of(gateway, sessions_of(run)) for run in runs}


@pytest.fixture(scope="module")
def figures(gateway, real_engine):
    return roll_out(gateway, real_engine.name)


@pytest.fixture(scope="module")
def figures_when_off(tmp_path_factory, real_engine):
    """Not behind the tap, where its sessions would be taken for those of the same names."""
    with Gateway(tmp_path_factory.mktemp("off"), [real_engine.url], "--exact-tokens=off") as gateway:
        return roll_out(gateway, real_engine.name)


def figures_of(gateway, session_ids):
    traces = [trace for session_id in session_ids for trace in gateway.traces(session_id)]
    samples = [sample for session_id in session_ids for sample in gateway.samples(session_id)]
    return {
        "trainable": sum(trace["trainable"] for trace in traces),
        "bridged": sum(trace["bridged"] for trace in traces),
        "breaks": sum(trace["prefix_break"] is not None for trace in traces),
        "kinds": dict(Counter(trace["prefix_break"]["kind"] for trace in traces if trace["prefix_break"])),
        "samples": len(samples),
        "packed tokens": sum(len(sample["token_ids"]) for sample in samples),
        "prompt tokens": sum(trace["token_counts"]["prompt"] for trace in traces),
        "cached tokens": sum(trace["cached_tokens"] or 0 for trace in traces),
    }


@pytest.mark.core
@streamed_and_not
def test_each_rollout_is_one_sample_of_what_the_engine_saw(gateway, tap, figures, run):
    assert figures[run]["breaks"] == 0
    assert figures[run]["bridged"] == ROLLOUTS * (TURNS - 1)
    for session_id in sessions_of(run):
        [sample] = gateway.samples(session_id)
        calls = tap.exchanges_of(session_id)
        assert len(sample["trace_ids"]) == len(calls) == TURNS
        turns = [turn for call in calls for turn in call.tokens()]
        for turn in turns:
            seen = turn.prompt_token_ids + turn.completion_token_ids
            assert sample["token_ids"][: len(seen)] == seen
        trained = list(compress(sample["logprobs"], sample["loss_mask"]))
        assert trained == [logprob for turn in turns for logprob in turn.logprobs]


def test_a_bridge_passed_its_audit(gateway, figures):
    traces = [
        trace for name in sessions_of("plain") + sessions_of("streamed") for trace in gateway.traces(name)
    ]
    assert any("audited" in trace["notes"] for trace in traces)


@pytest.mark.only_on("vllm")
@streamed_and_not
def test_without_exact_tokens_the_rollouts_break(figures, figures_when_off, capsys, run):
    exact, off = figures[run], figures_when_off[run]
    ratio = off["packed tokens"] / exact["packed tokens"]
    with capsys.disabled():
        print(f"\n{run}, auto: {exact}\n{run}, off: {off}\n{run}, ratio of packed tokens: {ratio:.2f}")
    assert (off["trainable"], off["bridged"]) == (ROLLOUTS * TURNS, 0)
    assert off["samples"] == ROLLOUTS + off["breaks"]
    assert "template" in off["kinds"]
    assert ratio >= 5.4


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_a_bridged_overflow_has_the_words_of_a_rendered_one(
    gateway, rendering_gateway, tap, session_id, stream
):
    def overflow(through):
        request = {"model": MODEL, "user": session_id}
        reply = (
            through.chat(session_id, QUESTION, max_tokens=4, temperature=0, **request)
            .raise_for_status()
            .json()
        )
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        messages = [*QUESTION, answer, {"role": "user", "content": "red " * 9000}]
        refusal = through.chat(session_id, messages, stream=stream, **request)
        sent = tap.exchanges_of(session_id)[-1].request
        return refusal, "kv_transfer_params" in sent or "input_ids" in sent

    (bridged, sent_ids), (rendered, sent_ids_when_off) = overflow(gateway), overflow(rendering_gateway)
    assert (sent_ids, sent_ids_when_off) == (True, False)
    assert bridged.status_code == rendered.status_code == 400
    assert "maximum context length is 8192 tokens" in rendered.text
    assert bridged.json() == rendered.json()
