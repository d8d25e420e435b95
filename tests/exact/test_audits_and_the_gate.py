"""Audits pass the gate. No wrong bridge is trained because a pause or a drain came between it and its audit."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.simulator import Options, running
from tests.exact.test_bridge import OPEN, TURNS, Rollout, say
from tests.support.gateway import Gateway, eventually

# Only an audit sees that this template changes a long conversation's late messages.
LATE = TURNS.replace("{{ m.content }}", "{{ 'LATE' if loop.index > 12 }}{{ m.content }}") + OPEN


@pytest.fixture(scope="module")
def pane(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--audit-rate=1") as started:
        yield started


@pytest.fixture
def sim(pane):
    with running(Options(chat_template=LATE)) as started:
        pane.post("/admin/workers", url=started.url, worker_id="a")
        eventually(lambda: fault_of(pane) != "not tested")
        yield started
        pane.clear()


def fault_of(pane, index=0):
    return pane.get("/admin/workers")[index]["exact_tokens_fault"]


def bridged_turn(pane, sim, session_id, opening_messages):
    """Its record is still in the recorder's inbox when this returns."""
    rollout = Rollout(pane, sim, session_id)
    rollout.turn(*[say("user", str(count)) for count in range(opening_messages)])
    rollout.turn(say("user", "More."))
    return rollout


def causes(rollout):
    return [problem.partition(":")[0] for problem in rollout.facts("problems")[-1]]


@pytest.mark.parametrize("action", ["turn", "rewind", "continue", "drain", "delete"])
def test_the_last_turns_audit_is_in_before_the_worker_is_given_up(pane, sim, session_id, action):
    rollout = bridged_turn(pane, sim, session_id, 14)
    if action == "drain":
        pane.post("/admin/workers/a/drain")
    elif action == "delete":
        pane.http.delete("/admin/workers/a")
    else:
        pane.post("/admin/pause", mode=action)
    assert causes(rollout) == ["audit_failed"]


@pytest.mark.slow
@pytest.mark.parametrize(("opening_messages", "verdict"), [(14, ["audit_failed"]), (1, [])])
def test_a_slow_audit_is_cut_by_a_pause_and_its_turn_waits_for_it(
    pane, sim, session_id, opening_messages, verdict
):
    rollout = Rollout(pane, sim, session_id)
    rollout.turn(*[say("user", str(count)) for count in range(opening_messages)])
    sim.script(hold=session_id, hold_at=1)
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(rollout.turn, say("user", "More."))
        sim.wait(hold=session_id)
        sim.configure(prefill_s_per_token=60)  # for the audit, which comes next
        sim.release(session_id)
        turn.result()
    pane.post("/admin/pause")
    sim.wait(running=0, waiting=0, timeout_s=2)
    eventually(lambda: causes(rollout) == ["audit_pending"])
    sim.configure(prefill_s_per_token=0)
    pane.post("/admin/resume", weight_version=0)
    eventually(lambda: causes(rollout) == verdict)


def test_a_corrected_api_path_reaches_the_recorder(pane, sim, session_id):
    pane.post("/admin/workers", url=sim.url, worker_id="a", api_path="/wrong")
    eventually(lambda: "/wrong" in (fault_of(pane) or ""))
    pane.post("/admin/workers", url=sim.url, worker_id="a", api_path="/v1")
    eventually(lambda: "/wrong" not in (fault_of(pane) or ""))
    assert bridged_turn(pane, sim, session_id, 1).facts("bridged") == [False, True]


def test_a_wrong_bridge_on_one_rank_stops_those_on_the_others(pane, sim, session_id):
    pane.post("/admin/workers", url=f"{sim.url}?rank=1")
    assert causes(bridged_turn(pane, sim, session_id, 14)) == ["audit_failed"]
    pane.http.delete(f"/admin/workers/{pane.traces(session_id)[0]['worker_id']}")
    assert bridged_turn(pane, sim, session_id + "-next", 1).facts("bridged") == [False, False]
