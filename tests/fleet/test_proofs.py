"""A worker serves under a version only if nothing shows that it holds other weights."""

import pytest

from gateway.client import Client, PaneWarning
from gateway.simulator import Options, Simulator, running
from tests.support.calls import CHAT, CHAT_STREAM, each_form
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.gateway import Gateway, eventually

# What a worker may have to show a restart by.
SIGNS = {
    "metric": {"dev_mode": False},
    "label": {"start_time_metric": False},
    "nothing": {"start_time_metric": False, "dev_mode": False},
}
each_sign = pytest.mark.parametrize("options", SIGNS.values(), ids=SIGNS)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--health-interval-s", "0.1") as started:
        yield started


def in_service(cluster):
    return [worker["worker_id"] for worker in cluster.gateway.get("/admin/workers") if worker["in_service"]]


def assert_all_turns_have(cluster, version):
    for _ in range(4):
        assert_sampled_by(cluster.turn(), version)


def restart(cluster, worker_id):
    cluster.sims[worker_id].kill()
    eventually(lambda: not cluster.worker(worker_id)["healthy"])
    sim = cluster.replace(worker_id)
    eventually(lambda: cluster.worker(worker_id)["healthy"])
    return sim


@pytest.mark.parametrize("missed", [["b"], ["a", "c"]], ids="".join)
def test_a_worker_that_missed_the_load_is_out_until_it_is_loaded(cluster, missed):
    for name in "abc":
        cluster.add(name)
    cluster.swap(1)
    loaded = sorted(set("abc") - set(missed))
    cluster.pause()
    cluster.load(2, loaded)
    resumed = cluster.resume(2)
    assert sorted(resumed["out_of_service"]) == missed
    assert "still holds the weights of version 1" in resumed["warnings"][0]
    assert in_service(cluster) == loaded
    left = cluster.worker(missed[0])
    assert (left["weight_version"], left["fault"]) == (1, resumed["out_of_service"][missed[0]])
    assert_all_turns_have(cluster, 2)
    assert not cluster.restore(missed[0], weight_version=2)["in_service"]  # saying so does not make it so
    cluster.load(2)
    assert "out_of_service" not in cluster.resume(2)
    assert in_service(cluster) == list("abc")
    assert_all_turns_have(cluster, 2)


def test_the_client_warns_of_it(cluster, gateway):
    cluster.add("a"), cluster.add("b")
    with (
        Client(gateway.url) as client,
        pytest.warns(PaneWarning, match="worker b: it still"),
        client.weight_sync(1),
    ):
        cluster.load(1, ["a"])


def test_a_rolling_update_is_held_against_the_workers_before_it(cluster):
    cluster.add("a"), cluster.add("b")
    cluster.swap(1, workers=["a"])
    cluster.pause(workers=["b"])
    assert list(cluster.resume(1, workers=["b"])["out_of_service"]) == ["b"]


def test_a_new_version_without_a_pause_is_proved_too(cluster, gateway):
    cluster.add("a"), cluster.add("b")
    cluster.load(1, ["a"])
    gateway.post("/admin/weight_version", weight_version=1)
    assert in_service(cluster) == ["a"]
    cluster.load(1, ["b"])
    eventually(lambda: in_service(cluster) == ["a", "b"])
    assert_all_turns_have(cluster, 1)


@each_form([CHAT, CHAT_STREAM])
def test_a_frozen_turn_on_a_worker_that_missed_the_load_is_not_trained(cluster, gateway, session_id, form):
    sim = cluster.add("a", return_weight_versions=True)
    running_turn = cluster.start_running(sim, session_id, form)
    cluster.add("b")
    cluster.pause("continue")
    sim.release(session_id)
    cluster.load(1, ["b"])
    assert list(cluster.resume(1)["out_of_service"]) == ["a"]
    running_turn.result()
    [trace] = gateway.traces(session_id)
    if form.stream:
        assert trace["status"] == "aborted"
    else:
        assert_sampled_by(trace, 1)


def test_an_empty_step_is_reported_and_goes_on(cluster):
    cluster.add("a"), cluster.add("b")
    cluster.pause()
    resumed = cluster.resume(1)
    assert (resumed["unchanged"], in_service(cluster)) == (True, ["a", "b"])
    assert "no worker shows new weights" in resumed["warnings"][0]


def test_weights_that_were_said_to_be_unchanged_must_be(cluster):
    cluster.add("a")
    cluster.swap(1)
    cluster.pause()
    cluster.load(2)
    assert "not those that it held" in cluster.resume(None)["out_of_service"]["a"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"nan_logprobs": True}, "NaN"), ({"weights": "corrupt"}, "far from those of its peers")],
)
def test_a_bad_load_is_caught(cluster, change, fault):
    for name in "abc":
        cluster.add(name)
    cluster.pause()
    cluster.load(1)
    cluster.sims["b"].configure(**change)
    assert fault in cluster.resume(1)["out_of_service"]["b"]
    assert in_service(cluster) == ["a", "c"]


@each_sign
@pytest.mark.parametrize("peers", ["", "b"], ids=["alone", "with a peer"])
def test_a_worker_that_restarts_during_the_pause_is_out(cluster, options, peers):
    for name in ("a", *peers):
        cluster.add(name, **options)
    cluster.sims["a"].kill()
    eventually(lambda: not cluster.worker("a")["healthy"])
    cluster.pause()
    for name in peers:
        cluster.load(2, [name])
    cluster.replace("a")
    assert list(cluster.resume(2)["out_of_service"]) == ["a"]
    assert in_service(cluster) == list(peers)


@each_sign
def test_a_restart_is_seen_and_only_the_right_weights_end_the_doubt(cluster, options):
    cluster.add("a", stale_cache_spoils=True, **options)
    cluster.swap(7)
    restart(cluster, "a")
    eventually(lambda: cluster.worker("a")["fault"])
    assert cluster.start("refused").result().status == 503
    cluster.pause()
    assert list(cluster.resume(8)["out_of_service"]) == ["a"]
    assert cluster.swap(9)["warnings"] == []
    assert_all_turns_have(cluster, 9)


@each_sign
def test_an_outage_without_a_restart_costs_no_worker(cluster, options):
    sim = cluster.add("a", **options)
    cluster.swap(7)
    sim.configure(healthy=False)
    eventually(lambda: not cluster.worker("a")["healthy"])
    sim.configure(healthy=True)
    eventually(lambda: in_service(cluster) == ["a"])
    assert_all_turns_have(cluster, 7)


def test_a_restart_between_two_checks_is_seen_at_once(tmp_path):
    with Gateway(tmp_path, [], "--health-interval-s", "60") as gateway, cluster_on(gateway) as cluster:
        cluster.add("a")
        cluster.swap(1)
        cluster.sims["a"].kill()
        cluster.replace("a")
        eventually(lambda: not in_service(cluster), timeout_s=10)


def test_the_label_is_set_unless_the_trainer_sets_it(cluster):
    ours, theirs = cluster.add("a"), cluster.add("b")
    cluster.pause()
    theirs.configure(weight_version="step-100")
    cluster.load_and_resume(1)
    assert [sim.state()["weight_version"] for sim in (ours, theirs)] == ["1", "step-100"]


def test_a_worker_that_was_removed_does_not_return_with_the_latest_version(cluster, gateway):
    sim = cluster.add("a")
    gateway.http.delete("/admin/workers/a").raise_for_status()
    cluster.resume(5)
    assert "it left at version 0" in gateway.post("/admin/workers", url=sim.url, worker_id="a")["fault"]
    cluster.load(5)
    assert gateway.post("/admin/workers", url=sim.url, worker_id="a", weight_version=5)["in_service"]
    assert_all_turns_have(cluster, 5)


@pytest.mark.parametrize("fingerprint", ["on", "off"])
@pytest.mark.slow
def test_nor_does_a_flags_worker_after_a_restart_of_pane(tmp_path, fingerprint):
    with (
        running(Options(weights="v0")) as gone,
        running(Options(weights="v0")) as kept,
        Gateway(tmp_path, [gone.url, kept.url], "--fingerprint", fingerprint) as gateway,
    ):
        gateway.http.delete(
            f"/admin/workers/{gateway.get('/admin/workers')[0]['worker_id']}"
        ).raise_for_status()
        gateway.post("/admin/pause")
        kept.configure(weights="v5")
        gateway.post("/admin/resume", weight_version=5)
        gateway.restart()
        assert [worker["in_service"] for worker in gateway.get("/admin/workers")] == [False, True]


def test_without_fingerprints_nothing_is_scored_and_only_a_caller_clears_a_doubt(tmp_path):
    flags = ("--fingerprint=off", "--exact-tokens=off", "--health-interval-s=0.1")
    with (
        Gateway(tmp_path, [], *flags) as gateway,
        cluster_on(gateway) as cluster,
    ):
        sim = cluster.sims["a"] = Simulator(Options(weights="v0"))
        gateway.post("/admin/workers", url=sim.url, worker_id="a")
        cluster.swap(1)
        assert sim.requests() == []
        restart(cluster, "a")
        assert list(cluster.swap(2)["out_of_service"]) == ["a"]
        assert "out_of_service" not in cluster.resume(2, workers=["a"])
        assert_all_turns_have(cluster, 2)


def test_a_worker_that_cannot_be_scored_serves_with_a_warning(cluster, gateway):
    sim = cluster.add("a")
    cluster.pause()
    gateway.http.post(f"{sim.url}/pause?mode=keep").raise_for_status()
    assert "taken on trust: its engine is paused" in cluster.load_and_resume(1)["warnings"][0]
    gateway.http.post(f"{sim.url}/resume").raise_for_status()
    assert_all_turns_have(cluster, 1)


def test_a_rolling_update_whose_first_worker_missed_the_load_loses_that_one(cluster):
    for name in "abc":
        cluster.add(name)
    cluster.swap(1)
    cluster.pause(workers=["a"])
    assert cluster.resume(2, workers=["a"])["unchanged"]
    for name in "bc":
        cluster.swap(2, workers=[name])
    assert in_service(cluster) == ["b", "c"]
    assert_all_turns_have(cluster, 2)


def test_a_trainer_that_restarts_its_engines_is_told_that_they_are_taken_on_trust(cluster):
    cluster.add("a")
    cluster.pause()
    restart(cluster, "a")
    cluster.load(1)
    assert "taken on trust" in cluster.resume(1)["warnings"][0]
    assert_all_turns_have(cluster, 1)


def test_two_workers_that_disagree_return_once_both_are_loaded(cluster):
    cluster.add("a"), cluster.add("b")
    cluster.pause()
    cluster.load(1)
    cluster.sims["b"].configure(weights="corrupt")
    assert "b" in cluster.resume(1)["out_of_service"]
    cluster.load(1)
    assert "out_of_service" not in cluster.resume(1)
    assert in_service(cluster) == ["a", "b"]
