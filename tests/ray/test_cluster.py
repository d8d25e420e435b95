"""`gateway.client.ray` on two real Ray nodes, with simulated workers."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import ray

from gateway.client import PaneError
from gateway.client.ray import find, start
from gateway.client.ray.deployment import on_node
from gateway.simulator import Options, running
from tests.ray.rollouts import Rollouts, persistently
from tests.support.cluster import assert_sampled_by
from tests.support.gateway import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*is down, and will catch up")

GROUP_SIZE = 3
UNCOMMITTED_S = 0.1  # what docs/reference/failures.md says a kill may cost


@pytest.fixture(scope="module")
def worker():
    with running(Options(weights="v0")) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("stores") / "run.db"


@pytest.fixture(scope="module")
def pane(ray_cluster, worker, db):
    with start(shards=2, workers=[worker.url], db=db, health_interval_s=0.5) as started:
        yield started


def processes_of(actor_name):
    """The actor's, and then its gateway's."""
    actor = psutil.Process(ray.get(ray.get_actor(actor_name).__ray_call__.remote(lambda _: os.getpid())))
    return [actor, *actor.children(recursive=True)]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def sync(client, worker):
    version = persistently(client.weight_version) + 1
    with client.weight_sync(version):
        worker.configure(weights=f"v{version}")
    return version


def run_groups(prefix, count):
    actor = Rollouts.remote()
    groups = ray.get(actor.run_groups.remote(prefix, GROUP_SIZE, count))
    return [each for ids in groups.values() for each in ids], ray.get(actor.turns.remote())


def test_shards_are_spread_and_demand_the_generated_keys(pane, db):
    assert {shard.node_id for shard in pane.shards()} == {node["NodeID"] for node in ray.nodes()}
    assert {httpx.URL(shard.url).host for shard in pane.shards()} == {"127.0.0.2", "127.0.0.3"}
    assert {path.name for path in db.parent.glob("*.db")} == {"run-front.db", "run-0.db", "run-1.db"}
    for url in (pane.url, *(shard.url for shard in pane.shards())):
        assert httpx.get(f"{url}/sessions").status_code == 401
        assert httpx.post(f"{url}/sessions/a/v1/chat/completions", json={}).status_code == 401
    assert (find().url, find().admin_key) == (pane.url, pane.admin_key)
    with pytest.raises(PaneError, match="is taken"):
        start()


def test_a_failed_start_says_why_and_frees_its_name(ray_cluster):
    with pytest.raises(PaneError, match="did you mean kv_share"):
        start(name="faulty", kv_shar=0.5)
    with pytest.raises(PaneError, match="No gateway is named"):
        find("faulty")


def test_rollouts_outlast_weight_syncs_and_the_kills_of_a_shard_and_the_front(pane, worker):
    client, victim = pane.client(), pane.shards()[0]
    actors = [Rollouts.options(**on_node(node["NodeID"])).remote() for node in ray.nodes()]
    runs = [
        actor.run_groups.remote(f"g{number}{lane}", GROUP_SIZE)
        for number, actor in enumerate(actors)
        for lane in "ab"
    ]
    arrived, expected = [], {}

    def follow_feed():
        cursor = 0
        while not expected or len(arrived) < len(expected):
            for group in client.finished_groups(GROUP_SIZE, after=cursor, wait_s=0.5):
                arrived.append(group)
                cursor = group[-1].cursor

    def answered():
        return [ray.get(actor.turns.remote()) for actor in actors]

    def let_both_nodes_use_both_shards():
        since = time.monotonic()

        def have_done_so():
            time.sleep(0.2)
            return all(len({shard for *_, shard, at in turns if at > since}) == 2 for turns in answered())

        eventually(have_done_so, 60)

    reader = ThreadPoolExecutor(1).submit(follow_feed)
    try:
        let_both_nodes_use_both_shards()
        sync(client, worker)
        let_both_nodes_use_both_shards()

        doomed = processes_of(victim.actor_name)
        killed_at = time.monotonic()
        kill(doomed)  # its gateway too, which would otherwise finish its turns
        dead_at = time.monotonic()
        sync(client, worker)
        let_both_nodes_use_both_shards()

        front = processes_of("pane/front")
        kill(front[:1])  # the actor alone, so the next one has to wait for the store
        eventually(lambda: not front[1].is_running() or front[1].status() == psutil.STATUS_ZOMBIE, 60)
        sync(client, worker)
        let_both_nodes_use_both_shards()
        kill(processes_of("pane/front"))
        last_version = sync(client, worker)
        let_both_nodes_use_both_shards()
    finally:
        ray.get([actor.stop.remote() for actor in actors])
        expected.update({name: ids for groups in ray.get(runs) for name, ids in groups.items()})
    reader.result(30)

    assert Counter(group[0].group for group in arrived) == dict.fromkeys(expected, 1)
    for group in arrived:
        assert sorted(rollout.session_id for rollout in group) == sorted(expected[group[0].group])
    assert list(client.finished_groups(GROUP_SIZE, after=arrived[-1][-1].cursor, wait_s=0)) == []

    traces = client.traces([each for ids in expected.values() for each in ids])
    complete = [trace for trace in traces if trace["status"] == "complete"]
    stored = {
        (each["session_id"], each["messages"][-1]["content"], each["response_message"]["content"])
        for each in complete
    }
    turns = [turn for own in answered() for turn in own]
    lost = [turn for turn in turns if turn[:3] not in stored]
    print(f"{len(expected)} groups, {len(turns)} answered turns, {len(lost)} of them lost")
    for *_, shard, at in lost:
        # A reply that left just before the kill is noted by its harness a little later.
        assert shard == victim.url and killed_at - UNCOMMITTED_S < at < dead_at + 1
    for trace in complete:
        assert_sampled_by(trace, trace["weight_version"])
    assert {trace["weight_version"] for trace in complete} == set(range(last_version + 1))
    assert pane.shards()[0] == victim


def test_a_dataset_holds_the_samples_of_all_shards_and_of_one_just_added(pane):
    added = pane.add_shard()
    session_ids, turns = run_groups("wide", 8)
    assert added.url in {shard for *_, shard, _ in turns}

    dataset = pane.dataset(session_ids, layout="turns")
    front = processes_of("pane/front")[1:]
    for process in front:  # the rows must not come through it
        process.suspend()
    try:
        read = dataset.materialize()
    finally:
        for process in front:
            process.resume()
    samples = pane.client().samples(session_ids, layout="turns")
    assert read.num_blocks() > 1 and read.count() == len(samples) == len(turns)
    assert {row["sample_id"]: (list(row["token_ids"]), list(row["logprobs"])) for row in read.take_all()} == {
        each.sample_id: (each.token_ids.tolist(), each.logprobs.tolist()) for each in samples
    }
    assert pane.dataset([]).count() == 0


def test_a_new_start_finds_its_stores_and_goes_on_after_the_loss_of_a_node(pane, ray_cluster, worker, db):
    earlier_ids, turns = run_groups("earlier", 4)
    urls, version = {shard.url for shard in pane.shards()}, pane.client().weight_version()
    nodes_before = [shard.node_id for shard in pane.shards()]
    pane.stop()
    with start(workers=[worker.url], db=db, health_interval_s=0.5) as again:
        client = again.client()
        assert (len(again.shards()), client.weight_version()) == (len(urls), version)
        assert len(client.traces(earlier_ids)) == len(turns)
        assert again.replace_lost_shards() == []

        own_node = ray.get_runtime_context().get_node_id()
        lost = [shard for shard in again.shards() if shard.node_id != own_node]
        assert lost and {shard.node_id for shard in again.shards()} == set(nodes_before)
        kept = [
            session_id
            for shard in again.shards()
            if shard not in lost
            for session_id in earlier_ids
            if httpx.get(
                f"{shard.url}/sessions/{session_id}", headers={"x-api-key": again.admin_key}
            ).is_success
        ]
        doomed = [process for shard in lost for process in processes_of(shard.actor_name)]
        ray_cluster.remove_node(next(iter(ray_cluster.worker_nodes)), allow_graceful=True)
        kill(doomed)

        replacements = eventually(again.replace_lost_shards, 60)
        assert [shard.node_id for shard in replacements] == [own_node] * len(lost)
        assert len(again.shards()) == len(urls)
        version = sync(client, worker)
        later_ids, _ = run_groups("later", 3)
        for trace in client.traces(later_ids):
            assert_sampled_by(trace, version)
        fed = {rollout.session_id for rollout in client.finished(wait_s=0)}
        assert fed >= {*kept, *later_ids} and fed.isdisjoint(set(earlier_ids) - set(kept))


def test_temporary_stores_go_with_their_gateway(ray_cluster):
    with start(name="brief") as brief:
        files = [each.path for process in processes_of("brief/shard-0") for each in process.open_files()]
        store = Path(next(path for path in files if path.endswith("pane-0.db")))
        assert store.exists()
    assert not store.parent.exists()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{brief.url}/health")
