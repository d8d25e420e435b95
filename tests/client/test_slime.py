"""The plug-in for slime, under a stand-in for slime and on simulated SGLang."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from gateway.client import PaneError, PaneWarning
from gateway.simulator import Options, running
from tests.client.test_driver import ASK
from tests.support.cluster import logprobs_under
from tests.support.gateway import Gateway, eventually
from tests.support.slime_stand_in import Sample, paused_for_sync, slime_on


@pytest.fixture(scope="module")
def sim():
    options = Options(
        engine="sglang",
        weights="v1",
        weight_version="1",
        expert_layers=3,
        sampling_masks=True,
        stale_cache_spoils=True,
    )
    with running(options) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--weight-versions=engine") as started:
        yield started


@pytest.fixture
def slime(gateway, sim, monkeypatch):
    monkeypatch.setenv("PANE_URL", gateway.url)
    with slime_on(sim.url) as slime:
        yield slime


def say(session, *texts, **keys):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    body = {"model": session.model, "messages": messages, "temperature": 0.1, **keys}
    url = f"{session.base_url}/chat/completions"
    reply = httpx.post(url, json=body, timeout=120, trust_env=False, verify=False)
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def agent(session, sample):
    """The prompt is what to do, and then the reward."""
    action, reward = sample.prompt.split()
    if action == "crash":
        raise RuntimeError("the sandbox is gone")
    first = say(session, sample.prompt)
    say(session, *(["A summary."] if action == "rewrite" else [sample.prompt, first, "Go on."]))
    return float(reward)


def session_of(row):
    return row.metadata["pane"]["session_id"]


def sync(sim):
    version = int(sim.state()["weight_version"]) + 1
    with paused_for_sync(sim.url) as engine:
        load = {"model_path": f"v{version}", "weight_version": str(version), "flush_cache": False}
        engine.post("/update_weights_from_disk", json=load).raise_for_status()
    return version


def assert_sampled_by(row, version):
    start = len(row.tokens) - row.response_length
    scores = logprobs_under([version] * row.response_length, row.tokens[:start], row.tokens[start:])
    assert row.rollout_log_probs == [score * mask for score, mask in zip(scores, row.loss_mask, strict=True)]
    assert row.weight_versions == [str(version)]


def test_each_rollout_counts_once_in_its_group_and_a_failed_one_not_at_all(slime, gateway):
    groups = ["crash 0", "rewrite 3", "talk 1"], ["talk 5", "talk 5", "crash 0"]
    with pytest.warns(PaneWarning, match="the sandbox is gone"):
        rollouts = slime.round(slime.plug_in.Generate(agent), *groups, temperature=0.7)
    rows = [row for rollout in rollouts for row in rollout]
    assert [row.rollout_id for row in rows] == [0, 1, 1, 2, 3, 4, 5]
    assert slime.plug_in.advantages(slime.args, rows) == ([0, 3, 3, 1, 5, 5, 0], [0, 1, 1, -1, 0, 0, 0])
    slime.args.grpo_std_normalization = True
    assert slime.plug_in.advantages(slime.args, rows)[1][1] == pytest.approx(0.5**0.5, abs=1e-5)
    assert (rows[0].status, rows[0].loss_mask) == (Sample.Status.FAILED, [0])
    kept = [slime.plug_in.rewards_differ(slime.args, group).keep for group in (rollouts[:3], rollouts[3:])]
    assert kept == [True, False]
    assert gateway.get(f"/sessions/{session_of(rows[1])}")["sampling_params"]["temperature"] == 0.7

    assert slime.plug_in.end_round(0, slime.args, rows, {"slime's": 1}, 1.0)
    figures = [slime.logged[name] for name in ("slime's", "rollout/pane/reward", "rollout/pane/failed")]
    assert figures == [1, 3.5, 1 / 3]
    with pytest.raises(PaneError, match="No rollout of this batch"):
        slime.plug_in.advantages(slime.args, rollouts[0])


def test_it_starts_a_gateway_that_follows_slimes_syncs(slime, sim, monkeypatch):
    monkeypatch.delenv("PANE_URL")
    stops = []
    monkeypatch.setattr("atexit.register", stops.append)
    generate = slime.plug_in.Generate(agent)
    try:
        for _ in range(3):
            version = sync(sim)
            ((row,),) = slime.round(generate, ["talk 1"])
            assert_sampled_by(row, version)
    finally:
        for stop in stops:
            stop()


def test_a_turn_that_the_sync_aborts_is_redone_under_the_new_weights(slime, sim):
    generate = slime.plug_in.Generate(agent)
    slime.round(generate, ["talk 1"])
    sim.script(hold="synced", hold_at=2)
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(slime.round, generate, ["talk 1"])
        sim.wait(hold="synced")
        version = sync(sim)
        ((row,),) = playing.result()
    assert_sampled_by(row, version)


def test_pane_is_paused_while_slime_has_the_engines_memory(slime, sim, gateway):
    slime.args.offload_rollout = True
    generate = slime.plug_in.Generate(agent)
    (rows,) = slime.round(generate, ["talk 1"])
    slime.plug_in.end_round(0, slime.args, rows, None, 1.0)
    calls = len(sim.requests())
    version = sync(sim)
    assert gateway.get("/health")["paused"]
    assert [call["path"] for call in sim.requests()[calls:] if "generate" in call["path"]] == []
    ((row,),) = slime.round(generate, ["talk 1"])
    assert_sampled_by(row, version)


def test_slimes_abort_ends_the_rollouts_that_it_no_longer_needs(slime, sim, gateway):
    generate = slime.plug_in.Generate(agent)
    slime.round(generate, ["talk 1"])
    sim.script(hold="surplus", hold_at=2)
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(slime.round, generate, ["talk 1"])
        sim.wait(hold="surplus")
        slime.state.aborted = True
        ((row,),) = playing.result()
    assert row.status == Sample.Status.ABORTED
    assert gateway.get("/sessions")[0]["ended_by"] == "cancelled"
    eventually(lambda: gateway.get("/admin/workers")[0]["active_requests"] == 0)
    slime.state.aborted = False
    assert slime.round(generate, ["talk 1"])[0][0].status == Sample.Status.COMPLETED


def test_every_row_has_the_signals_that_slime_asks_for(slime):
    vars(slime.args).update(use_rollout_routing_replay=True, num_layers=3, moe_router_topk=2)
    vars(slime.args).update(rollout_top_p=0.9, rollout_top_k=5)
    generate = slime.plug_in.Generate(agent, failed_reward=-1)
    (failed,), (talked,) = slime.round(generate, ["crash 0", "talk 1"])
    for row in (failed, talked):
        offsets = row.rollout_top_p_token_offsets
        assert row.rollout_routed_experts.shape == (len(row.tokens) - 1, 3, 2)
        assert [offsets[at] < offsets[at + 1] for at in range(row.response_length)] == row.loss_mask
        assert offsets[-1] == len(row.rollout_top_p_token_ids)
    assert slime.plug_in.advantages(slime.args, [failed, talked])[1] == [-1, 1]

    vars(slime.args).update(rollout_top_p=1.0, use_score_centering=True, score_centering_top_k=2)
    for (row,) in slime.round(generate, ["crash 0", "talk 1"]):
        assert [len(ids) for ids in row.rollout_topk_token_ids] == [2] * row.response_length


def test_an_evaluation_has_one_sample_for_each_rollout(slime):
    slime.args.reward_key = "score"
    ((row,),) = slime.round(slime.plug_in.Generate(agent), ["rewrite 2"], evaluation=True)
    assert row.reward == {"score": 2}


def test_a_key_for_the_evaluations_reward_leaves_the_training_reward_a_number(slime):
    slime.args.eval_reward_key = "score"
    (low,), (high,) = slime.round(slime.plug_in.Generate(agent), ["talk 1", "talk 3"])
    assert slime.plug_in.advantages(slime.args, [low, high]) == ([1, 3], [-1, 1])


def test_a_command_sees_only_the_prompt_and_keeps_to_slimes_budget(slime):
    def reward(sample, ended):
        return int(ended.stdout) + len(sample.label)

    generate = slime.plug_in.Generate([sys.executable, "-c", ASK], reward)
    ((row,),) = slime.round(generate, ["four"], max_new_tokens=3)
    assert (row.reward, sum(row.loss_mask), row.status) == (14, 3, Sample.Status.TRUNCATED)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"custom_reward_post_process_path": None}, "slime.advantages"),
        ({"offload_rollout": True, "custom_rollout_log_function_path": None}, "slime.end_round"),
        ({"dynamic_sampling_filter_path": "slime.rollout.filter_hub.any"}, "slime.rewards_differ"),
        ({"partial_rollout": True}, "--partial-rollout"),
        ({"rollout_top_p": 0.9}, "--rollout-top-k"),
    ],
)
def test_a_run_that_would_go_wrong_is_refused(slime, arguments, advice):
    vars(slime.args).update(arguments)
    with pytest.raises(ValueError, match=advice):
        slime.round(slime.plug_in.Generate(agent), ["talk 1"])
