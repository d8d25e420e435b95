"""A session's turns, its finish and its removal take effect in the order that they happened."""

import json
import os
import socket
import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from gateway.client import Client
from tests.exact.test_bridge import Rollout, say
from tests.support.dialect_calls import CALLS, in_each_dialect
from tests.support.gateway import Gateway, eventually

CHAT = CALLS[0]
# Loaded by each of the gateway's processes, whose wall clock is then behind by as many seconds as a file has bytes.
SETTABLE_CLOCK = """
import os, time
true_time = time.time
time.time = lambda: true_time() - os.path.getsize({path!r})
"""


@pytest.fixture(scope="module")
def lag_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("clock") / "lag"
    path.touch()
    path.with_name("sitecustomize.py").write_text(SETTABLE_CLOCK.format(path=str(path)))
    return path


@pytest.fixture(scope="module")
def gateway(sim, lag_file, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(lag_file.parent), prepend=os.pathsep)
        started = Gateway(tmp_path_factory.mktemp("life"), [sim.url], "--audit-rate=1").start()
    yield started
    started.stop()


@pytest.fixture
def step_clock_back(lag_file):
    yield lambda: os.truncate(lag_file, lag_file.stat().st_size + 30)
    os.truncate(lag_file, 0)


@contextmanager
def running_turn(gateway, sim, call, session_id):
    """The turn has begun when the block starts, and ends after the block."""
    hold = uuid.uuid4().hex
    sim.script(hold=hold, hold_at=2, match=hold)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(call.send, gateway, session_id, hold)
        sim.wait(hold=hold)
        try:
            yield
        finally:
            sim.release(hold)
        answer.result()


def outcome(gateway, session_id):
    """The reward of each trained turn, and the turns left out."""
    with Client(gateway.url) as client:
        samples = client.samples(session_id, layout="turns")
    return [sample.reward for sample in samples], samples.left_out


def finish(gateway, session_id):
    gateway.post(f"/sessions/{session_id}/finish", reward=1.0)


@in_each_dialect
@pytest.mark.parametrize("released", [False, True], ids=["deleted", "released and deleted in a batch"])
def test_a_turn_of_a_deleted_session_never_joins_the_next_of_that_id(
    gateway, sim, call, session_id, released
):
    with running_turn(gateway, sim, call, session_id):
        if released:
            gateway.post(f"/sessions/{session_id}/release")
            gateway.post("/sessions/batch_delete", session_ids=["other", session_id])
        else:
            gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
        call.send(gateway, session_id, "The new rollout")
    finish(gateway, session_id)
    assert [trace["messages"][-1]["content"] for trace in gateway.traces(session_id)] == ["The new rollout"]
    assert outcome(gateway, session_id) == ([1.0], {})


@in_each_dialect
def test_a_running_turn_does_not_bring_a_deleted_session_back(gateway, sim, call, session_id):
    with running_turn(gateway, sim, call, session_id):
        gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
    assert gateway.http.get(f"/sessions/{session_id}").status_code == 404


def test_a_request_that_is_still_being_read_does_not_bring_it_back(gateway, session_id):
    gateway.post("/sessions", session_id=session_id)
    body, url = json.dumps({"messages": [say("user", "Hello")]}).encode(), gateway.http.base_url
    head = (
        f"POST /sessions/{session_id}/v1/chat/completions HTTP/1.1\r\nhost: {url.host}:{url.port}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\nexpect: 100-continue\r\n\r\n"
    )
    with socket.create_connection((url.host, url.port), timeout=20) as harness:
        harness.sendall(head.encode())
        assert harness.recv(4096).startswith(b"HTTP/1.1 100")
        gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
        harness.sendall(body)
        assert harness.recv(4096).startswith(b"HTTP/1.1 404")
    assert gateway.http.get(f"/sessions/{session_id}").status_code == 404


def test_a_finish_that_waits_for_an_audit_does_not_bring_it_back(gateway, sim, session_id):
    eventually(lambda: gateway.get("/admin/workers")[0]["exact_tokens"])
    rollout = Rollout(gateway, sim, session_id)
    rollout.turn(say("user", "Hello"))
    sim.script(hold=session_id, hold_at=1)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(rollout.turn, say("user", "More."))
        sim.wait(hold=session_id)
        sim.configure(prefill_s_per_token=0.03)  # for the audit, which comes next
        sim.release(session_id)
        turn.result()
        sim.wait(running=1)
        sim.configure(prefill_s_per_token=0)
        finishing = pool.submit(gateway.http.post, f"/sessions/{session_id}/finish", json={"reward": 1.0})
        time.sleep(0.2)  # nothing shows that the finish has begun to wait
        gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
        assert finishing.result().status_code in (200, 404)
    sim.wait(running=0)
    assert gateway.http.get(f"/sessions/{session_id}").status_code == 404


def test_a_deletion_that_is_sent_again_takes_the_old_session_only(gateway, sim, session_id):
    gateway.post("/sessions", session_id=session_id, group="old")
    recorder = gateway.child("recorder")
    with ThreadPoolExecutor() as pool:
        with running_turn(gateway, sim, CHAT, session_id):
            recorder.suspend()
            CHAT.send(gateway, session_id, "A record that is never answered")
            deleting = pool.submit(gateway.post, "/sessions/batch_delete", session_ids=[session_id, "other"])
            time.sleep(0.3)  # nothing shows that the relay has the deletion while the recorder stands still
            reusing = pool.submit(CHAT.send, gateway, session_id, "The new rollout")
        recorder.kill()
        deleting.result(), reusing.result()
    assert [trace["messages"][-1]["content"] for trace in gateway.traces(session_id)] == ["The new rollout"]
    assert gateway.get(f"/sessions/{session_id}")["group"] is None


@in_each_dialect
def test_a_reply_that_ends_after_the_finish_gets_no_reward(gateway, sim, call, session_id):
    call.send(gateway, session_id, "In time")
    with running_turn(gateway, sim, call, session_id):
        gateway.post(f"/sessions/{session_id}/release")
        finish(gateway, session_id)
    assert outcome(gateway, session_id) == ([1.0], {"after_finish": 1})


def test_a_refused_finish_leaves_a_running_turn_in_the_rollout(gateway, sim, session_id):
    with running_turn(gateway, sim, CHAT, session_id):
        refused = gateway.http.post(f"/sessions/{session_id}/finish", json={"turn_rewards": {"none": 1}})
    assert refused.status_code == 400
    finish(gateway, session_id)
    assert outcome(gateway, session_id) == ([1.0], {})


@in_each_dialect
def test_a_clock_that_steps_back_changes_no_order(gateway, call, session_id, step_clock_back):
    call.send(gateway, session_id, "The main agent")
    step_clock_back()
    call.send(gateway, session_id, "A subagent")
    finish(gateway, session_id)
    step_clock_back()
    call.send(gateway, session_id, "Too late")
    first, second, third = (trace["timestamp"] for trace in gateway.traces(session_id))
    assert gateway.get(f"/sessions/{session_id}")["finished_at"] < first < second < third
    assert outcome(gateway, session_id) == ([1.0, 1.0], {"after_finish": 1})
    assert [sample["label"] for sample in gateway.samples(session_id)] == ["main", "subagent"]


def test_the_rest_of_a_session_that_retention_took_is_marked(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--retention-s=0.3") as gateway:
        unfinished = {str(call): call for call in CALLS} | {"evaluation": CHAT}
        fresh = dict.fromkeys(("finished", "deleted", "announced"), CHAT)
        for name, call in (unfinished | fresh).items():
            gateway.post("/sessions", session_id=name, group="g", train=name != "evaluation")
            call.send(gateway, name)
            gateway.post(f"/sessions/{name}/{'finish' if name == 'finished' else 'release'}")
        eventually(lambda: not gateway.get("/sessions"))
        gateway.http.delete("/sessions/deleted").raise_for_status()
        gateway.post("/sessions", session_id="announced")
        for name, call in (unfinished | fresh).items():
            call.send(gateway, name)
            assert [sample["may_lack_turns"] for sample in gateway.samples(name)] == (
                [] if name == "evaluation" else [name in unfinished]
            ), name


def test_set_asides_in_a_row_fail_health_until_a_turn_is_stored(gateway, session_id):
    with closing(sqlite3.connect(gateway.db, isolation_level=None)) as db:
        db.execute("CREATE TRIGGER refuse BEFORE INSERT ON turns BEGIN SELECT raise(ABORT, 'refused'); END")
        try:
            for number in range(3):
                CHAT.send(gateway, session_id, str(number))
            eventually(lambda: gateway.http.get("/health").status_code == 503)
            assert "set aside" in gateway.http.get("/health").json()["fault"]
        finally:
            db.execute("DROP TRIGGER refuse")
    CHAT.send(gateway, session_id)
    eventually(lambda: gateway.http.get("/health").status_code == 200)
