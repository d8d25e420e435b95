"""Which worker takes a session, judged by what the workers themselves received."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gateway.simulator import running
from tests.support.gateway import Gateway, eventually

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def sims():
    with ExitStack() as stack:
        yield [stack.enter_context(running()) for _ in range(3)]


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("routing"), [], "--health-interval-s=0.05") as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway, sims):
    """With no session, before the first two workers."""
    for sim in sims:
        sim.reset()
    shared_gateway.clear()
    for number in (0, 1):
        shared_gateway.post("/admin/workers", url=sims[number].url, worker_id=f"gpu{number}")
    return shared_gateway


def served_by(gateway, sims, names):
    """Sends a turn in each session, and returns the number of the worker that got it."""
    numbers = []
    for name in names:
        marker = uuid.uuid4().hex
        gateway.chat(name, HELLO, {"X-Request-Id": marker}).raise_for_status()
        numbers += [
            number
            for number, sim in enumerate(sims)
            for call in sim.requests()
            if call["headers"].get("x-request-id") == marker
        ]
    return numbers


def column(gateway, name):
    return [worker[name] for worker in gateway.get("/admin/workers")]


def test_idle_sessions_count_as_load_and_stay_where_they_are(gateway, sims):
    assert served_by(gateway, sims, "abcd") == [0, 1, 0, 1]
    assert served_by(gateway, sims, "ddbca") == [1, 1, 1, 0, 0]
    assert (column(gateway, "open_sessions"), column(gateway, "active_requests")) == ([2, 2], [0, 0])
    assert {trace["worker_id"] for trace in gateway.traces("d")} == {"gpu1"}


def test_running_requests_count_as_load(gateway, sims):
    assert served_by(gateway, sims, "ab") == [0, 1]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gateway.chat, "a", HELLO, sim={"hold": "busy"})
        sims[0].wait(hold="busy")
        active, placed = column(gateway, "active_requests"), served_by(gateway, sims, "c")
        sims[0].release("busy")
    assert (active, placed) == ([1, 0], [1])


def test_a_deleted_session_frees_its_place(gateway, sims):
    served_by(gateway, sims, "abcd")
    gateway.post("/sessions/batch_delete", session_ids=["b", "d"])
    assert served_by(gateway, sims, "ef") == [1, 1]


def test_an_added_worker_takes_new_sessions_only(gateway, sims):
    served_by(gateway, sims, "abcd")
    gateway.post("/admin/workers", url=f"{sims[2].url}/v1/")
    assert served_by(gateway, sims, "abcdef") == [0, 1, 0, 1, 2, 2]


def test_removing_a_worker_moves_its_sessions_alone(gateway, sims):
    gateway.post("/admin/workers", url=sims[2].url)
    assert served_by(gateway, sims, "abcdef") == [0, 1, 2, 0, 1, 2]
    gateway.http.delete("/admin/workers/gpu0").raise_for_status()
    assert served_by(gateway, sims, "abcdef") == [1, 1, 2, 2, 1, 2]


def test_adding_a_worker_again_updates_it_and_keeps_its_sessions(gateway, sims):
    served_by(gateway, sims, "ab")
    assert gateway.post("/admin/workers", url=sims[1].url, api_path="/other")["api_path"] == "/other"
    assert gateway.post("/admin/workers", url=sims[1].url, weight=3)["worker_id"] == "gpu1"
    assert served_by(gateway, sims, "bcde") == [1, 1, 1, 0]


def test_a_worker_id_cannot_be_taken_twice(gateway, sims):
    reply = gateway.http.post("/admin/workers", json={"url": sims[2].url, "worker_id": "gpu0"})
    assert reply.status_code == 400
    assert sims[0].url in reply.json()["error"]["message"]


def test_sessions_leave_an_unhealthy_worker_and_do_not_bounce_back(gateway, sims):
    served_by(gateway, sims, "ab")
    sims[0].configure(healthy=False)
    eventually(lambda: column(gateway, "healthy") == [False, True])
    health = gateway.get("/health/workers")
    assert (health["healthy"], health["total"]) == (1, 2)
    assert served_by(gateway, sims, "ac") == [1, 1]
    sims[0].configure(healthy=True)
    eventually(lambda: column(gateway, "healthy") == [True, True])
    assert served_by(gateway, sims, "ad") == [1, 0]


def test_with_no_healthy_worker_the_error_names_each(gateway, sims):
    for sim in sims:
        sim.configure(healthy=False)
    eventually(lambda: not any(column(gateway, "healthy")))
    reply = gateway.chat("a", HELLO)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (503, "no_healthy_worker")
    assert "gpu0" in error["message"] and "gpu1" in error["message"]
    assert "retry-after" in reply.headers
    assert gateway.samples("a") == []


def test_a_silent_session_stops_counting_but_keeps_its_worker_and_sampling(sims, tmp_path):
    for sim in sims:
        sim.reset()
    with Gateway(tmp_path, [sims[0].url], "--session-idle-s=0.2") as gateway:
        gateway.post("/admin/workers", url=sims[1].url, worker_id="kept")
        first = column(gateway, "worker_id")[0]
        gateway.http.delete(f"/admin/workers/{first}")
        gateway.post("/sessions", session_id="a", sampling_params={"top_p": 0.5})
        assert served_by(gateway, sims, "a") == [1]
        eventually(lambda: column(gateway, "open_sessions") == [0])
        gateway.post("/admin/workers", url=sims[0].url)
        gateway.http.delete("/admin/workers/kept")
        gateway.post("/admin/workers", url=sims[1].url, worker_id="kept")  # now last in line
        assert served_by(gateway, sims, "a") == [1]
        assert gateway.traces("a")[-1]["sampling"]["top_p"] == 0.5


@pytest.mark.slow
def test_placement_load_and_added_workers_survive_a_restart(sims, tmp_path):
    for sim in sims:
        sim.reset()
    with Gateway(tmp_path, [sims[0].url, sims[1].url], "--logprobs-mode=raw_logprobs") as gateway:
        gateway.post("/admin/workers", url=sims[2].url)
        gateway.post("/admin/weight_version", weight_version=5)
        gateway.post("/sessions", session_id="c", sampling_params={"top_p": 0.5})
        assert served_by(gateway, sims, "abcd") == [0, 1, 2, 0]
    with Gateway(tmp_path, [sims[1].url, sims[0].url], "--logprobs-mode=processed_logprobs") as gateway:
        assert column(gateway, "open_sessions") == [1, 2, 1]
        assert served_by(gateway, sims, "cdab") == [2, 0, 0, 1]
        trace = gateway.traces("c")[-1]
    assert (trace["weight_version"], trace["sampling"]["top_p"]) == (5, 0.5)
    assert trace["sampling"]["logprobs_mode"] == "processed_logprobs"
