"""Models, notes, asides and evaluation rollouts, as a trainer sees them."""

import json
import warnings

import pyarrow.parquet as pq
import pytest

from gateway.client import Client, PaneError, PaneWarning
from gateway.client.connection import Connection, Endpoint
from gateway.client.merged_feed import MergedFeed
from tests.storage.test_database import pane
from tests.support.dialect_calls import CALLS, in_each_dialect

CHAT = CALLS[0]
GRAMMAR = {"response_format": {"type": "json_object"}}


@pytest.fixture
def client(gateway):
    with Client(gateway.url) as client:
        yield client


def test_policy_and_train_are_stored_and_kept(gateway, session_id):
    def stored(**fields):
        gateway.post("/sessions", session_id=session_id, **fields)
        session = gateway.get(f"/sessions/{session_id}")
        return session["policy"], session["train"]

    assert stored() == ([], True)
    assert stored(policy="a", train=False) == (["a"], False)
    assert stored(group="g") == (["a"], False)
    assert stored(policy=["a", "b"]) == (["a", "b"], False)
    gateway.post(f"/sessions/{session_id}/finish")
    for bad in ({"policy": ""}, {"policy": []}, {"policy": [1]}, {"train": "no"}, {"train": True}):
        refused = gateway.http.post("/sessions", json={"session_id": session_id} | bad)
        assert refused.status_code == 400 and next(iter(bad)) in refused.text


@in_each_dialect
def test_an_aside_and_an_evaluation_are_recorded_and_not_trained(gateway, client, call):
    with client.session() as rollout, client.session(train=False) as evaluation:
        call.send(gateway, rollout.id, "Give it a title", {"X-Pane-Kind": "aside"})
        call.send(gateway, rollout.id)
        call.send(gateway, evaluation.id)
    samples = client.samples([rollout.id, evaluation.id])
    assert [(sample.session_id, sample.label) for sample in samples] == [(rollout.id, "main")]
    assert samples.left_out == {"aside": 2}
    assert [node["label"] for node in gateway.get(f"/sessions/{rollout.id}/tree")["nodes"]] == [
        "aside",
        "main",
    ]


@pytest.mark.parametrize("merged", [False, True], ids=["by the gateway", "by the client, as for shards"])
def test_an_evaluation_neither_fills_nor_delays_a_group(gateway, client, session_id, merged):
    ids = []
    for train in (True, False, False, True, False):
        with client.session(group=session_id, train=train) as session:
            session.finish(1.0)
        ids.append(session.id)
    if merged:
        feed, connection = MergedFeed([gateway.url], 0, 2, 0, 1), Connection(Endpoint(None, 60))
        groups = list(iter(lambda: connection.run(feed.next_group()), []))
        connection.close()
    else:
        groups = client.finished_groups(2, wait_s=0)
    ours = [[each.session_id for each in group] for group in groups if group[0].group == session_id]
    assert ours == [[ids[0], ids[3]]]
    alone = [each.train for each in client.finished(wait_s=0) if each.group == session_id]
    assert alone == [True, False, False, True, False]


def test_model_and_notes_reach_every_format_and_filter(gateway, client, sim, session_id, tmp_path):
    other = f"{session_id}-empty"
    gateway.post("/sessions", session_id=other)
    CHAT.send(gateway, session_id)
    CHAT.send(gateway, session_id, "As JSON", **GRAMMAR)
    expected = [(sim.options.model, []), (sim.options.model, ["constrained"])]
    for chosen in (session_id, [session_id, other]):  # as JSON, and as Arrow
        assert [(each.model, each.notes) for each in client.samples(chosen)] == expected
        kept = client.samples(chosen, exclude_notes=["constrained", "redone"])
        assert ([each.notes for each in kept], kept.left_out) == ([[]], {"notes": 1})
        with pytest.raises(PaneError, match="'constraind'") as refused:
            client.samples(chosen, exclude_notes=["constraind"])
        assert refused.value.status == 400
    assert len(gateway.samples(session_id, exclude_notes=["constrained", "redone"])) == 1
    assert gateway.http.get(
        f"/sessions/{session_id}/samples?exclude_notes=x&exclude_notes=redone"
    ).is_client_error

    export = ("export", "--url", gateway.url, "--session", session_id)
    pane(*export, tmp_path / "all.parquet", check=True)
    assert [
        (row["model"], row["notes"]) for row in pq.read_table(tmp_path / "all.parquet").to_pylist()
    ] == expected
    pane(*export, tmp_path / "plain.jsonl", "--exclude-notes=constrained,redone", check=True)
    assert json.loads((tmp_path / "plain.jsonl").read_text())["notes"] == []


@in_each_dialect
def test_without_a_policy_every_model_gives_samples_and_the_client_warns(
    cluster, client, sim, call, session_id
):
    cluster.add("judge", model="judge")
    call.send(cluster.gateway, session_id, model=sim.options.model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PaneWarning)
        client.samples(session_id)
    call.send(cluster.gateway, session_id, "Grade it", model="judge")
    with pytest.warns(PaneWarning, match="several models"):
        samples = client.samples(session_id, layout="tree")
    assert [sample.model for sample in samples] == [sim.options.model, "judge"]


@pytest.mark.parametrize(
    ("pins", "named"),
    [
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"temprature": 1}, "'temperature'"),
    ],
)
def test_a_wrong_pin_creates_no_session(gateway, session_id, pins, named):
    refused = gateway.http.post("/sessions", json={"session_id": session_id, "sampling_params": pins})
    assert refused.status_code == 400 and named in refused.json()["error"]["message"]
    assert gateway.http.get(f"/sessions/{session_id}").status_code == 404


@in_each_dialect
def test_one_path_holds_the_answer_after_the_harness_trims_turn_1(gateway, sim, call, session_id):
    sim.script(text="First I will look at the door and then I will look at the long hall behind it")
    call.send(gateway, session_id, "Find the key")
    call.send(gateway, session_id, ["Find the key", "First I will look at the door", "Go on"])
    _, answer = gateway.traces(session_id)
    assert len(gateway.samples(session_id)) == 2
    assert [sample["trace_ids"] for sample in gateway.samples(session_id, max_paths=1)] == [
        [answer["trace_id"]]
    ]
