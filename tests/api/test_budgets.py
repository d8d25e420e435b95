"""A session's limits, cancelling it, and what a request may do after its end."""

import asyncio

import httpx
import pytest

from gateway.client import AsyncClient, Client
from tests.support.calls import CHAT, CHAT_STREAM, COMPLETIONS, each_form, tapped
from tests.support.gateway import Gateway, eventually

HELLO = [{"role": "user", "content": "Hello"}]
LONG = "one two three four five six seven eight nine ten " * 5


@pytest.fixture
def worker(cluster):
    return cluster.add("worker")


@pytest.fixture(scope="module")
def gateway(plain_gateway):
    yield plain_gateway
    plain_gateway.clear()


def limit(gateway, session_id, **limits):
    gateway.post("/sessions", session_id=session_id, limits=limits)


def state(gateway, session_id):
    session = gateway.get(f"/sessions/{session_id}")
    return session["spent_turns"], session["spent_tokens"], session["ended_by"]


def lengths(gateway, session_id):
    return [len(trace["completion_token_ids"]) for trace in gateway.traces(session_id)]


def outcome(future):
    answer = future.result(30)
    return answer.status, answer.error["code"] if b'"error"' in answer.content else None


def is_idle(cluster):
    worker = cluster.worker("worker")
    return worker["active_requests"] == worker["open_sessions"] == 0


@each_form()
def test_the_last_turn_is_capped_and_refusals_are_not_stored(cluster, gateway, worker, session_id, form):
    limit(gateway, session_id, max_completion_tokens=12)
    for _ in range(2):
        worker.script(text=LONG)
        cluster.trace_of(session_id, cluster.start(session_id, form, max_tokens=8))
    assert state(gateway, session_id) == (2, 12, "max_completion_tokens")
    for _ in range(3):
        assert outcome(cluster.start(session_id, form)) == (400, "budget_exhausted")
    assert lengths(gateway, session_id) == [8, 4]
    assert sum(sum(sample["loss_mask"]) for sample in gateway.samples(session_id)) == 12
    assert is_idle(cluster)


def test_a_cap_beats_both_spellings_and_a_pin_and_raises_no_limit(cluster, gateway, worker, session_id):
    limit(gateway, session_id, max_completion_tokens=10**9)
    assert gateway.chat(session_id, HELLO).status_code == 200  # the cap is beyond the context
    limit(gateway, session_id, max_completion_tokens=1000)
    COMPLETIONS.send(gateway, session_id, {"prompt": "Hello"})
    assert tapped(worker, session_id)[-1]["max_tokens"] == 16
    for name, pins in (("spelt", {}), ("pinned", {"max_tokens": 100})):
        gateway.post("/sessions", session_id=name, sampling_params=pins, limits={"max_completion_tokens": 5})
        worker.script(text=LONG)
        gateway.chat(name, HELLO, max_completion_tokens=50)
        assert lengths(gateway, name) == [5]


def test_an_abandoned_reply_is_superseded_though_its_repeat_has_a_lower_cap(gateway, worker, session_id):
    limit(gateway, session_id, max_completion_tokens=1000)
    for text in ("Lost on the way.", "Here it is."):
        worker.script(text=text)
        reply = gateway.chat(session_id, HELLO).json()["choices"][0]["message"]
    gateway.chat(session_id, [*HELLO, reply, *HELLO])
    kept = [trace["trace_id"] for trace in gateway.traces(session_id)[1:]]
    assert [sample["trace_ids"] for sample in gateway.samples(session_id)] == [kept]


def test_parallel_calls_and_choices_share_the_tokens(cluster, gateway, worker, session_id):
    limit(gateway, session_id, max_completion_tokens=21)
    worker.script(text=LONG, hold="first", hold_at=2)
    first = cluster.start(session_id, max_tokens=10)
    worker.wait(hold="first")
    others = [cluster.start(session_id, n=2, ignore_eos=True) for _ in range(3)]
    worker.release("first")
    assert outcome(first) == (200, None)
    assert sorted(map(outcome, others)) == [(200, None), *[(400, "budget_exhausted")] * 2]
    assert lengths(gateway, session_id) == [10, 5, 5]


def test_parallel_calls_and_choices_share_the_turns(cluster, gateway, worker, session_id):
    limit(gateway, session_id, max_turns=5)
    calls = [cluster.start(session_id, n=2) for _ in range(6)]
    assert sorted(map(outcome, calls)) == [(200, None)] * 2 + [(400, "budget_exhausted")] * 4
    assert state(gateway, session_id) == (4, sum(lengths(gateway, session_id)), "max_turns")


def test_a_call_that_the_worker_refuses_is_free_and_one_that_is_abandoned_is_not(
    cluster, gateway, worker, session_id
):
    limit(gateway, session_id, max_turns=2)
    assert gateway.chat(session_id, HELLO, model="absent").status_code == 404
    assert state(gateway, session_id) == (0, 0, None)
    worker.script(text=LONG, hold="left", hold_at=4)
    with gateway.http.stream("POST", CHAT.path(session_id), json=CHAT_STREAM.body()) as response:
        worker.wait(hold="left")
        events = (line for line in response.iter_lines() if line)
        for _ in range(3):
            next(events)
    [_, abandoned] = eventually(lambda: len(traces := gateway.traces(session_id)) == 2 and traces)
    assert state(gateway, session_id) == (1, len(abandoned["completion_token_ids"]), None)


def test_an_aside_counts_and_another_model_does_not(cluster, gateway, worker, session_id):
    cluster.add("judge", model="judge")
    gateway.post("/sessions", session_id=session_id, policy=worker.options.model, limits={"max_turns": 1})

    def status(model, **headers):
        return gateway.chat(session_id, HELLO, headers, model=model).status_code

    policy = worker.options.model
    statuses = [status("judge"), status(policy, **{"x-pane-kind": "aside"}), status(policy), status("judge")]
    assert statuses == [200, 200, 400, 200]
    gateway.post(f"/sessions/{session_id}/cancel")
    assert (status("judge"), state(gateway, session_id)[2]) == (400, "max_turns")


def test_a_release_in_mid_turn_loses_no_spending(cluster, gateway, worker, session_id):
    limit(gateway, session_id, max_turns=1)
    running = cluster.start_running(worker, session_id)
    gateway.post(f"/sessions/{session_id}/release")
    assert outcome(cluster.start(session_id)) == (400, "budget_exhausted")
    worker.release(session_id)
    assert cluster.trace_of(session_id, running)["trainable"]


def test_time_cuts_a_running_turn(cluster, gateway, worker, session_id):
    worker.script(hold="slow", hold_at=2)
    limit(gateway, session_id, max_seconds=1)
    for _ in range(2):
        assert outcome(cluster.start(session_id)) == (400, "budget_exhausted")
    assert state(gateway, session_id) == (0, 0, "max_seconds") and is_idle(cluster)


@each_form([CHAT, CHAT_STREAM])
def test_cancel_cuts_running_turns_and_keeps_earlier_ones(cluster, gateway, worker, session_id, form):
    cursor = gateway.get("/finished")["cursor"]
    taken = cluster.turn(session_id, "First")
    running = cluster.start_running(worker, session_id, form)
    assert gateway.post(f"/sessions/{session_id}/cancel") == {"session_id": session_id, "cancelled": True}
    assert outcome(running)[1] == "session_cancelled"
    assert outcome(cluster.start(session_id, form)) == (400, "session_cancelled")
    assert is_idle(cluster)
    eventually(lambda: not worker.state()["held"].get(session_id))
    gateway.post(f"/sessions/{session_id}/finish", reward=0.25)
    [fed] = gateway.get("/finished", after=cursor)["sessions"]
    assert (fed["ended_by"], fed["reward"]) == ("cancelled", 0.25)
    assert [trace["status"] for trace in gateway.traces(session_id)] == ["complete", "aborted"]
    assert [sample["trace_ids"] for sample in gateway.samples(session_id)] == [[taken["trace_id"]]]


def test_cancel_reaches_a_request_at_the_gate_and_each_dialect_names_it(cluster, gateway, worker, session_id):
    cluster.pause()
    held = cluster.start_held(session_id)
    gateway.post(f"/sessions/{session_id}/cancel")
    assert outcome(held) == (400, "session_cancelled")
    for route, body in (("messages", {"messages": HELLO, "max_tokens": 9}), ("responses", {"input": "Hi"})):
        answer = gateway.http.post(f"/sessions/{session_id}/v1/{route}", json=body | {"model": "any"})
        assert answer.status_code == 400 and answer.json()["error"]["message"].startswith("session_cancelled")
    assert (gateway.get("/health")["held_requests"], gateway.traces(session_id)) == (0, [])
    assert gateway.http.post("/sessions/absent/cancel").status_code == 404


def test_a_request_after_finish_takes_no_place_and_holds_up_no_pause(cluster, gateway, worker, session_id):
    cluster.turn(session_id)
    gateway.post(f"/sessions/{session_id}/finish", reward=1)
    cluster.turn(session_id)
    assert is_idle(cluster)
    assert cluster.pause("rollout", timeout_s=600)["open_sessions"] == 0  # the test's client waits 60 s
    gateway.post(f"/sessions/{session_id}/cancel")
    assert outcome(cluster.start(session_id)) == (400, "session_cancelled")
    assert state(gateway, session_id)[2] is None


def test_a_deleted_session_leaves_its_id_no_budget(cluster, gateway, worker, session_id):
    limit(gateway, session_id, max_completion_tokens=3)
    running = cluster.start_running(worker, session_id)
    gateway.http.delete(f"/sessions/{session_id}")
    cluster.turn(session_id)
    worker.release(session_id)
    assert outcome(running) == (200, None)
    assert state(gateway, session_id) == (0, 0, None)


@pytest.mark.parametrize("limits", [{"max_turns": 0}, {"max_turns": 1.5}, {"max_seconds": -1}, {"turns": 1}])
def test_a_wrong_limit_is_refused_by_name(gateway, limits):
    answer = gateway.http.post("/sessions", json={"limits": limits})
    assert answer.status_code == 400 and next(iter(limits)) in answer.text


def test_both_clients_set_limits_and_cancel(gateway, worker):
    cursor = gateway.get("/finished")["cursor"]

    async def cancelled():
        async with AsyncClient(gateway.url) as client, client.session(limits={"max_turns": 9}) as session:
            await session.cancel()
            await session.finish()

    asyncio.run(cancelled())
    with Client(gateway.url) as client:
        with client.session(limits={"max_turns": 1}) as session:
            assert [gateway.chat(session.id, HELLO).status_code for _ in range(2)] == [200, 400]
            assert session.harness_url is None
            session.finish()
        with client.session() as session:
            session.cancel()
            session.finish()
        ended = [rollout.ended_by for rollout in client.finished(after=cursor, wait_s=0)]
    assert ended == ["cancelled", "max_turns", "cancelled"]


def test_a_session_names_its_url_on_the_harness_port(sim, tmp_path):
    with Gateway(
        tmp_path, [sim.url], "--harness-port=0", env={"PANE_ADMIN_KEY": "admin-key-for-a-test"}
    ) as gateway:
        with Client(gateway.url, "admin-key-for-a-test") as client, client.session("task 7/0") as session:
            headers = {"authorization": f"Bearer {session.api_key}"}
            url = f"{session.harness_url}/chat/completions"
            assert httpx.post(url, json={"messages": HELLO}, headers=headers, trust_env=False).is_success
        assert not url.startswith(f"{gateway.url}/") and len(gateway.traces("task 7/0")) == 1


def test_spending_and_a_cancel_outlast_a_restart(sim, tmp_path):
    with Gateway(tmp_path, [sim.url]) as gateway:
        for name in ("open", "released"):
            limit(gateway, name, max_completion_tokens=10)
            gateway.chat(name, HELLO, max_tokens=6, ignore_eos=True)
        gateway.post("/sessions/released/release")
        gateway.chat("cancelled", HELLO)
        gateway.post("/sessions/cancelled/cancel")
        gateway.restart()
        for name in ("open", "released"):
            assert [gateway.chat(name, HELLO, ignore_eos=True).status_code for _ in range(2)] == [200, 400]
            assert lengths(gateway, name) == [6, 4]
        assert gateway.chat("cancelled", HELLO).json()["error"]["code"] == "session_cancelled"
        assert gateway.get("/admin/workers")[0]["open_sessions"] == 0
