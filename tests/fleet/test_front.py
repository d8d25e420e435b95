"""One front and two shards: every turn has the version that sampled it, whichever of them is away."""

import contextlib
import itertools
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from gateway.client import Client
from tests.fleet.test_models import ADAPTERS, LONG, assert_adapter_sampled
from tests.fleet.test_unannounced import assert_unknown
from tests.support.cluster import Cluster, assert_sampled_by, cluster_on, counts, logprobs_under
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.slow  # each test has three gateways or more, and many start them anew

INTERVAL_S = 0.2


def processes_of(gateway):
    supervisor = psutil.Process(gateway.process.pid)
    return [supervisor, *supervisor.children(recursive=True)]


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill(gateway):
    send(processes_of(gateway), signal.SIGKILL)
    gateway.process.wait()


@contextlib.contextmanager
def killed(gateway):
    kill(gateway)
    try:
        yield
    finally:
        gateway.restart()


@contextlib.contextmanager
def stopped(gateway):
    send(processes := processes_of(gateway), signal.SIGSTOP)
    try:
        yield
    finally:
        send(processes, signal.SIGCONT)


class Site:
    """A front and its shards, each of which keeps its port when it is started again."""

    def __init__(self, stack, directories, *flags):
        self._stack, self._directories = stack, directories
        self._flags = (f"--health-interval-s={INTERVAL_S}", *flags)
        self.front = self.start("--role=front")
        with ThreadPoolExecutor() as pool:
            self.shards = list(pool.map(lambda _: self.start(f"--join={self.front.url}"), range(2)))

    def start(self, *flags):
        gateway = Gateway(self._directories.mktemp("site"), [], *self._flags, *flags)
        return self._stack.enter_context(gateway)

    def listed(self, shard):
        return next(each for each in self.front.get("/admin/shards") if each["url"] == shard.url)

    def give_up(self, shard):
        self.front.http.delete(f"/admin/shards/{self.listed(shard)['shard_id']}").raise_for_status()

    def wait_for_shards(self):
        """Until each has followed the front as it is now."""
        for shard in self.shards:
            eventually(lambda shard=shard: shard.http.post("/admin/shard/catch_up", json={}).is_success)

    @contextlib.contextmanager
    def cluster(self):
        """The trainer's side. Its `shards` send turns to the same workers."""
        self.wait_for_shards()
        with cluster_on(self.front) as cluster:
            cluster.shards = [beside(cluster, shard) for shard in self.shards]
            yield cluster


def beside(cluster, shard):
    other = Cluster(shard)
    other.sims, other.ended, other.pool = cluster.sims, cluster.ended, cluster.pool
    return other


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path_factory)


@pytest.fixture
def cluster(site):
    with site.cluster() as cluster:
        yield cluster


def add(cluster, worker_id, version=0, **options):
    """A turn that hits a stale cache gets other logprobs, which `assert_sampled_by` notices."""
    sim = cluster.add(worker_id, version, stale_cache_spoils=True, **options)
    eventually(lambda: all(shard.worker(worker_id)["exact_tokens"] for shard in cluster.shards))
    return sim


def new_id():
    return f"session-{uuid.uuid4().hex}"


def run_on_each(cluster, sim):
    """A running turn on each shard: the shard, the session's id and the future answer."""
    return [(shard, name := new_id(), shard.start_running(sim, name)) for shard in cluster.shards]


def traces_of(turns):
    return [shard.trace_of(name, answer) for shard, name, answer in turns]


def assert_all_sample(cluster, version):
    for shard in cluster.shards:
        eventually(
            lambda shard=shard: any(each["in_service"] for each in shard.gateway.get("/admin/workers"))
        )
        assert_sampled_by(shard.turn(text=LONG), version)


def start_pause(cluster, mode):
    pausing = cluster.pool.submit(cluster.pause, mode)
    eventually(lambda: all(shard.gateway.get("/health")["paused"] for shard in cluster.shards))
    return pausing


def test_turn_mode_waits_for_the_turns_of_every_shard(cluster):
    sim = add(cluster, "a")
    assert_all_sample(cluster, 0)
    first, second = turns = run_on_each(cluster, sim)
    pausing = start_pause(cluster, "turn")
    late = [(shard, name := new_id(), shard.start_held(name)) for shard in cluster.shards]
    sim.release(first[1])
    first[2].result()
    assert not pausing.done()
    sim.release(second[1])
    assert pausing.result()["cut"] == 0
    cluster.load_and_resume(1)
    for trace, version in zip(traces_of(turns + late), [0, 0, 1, 1], strict=True):
        assert_sampled_by(trace, version)
    assert_all_sample(cluster, 1)


def test_rollout_mode_waits_for_the_sessions_of_every_shard(cluster):
    add(cluster, "a")
    sessions = [(shard, shard.turn()["session_id"]) for shard in cluster.shards]
    pausing = start_pause(cluster, "rollout")
    for shard, name in sessions:
        assert_sampled_by(shard.turn(name, "And then?"), 0)
        assert not pausing.done()
        cluster.gateway.post(f"/sessions/{name}/finish")
    assert pausing.result()["open_sessions"] == 0
    cluster.load_and_resume(1)
    assert_all_sample(cluster, 1)


@pytest.mark.parametrize("mode, dev_mode", [("rewind", True), ("continue", False)])
def test_cut_turns_are_redone_on_every_shard(cluster, mode, dev_mode):
    turns = run_on_each(cluster, add(cluster, "a", dev_mode=dev_mode))
    assert counts(cluster.pause(mode)) == (0, 2, 0)
    cluster.load_and_resume(1)
    for trace in traces_of(turns):
        assert_sampled_by(trace, 1)


def assert_continued(trace):
    ids = trace["completion_token_ids"]
    assert trace["trainable"]
    assert [(span["version"], span["start"]) for span in trace["version_spans"]] == [(0, 0), (1, 2)]
    assert trace["logprobs"] == logprobs_under([0, 0] + [1] * (len(ids) - 2), trace["prompt_token_ids"], ids)


@pytest.mark.parametrize("front_dies", [False, True])
def test_continue_mode_carries_the_turns_of_every_shard_over(site, cluster, front_dies):
    sim = add(cluster, "a", return_weight_versions=True)
    turns = run_on_each(cluster, sim)
    assert counts(cluster.pause("continue")) == (0, 0, 2)
    sim.release()
    with killed(site.front) if front_dies else contextlib.nullcontext():
        cluster.load(1)
    assert cluster.resume(1)["warnings"] == []
    for trace in traces_of(turns):
        assert_continued(trace)


def test_a_worker_that_is_removed_frozen_gives_up_its_turns_on_every_shard(cluster):
    sim = add(cluster, "a", return_weight_versions=True)
    turns = run_on_each(cluster, sim)
    add(cluster, "b")
    assert counts(cluster.pause("continue")) == (0, 0, 2)
    cluster.gateway.http.delete("/admin/workers/a").raise_for_status()
    assert not sim.state()["paused"]
    cluster.load(1, ["b"])
    cluster.resume(1)
    for trace in traces_of(turns):
        assert trace["worker_id"] == "b"
        assert_sampled_by(trace, 1)


def test_a_drain_empties_the_worker_on_every_shard(cluster):
    turns = run_on_each(cluster, add(cluster, "a"))
    add(cluster, "b")
    assert counts(cluster.drain("a", timeout_s=0.05)) == (0, 2, 0)
    assert {trace["worker_id"] for trace in traces_of(turns)} == {"b"}
    cluster.load(1, ["a"])
    cluster.restore("a", weight_version=1)
    cluster.drain("b")
    assert_all_sample(cluster, 1)


def test_an_adapter_is_synced_on_every_shard(cluster):
    sim = add(cluster, "a", adapters=ADAPTERS)
    for shard in cluster.shards:
        shard.turn(text=LONG, model="red")
    cluster.pause(model="red")
    assert_sampled_by(cluster.shards[0].turn(model="sim"), 0)
    sim.configure(adapter_contents=("/red=new",))
    cluster.resume(3, model="red")
    for shard in cluster.shards:
        assert_adapter_sampled(shard.turn(text=LONG, model="red"), "v0+new", 3)


def test_a_client_with_the_shards_urls_syncs_through_their_front(site, cluster):
    turns = run_on_each(cluster, add(cluster, "a"))
    with Client([shard.url for shard in site.shards]) as client:
        with client.weight_sync(1, mode="rewind"):
            cluster.load(1)
        assert client.weight_version() == 1
    for trace in traces_of(turns):
        assert_sampled_by(trace, 1)


def test_a_shard_that_missed_a_sync_serves_nothing_until_it_has_caught_up(site, cluster):
    add(cluster, "a")
    assert_all_sample(cluster, 0)
    shard = cluster.shards[1]
    kill(shard.gateway)
    assert "is down" in cluster.pause()["warnings"][0]
    cluster.load_and_resume(1)
    with killed(site.front):
        shard.gateway.restart()
        assert "not caught up" in shard.gateway.http.get("/health").json()["fault"]
        held = shard.start(name := new_id(), text=LONG)
        eventually(lambda: shard.gateway.http.get("/health").json()["held_requests"])
        assert_sampled_by(cluster.shards[0].turn(), 1)  # the other goes on without the front
        assert cluster.calls(name) == []
    assert_sampled_by(shard.trace_of(name, held), 1)
    assert_all_sample(cluster, 1)


def test_a_new_shard_joins_a_pause(site, cluster):
    add(cluster, "a")
    cluster.pause()
    shard = beside(cluster, site.start(f"--join={site.front.url}"))
    try:
        held = shard.start_held(name := new_id())
        cluster.load_and_resume(1)
        assert_sampled_by(shard.trace_of(name, held), 1)
    finally:
        shard.gateway.stop()
        site.give_up(shard.gateway)


def test_a_stopped_shard_fails_a_pause_by_name_until_it_is_given_up(site, cluster):
    sim, shard = add(cluster, "a"), cluster.shards[1]
    running = shard.start_running(sim, name := new_id())
    with stopped(shard.gateway):
        refused = site.front.http.post("/admin/pause", json={"mode": "rewind", "timeout_s": 0})
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "shards_missing")
        assert site.listed(shard.gateway)["shard_id"] in refused.text
        site.give_up(shard.gateway)
        cluster.swap(1)
        sim.release(name)
        sim.wait(running=0)
    trace = shard.trace_of(name, running)
    if trace["trainable"]:  # it was cut in time, and redone
        assert_sampled_by(trace, 1)
    site.wait_for_shards()
    assert_all_sample(cluster, 1)


def test_a_pause_outlives_a_front_that_dies_in_its_middle(site, cluster):
    sim = add(cluster, "a")
    turns = run_on_each(cluster, sim)
    pausing = start_pause(cluster, "turn")
    with killed(site.front):
        assert isinstance(pausing.exception(), httpx.TransportError)
        late = [(shard, name := new_id(), shard.start_held(name)) for shard in cluster.shards]
        sim.release(turns[0][1])
        assert_sampled_by(traces_of(turns[:1])[0], 0)
    cluster.swap(1)
    for trace in traces_of(turns[1:] + late):
        assert_sampled_by(trace, 1)


def test_a_resume_can_be_repeated_after_the_front_died_in_its_middle(site, cluster):
    sim = add(cluster, "a")
    cluster.pause()
    late = [(shard, name := new_id(), shard.start_held(name)) for shard in cluster.shards]
    cluster.load(1)
    with stopped(site.shards[1]):  # the front waits for it, once it has told the other
        resuming = cluster.pool.submit(cluster.resume, 1)
        eventually(lambda: cluster.shards[0].worker("a")["weight_version"] == 1)
        kill(site.front)
    assert isinstance(resuming.exception(), httpx.TransportError)
    site.front.restart()
    assert [cluster.calls(name) for _, name, _ in late] == [[], []]
    cluster.resume(1)
    for trace in traces_of(late):
        assert_sampled_by(trace, 1)
    assert sim.state()["stale_hits"] == 0


def away(site, how):
    return {"up": contextlib.nullcontext, "killed": killed, "stopped": stopped}[how](site.front)


each_absence = pytest.mark.parametrize("front", ["up", "killed", "stopped"])


@each_absence
def test_a_restarted_worker_gets_no_turn_until_it_has_the_weights(site, cluster, front):
    add(cluster, "a")
    cluster.swap(1)
    assert_all_sample(cluster, 1)
    with away(site, front):
        cluster.replace("a")
        for shard in cluster.shards:
            eventually(lambda shard=shard: not shard.worker("a")["in_service"])
    for _ in range(20):
        assert [shard.start(new_id()).result().status for shard in cluster.shards] == [503, 503]
    cluster.load(1)
    cluster.restore("a", weight_version=1)
    assert_all_sample(cluster, 1)


@each_absence
def test_an_unannounced_label_makes_the_turns_of_every_shard_untrainable(site, cluster, front):
    sim = add(cluster, "a")
    assert_all_sample(cluster, 0)
    with away(site, front):
        sim.configure(weights="v9", weight_version="step-9")
        for shard in cluster.shards:
            assert_unknown(shard.turn(text=LONG), "label changed")
    for shard in cluster.shards:
        assert_unknown(shard.turn(text=LONG), "label changed")
    cluster.gateway.post("/admin/weight_version", weight_version=9)
    for shard in cluster.shards:
        assert_sampled_by(shard.turn(text=LONG), 9)


def test_only_the_front_checks_and_fingerprints(site, cluster):
    sim = add(cluster, "a")
    before = len(sim.requests())
    cluster.swap(1)
    assert len([call for call in sim.requests()[before:] if call["path"] == "/v1/completions"]) == 2
    started, checks = time.monotonic(), sim.state()["health_calls"]
    eventually(lambda: sim.state()["health_calls"] >= checks + 6)
    assert time.monotonic() - started > 4 * INTERVAL_S  # one process takes five intervals or more


def test_the_shares_of_the_cache_follow_the_load(site, cluster):
    add(cluster, "a")
    with socket.socket() as held:  # this test stands in for a third shard
        held.bind(("127.0.0.1", 0))
        load = {
            "shard_id": "third",
            "url": None,
            "port": held.getsockname()[1],
            "fleet_id": None,
            "turns": {},
        }

        def share_for(tokens):
            site.wait_for_shards()
            return site.front.post("/admin/front/view", **load, weight_version=0, wanted_tokens=tokens)[
                "kv_share"
            ]

        try:
            assert share_for(0) == pytest.approx(1 / 3)
            assert share_for(100) > 0.9
            trace = cluster.shards[0].turn(text=LONG)
            tokens = len(trace["prompt_token_ids"]) + len(trace["completion_token_ids"])
            assert share_for(3 * tokens) == pytest.approx(0.1 / 3 + 0.9 * 0.75, abs=0.01)
        finally:
            site.front.http.delete("/admin/shards/third")


def test_versions_from_the_engine_reach_every_shard(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        site = Site(stack, tmp_path_factory, "--weight-versions=engine")
        cluster = stack.enter_context(site.cluster())
        sim = add(cluster, "a", return_weight_versions=True)
        turns = run_on_each(cluster, sim)
        sim.configure(weights="v1", weight_version="1")
        sim.release()
        for trace in traces_of(turns):
            assert_continued(trace)
        assert_all_sample(cluster, 1)  # a proof that the front still owes would wait for its return
        for version, front in ((2, "killed"), (3, "up")):
            with away(site, front):
                sim.configure(weights=f"v{version}", weight_version=str(version))
                for shard in cluster.shards:
                    eventually(lambda s=shard, v=version: s.worker("a")["weight_version"] == v)
                assert_all_sample(cluster, version)
            site.wait_for_shards()
            assert_all_sample(cluster, version)


def test_shards_stand_still_for_a_front_that_has_lost_its_store(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        site = Site(stack, tmp_path_factory)
        with site.cluster() as cluster:
            sim = add(cluster, "a", 5)
            kill(site.front)
            cluster.gateway = site.front = site.start(
                "--role=front", f"--port={site.front.http.base_url.port}"
            )
            for shard in site.shards:
                eventually(
                    lambda s=shard: "weight version 5" in (s.http.get("/health").json()["fault"] or "")
                )
            held = cluster.shards[0].start(name := new_id())
            eventually(lambda: site.shards[0].http.get("/health").json()["held_requests"])
            cluster.pause()  # or the request is refused while the new worker is being checked
            site.front.post("/admin/workers", url=sim.url, worker_id="a", weight_version=5)
            cluster.resume(5)
            assert_sampled_by(cluster.shards[0].trace_of(name, held), 5)


def test_shards_that_ran_alone_get_a_front_and_grow(tmp_path, sim):
    with Gateway(tmp_path, [sim.url], "--shards=2") as alone:
        client = Client(alone.shard_urls)
        with client, client.weight_sync(4):
            sim.configure(weights="v4")
    with Gateway(tmp_path, [sim.url], "--shards=3", "--front-port=0") as grown:
        assert len(grown.shard_urls) == 3
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        for url in grown.shard_urls:
            session = f"{url}/sessions/{new_id()}"
            grown.http.post(f"{session}/v1/chat/completions", json=body).raise_for_status()
            assert_sampled_by(grown.get(f"{session}/traces")[0], 4)


def test_a_subagents_subagent_is_sent_to_the_shard_of_its_root(cluster):
    add(cluster, "a")
    for number in range(12):
        chain = ["", *(f"{name}-{number}" for name in ("root", "child", "grandchild"))]
        for parent, name in itertools.pairwise(chain):
            headers = {"x-session-id": name, "x-parent-session-id": parent}
            body = {"messages": [{"role": "user", "content": name}]}
            cluster.gateway.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
        assert len(cluster.gateway.traces(chain[1])) == 3
