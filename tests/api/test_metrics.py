"""/metrics and /health, held against what was really done."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.sessions.test_lineage import Harness, calling, user
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape


def test_the_packing_counters_cover_the_same_turns(gateway, session_id):
    before, messages = Scrape(gateway), [user("Hello")]
    for options in ({"n": 8}, {"sim": {"fault": "floored_logprob"}}, {"n": 3}):
        reply = gateway.chat(session_id, messages, max_tokens=6, **options).json()
        messages += [reply["choices"][0]["message"], user("Go on")]
    [row], after = gateway.get("/stats", search=session_id)["rows"], Scrape(gateway)
    for name in ("packed_tokens", "unpacked_tokens"):
        assert after(f"pane_{name}_total") - before(f"pane_{name}_total") == row[name] > 0


def test_counters_follow_the_traffic(gateway, sim):
    before, harness = Scrape(gateway), Harness(gateway, sim)
    second = harness.ask(harness.ask([user("Find it " * 40)], calling()).then(), stream=True)
    edited = second.then()
    edited[2]["content"] = "Another result"
    harness.ask(edited, script={"fault": "floored_logprob"})
    assert gateway.http.post(harness.path, content=b"{").status_code == 400
    traces, after = harness.traces(), Scrape(gateway)

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert rise("pane_requests_total", side="harness", status="200") == 3
    assert rise("pane_requests_total", side="harness", status="400") == 1
    assert rise("pane_turns_total", status="complete") == 3
    for kind in ("prompt", "completion"):
        assert rise("pane_tokens_total", kind=kind) == sum(trace["token_counts"][kind] for trace in traces)
    assert rise("pane_cached_tokens_total") == sum(trace["cached_tokens"] for trace in traces) > 0
    assert rise("pane_packed_tokens_total") == len(harness.samples()[0]["token_ids"])
    assert rise("pane_prefix_breaks_total") == rise("pane_prefix_breaks_total", kind="harness_edit") == 1
    assert rise("pane_untrainable_turns_total", cause="bad_logprob") == 1
    assert rise("pane_time_to_first_byte_seconds_count") == rise("pane_added_latency_seconds_count") == 3
    assert 0 < rise("pane_added_latency_seconds_sum") < rise("pane_time_to_first_byte_seconds_sum")
    assert after("pane_worker_healthy") == 1
    assert after("pane_database_bytes") > 0
    assert eventually(lambda: Scrape(gateway)("pane_checkpoint_seconds_count"))
    for process in ("relay", "recorder", "api"):
        assert eventually(
            lambda name=process: Scrape(gateway)("pane_event_loop_lag_seconds_count", process=name)
        )


def test_a_running_request_is_in_flight(gateway, sim, session_id):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gateway.chat, session_id, [user("Hi")], sim={"hold": session_id})
        sim.wait(hold=session_id)
        assert Scrape(gateway)("pane_requests_in_flight") == 1
        sim.release(session_id)
    assert Scrape(gateway)("pane_requests_in_flight") == 0


@pytest.mark.no_front("each shard adds its own series when it first meets a cause")
def test_no_series_is_added_by_sessions_or_paths(gateway):
    def series_after(name):
        gateway.chat(name, [user(name)], model=name)
        gateway.chat(name, [user(name)])
        gateway.http.get(f"/{name}")
        return {(sample.name, *sample.labels.values()) for sample in Scrape(gateway).samples}

    known = series_after("first")
    assert {series for series in series_after("second") - known if "stalls" not in series[0]} == set()


@pytest.mark.no_front("a front adds pane_shard_up")
def test_the_manual_lists_each_metric_once(gateway):
    served = re.findall(r"^# TYPE (\w+)", Scrape(gateway).text, re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/reference.md").read_text().split("\n## Metrics\n")[1]
    first_cells = "".join(re.findall(r"^\| `[^|]+", manual.split("\n## ")[0], re.MULTILINE))
    assert sorted(re.findall(r"`(pane_\w+)`", first_cells)) == sorted(served)


@pytest.mark.no_front("it stops the recorder")
def test_health_fails_while_the_recorder_is_behind_and_metrics_still_answer(tmp_path, sim):
    with Gateway(tmp_path, [sim.url], "--max-backlog-s", "0.3") as gateway:
        assert gateway.get("/health")["status"] == "ok"
        recorder = gateway.child("recorder")
        recorder.send_signal(signal.SIGSTOP)
        try:
            assert gateway.chat("s", [user("Hi")]).status_code == 200
            eventually(lambda: gateway.http.get("/health").status_code == 503)
            assert "behind" in gateway.http.get("/health").json()["fault"]
            scrape = Scrape(gateway)
            assert scrape("pane_recorder_backlog_bytes") > 0
            assert scrape("pane_unscraped_processes") == 1
        finally:
            recorder.kill()
        eventually(lambda: gateway.http.get("/health").status_code == 200)
        assert len(gateway.traces("s")) == 1
        gateway.process.send_signal(signal.SIGSTOP)  # or the next recorder may be there before anyone asks
        try:
            gateway.child("recorder").kill()
            eventually(lambda: gateway.http.get("/health").json()["fault"] == "the recorder is not running")
        finally:
            gateway.process.send_signal(signal.SIGCONT)
