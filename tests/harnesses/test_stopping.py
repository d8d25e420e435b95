"""A harness whose rollout is over stops. It neither sends the request again nor compacts."""

import os
import signal
from contextlib import contextmanager, suppress

import pytest

from tests.harnesses.rollout import SHELLS, TIMEOUT_S
from tests.support.gateway import eventually
from tests.support.metrics import Scrape

# mini-swe-agent tries again after any 400, unless it is told not to.
ONE_TRY = {"MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1"}


@contextmanager
def running(rollout, harness, session_id):
    process = rollout.start(harness, "Look around.", f"--session {session_id}", **ONE_TRY)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(rollout.output_path.read_text())


def refusals(gateway):
    return Scrape(gateway)("pane_requests_total", side="harness", status="400")


@pytest.mark.parametrize("harness", SHELLS)
def test_a_harness_stops_at_the_end_of_its_budget(rollout, harness, session_id):
    gateway, before = rollout.gateway, refusals(rollout.gateway)
    gateway.post("/sessions", session_id=session_id, limits={"max_turns": 1})
    rollout.sim.script(text=SHELLS[harness]("echo one"))
    with running(rollout, harness, session_id) as process:
        process.wait(TIMEOUT_S)
    assert refusals(gateway) - before == 1
    assert "budget_exhausted" in rollout.output_path.read_text()
    assert [trace["trainable"] for trace in gateway.traces(session_id)] == [True]
    assert gateway.get(f"/sessions/{session_id}")["ended_by"] == "max_turns"


@pytest.mark.parametrize("harness", SHELLS)
def test_a_harness_stops_when_it_is_cancelled_in_mid_turn(rollout, harness, session_id):
    gateway, before = rollout.gateway, refusals(rollout.gateway)
    gateway.post("/sessions", session_id=session_id)
    rollout.sim.script(text="Let me think about this for a good while.", hold="cancel", hold_at=4)
    with running(rollout, harness, session_id) as process:
        eventually(lambda: rollout.sim.state()["held"].get("cancel"), TIMEOUT_S)
        gateway.post(f"/sessions/{session_id}/cancel")
        process.wait(TIMEOUT_S)
    assert refusals(gateway) - before <= 1  # a harness may ask once more after an error in a stream
    assert "session_cancelled" in rollout.output_path.read_text()
    assert [trace["status"] for trace in gateway.traces(session_id)] == ["aborted"]
