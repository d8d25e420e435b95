"""Answering a session from another's record."""

import sqlite3
from contextlib import closing

import openai
import pytest

from gateway.simulator import Options, running
from storage import retention
from tests.support.agent import Agent, in_each_way
from tests.support.gateway import Gateway
from tests.support.rollouts import LOOK, Rollout

RESULTS = ["one", "two", "three", "four"]


@pytest.fixture(scope="module")
def sim():
    with running(Options(tool_turns=9, thinking=True, noncanonical=0.05)) as simulator:
        yield simulator


@pytest.fixture
def source(gateway, session_id):
    Agent(gateway, session_id).run(*RESULTS[:3])
    return session_id


def replay(gateway, source, name="again", **order):
    return gateway.post("/sessions", session_id=f"{source}-{name}", replay={"session_id": source, **order})[
        "session_id"
    ]


def engine_turns(sim):
    return sum(call["max_tokens"] != 1 for call in sim.requests())


def trained(gateway, session_id):
    return [trace_id for sample in gateway.samples(session_id) for trace_id in sample["trace_ids"]]


def progress(gateway, session_id):
    return gateway.get(f"/sessions/{session_id}")["replay"]


@in_each_way
def test_a_fork_repeats_the_record_and_goes_live_on_its_tokens(gateway, sim, session_id, way):
    said = Agent(gateway, session_id, way).run(*RESULTS[:3])
    [recorded], before = gateway.samples(session_id), engine_turns(sim)
    fork = replay(gateway, session_id)
    gateway.http.delete(f"/sessions/{session_id}").raise_for_status()

    assert Agent(gateway, fork, way).run(*RESULTS)[:3] == said
    assert engine_turns(sim) == before + 1
    [sample], length = gateway.samples(fork), len(recorded["token_ids"])
    assert sample["token_ids"][:length] == recorded["token_ids"]
    assert not any(sample["loss_mask"][:length])
    assert [trace["replay_of"] for trace in gateway.traces(fork)] == [*recorded["trace_ids"], None]
    assert (
        progress(gateway, fork).items()
        >= {"turns": 3, "replayed": 3, "live": True, "differences": []}.items()
    )


def test_a_resume_takes_the_turns_over_once(gateway, source):
    [recorded] = gateway.samples(source)
    resumed = replay(gateway, source, train=True)
    assert gateway.http.get(f"/sessions/{source}/samples").headers["x-pane-left-out"] == '{"resumed":3}'
    Agent(gateway, resumed).run(*RESULTS)
    [sample] = gateway.samples(resumed)
    for column in ("loss_mask", "logprobs", "weight_versions"):
        assert sample[column][: len(recorded[column])] == recorded[column]

    again = gateway.http.post("/sessions", json={"replay": {"session_id": source, "train": True}})
    assert (again.status_code, again.json()["error"]["code"]) == (409, "already_resumed")
    third = replay(gateway, resumed, train=True)
    Agent(gateway, third).run(*RESULTS)
    assert (len(trained(gateway, third)), trained(gateway, resumed)) == (4, [])


@pytest.mark.parametrize("by", ["turns", "trace_id"])
def test_it_goes_live_where_it_is_told_to(gateway, source, by):
    fork = replay(gateway, source, **{by: 2 if by == "turns" else gateway.traces(source)[1]["trace_id"]})
    Agent(gateway, fork).run(*RESULTS[:3])
    assert [bool(trace["replay_of"]) for trace in gateway.traces(fork)] == [True, True, False]


def test_live_stops_replaying_at_the_first_difference(gateway, source):
    fork = replay(gateway, source)
    Agent(gateway, fork).run("one", "deux", "three")
    assert [(bool(each["replay_of"]), each["prefix_break"]) for each in gateway.traces(fork)] == [
        (True, None),
        (True, None),
        (False, None),
    ]
    [difference] = progress(gateway, fork)["differences"]
    assert (difference["turn"], difference["message"], difference["outcome"]) == (2, 5, "live")
    assert "two" in difference["recorded"] and "deux" in difference["received"]


@in_each_way
def test_follow_shows_the_model_the_recorded_history(gateway, sim, session_id, way):
    said = Agent(gateway, session_id, way, system="It is Monday.").run(*RESULTS[:3])
    fork = replay(gateway, session_id, on_divergence="follow")
    assert Agent(gateway, fork, way, system="It is Friday.").run("un", "two", "trois", "four")[:3] == said
    [sample] = gateway.samples(fork)
    seen = sim.tokenizer.decode(sample["token_ids"])
    assert "Monday" in seen and "trois" in seen and "Friday" not in seen
    assert "followed" in sample["notes"]
    assert [each["message"] for each in progress(gateway, fork)["differences"]] == [0, 3]


def test_refuse_names_the_difference_and_calls_no_engine(gateway, sim, source):
    agent, before = Agent(gateway, replay(gateway, source, on_divergence="refuse")), engine_turns(sim)
    agent.turn("un")
    with pytest.raises(openai.BadRequestError, match=r"message 3.*one.*un") as refused:
        agent.turn()
    assert (refused.value.code, engine_turns(sim)) == ("replay_diverged", before)


@pytest.mark.parametrize("system", ["Search.", "Search today."])
def test_subagents_are_replayed_in_any_order_and_each_goes_live_at_its_own_end(gateway, session_id, system):
    tasks = {"Find the red parser error": 1, "List every blue test file": 2}
    said = {
        task: Agent(gateway, session_id, system="Search.", task=task).run(*RESULTS[:turns])
        for task, turns in tasks.items()
    }
    fork = replay(gateway, session_id, on_divergence="follow")
    short, long = (Agent(gateway, fork, system=system, task=task) for task in tasks)
    first = long.turn("one")
    assert short.run("one", "two")[:1] == said["Find the red parser error"]
    assert [first, long.turn("two")] == said["List every blue test file"]
    assert [bool(trace["replay_of"]) for trace in gateway.traces(fork)] == [True, True, False, True]


@pytest.mark.parametrize(
    ("order", "status"),
    [
        ({"session_id": "nobody"}, 404),
        ({"turns": 4}, 400),
        ({"trace_id": "x"}, 404),
        ({"on_divergence": "guess"}, 400),
        ({"turns": 1, "trace_id": "x"}, 400),
    ],
    ids=str,
)
def test_a_replay_that_cannot_be_is_refused(gateway, source, order, status):
    assert (
        gateway.http.post("/sessions", json={"replay": {"session_id": source} | order}).status_code == status
    )


def test_a_replay_goes_on_after_a_restart(own_gateway, session_id):
    said = Agent(own_gateway, session_id).run(*RESULTS[:3])
    agent = Agent(own_gateway, replay(own_gateway, session_id))
    first = agent.turn("one")
    own_gateway.restart()
    assert [first, *agent.run("two", "three")] == said


def test_compaction_parallel_calls_and_choices_are_replayed(gateway, sim, session_id):
    def roll_out(name):
        rollout = Rollout(gateway, name, tools=True)
        rollout.say("Begin.")
        calls = rollout.history[-1]["tool_calls"]
        rollout.history += [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
        [reply] = rollout.say("Sum it up.", n=2)
        rollout.history = []
        rollout.say(f"So far: {reply['choices'][1]['message']['content']}")
        rollout.answer_call("ok")
        assert len(calls) == 2
        return [(each["token_ids"], each["loss_mask"], each["logprobs"]) for each in gateway.samples(name)]

    sim.script(text=LOOK + LOOK)
    sim.script(text=["I looked.", "I looked twice."])
    recorded, before = roll_out(session_id), engine_turns(sim)
    assert roll_out(replay(gateway, session_id, train=True, on_divergence="refuse")) == recorded
    assert (len(recorded), engine_turns(sim)) == (3, before)


def test_a_resume_that_is_not_trained_passes_no_turns_on(gateway, source):
    order = {"session_id": source, "train": True}
    gateway.post("/sessions", session_id=f"{source}-eval", train=False, replay=order)
    Agent(gateway, f"{source}-eval").run(*RESULTS[:3])
    third = replay(gateway, f"{source}-eval", train=True)
    Agent(gateway, third).run(*RESULTS[:3])
    assert (len(trained(gateway, source)), trained(gateway, third)) == (3, [])


def test_retention_counts_a_script(own_gateway, session_id):
    Agent(own_gateway, session_id).run(*RESULTS)
    forks = [replay(own_gateway, session_id, name) for name in "ab"]
    with closing(sqlite3.connect(own_gateway.db)) as db:
        assert retention.first_batch(db, forks, enough_bytes=1000) == forks[:1]


def test_only_the_trainer_can_ask_for_a_replay(tmp_path, sim):
    with Gateway(
        tmp_path, [sim.url], env={"PANE_ADMIN_KEY": "trainer", "PANE_API_KEY": "harness"}
    ) as gateway:
        order, harness = {"replay": {"session_id": "source"}}, {"authorization": "Bearer harness"}
        gateway.chat("source", [{"role": "user", "content": "Hello"}], harness).raise_for_status()
        assert gateway.http.post("/sessions", json=order, headers=harness).status_code in (401, 403)
        gateway.chat("own", [{"role": "user", "content": "Hello"}], harness, **order).raise_for_status()
        assert [trace["replay_of"] for trace in gateway.traces("own")] == [None]
