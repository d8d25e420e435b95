"""The rollout driver, against a real gateway."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import httpx
import pytest

from gateway.client import Client, Driver, PaneError, PaneWarning, converters
from tests.support.gateway import eventually

ASK = """
import json, os, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": os.environ["PANE_TASK"]}]}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
print(len(os.environ["PANE_TASK"]))
"""


@pytest.fixture
def client(gateway):
    with Client(gateway.url) as client:
        yield client


def say(session, *texts):
    messages = [
        {"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)
    ]
    body = {"model": session.model, "messages": messages, "temperature": 0.1}
    reply = httpx.post(f"{session.base_url}/chat/completions", json=body, trust_env=False, verify=False)
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def talk(session, task):
    return say(session, task)


async def talk_async(session, task):
    return await asyncio.to_thread(say, session, task)


@pytest.mark.parametrize(
    "agent", [talk, talk_async, [sys.executable, "-c", ASK]], ids=["plain", "async", "command"]
)
def test_each_task_gets_a_group_with_its_pins_and_rewards(client, agent):
    with Driver(client, agent, lambda task, _: len(task), sampling_params={"temperature": 0.7}) as driver:
        outcomes = driver.run(["a", "bbb"], group_size=2)
    assert outcomes.rewards == [1, 1, 3, 3]
    groups = [each.session.group for each in outcomes]
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert [sample.session_id for sample in outcomes.samples] == outcomes.session_ids
    assert {trace["sampling"]["temperature"] for trace in client.traces(outcomes.session_ids)} == {0.7}
    assert (outcomes.metrics()["pane/turns"], outcomes.metrics()["pane/context_cost"]) == (1, 1)


def test_a_crash_and_an_edited_history_leave_each_rollout_its_own_row(client):
    def agent(session, task):
        if task == "crash":
            raise RuntimeError("the sandbox is gone")
        say(session, task)
        if task == "edit":
            say(session, task, "Something that the model never said.", "Go on.")
        return len(task)

    with Driver(client, agent) as driver, pytest.warns(PaneWarning, match="1 of 4 rollouts failed"):
        outcomes = driver.run(["a", "crash", "edit", "bb"])
    ids = outcomes.session_ids
    assert outcomes[1].session.metadata == {"error": "RuntimeError: the sandbox is gone"}
    with pytest.warns(PaneWarning, match="4 rows are not one for each of the 4 rollouts"):
        converters.to_trl(client.samples(ids))
    client.finish(ids[1], -1.0)
    with pytest.warns(PaneWarning, match="tokens are dropped, in 1 of 4"):
        rows = converters.to_trl(client.samples(ids), session_ids=ids)
    assert (rows["session_id"], rows["reward"]) == (ids, [1, -1, 4, 2])
    assert [any(mask) for mask in rows["env_mask"]] == [True, False, True, True]
    sampled = outcomes[2].session.completion_tokens
    assert rows["dropped_tokens"] == [0, 0, sampled - sum(rows["env_mask"][2]), 0]


def test_a_rollout_out_of_budget_is_graded_and_a_run_of_failures_raises(client):
    def endless(session, task):
        while True:
            say(session, task)

    with Driver(client, endless, lambda task, result: -1, limits={"max_turns": 2}) as driver:
        [outcome] = driver.run(["a"])
    assert (outcome.reward, outcome.session.ended_by, outcome.session.trace_count) == (-1, "max_turns", 2)
    with Driver(client, lambda *_: 1 / 0) as driver, pytest.raises(PaneError, match="All 2 rollouts failed"):
        driver.run(["a"], 2)


def test_no_more_agents_run_at_once_than_asked(client):
    running, most, pair = set(), [], threading.Barrier(2)

    def agent(session, task):
        running.add(task)
        pair.wait(20)
        most.append(len(running))
        say(session, "Hello")
        running.remove(task)
        return 0

    with Driver(client, agent, concurrency=2) as driver:
        driver.run(range(6))
    assert max(most) == 2


@pytest.mark.filterwarnings("ignore:Resuming at version")
def test_a_stream_holds_new_groups_and_begins_a_hopeless_one_again(client):
    begun, slow_has_a_turn, never = [], threading.Event(), threading.Event()

    def agent(session, task):
        begun.append((task, session.id))
        say(session, f"Task {task}")
        if task == 0 and not slow_has_a_turn.is_set():
            slow_has_a_turn.set()
            never.wait(30)
        slow_has_a_turn.wait(30)
        return task

    taken, first = [], client.weight_version()
    with Driver(client, agent) as driver:
        for step, [outcome] in enumerate(driver.stream(range(6), groups_per_step=1, max_staleness=1)):
            assert outcome.session.oldest_version >= first + step - 1
            assert len({task for task, _ in begun}) <= step + 3  # those taken, two ahead, and one given up
            taken.append(outcome.task)
            with client.weight_sync(first + step + 1):
                pass
    never.set()
    assert sorted(taken) == list(range(6))
    slow = client.get_session(next(session_id for task, session_id in begun if task == 0))
    assert (slow.ended_by, slow.reward) == ("cancelled", None)
    assert "weight versions behind" in slow.metadata["error"]


def test_an_agent_that_changes_its_task_changes_no_other_rollouts_prompt(client):
    def agent(session, task):
        task["texts"].append(say(session, *task["texts"]))

    task = {"texts": ["Hello"]}
    with Driver(client, agent, lambda task, _: len(task["texts"]), concurrency=1) as driver:
        outcomes = driver.run([task], group_size=3)
    assert (outcomes.rewards, task) == ([2, 2, 2], {"texts": ["Hello"]})
    assert [len(trace["messages"]) for trace in client.traces(outcomes.session_ids)] == [1, 1, 1]


def test_a_calls_options_add_to_the_drivers(client):
    with Driver(client, talk, lambda *_: 1, sampling_params={"temperature": 0.7}) as driver:
        [outcome] = driver.run(["a"], sampling_params={"max_tokens": 3})
    assert outcome.session.sampling_params == {"temperature": 0.7, "max_tokens": 3}


@pytest.mark.parametrize("where", ["agent", "reward"])
@pytest.mark.parametrize("error", [StopIteration, SystemExit, KeyboardInterrupt, CancelledError])
def test_whatever_is_raised_the_rollout_is_finished_and_not_trained(client, where, error):
    def fail(*_):
        raise error

    with Driver(client, *((fail, lambda *_: 1) if where == "agent" else (talk, fail))) as driver:
        outcome = driver.submit("a", metadata={"task": 7}).result(60)
    assert (outcome.reward, outcome.samples, type(outcome.error)) == (None, [], error)
    assert outcome.session.finished_at
    assert outcome.session.metadata == {"task": 7, "error": f"{error.__name__}: "}


def test_an_answer_is_not_taken_for_a_reward(client):
    with Driver(client, lambda *_: "42") as driver, pytest.raises(PaneError, match="not a number"):
        driver.run(["a"])


def test_an_agent_that_never_calls_its_session_is_warned_of(client):
    with Driver(client, lambda *_: 1) as driver, pytest.warns(PaneWarning, match="no model call"):
        driver.run(["a"])


def test_closing_ends_a_hanging_reward_and_wakes_the_reader_of_a_stream(client):
    seen, grading, never = [], threading.Event(), threading.Event()

    def reward(task, result):
        grading.set()
        never.wait()

    driver = Driver(client, lambda session, _: seen.append(session.id), reward)
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(list, driver.stream(range(100), groups_per_step=1, max_staleness=0))
        assert grading.wait(60)
        driver.close()
        assert reading.exception(60)
    never.set()
    [session] = map(client.get_session, seen)
    assert (session.ended_by, session.metadata["error"]) == ("cancelled", "Abandoned: the driver was closed")
    with pytest.raises(RuntimeError, match="The driver is closed"):
        driver.run(["a"])


@pytest.mark.filterwarnings("ignore:Resuming at version")
def test_a_stream_goes_by_the_versions_of_its_policy(client, sim):
    sim.configure(adapters=("streamed-adapter=/adapters/streamed-adapter",))
    eventually(lambda: "streamed-adapter" in client.workers()[0]["models"])
    first, taken = client.weight_version("streamed-adapter"), []
    with Driver(client, talk, lambda *_: 1, policy="streamed-adapter") as driver:
        for step, [outcome] in enumerate(driver.stream(["a", "b"], groups_per_step=2, max_staleness=0)):
            taken.append(outcome.session.oldest_version - first)
            eventually(lambda: len(client.sessions(model="streamed-adapter", state="finished")) >= 2)
            with client.weight_sync(first + step + 1, model="streamed-adapter"):
                pass
    assert taken == [0, 1]


LEAVES_AN_AGENT_HANGING = """
import sys, threading
from gateway.client import Client, Driver

begun = threading.Event()
with Driver(Client(sys.argv[1]), lambda *_: (begun.set(), threading.Event().wait())) as driver:
    driver.submit("a")
    begun.wait()
"""
# It notes each attempt, so that the test means the same where none of these is installed.
LISTS_IMPORTS = """
import sys

class Watch:
    def find_spec(name, *_):
        print(name.partition(".")[0])

sys.meta_path.insert(0, Watch)
import gateway.client, gateway.client.trainers.common
"""


def test_a_hanging_agent_does_not_keep_the_program_from_ending(gateway):
    assert (
        subprocess.run([sys.executable, "-c", LEAVES_AN_AGENT_HANGING, gateway.url], timeout=60).returncode
        == 0
    )


def test_the_client_imports_no_trainer_torch_or_ray():
    asked = set(subprocess.check_output([sys.executable, "-c", LISTS_IMPORTS], text=True).split())
    assert "httpx" in asked
    assert not asked & {"torch", "ray", "trl", "verl", "slime", "tinker", "transformers"}
