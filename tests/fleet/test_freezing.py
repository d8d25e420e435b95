"""Workers that miss an order, refuse one, or are removed, while a `continue` pause freezes their engines."""

import pytest

from gateway.simulator import Options, Simulator
from tests.support.cluster import assert_sampled_by, counts
from tests.support.gateway import Gateway, eventually


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--health-interval-s=0.1") as started:
        yield started


@pytest.mark.slow
@pytest.mark.parametrize("is_back", ["before the resume", "after the resume"])
def test_a_frozen_worker_that_restarts_without_dev_mode_serves_again(cluster, session_id, is_back):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    sim.kill()
    eventually(lambda: not cluster.worker("a")["healthy"])
    if is_back == "after the resume":
        cluster.load_and_resume(1)
    cluster.replace("a", dev_mode=False, weights="v1")
    eventually(lambda: cluster.worker("a")["healthy"])
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, running), 1)
    eventually(lambda: cluster.worker("a")["in_service"])
    cluster.drain("b")
    assert_sampled_by(cluster.turn(), 1)


@pytest.mark.parametrize("dev_mode", [False, True])
def test_a_worker_that_never_got_the_order_to_freeze_resumes_with_the_others(cluster, session_id, dev_mode):
    sim = cluster.add("a", dev_mode=dev_mode, unreachable_path="/pause")
    running = cluster.start_running(sim, session_id)
    assert counts(cluster.pause("continue")) == (0, 1, 0)
    cluster.load_and_resume(1)
    assert_sampled_by(cluster.trace_of(session_id, running), 1)


def test_a_pause_cuts_the_turns_of_a_removed_worker_and_leaves_its_engine_running(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    cluster.gateway.http.delete("/admin/workers/a").raise_for_status()
    assert counts(cluster.pause("continue")) == (0, 1, 0)
    assert not sim.state()["paused"]
    cluster.load_and_resume(1)
    trace = cluster.trace_of(session_id, running)
    assert trace["worker_id"] == "b"
    assert_sampled_by(trace, 1)


def test_a_worker_that_was_removed_frozen_is_thawed_when_it_returns(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.pause("continue")
    assert counts(cluster.pause("turn")) == (0, 1, 0)
    sim.configure(forbidden_path="/resume")  # so that the removal itself cannot thaw it
    cluster.gateway.http.delete("/admin/workers/a").raise_for_status()
    assert sim.state()["paused"]
    sim.configure(forbidden_path=None)
    cluster.gateway.post("/admin/workers", url=sim.url, worker_id="a")
    cluster.resume(0)
    assert_sampled_by(cluster.trace_of(session_id, running), 0)


def post_again(cluster, sim):
    cluster.gateway.post("/admin/workers", url=sim.url, worker_id="a", weight=2)


def miss_checks(cluster, sim):
    for healthy in (False, True):
        sim.configure(healthy=healthy)
        eventually(lambda healthy=healthy: cluster.worker("a")["healthy"] == healthy)


def restart_gateway(cluster, _sim):
    cluster.pause("turn")  # so that no turn is lost with the gateway
    cluster.gateway.stop()
    cluster.gateway.start()


@pytest.mark.parametrize("refusal", [{"forbidden_path": "/resume"}, {"dev_mode": False}], ids=["403", "404"])
@pytest.mark.parametrize(
    "upset",
    [post_again, *(pytest.param(each, marks=pytest.mark.slow) for each in (miss_checks, restart_gateway))],
)
def test_an_engine_that_froze_stays_out_until_it_obeys_the_resume(cluster, session_id, upset, refusal):
    sim = cluster.add("a")
    cluster.start_running(sim, session_id)
    cluster.add("b")
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    upset(cluster, sim)
    sim.configure(**refusal)
    assert "left out until its engine resumes" in " ".join(cluster.load_and_resume(1)["warnings"])
    assert not cluster.worker("a")["in_service"]
    eventually(lambda: not cluster.worker("a")["active_requests"])
    sim.configure(forbidden_path=None, dev_mode=True)
    eventually(lambda: cluster.worker("a")["in_service"])
    assert not sim.state()["paused"]


def test_only_a_missing_route_shows_that_an_engine_never_froze(cluster, session_id):
    sim = cluster.add("a", unreachable_path="/pause", forbidden_path="/resume")
    cluster.start_running(sim, session_id)
    cluster.add("b")
    cluster.pause("continue")
    cluster.load_and_resume(1)
    assert cluster.worker("a")["fault"] == "its engine has not resumed after a pause"


@pytest.mark.parametrize("named", [None, ["b"]], ids=["all", "named"])
def test_a_worker_that_is_removed_frozen_gives_up_its_turns_and_runs_again(cluster, session_id, named):
    sim = cluster.add("a", return_weight_versions=True)
    running = cluster.start_running(sim, session_id)
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    cluster.gateway.http.delete("/admin/workers/a").raise_for_status()
    assert not sim.state()["paused"]
    new = cluster.sims["b"] = Simulator(Options(weights="v1", return_weight_versions=True))
    cluster.gateway.post("/admin/workers", url=new.url, worker_id="b", weight_version=1)
    assert cluster.resume(1, workers=named)["workers"] == ["b"]
    sim.release(session_id)
    trace = cluster.trace_of(session_id, running)
    assert (trace["worker_id"], trace["version_spans"]) == ("b", [])
    assert_sampled_by(trace, 1)


def test_removing_one_rank_leaves_the_others_frozen(cluster, session_id):
    sim = cluster.sims["a"] = Simulator(Options(weights="v0", ranks=2, return_weight_versions=True))
    cluster.gateway.post("/admin/workers", url=f"{sim.url}?rank=0", worker_id="a")
    eventually(lambda: cluster.worker("a")["exact_tokens"])
    running = cluster.start_running(sim, session_id)
    cluster.gateway.post("/admin/workers", url=f"{sim.url}?rank=1", worker_id="other")
    assert counts(cluster.pause("continue")) == (0, 0, 1)
    cluster.gateway.http.delete("/admin/workers/other").raise_for_status()
    assert sim.state()["paused"]
    cluster.load_and_resume(1)
    sim.release(session_id)
    assert [span["version"] for span in cluster.trace_of(session_id, running)["version_spans"]] == [0, 1]
