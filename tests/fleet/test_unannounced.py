"""A trainer changes the weights, and does not tell Pane."""

import httpx
import pytest

from tests.support.calls import CHAT, CHAT_STREAM, each_form
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.gateway import Gateway, eventually


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("unannounced"), [], "--health-interval-s=0.3") as gateway:
        yield gateway


def directly(sim, path):
    httpx.post(sim.url + path, trust_env=False).raise_for_status()


def fall_asleep(cluster, sim):
    directly(sim, "/pause?mode=keep")
    eventually(lambda: "asleep" in (cluster.worker("a")["fault"] or ""))


def assert_unknown(trace, cause):
    [problem] = trace["problems"]
    assert problem.startswith("mixed_versions") and cause in problem


@pytest.mark.parametrize("version", [0, 3])
def test_a_new_label_makes_turns_untrainable_until_a_version_is_announced(cluster, session_id, version):
    sim = cluster.add("a", version)
    cluster.turn(session_id)
    sim.configure(weights="v9", weight_version="step-9")
    assert_unknown(cluster.turn(), "label changed to 'step-9'")  # read before any poll need have seen it
    assert_unknown(cluster.turn(), "label changed")
    assert "step-9" in cluster.worker("a")["unannounced"]
    assert_sampled_by(cluster.gateway.traces(session_id)[0], version)

    cluster.gateway.post("/admin/weight_version", weight_version=9)
    assert_sampled_by(cluster.turn(), 9)
    assert cluster.worker("a")["unannounced"] is None


def test_samples_never_hold_a_turn_from_after_the_change(cluster, session_id):
    cluster.add("a").configure(weights="v9", weight_version="9")
    assert cluster.start(session_id).result().status == 200
    assert cluster.gateway.samples(session_id) == []


def test_turns_between_a_load_and_its_announcement_lose_the_old_version(cluster, session_id):
    cluster.add("a").configure(weights="v1", weight_version="1")
    cluster.start(session_id).result()
    cluster.gateway.post("/admin/weight_version", weight_version=1)
    assert_unknown(cluster.gateway.traces(session_id)[0], "label changed")
    assert_sampled_by(cluster.turn(), 1)


def test_a_pause_does_not_excuse_a_load_that_came_before_it(cluster, session_id):
    cluster.add("a").configure(weights="v1", weight_version="1")
    cluster.start(session_id).result()
    cluster.pause()
    cluster.resume(1)
    assert_unknown(cluster.gateway.traces(session_id)[0], "label changed")
    assert_sampled_by(cluster.turn(), 1)


def test_a_load_while_a_pause_still_waits_for_a_turn_is_noticed(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    pausing = cluster.pool.submit(cluster.pause)
    eventually(lambda: cluster.worker("a")["paused"])
    sim.configure(weights="v1", weight_version="1")
    sim.release(session_id)
    pausing.result()
    cluster.resume(1)
    assert_unknown(cluster.trace_of(session_id, running), "label changed")
    assert_sampled_by(cluster.turn(), 1)


@pytest.mark.parametrize("weights", ["v4", "v5"])
def test_a_label_that_catches_up_with_the_version_is_judged_by_the_fingerprint(cluster, weights):
    sim = cluster.add("a", 4, weight_version="3", return_weight_versions=True)
    assert_sampled_by(cluster.turn(), 4)
    sim.configure(weights=weights, weight_version="4")
    assert cluster.turn()["trainable"] == (weights == "v4")


def test_a_label_that_was_there_first_or_is_set_during_a_pause_is_no_surprise(cluster):
    sim = cluster.add("a", weight_version="base")
    assert_sampled_by(cluster.turn(), 0)
    cluster.pause()
    sim.configure(weight_version="step-1")
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.turn(), 1)


def test_a_pause_that_changes_nothing_costs_nothing(cluster):
    sim = cluster.add("a")
    fall_asleep(cluster, sim)
    directly(sim, "/resume")
    assert_sampled_by(cluster.turn(), 0)


def test_a_pause_with_new_weights_and_no_label_is_noticed(cluster, session_id):
    sim = cluster.add("a", 1)
    cluster.start(f"{session_id}-before").result()
    running = cluster.start_running(sim, session_id)
    fall_asleep(cluster, sim)
    cluster.load(2)
    directly(sim, "/resume")
    sim.release(session_id)
    assert_unknown(cluster.trace_of(session_id, running), "paused its engine")
    assert_unknown(cluster.turn(), "paused its engine")
    assert_sampled_by(cluster.gateway.traces(f"{session_id}-before")[0], 1)
    cluster.swap(2)
    assert_sampled_by(cluster.turn(), 2)


def test_a_pause_with_a_new_adapter_is_noticed_before_its_first_sync(tmp_path, session_id):
    with Gateway(tmp_path, [], "--health-interval-s=0.2") as gateway, cluster_on(gateway) as cluster:
        sim = cluster.add("a", adapters=("red=/red",))
        gateway.post("/sessions", session_id=session_id, policy="red")
        fall_asleep(cluster, sim)
        sim.configure(adapter_contents=("/red=new",))
        directly(sim, "/resume")
        assert_unknown(cluster.turn(session_id, model="red"), "paused its engine")
        gateway.post("/admin/weight_version", weight_version=1, model="red")
        assert cluster.turn(model="red")["problems"] == []


def test_a_sleep_that_ends_in_an_announced_sync_is_explained(cluster):
    sim = cluster.add("a")
    fall_asleep(cluster, sim)
    cluster.pause()
    directly(sim, "/resume")
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.turn(), 1)


@pytest.fixture(scope="module")
def trusting(tmp_path_factory):
    flags = ("--weight-versions=engine", "--health-interval-s=0.2")
    with Gateway(tmp_path_factory.mktemp("labels"), [], *flags) as gateway:
        yield gateway


@each_form([CHAT, CHAT_STREAM])
def test_versions_can_come_from_the_replies(trusting, session_id, form):
    with cluster_on(trusting) as cluster:
        sim = cluster.add("a", return_weight_versions=True)
        assert_sampled_by(cluster.turn(), 0)
        running = cluster.start_running(sim, session_id, form)
        sim.configure(weights="v4", weight_version="4")
        sim.release(session_id)
        trace = cluster.trace_of(session_id, running)
        assert trace["trainable"]
        assert [(span["version"], span["start"]) for span in trace["version_spans"]] == [(0, 0), (4, 2)]
        assert_sampled_by(cluster.turn(), 4)
        assert trusting.get("/admin/weight_version") == {"weight_version": 4}

        sim.configure(weights="v5", weight_version="latest")
        assert not cluster.turn()["trainable"]


def test_without_spans_the_label_counts_from_the_look_that_finds_it(trusting):
    with cluster_on(trusting) as cluster:
        cluster.add("a").configure(weights="v7", weight_version="7")
        eventually(lambda: cluster.worker("a")["weight_version"] == 7)
        assert_sampled_by(cluster.turn(), 7)
