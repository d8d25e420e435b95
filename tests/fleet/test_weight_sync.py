"""Changing weights under running rollouts: no turn gets a wrong version, and no harness notices."""

import asyncio
import resource

import pytest

from tests.support.calls import CHAT, CHAT_STREAM, each_form
from tests.support.cluster import assert_sampled_by, cluster_on, counts, light_post, logprobs_under
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

LONG = "Say something about the weather. " * 20  # several cache blocks


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    flags = ("--health-interval-s", "0.1", "--pause-alarm-s", "0.3")
    with Gateway(tmp_path_factory.mktemp("gateway"), [], *flags) as started:
        yield started


def start_pause(cluster, mode, **keys):
    pausing = cluster.pool.submit(cluster.pause, mode, **keys)
    eventually(lambda: cluster.gateway.get("/health")["paused"])
    return pausing


def versions_in(samples):
    return {version for sample in samples for version in sample["weight_versions"]} - {-1}


@each_form([CHAT, CHAT_STREAM])
def test_turn_mode_lets_running_turns_finish_and_holds_new_ones(cluster, session_id, form):
    sim, late_id = cluster.add("a"), f"{session_id}-late"
    running = cluster.start_running(sim, session_id, form)
    pausing = start_pause(cluster, "turn")
    late = cluster.start_held(late_id, form)
    assert not pausing.done()
    sim.release(session_id)
    report = pausing.result()
    assert (counts(report), report["workers"], report["warnings"]) == ((1, 0, 0), ["a"], [])
    assert report["elapsed_s"] > 0
    assert cluster.calls(late_id) == []
    resumed = cluster.load_and_resume(1)
    assert resumed == {"weight_version": 1, "workers": ["a"], "cache_reset": {"a": True}, "warnings": []}
    assert_sampled_by(cluster.trace_of(session_id, running), 0)
    assert_sampled_by(trace := cluster.trace_of(late_id, late), 1)
    assert trace["held_ms"] > 0


@pytest.mark.parametrize("mode, timeout_s", [("turn", 0.05), ("rollout", 0.05), ("rewind", 600)])
def test_a_cut_turn_is_redone_under_the_new_weights(cluster, session_id, mode, timeout_s):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    assert counts(cluster.pause(mode, timeout_s=timeout_s)) == (0, 1, 0)
    sim.wait(running=0)
    cluster.wait_until_held(1)  # the redo passes the gate like any request
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, running), 1)
    assert len(cluster.gateway.traces(session_id)) == 1
    assert [(c["weights"], c["cancelled"]) for c in cluster.calls(session_id)] == [
        ("v0", True),
        ("v1", False),
    ]


def test_rollout_mode_serves_open_sessions_until_they_finish(cluster, gateway, session_id):
    cluster.add("a")
    cluster.turn(session_id)
    pausing = start_pause(cluster, "rollout")
    late = cluster.start_held(f"{session_id}-late")
    assert_sampled_by(cluster.turn(session_id, "And then?"), 0)
    assert_sampled_by(cluster.turn(f"{session_id}/subagent"), 0)
    gateway.post(f"/sessions/{session_id}/subagent/finish")
    assert not pausing.done()
    gateway.post(f"/sessions/{session_id}/finish", reward=0.5)
    assert (pausing.result()["cut"], pausing.result()["open_sessions"]) == (0, 0)
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(f"{session_id}-late", late), 1)
    assert {sample["reward"] for sample in gateway.samples(session_id)} == {0.5}


def test_rollout_mode_closes_to_open_sessions_at_its_timeout(cluster, session_id):
    cluster.add("a")
    cluster.turn(session_id)
    assert cluster.pause("rollout", timeout_s=0.05)["open_sessions"] == 1
    following = cluster.start_held(session_id)
    assert counts(cluster.pause("rollout")) == (0, 0, 0)  # a repeat does not open the gate again
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, following), 1)


def continue_across_a_swap(cluster, sim, session_id, form=CHAT):
    running = cluster.start_running(sim, session_id, form)
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    sim.release(session_id)
    assert sim.state()["paused"]
    assert cluster.load_and_resume(1)["warnings"] == []
    trace = cluster.trace_of(session_id, running)
    assert len(cluster.calls(session_id)) == 1
    versions = [0, 0] + [1] * (len(trace["completion_token_ids"]) - 2)
    assert trace["logprobs"] == logprobs_under(
        versions, trace["prompt_token_ids"], trace["completion_token_ids"]
    )
    return trace, versions


@each_form([CHAT, CHAT_STREAM])
def test_continue_mode_gives_each_token_the_version_that_the_engine_reports(
    cluster, gateway, session_id, form
):
    sim = cluster.add("a", return_weight_versions=True)
    trace, versions = continue_across_a_swap(cluster, sim, session_id, form)
    assert (trace["trainable"], len(trace["version_spans"])) == (True, 2)
    [sample] = gateway.samples(session_id)
    assert sample["weight_versions"] == [-1] * len(trace["prompt_token_ids"]) + versions
    assert gateway.samples(session_id, min_version=1) == []


def test_continue_mode_marks_the_turn_mixed_if_the_engine_reports_nothing(cluster, gateway, session_id):
    trace, _ = continue_across_a_swap(cluster, cluster.add("a"), session_id)
    assert (trace["trainable"], trace["problems"]) == (False, ["mixed_versions: from 0 to 1"])
    assert (trace["weight_version"], trace["final_version"]) == (0, 1)
    assert gateway.samples(session_id) == []
    assert versions_in(gateway.samples(session_id, include_mixed=True)) == {0}


def test_continue_mode_without_dev_mode_cuts_and_warns(cluster, session_id):
    running = cluster.start_running(cluster.add("a", dev_mode=False), session_id)
    report = cluster.pause("continue")
    assert counts(report) == (0, 1, 0)
    assert "cannot freeze" in report["warnings"][0]
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, running), 1)


@pytest.mark.slow
def test_frozen_turns_are_cut_if_their_cache_cannot_be_reset(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    cluster.pause("continue")
    sim.configure(dev_mode=False)
    resumed = cluster.load_and_resume(1)
    assert resumed["cache_reset"] == {"a": False, "b": True}
    assert "frozen turns are cut" in resumed["warnings"][0]
    assert not cluster.worker("a")["in_service"]
    assert cluster.worker("a")["fault"] == "its engine has not resumed after a pause"
    sim.configure(dev_mode=True)
    eventually(lambda: cluster.worker("a")["in_service"])
    assert not sim.state()["paused"]
    assert_sampled_by(cluster.trace_of(session_id, running), 1)


def test_a_resume_that_overtakes_a_pause_makes_it_fail(cluster, gateway, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    pausing = start_pause(cluster, "turn")
    assert cluster.resume(None)["weight_version"] == 0
    refused = pausing.exception().response
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "resumed_meanwhile")
    sim.release(session_id)
    assert_sampled_by(cluster.trace_of(session_id, running), 0)


@pytest.mark.parametrize("reset", ["works", "answers false", "is not served"])
def test_no_entry_of_the_old_cache_is_hit(cluster, gateway, session_id, reset):
    sim = cluster.add("a", dev_mode=reset != "is not served")
    if reset == "answers false":  # as it does while anything runs
        body = CHAT.body(sim={"hold": "bystander", "hold_at": 1})
        cluster.pool.submit(CHAT.send_directly, gateway, sim, body)
        sim.wait(hold="bystander")
    for version in (1, 2):
        cluster.turn(session_id, LONG)
        cluster.turn(session_id, LONG)
        assert cluster.calls(session_id)[-1]["cached_tokens"] > 0
        assert cluster.swap(version)["cache_reset"] == {"a": reset == "works"}
        assert_sampled_by(cluster.turn(session_id, LONG), version)
        assert cluster.calls(session_id)[-1]["cached_tokens"] == 0
    assert sim.state()["stale_hits"] == 0


def test_reuse_keeps_the_old_cache(cluster, session_id):
    sim = cluster.add("a")
    cluster.turn(session_id, LONG)
    assert cluster.swap(1, kv="reuse")["cache_reset"] == {}
    assert cluster.turn(session_id, LONG)["weight_version"] == 1
    assert sim.state()["stale_hits"] == 1


def test_the_salt_keeps_apart_what_the_harness_keeps_apart(cluster, session_id):
    cluster.add("a")
    for version in (1, 2):
        cluster.swap(version)
        for own in ("one", "two", "x" * 128, "x" * 127 + "y"):
            cluster.turn(session_id, cache_salt=own)
    salts = {call["cache_salt"] for call in cluster.calls(session_id)}
    assert len(salts) == 8
    assert max(map(len, salts)) <= 128


def test_pause_and_resume_can_be_repeated(cluster, session_id):
    cluster.add("a")
    assert counts(cluster.pause()) == counts(cluster.pause()) == (0, 0, 0)
    assert cluster.load_and_resume(1)["workers"] == ["a"]
    cluster.turn(session_id, LONG)
    assert cluster.resume(1) == {"weight_version": 1, "workers": [], "cache_reset": {}, "warnings": []}
    assert_sampled_by(cluster.turn(session_id, LONG), 1)
    assert cluster.calls(session_id)[-1]["cached_tokens"] > 0


@pytest.mark.parametrize(
    "route, body, status",
    [
        ("pause", {"mode": "later"}, 400),
        ("pause", {"worker": ["a"]}, 400),
        ("pause", {"workers": []}, 400),
        ("pause", {"workers": ["nobody"]}, 404),
        ("resume", {}, 400),
        ("resume", {"weight_version": -1}, 400),
        ("resume", {"weight_version": 1, "kv": "keep"}, 400),
    ],
)
def test_a_bad_call_changes_nothing(gateway, route, body, status):
    assert gateway.http.post(f"/admin/{route}", json=body).status_code == status
    health = gateway.get("/health")
    assert (health["paused"], health["weight_version"]) == (False, 0)


def test_a_rolling_update_keeps_the_other_workers_serving(cluster, session_id):
    cluster.add("a")
    cluster.turn(session_id)
    cluster.add("b")
    assert cluster.pause(workers=["a"])["workers"] == ["a"]
    waiting = cluster.start_held(session_id)
    assert_sampled_by(elsewhere := cluster.turn(), 0)
    assert elsewhere["worker_id"] == "b"
    cluster.load_and_resume(1, workers=["a"])
    assert_sampled_by(cluster.trace_of(session_id, waiting), 1)
    assert_sampled_by(cluster.turn(elsewhere["session_id"]), 0)
    cluster.swap(1, workers=["b"])
    assert_sampled_by(cluster.turn(elsewhere["session_id"]), 1)


def test_a_worker_added_during_a_pause_joins_it(cluster, session_id):
    cluster.add("a")
    cluster.pause()
    cluster.add("b")
    held = cluster.start_held(session_id)
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, held), 1)


def test_a_new_version_without_a_pause_makes_running_turns_mixed(cluster, gateway, session_id):
    sim = cluster.add("a", return_weight_versions=True)
    running = cluster.start_running(sim, session_id)
    cluster.load(1)
    gateway.post("/admin/weight_version", weight_version=1)
    sim.release(session_id)
    assert cluster.trace_of(session_id, running)["problems"] == ["mixed_versions: from 0 to 1"]
    assert_sampled_by(cluster.turn(), 1)


def test_a_pause_shows_in_health_and_metrics_and_raises_an_alarm(cluster, gateway, session_id):
    cluster.add("a")
    cluster.pause()
    held = cluster.start_held(session_id)
    eventually(lambda: gateway.get("/health")["pause_alarm"])
    assert gateway.get("/health")["paused_s"] >= 0.3
    scrape = Scrape(gateway)
    assert scrape("pane_pause_alarm") == scrape("pane_worker_paused") == scrape("pane_requests_held") == 1
    assert scrape("pane_paused_seconds") >= 0.3
    cluster.load_and_resume(7)
    cluster.trace_of(session_id, held)
    health, scrape = gateway.get("/health"), Scrape(gateway)
    assert (health["paused"], health["pause_alarm"], health["held_requests"]) == (False, False, 0)
    assert scrape("pane_pause_alarm") == scrape("pane_worker_paused") == scrape("pane_paused_seconds") == 0
    assert (
        health["weight_version"] == scrape("pane_weight_version") == scrape("pane_worker_weight_version") == 7
    )


def test_samples_can_be_filtered_by_staleness(cluster, gateway, session_id):
    cluster.add("a")
    messages = []
    for version in (1, 2, 3):
        messages.append({"role": "user", "content": "Go on."})
        messages.append(gateway.chat(session_id, messages).json()["choices"][0]["message"])
        cluster.swap(version)
    assert versions_in(gateway.samples(session_id)) == {0, 1, 2}
    assert versions_in(gateway.samples(session_id, min_version=1)) == {1, 2}
    assert versions_in(gateway.samples(session_id, max_staleness=1)) == {2}
    assert gateway.samples(session_id, max_staleness=0) == []


@pytest.mark.parametrize("mishap", ["missed the update", "restarted"])
def test_a_worker_with_unknown_weights_gets_nothing_until_it_is_restored(cluster, gateway, mishap):
    sim = cluster.add("a")
    cluster.add("b")
    if mishap == "restarted":
        cluster.swap(1)
        sim.kill()
        eventually(lambda: not cluster.worker("a")["healthy"])
        cluster.replace("a")
    else:
        sim.configure(healthy=False)
        eventually(lambda: not cluster.worker("a")["healthy"])
        cluster.pause()
        cluster.load(1, ["b"])
        assert "worker a" in cluster.resume(1)["warnings"][0]
        sim.configure(healthy=True)
    eventually(lambda: cluster.worker("a")["healthy"])
    assert "restore it" in cluster.worker("a")["fault"]
    for _ in range(3):
        assert_sampled_by(cluster.turn(), 1)
    assert gateway.http.post("/admin/workers/a/restore", json={}).json()["error"]["code"] == "version_needed"
    cluster.load(1, ["a"])
    assert cluster.restore("a", weight_version=1)["in_service"]
    assert_sampled_by(trace := cluster.turn(), 1)
    assert trace["worker_id"] == "a"


def test_a_repeated_resume_does_not_vouch_for_a_worker_that_missed_the_first(cluster):
    sim = cluster.add("a")
    cluster.add("b")
    sim.configure(healthy=False)
    eventually(lambda: not cluster.worker("a")["healthy"])
    cluster.pause()
    cluster.load(1, ["b"])
    cluster.resume(1)
    sim.configure(healthy=True)
    assert cluster.resume(1)["workers"] == []
    assert not cluster.worker("a")["in_service"]
    cluster.swap(2)
    assert cluster.worker("a")["in_service"]


@pytest.mark.slow
def test_a_pause_outlives_a_restart_and_its_hold_has_a_limit(tmp_path, session_id):
    with Gateway(tmp_path, [], "--hold-timeout-s", "0.2") as gateway, cluster_on(gateway) as cluster:
        cluster.add("a", dev_mode=False)
        cluster.swap(1)
        cluster.turn(session_id, LONG)
        cluster.pause()
        gateway.restart()
        health = gateway.get("/health")
        assert (health["paused"], health["weight_version"]) == (True, 1)
        refused = cluster.start(session_id).result()
        assert (refused.status, refused.error["code"]) == (503, "held_too_long")
        assert gateway.traces(session_id)[-1]["trainable"] is False
        assert len(cluster.calls(session_id)) == 1
        cluster.load_and_resume(2)
        assert_sampled_by(cluster.turn(session_id, LONG), 2)
        assert cluster.calls(session_id)[-1]["cached_tokens"] == 0


async def test_no_request_slips_past_a_closing_gate(cluster, gateway, session_id):
    sim, swapping = cluster.add("a", token_delay_s=0.001, reply_words=3), True

    async def keep_asking(name):
        while swapping:
            assert (await light_post(gateway, CHAT.path(name), CHAT.body())).status == 200

    def swap_often():
        for version in range(1, 11):
            sim.wait(requests=sim.state()["requests"] + 4)
            cluster.pause()
            at_rest = sim.state()
            assert at_rest["running"] == at_rest["waiting"] == 0
            cluster.wait_until_held(len(names))
            assert sim.state()["requests"] == at_rest["requests"]
            cluster.load_and_resume(version)

    names = [f"{session_id}-{number}" for number in range(8)]
    asking = asyncio.gather(*map(keep_asking, names))
    await asyncio.to_thread(swap_often)
    swapping = False
    await asking
    traces = gateway.post("/traces/query", session_ids=names)
    assert {trace["weight_version"] for trace in traces} == set(range(11))
    for trace in traces:
        assert_sampled_by(trace, trace["weight_version"])


@pytest.mark.slow
async def test_control_calls_get_through_with_a_thousand_streams_open(cluster, gateway, session_id):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    sim = cluster.add("a", tap=False)
    body = CHAT_STREAM.body(max_tokens=2, sim={"hold": "all", "hold_at": 1})
    streams = asyncio.gather(
        *(light_post(gateway, CHAT.path(f"{session_id}-{n}"), body) for n in range(1000))
    )
    await asyncio.to_thread(sim.wait, "all", count=1000, timeout_s=60)
    assert counts(cluster.pause("continue")) == (0, 0, 1000)
    assert cluster.load_and_resume(1)["cache_reset"] == {"a": True}
    sim.release("all")
    assert all(answer.content.endswith(b"data: [DONE]\n\n") for answer in await streams)


def test_a_resume_that_names_nobody_leaves_unpaused_workers_alone(cluster):
    cluster.add("a"), cluster.add("b")
    cluster.pause(workers=["a"])
    assert [cluster.resume(1)["workers"] for _ in range(2)] == [["a"], []]
    assert [cluster.worker(name)["weight_version"] for name in "ab"] == [1, 0]


def test_a_turn_frozen_on_a_draining_worker_is_redone(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    draining = cluster.pool.submit(cluster.drain, "a")
    eventually(lambda: cluster.worker("a")["drained"])
    cluster.pause("continue")
    sim.release(session_id)
    cluster.load_and_resume(1)
    draining.result()
    assert_sampled_by(cluster.trace_of(session_id, running), 1)


def test_a_restore_can_bring_the_latest_version(cluster):
    cluster.add("a"), cluster.add("b"), cluster.drain("a"), cluster.drain("b")
    cluster.restore("a", weight_version=5)
    assert cluster.gateway.get("/admin/weight_version") == {"weight_version": 5}
    assert cluster.gateway.http.post("/admin/workers/b/restore").status_code == 409


def test_an_open_session_finishes_elsewhere_if_its_worker_dies_in_a_rollout_pause(cluster, session_id):
    cluster.add("a"), cluster.add("b")
    home = cluster.turn(session_id)["worker_id"]
    pausing = start_pause(cluster, "rollout")
    cluster.sims[home].kill()
    assert cluster.turn(session_id)["worker_id"] != home
    cluster.gateway.post(f"/sessions/{session_id}/finish")
    assert pausing.result()["open_sessions"] == 0


def test_a_turn_that_waits_for_its_bridge_never_reaches_a_restarted_worker(cluster, session_id):
    gateway, ask = cluster.gateway, {"role": "user", "content": "Hi"}
    sim = cluster.add("a", version=1)
    messages = [ask, gateway.chat(session_id, [ask]).json()["choices"][0]["message"], ask]
    cluster.add("b", version=1)
    recorder = gateway.child("recorder")
    recorder.suspend()
    try:
        answer = cluster.pool.submit(gateway.chat, session_id, messages)
        eventually(lambda: cluster.worker("a")["active_requests"])
        sim.kill()
        eventually(lambda: not cluster.worker("a")["healthy"])
        cluster.replace("a").configure(weights="v0")
    finally:
        recorder.resume()
    assert answer.result().status_code == 200
    assert_sampled_by(gateway.traces(session_id)[-1], 1)
