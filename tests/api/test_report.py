"""Rollout time, split into model, gate and environment."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.training.timing import summary_of, timing_of
from storage.rows import StoredSession, Turn
from tests.sessions.test_lineage import user
from tests.support.gateway import eventually


def call(start, held, model):
    facts = {"trace_id": "", "session_id": "", "exchange_id": ""}
    return Turn(**facts, timestamp=start, held_ms=held * 1000, latency_ms=(held + model) * 1000)


def test_overlapping_calls_count_once_and_prices_become_shares():
    session = StoredSession(session_id="s", created_at=0, finished_at=3600)
    timing = timing_of(session, [call(100, 200, 600), call(500, 100, 600), call(2000, 0, 100)])
    assert timing == ((0, 3600), 1000, 200, 2400)
    summary = summary_of([timing] * 3, gpus=2, gpu_hour=3, env_hour=6)
    assert summary["cost"] == {"gpu": {"cost": 6, "share": 0.25}, "environment": {"cost": 18, "share": 0.75}}
    assert summary["time"]["environment"]["share"] == pytest.approx(2 / 3)


def test_the_route_and_the_command_report_a_held_rollout(gateway):
    assert gateway.get("/report")["rollouts"] == 0
    gateway.post("/sessions", session_id="s", group="g")
    gateway.chat("other", [user("Hi")])
    gateway.post("/admin/pause")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gateway.chat, "s", [user("Hi")])
        eventually(lambda: gateway.get("/health")["held_requests"])
        gateway.post("/admin/resume", weight_version=0)
    gateway.post("/sessions/s/finish")
    [trace], session, report = (
        gateway.traces("s"),
        gateway.get("/sessions/s"),
        gateway.get("/report", group="g"),
    )
    seconds = {part: spread["total_s"] for part, spread in report["time"].items()}
    assert seconds["held"] == pytest.approx(trace["held_ms"] / 1000, abs=1e-4)
    assert seconds["held"] + seconds["model"] == pytest.approx(trace["latency_ms"] / 1000, abs=1e-4)
    assert seconds["rollout"] == pytest.approx(session["finished_at"] - session["created_at"], abs=1e-4)
    assert (report["more"], gateway.get("/report", limit=1)["more"]) == (False, True)
    assert gateway.http.get("/report?gpu_hour=2").status_code == 400
    command = [
        sys.executable,
        "-m",
        "gateway",
        "report",
        "--url",
        gateway.url,
        "--gpu-hour=2",
        "--env-hour=0",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("2 rollouts")
    assert printed.splitlines()[-2].split()[:2] == ["gpu", "100.0%"]
