"""Judges and adapters beside the policy: who answers, what is trained, and what a pause holds."""

import pytest

from gateway.client import Client
from gateway.simulator.policy import Scorer
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.gateway import Gateway, eventually

LONG = "Say something about the weather. " * 20  # several cache blocks
HELLO = [{"role": "user", "content": "Hello"}]
ASKS = {
    "chat/completions": {"messages": HELLO},
    "messages": {"messages": HELLO, "max_tokens": 100},
    "responses": {"input": "Hello"},
}
ADAPTERS = ("red=/red", "blue=/blue")

each_route = pytest.mark.parametrize("route", ASKS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--health-interval-s=0.1") as started:
        yield started


@pytest.fixture(scope="module")
def policy_gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("policy"), [], "--health-interval-s=0.1", "--policy=sim") as started:
        yield started


@pytest.fixture
def judged(policy_gateway):
    with cluster_on(policy_gateway) as cluster:
        cluster.add("judge", model="judge")
        cluster.add("a")
        yield cluster


def ask(gateway, session_id, route, **body):
    return gateway.http.post(f"/sessions/{session_id}/v1/{route}", json=ASKS[route] | body)


def assert_adapter_sampled(trace, weights, version):
    scorer = Scorer(trace["prompt_token_ids"])
    assert trace["logprobs"] == [scorer.score(token, weights) for token in trace["completion_token_ids"]]
    assert (trace["trainable"], trace["weight_version"]) == (True, version)


@each_route
@streamed_and_not
def test_an_unknown_name_goes_to_the_policy_and_a_judge_is_left_out(judged, session_id, route, stream):
    for model in ("judge", "any"):
        ask(judged.gateway, session_id, route, model=model, stream=stream).raise_for_status()
    verdict, turn = judged.gateway.traces(session_id)
    assert (verdict["model"], turn["model"], turn["notes"]) == ("judge", "sim", ["model_mapped: any to sim"])
    [sample] = judged.gateway.samples(session_id)
    assert sample["trace_ids"] == [turn["trace_id"]]
    assert judged.gateway.get(f"/sessions/{session_id}")["worker_id"] == "a"


def test_a_request_that_names_no_model_goes_to_the_policy(judged):
    assert {judged.turn()["model"] for _ in range(4)} == {"sim"}


@pytest.mark.parametrize("route", ["messages", "responses"])
@pytest.mark.parametrize(
    "other", [{"model": "judge"}, {"adapters": ("judge=/judge",)}], ids=["a judge", "an adapter"]
)
def test_without_a_policy_pane_does_not_guess(cluster, gateway, session_id, route, other):
    cluster.add("a"), cluster.add("b", **other)
    refused = ask(gateway, session_id, route, model="any")
    assert refused.status_code == 400
    assert "name one of judge, sim" in refused.text
    gateway.post("/sessions", session_id=session_id, policy="judge")
    ask(gateway, session_id, route, model="any").raise_for_status()
    assert gateway.traces(session_id)[-1]["model"] == "judge"


def test_a_judge_runs_through_a_pause_and_keeps_its_version(judged, session_id):
    judged.turn(session_id)
    assert judged.pause()["workers"] == ["a"]
    held = judged.start_held(session_id)
    assert judged.turn(session_id, model="judge")["worker_id"] == "judge"
    judged.load(1, ["a"])
    assert judged.resume(1) == {
        "weight_version": 1,
        "workers": ["a"],
        "cache_reset": {"a": True},
        "warnings": [],
    }
    assert_sampled_by(judged.trace_of(session_id, held), 1)
    assert judged.turn(session_id, model="judge")["weight_version"] == 0


def test_a_sessions_policy_is_paused_with_the_gateways(judged, session_id):
    judged.add("other", model="other")
    judged.gateway.post("/sessions", session_id=session_id, policy="other")
    assert judged.pause()["workers"] == ["a", "other"]


def test_bridges_and_self_tests_name_their_model(judged, session_id):
    first = judged.turn(session_id, model="judge")
    assert judged.turn(session_id, model="judge", messages=[*HELLO, first["response_message"], *HELLO])[
        "bridged"
    ]
    assert {call["model"] for call in judged.sims["judge"].requests()} == {"judge"}


def test_one_adapter_is_synced_while_the_others_run(cluster, gateway, session_id):
    sim = cluster.add("a", adapters=ADAPTERS, stale_cache_spoils=True)
    cluster.turn(session_id, LONG, model="red"), cluster.turn(session_id, LONG, model="blue")
    sim.script(hold="blue", hold_at=1)
    running = cluster.start(f"{session_id}-blue", model="blue")
    sim.wait(hold="blue")
    with Client(gateway.url) as client:
        with client.weight_sync(3, model="red") as paused:
            assert (paused.finished, paused.cut) == (0, 0)
            sim.configure(adapters=ADAPTERS[1:])  # unloaded for a moment
            eventually(lambda: "red" not in cluster.worker("a")["models"])
            held = cluster.start(f"{session_id}-red", text=LONG, model="red")
            cluster.wait_until_held(1)
            assert_sampled_by(cluster.turn(model="sim"), 0)
            sim.configure(adapters=ADAPTERS, adapter_contents=("/red=new",))  # the same name and path
        assert (client.weight_version("red"), client.weight_version()) == (3, 0)
    sim.release("blue")
    assert_adapter_sampled(cluster.trace_of(f"{session_id}-red", held), "v0+new", 3)
    assert_adapter_sampled(cluster.trace_of(f"{session_id}-blue", running), "v0+/blue", 0)
    assert cluster.turn(session_id, LONG, model="blue")["cached_tokens"] > 0
    assert sim.state()["stale_hits"] == 0
    assert cluster.worker("a")["adapters"] == {"red": {"weight_version": 3, "paused": False, "fault": None}}


def test_a_worker_that_missed_an_adapters_load_serves_only_its_other_models(cluster, session_id):
    loaded, _ = cluster.add("a", adapters=ADAPTERS), cluster.add("b", adapters=ADAPTERS)
    cluster.pause(model="blue")
    cluster.resume(1, model="blue")
    cluster.pause(model="blue")
    loaded.configure(adapter_contents=("/blue=new",))
    assert list(cluster.resume(2, model="blue")["out_of_service"]) == ["b"]
    for _ in range(4):
        assert_adapter_sampled(cluster.turn(model="blue"), "v0+new", 2)
    assert {cluster.turn(model="sim")["worker_id"] for _ in range(6)} == {"a", "b"}


def test_an_adapter_as_the_policy(tmp_path, session_id):
    with Gateway(tmp_path, [], "--policy=red") as gateway, cluster_on(gateway) as cluster:
        sims = [cluster.add(name, adapters=ADAPTERS) for name in "ab"]
        assert gateway.http.post("/admin/pause", json={"mode": "continue"}).status_code == 400
        cluster.pause()
        cluster.turn(session_id, model="sim")  # the base model, as a judge
        sims[0].configure(adapter_contents=("/red=new",))
        assert list(cluster.resume(1)["out_of_service"]) == ["b"]
        gateway.restart()
        trace = cluster.turn(session_id)
        assert_adapter_sampled(trace, "v0+new", 1)
        assert [sample["trace_ids"] for sample in gateway.samples(session_id)] == [[trace["trace_id"]]]


def test_an_adapter_that_was_loaded_just_now_is_not_taken_for_an_unknown_name(tmp_path, session_id):
    with (
        Gateway(tmp_path, [], "--policy=sim", "--health-interval-s=60") as gateway,
        cluster_on(gateway) as cluster,
    ):
        cluster.add("a").configure(adapters=ADAPTERS)
        assert cluster.turn(session_id, model="blue")["model"] == "blue"


def test_a_misspelt_model_pauses_nothing_in_silence(cluster, gateway):
    cluster.add("a")
    refused = gateway.http.post("/admin/pause", json={"model": "smi"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (404, "unknown_model")


def load_red(contents, *sims):
    for sim in sims:
        sim.configure(adapter_contents=(f"/red={contents}",))


def test_no_other_model_answers_for_a_judge_that_was_down_when_pane_started(judged, session_id):
    judged.sims["judge"].kill()
    judged.gateway.restart()
    assert ask(judged.gateway, session_id, "messages", model="judge").status_code == 503
    judged.swap(1, workers=["a"])
    judged.replace("judge")
    eventually(lambda: judged.worker("judge")["in_service"])


@each_route
def test_the_base_model_does_not_answer_for_a_policy_that_is_not_loaded(cluster, gateway, session_id, route):
    cluster.add("a")
    gateway.post("/sessions", session_id=session_id, policy="green")
    assert ask(gateway, session_id, route, model="green").status_code == 404


def test_an_adapter_that_was_synced_during_a_drain_is_proved_at_the_restore(cluster):
    sims = cluster.add("a", adapters=ADAPTERS), cluster.add("b", adapters=ADAPTERS)
    cluster.drain("b")
    cluster.pause(model="red")
    load_red("r1", *sims)
    cluster.resume(1, model="red")
    cluster.restore("b")
    cluster.drain("a")
    assert_adapter_sampled(cluster.turn(model="red"), "v0+r1", 1)


def test_an_adapter_follows_its_base_however_that_gets_its_version(cluster, gateway):
    sims = cluster.add("a", adapters=ADAPTERS), cluster.add("b", adapters=ADAPTERS)
    cluster.pause(model="red")
    load_red("r1", *sims)
    cluster.resume(1, model="red")
    cluster.load(2)
    gateway.post("/admin/weight_version", weight_version=2)
    assert_adapter_sampled(cluster.turn(model="red"), "v2+r1", 2)
    cluster.pause()
    cluster.load(3, ["a"])
    cluster.resume(3)
    cluster.load(3)
    cluster.resume(3)
    cluster.drain("a")
    assert_adapter_sampled(cluster.turn(model="red"), "v3+r1", 3)


def test_a_resume_of_the_base_does_not_end_an_adapters_own_pause(tmp_path):
    with Gateway(tmp_path, []) as gateway, cluster_on(gateway) as cluster:
        cluster.add("a", adapters=ADAPTERS)
        cluster.pause(model="red")
        cluster.swap(5)
        assert cluster.worker("a")["adapters"]["red"]["paused"]
        assert "stays paused" in cluster.resume(5)["warnings"][0]
        cluster.resume(None, model="red")
        assert_adapter_sampled(cluster.turn(model="red"), "v5+/red", 5)


def test_two_base_models_have_a_latest_version_each(tmp_path):
    with Gateway(tmp_path, []) as gateway, cluster_on(gateway) as cluster:
        for name, version in (("a", 3), ("b", 7)):
            cluster.add(name, model=name)
            cluster.pause(model=name)
            cluster.load(version, [name])
            cluster.resume(version, model=name)
        assert gateway.get("/admin/weight_version", model="a")["weight_version"] == 3
        cluster.turn("fresh", model="a")
        assert len(gateway.samples("fresh", max_staleness=1)) == 1


def test_a_sessions_adapter_is_proved_with_its_worker(tmp_path):
    with Gateway(tmp_path, []) as gateway, cluster_on(gateway) as cluster:
        a, b = cluster.add("a", adapters=ADAPTERS), cluster.add("b", adapters=ADAPTERS)
        gateway.post("/sessions", session_id="s", policy="red")
        cluster.pause()
        load_red("r1", a, b)
        assert cluster.resume(1)["warnings"] == []
        cluster.pause()
        load_red("r2", a)
        assert list(cluster.resume(2)["out_of_service"]) == ["b"]


def test_a_policy_that_is_declared_during_a_pause_joins_it(tmp_path):
    with Gateway(tmp_path, [], "--policy=sim") as gateway, cluster_on(gateway) as cluster:
        cluster.add("a"), cluster.add("b", model="other")
        cluster.pause()
        gateway.post("/sessions", session_id="late", policy="other")
        cluster.load(1)
        cluster.resume(1)
        assert_sampled_by(cluster.turn("late"), 1)
