"""Routed experts, sampling masks and top logprobs, from the engine's reply to the trainer's sample."""

import itertools

import numpy as np
import pytest

from gateway.simulator.signals import likeliest, routed_experts
from tests.support.calls import COMPLETIONS, COMPLETIONS_STREAM, documents_in, each_form
from tests.support.cluster import cluster_on
from tests.support.dialect_calls import in_each_dialect
from tests.support.gateway import Gateway
from tests.support.rollouts import Rollout, context_of, screenshot

LAYERS, PER_TOKEN, TOP, KEPT = 3, 2, 4, 6
EXPERTS, MASK, CANDIDATES = f"routed_experts={PER_TOKEN}", "sampling_mask", f"top_logprobs={TOP}"
ALL = [EXPERTS, MASK, CANDIDATES]
on_each_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@pytest.fixture(scope="module")
def gateway(plain_gateway):
    """With no worker but each test's own."""
    yield plain_gateway
    plain_gateway.clear()


def serve(cluster, engine="vllm", record=(), **options):
    usual = {
        "expert_layers": LAYERS,
        "scale_out": True,
        "sampling_masks": MASK in record,
        "noncanonical": 0.3,
    }
    return cluster.add("w", engine=engine, **usual | options)


def opened(cluster, session_id, record, *form, **options):
    cluster.gateway.post("/sessions", session_id=session_id, record=record, sampling_params={"top_k": KEPT})
    return Rollout(cluster.gateway, session_id, *form, **options)


def routing(context, weights="v0"):
    return routed_experts(weights, context[:-1], LAYERS, PER_TOKEN).tolist()


def assert_lines_up(sample, sim, record):
    """Each signal is what the engine had at that very token, and no other is there."""
    assert (sample.routed_experts is not None, sample.sampling_mask_ids is not None) == (
        EXPERTS in record,
        MASK in record,
    )
    assert (sample.top_token_ids is not None) == (CANDIDATES in record)
    if EXPERTS in record:
        assert sample.routed_experts.tolist() == routing(context_of(sample))
    ids = sample.token_ids.tolist()
    by_tokens = {
        tuple(choice["prompt_token_ids"] + choice["token_ids"]): choice
        for call in sim.requests()
        for choice in call["choices"]
    }
    choices = [by_tokens[tuple(ids[:end])] for _, end, _ in sample.turn_spans]
    if CANDIDATES in record:
        best = np.array([likeliest(row, TOP) for choice in choices for row in choice["candidates"]])
        assert sample.top_token_ids.tolist() == best[..., 0].tolist()
        assert sample.top_logprobs.tolist() == best[..., 1].tolist()
    if MASK in record:
        masks = [mask for choice in choices for mask in choice["masks"]]
        kept = [sample.sampling_mask_ids[a:b] for a, b in itertools.pairwise(sample.sampling_mask_offsets)]
        assert list(map(sorted, kept)) == [sorted(token for token, _ in mask) for mask in masks]
        assert sample.logprobs[sample.loss_mask == 1].tolist() == [mask[0][1] for mask in masks]


def problems(rollout):
    return [[problem.partition(":")[0] for problem in trace["problems"]] for trace in rollout.traces()]


def first_rows_asked(rollout, sim):
    keys = [body.get("sampling_params", body) for body in rollout.bodies(sim)]
    return [each.get("routed_experts_prompt_start", each.get("routed_experts_start_len")) for each in keys]


@on_each_engine
@pytest.mark.parametrize("record", [[EXPERTS], [MASK], [CANDIDATES], ALL], ids="+".join)
def test_signals_reach_one_sample_in_every_dialect(cluster, session_id, engine, record):
    sim = serve(cluster, engine, record)
    for at, form in enumerate(
        itertools.product(("chat/completions", "messages", "responses"), (False, True))
    ):
        rollout = opened(cluster, f"{session_id}-{at}", record, *form)
        for text in (f"Begin {at}.", "Go on.", "Finish."):
            rollout.say(text)
        assert problems(rollout) == [[]] * 3, form
        [sample] = rollout.samples()
        assert_lines_up(sample, sim, record)
        if EXPERTS in record:
            assert first_rows_asked(rollout, sim) == [0, *(end - 1 for _, end, _ in sample.turn_spans[:-1])]


def seen(documents):
    """The reply apart from its ids and times, and from how its stream is cut into events."""
    parts = [part for document in documents if document != "[DONE]" for part in document["choices"]]
    said = [part.get("message") or part.get("delta") or {"content": part.get("text")} for part in parts]
    logprobs = [part["logprobs"] for part in parts if part.get("logprobs")]
    return {
        "text": "".join(each.get("content") or "" for each in said),
        "logprobs": [entry for each in logprobs for entry in each.get("content") or each["tokens"]],
        "finish": [part["finish_reason"] for part in parts if part["finish_reason"]],
        "keys": {key for part in parts for key, value in part.items() if value is not None}
        - {"routed_experts"},
        "extension": [document["sglext"] for document in documents if "sglext" in document],
    }


@on_each_engine
@pytest.mark.parametrize("record", [[EXPERTS, CANDIDATES], ALL], ids="+".join)
def test_the_harness_sees_the_reply_that_it_would_see_without_them(cluster, session_id, engine, record):
    sim = serve(cluster, engine, record)
    own = [
        {},
        {"logprobs": True},
        {"logprobs": True, "top_logprobs": 2},
        {"logprobs": True, "top_logprobs": 6},
    ]
    for at, (stream, keys) in enumerate(itertools.product((False, True), own)):
        plain = opened(cluster, f"{session_id}-{at}-plain", [], "chat/completions", stream)
        rollout = opened(cluster, f"{session_id}-{at}", record, "chat/completions", stream)
        expected, documents = seen(plain.say("Begin.", **keys)), rollout.say("Begin.", **keys)
        assert seen(documents) == expected, (stream, keys)
        assert not any(part.get("routed_experts") for each in documents for part in each["choices"])
        assert_lines_up(rollout.samples()[0], sim, record)


@on_each_engine
@each_form([COMPLETIONS, COMPLETIONS_STREAM])
def test_the_completions_route_records_what_it_can_and_refuses_the_rest(cluster, session_id, engine, form):
    record = [EXPERTS, CANDIDATES] if engine == "vllm" else [EXPERTS]
    sim, rollout = serve(cluster, engine), opened(cluster, session_id, record)
    answer = form.send(cluster.gateway, session_id, form.body())
    assert seen(answer.documents) == seen(form.send_directly(cluster.gateway, sim, form.body()).documents)
    [sample] = rollout.samples()
    assert sample.routed_experts.tolist() == routing(context_of(sample))
    assert (sample.top_token_ids is not None) == (CANDIDATES in record)
    opened(cluster, f"{session_id}-mask", [MASK])
    assert form.send(cluster.gateway, f"{session_id}-mask", form.body()).error["code"] == "signal_unavailable"


@on_each_engine
@pytest.mark.parametrize("record", [[EXPERTS, CANDIDATES], ALL], ids="+".join)
def test_they_line_up_through_choices_forks_and_breaks(cluster, session_id, engine, record):
    sim, rollout = serve(cluster, engine, record), opened(cluster, session_id, record)
    rollout.say("Begin.", n=3)
    other = rollout.fork()
    rollout.say("Go left.", n=2)
    other.say("Go right.")
    other.history[0]["content"] = "Begin again."
    other.say("Go on.")
    other.say("Finish.")
    assert problems(rollout) == [[]] * 8
    assert rollout.breaks() == 1
    for layout in ("packed", "turns"):
        samples = rollout.samples(layout=layout)
        assert sum(len(sample.trace_ids) for sample in samples) == 8
        for sample in samples:
            assert_lines_up(sample, sim, record)


@on_each_engine
def test_a_prefix_keeps_the_routing_of_the_weights_that_first_read_it(cluster, session_id, engine):
    serve(cluster, engine)
    rollout = opened(cluster, session_id, [EXPERTS])
    rollout.say("Begin.")
    cluster.swap(1)
    rollout.say("Go on.")
    [sample] = rollout.samples()
    held, context = sample.turn_spans[0][1] - 1, context_of(sample)
    assert sample.routed_experts.tolist() == routing(context, "v0")[:held] + routing(context, "v1")[held:]


@pytest.mark.slow
def test_the_flag_holds_for_every_session_and_through_a_restart(tmp_path):
    flags = [f"--record={entry}" for entry in ("routed_experts", CANDIDATES)]
    with Gateway(tmp_path, [], *flags) as gateway, cluster_on(gateway) as cluster:
        sim = serve(cluster)
        records = {"unopened": [EXPERTS, CANDIDATES], "own": [EXPERTS], "none": []}
        rollouts = [
            Rollout(gateway, "unopened"),
            opened(cluster, "own", [EXPERTS]),
            opened(cluster, "none", []),
        ]
        for rollout in rollouts:
            rollout.say(f"Begin {rollout.session_id}.")
        gateway.restart()
        gateway.http.post("/admin/workers", json={"url": sim.url, "worker_id": "w"})
        for rollout, record in zip(rollouts, records.values(), strict=True):
            rollout.say("Go on.")
            [sample] = rollout.samples()
            assert_lines_up(sample, sim, record)
            if record:
                assert first_rows_asked(rollout, sim) == [0, sample.turn_spans[0][1] - 1]


@on_each_engine
def test_a_turn_without_its_experts_is_untrainable_and_the_next_asks_for_all(cluster, session_id, engine):
    sim, rollout = serve(cluster, engine), opened(cluster, session_id, [EXPERTS])
    for layers in (LAYERS, 0, LAYERS):
        sim.configure(expert_layers=layers)
        rollout.say("Go on.")
    assert problems(rollout) == [[], ["signal_missing"], []]
    assert first_rows_asked(rollout, sim)[-1] == 0
    for sample in rollout.samples():
        assert_lines_up(sample, sim, [EXPERTS])


@on_each_engine
def test_rows_of_another_shape_are_not_joined_to_the_earlier_ones(cluster, session_id, engine):
    sim, rollout = serve(cluster, engine), opened(cluster, session_id, [EXPERTS])
    rollout.say("Begin.")
    sim.configure(expert_layers=LAYERS * 2)
    rollout.say("Go on.")
    assert problems(rollout) == [[], ["signal_missing"]]
    [sample] = rollout.samples()
    assert_lines_up(sample, sim, [EXPERTS])


def test_a_server_that_keeps_no_masks_gives_untrainable_turns(cluster, session_id):
    serve(cluster)
    rollout = opened(cluster, session_id, [MASK])
    rollout.say("Begin.")
    assert problems(rollout) == [["signal_missing"]]
    assert not rollout.samples()


@on_each_engine
def test_a_harness_that_skips_rows_gets_them_but_spoils_only_its_own_turn(cluster, session_id, engine):
    sim, rollout = serve(cluster, engine), opened(cluster, session_id, [EXPERTS])
    keys = {"routed_experts_prompt_start": 3}
    keys = keys if engine == "vllm" else {"return_routed_experts": True, "routed_experts_start_len": 3}
    for _ in range(2):
        [reply] = rollout.say("Go on.", **keys)
        assert reply.get("sglext", reply["choices"][0])["routed_experts"]
        rollout.say("Go on.")
    assert problems(rollout) == [["signal_missing"], [], [], []]
    [sample] = rollout.samples()
    assert_lines_up(sample, sim, [EXPERTS])


@in_each_dialect
def test_masks_without_top_k_are_refused_before_the_engine_hears_of_them(cluster, session_id, call):
    sim = serve(cluster, record=[MASK])
    cluster.gateway.post("/sessions", session_id=session_id, record=MASK)
    rollout = Rollout(cluster.gateway, session_id, *call)
    response = rollout.send([{"role": "user", "content": "Begin."}])
    assert response.status_code == 400
    assert "top_k" in response.text
    assert not rollout.bodies(sim)


@pytest.mark.parametrize(
    ("record", "pins"),
    [
        (MASK, {"top_k": -1}),
        (MASK, {"temperature": 0}),
        ("top_logprobs", {}),
        ("top_logprobs=0", {}),
        ("x", {}),
    ],
)
def test_a_session_that_cannot_be_recorded_is_not_opened(gateway, record, pins):
    response = gateway.http.post("/sessions", json={"record": record, "sampling_params": pins})
    assert response.status_code == 400
    assert "record" in response.text


@pytest.mark.parametrize(
    ("options", "record"), [({"scale_out": False}, MASK), ({"engine": "sglang"}, "routed_experts")]
)
def test_an_engine_that_cannot_give_a_signal_is_not_asked(cluster, session_id, options, record):
    sim, rollout = serve(cluster, **options), opened(cluster, session_id, [record])
    [refusal] = documents_in(rollout.send([{"role": "user", "content": "Begin."}]).content)
    assert refusal["error"]["code"] == "signal_unavailable"
    assert not rollout.bodies(sim)


def test_experts_and_top_logprobs_need_no_token_route(cluster, session_id):
    record = [EXPERTS, CANDIDATES]
    sim, rollout = serve(cluster, scale_out=False), opened(cluster, session_id, record, "messages", True)
    rollout.say("Begin.")
    rollout.say("Go on.")
    [sample] = rollout.samples()
    assert_lines_up(sample, sim, record)


@pytest.mark.parametrize(
    "opening",
    [b"\xef\xbb\xbf{", b'{"x":NaN,', b'{"x":"\\ud83d",'],
    ids=["byte-order mark", "NaN", "half an emoji"],
)
def test_the_token_route_takes_a_body_that_is_not_strict_json(cluster, session_id, opening):
    sim, rollout = serve(cluster, record=[MASK]), opened(cluster, session_id, [MASK])
    body = opening + b'"messages":[{"role":"user","content":"Begin."}],"kv_transfer_params":{"a":1}}'
    path = f"/sessions/{session_id}/v1/chat/completions"
    reply = cluster.gateway.http.post(path, content=body, headers={"x-request-id": session_id})
    assert reply.status_code == 200
    assert rollout.bodies(sim)[-1]["kv_transfer_params"] == {"a": 1}
    [sample] = rollout.samples()
    assert_lines_up(sample, sim, [MASK])


def test_they_line_up_beside_images(cluster, session_id):
    sim, rollout = serve(cluster, record=ALL, vision=True), opened(cluster, session_id, ALL)
    for seed in range(3):
        rollout.say("Look.", screenshot(seed))
    [sample] = rollout.samples()
    assert_lines_up(sample, sim, ALL)


def test_the_forced_end_of_a_thought_is_masked_and_has_no_rows(cluster, session_id):
    sim, rollout = serve(cluster, record=ALL, thinking=True), opened(cluster, session_id, ALL)
    rollout.say("Begin.", thinking_token_budget=3)
    [sample], [end] = rollout.samples(), sim.tokenizer.encode("</think>")
    assert sample.loss_mask[sample.token_ids == end].tolist() == [0]
    assert len(sample.top_token_ids) == len(sample.sampling_mask_offsets) - 1 == sample.loss_mask.sum()


def test_where_tokens_are_named_by_id_a_thinking_budget_is_noted(cluster, session_id):
    serve(cluster, thinking=True)
    rollout = opened(cluster, session_id, [CANDIDATES])
    rollout.say("Begin.", thinking_token_budget=3)
    assert "forced_tokens" in rollout.samples()[0].notes


def test_a_turn_keeps_its_mask_when_the_wait_for_a_prompt_runs_out(tmp_path, session_id):
    with Gateway(tmp_path, [], "--bridge-timeout-s=1e-9") as gateway, cluster_on(gateway) as cluster:
        sim, rollout = serve(cluster, record=[MASK]), opened(cluster, session_id, [MASK])
        rollout.say("Begin.")
        assert any("bridge_timeout_s" in note for note in rollout.traces()[0]["notes"])
        [sample] = rollout.samples()
        assert_lines_up(sample, sim, [MASK])
