"""The client's queries and worker calls. Two shards must answer as one gateway with the same sessions does."""

import asyncio
import statistics

import httpx
import msgspec
import pytest

from gateway.client import AsyncClient, Client, PaneError, PaneWarning, queries
from gateway.simulator import Options, running
from tests.client.test_client import Awaited
from tests.support.gateway import Gateway

REWARDS = [0.5, 0.5, 0.5, 0.5, 1.0, -2.0, None, 1.0, 0.25, None, 0.0, 3.0]
SORTS = ["created_at", "reward", "turns", "tokens", "untrainable", "breaks", "weight_version"]


def fill(client):
    for number, reward in enumerate(REWARDS):
        if number == 6:
            client.pause()  # or one shard may see the label that the other has set, and doubt its own last turns
            with pytest.warns(PaneWarning, match="new weights"):
                client.resume(1)
        metadata = {"odd": number % 2 == 1, "level": number % 3}
        with client.session(f"run/{number}", group=f"task-{number // 4}", metadata=metadata) as session:
            for seed in range(number % 3):
                body = {"messages": [{"role": "user", "content": f"Task {number}"}], "seed": seed}
                body |= {"logit_bias": {"5": 1}} if number == 4 else {}
                httpx.post(
                    f"{session.base_url}/chat/completions", json=body, trust_env=False
                ).raise_for_status()
            if reward is not None:
                session.finish(reward)


@pytest.fixture(scope="module")
def single(gateway):
    with Client(gateway.url, "") as client:
        fill(client)
        yield client


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """On a worker of their own, since the single gateway's versions would be unannounced changes to them."""
    with (
        running(Options()) as sim,
        Gateway(tmp_path_factory.mktemp("shards"), [sim.url], "--shards=2") as started,
    ):
        with Client(started.shard_urls, "") as client:
            fill(client)
        assert 0 < len(started.get("/sessions")) < len(REWARDS)
        yield started.shard_urls


@pytest.fixture(params=["blocking", "async"])
def merged(request, shards):
    with asyncio.Runner() as runner:
        blocking = request.param == "blocking"
        with (
            Client(shards, "") if blocking else Awaited(AsyncClient(shards, ""), runner.get_loop()) as client
        ):
            yield client


def numbers(sessions):
    return [int(session.session_id.removeprefix("run/")) for session in sessions]


def test_filters_choose_sessions(merged):
    def found(**filters):
        return numbers(merged.sessions(sort="created_at", **filters))

    assert found(group="task-1", min_reward=0) == [4, 7]
    assert found(metadata={"odd": True, "level": 0}) == [3, 9]
    assert found(state="open", group=None) == [6, 9]
    assert found(has=["untrainable", "reward"]) == found(problem="steered") == [4]
    assert found(weight_version=1) == [7, 8, 10, 11]
    with pytest.raises(TypeError, match="gruop"):
        found(gruop="task-1")
    with pytest.raises(ValueError, match="group is empty"):
        found(group="")
    with pytest.raises(PaneError, match="luck"):
        found(has="luck")


def test_pages_and_shards_give_the_order_of_one_list(gateway, single, merged, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_SESSIONS", 3)
    for sort in (*SORTS, *(f"-{name}" for name in SORTS)):
        expected = [session["session_id"] for session in gateway.get("/sessions", sort=sort)]
        for limit in (None, 0, 5):
            for client in (single, merged):
                assert [each.session_id for each in client.sessions(sort=sort, limit=limit)] == expected[
                    :limit
                ]


@pytest.mark.parametrize("by", [None, "weight_version", "group", "metadata.odd", "time"])
def test_merged_figures_are_those_of_one_gateway(single, merged, by):
    rows = merged.stats(by, bucket_s=1e9)
    expected = single.stats(by, bucket_s=1e9)
    assert rows == [row | {"reward_std": pytest.approx(row["reward_std"])} for row in expected]
    assert sum(row["rollouts"] for row in rows) == len(REWARDS)


def test_a_group_that_spans_shards_counts_once(merged):
    [row] = merged.stats(max_reward=1)
    assert (row["rollouts"], row["groups"], row["equal_reward_groups"]) == (9, 3, 1)
    assert [row["key"] for row in merged.stats("group", limit=2)] == ["task-0", "task-1"]


@pytest.mark.parametrize(
    "rewards", [[1e9, 1e9 + 1, 1e9 + 2, 1e9 + 7], [1e200, 3e200, -1e200], [12345.6, 12345.6001]]
)
def test_the_spread_of_large_rewards(single, merged, rewards):
    for client in (single, merged):
        for number, reward in enumerate(rewards):
            with client.session(f"large-{number}", metadata={"size": "large"}, train=False) as session:
                session.finish(reward)
        [row] = client.stats("metadata.size", train=False)
        client.delete(client.sessions(train=False))
        assert row["reward_std"] == pytest.approx(statistics.pstdev(rewards))
        assert len(client.sessions(train=True)) == len(REWARDS)


@pytest.mark.parametrize("route", ["/sessions", "/stats"])
def test_a_repeated_filter_is_refused(gateway, route):
    reply = gateway.http.get(f"{route}?has=untrainable&has=breaks")
    assert reply.status_code == 400 and "has is given twice" in reply.text


def test_rows_beyond_the_default_limit_draw_a_warning(merged, monkeypatch):
    monkeypatch.setattr(queries, "DEFAULT_ROWS", 2)
    with pytest.warns(PaneWarning, match="more than these 2 rows"):
        assert len(merged.stats("group")) == 2


def test_a_session_has_every_field_of_the_route(gateway, single):
    assert msgspec.to_builtins(single.get_session("run/4")) == gateway.get("/sessions/run/4")


def test_found_sessions_lead_to_their_traces_and_samples(merged):
    found = merged.sessions(metadata={"level": 2})
    traces = merged.traces(found)
    assert [trace["session_id"] for trace in traces] == [each.session_id for each in found for _ in range(2)]
    assert [merged.get_trace(trace["trace_id"]) for trace in traces] == traces
    assert merged.traces(found, limit=1) == traces[::2]
    assert len(merged.samples(found)) == len(traces)
    assert merged.get_session(found[0].session_id) == found[0]
    assert merged.traces("run/0") == []


@pytest.mark.parametrize("call", ["get_session", "traces", "get_trace", "remove_worker"])
def test_an_unknown_id_raises(single, merged, call):
    for client in (single, merged):
        with pytest.raises(PaneError) as raised:
            getattr(client, call)("absent")
        assert raised.value.status == 404


def test_a_worker_is_removed_from_and_added_to_every_shard(merged, shards, sim):
    [worker] = merged.workers()
    with Client(shards[0], "") as first:
        first.remove_worker(worker["worker_id"])
    assert list(merged.workers()[0]["shards"]) == shards[1:]
    merged.remove_worker(worker["worker_id"])
    assert merged.workers() == []
    added = merged.add_worker(sim.url, worker_id="gpu/1", weight_version=1)
    assert (added["worker_id"], added["healthy"], list(added["shards"])) == ("gpu/1", True, shards)
