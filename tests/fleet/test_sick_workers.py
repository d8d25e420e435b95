"""Workers that pass their health check, and fail, stall or sleep all the same."""

import json
import socket
import time
import uuid

import pytest

from gateway.simulator import Options, running
from tests.support.calls import CHAT, CHAT_STREAM, each_form
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.slow  # they wait for deadlines and for workers to be taken back

FLAGS = ("--health-interval-s=0.1", "--turn-stall-s=1.5", "--hold-timeout-s=8")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), [], *FLAGS) as started:
        yield started


def statuses(cluster, count, session_id=None, **keys):
    return [cluster.start(session_id or uuid.uuid4().hex, **keys).result().status for _ in range(count)]


def test_a_worker_that_answers_500_is_left_probed_and_taken_back(cluster):
    sick, _ = cluster.add("sick"), cluster.add("sound")
    sick.configure(failing=True)
    assert statuses(cluster, 16).count(500) == 3
    assert "far more than its peers" in cluster.worker("sick")["fault"]
    probed = len(sick.requests())
    eventually(lambda: len(sick.requests()) > probed)
    assert not cluster.worker("sick")["in_service"]
    sick.configure(failing=False)
    eventually(lambda: cluster.worker("sick")["in_service"])
    assert cluster.turn()["worker_id"] == "sick"


def test_one_sessions_bad_requests_cost_no_worker(cluster, session_id):
    for name in "ab":
        cluster.add(name).script(fault="error", match="poison", times=1000)
    assert set(statuses(cluster, 25, session_id, text="poison")) == {500}
    assert cluster.worker("a")["in_service"] and cluster.worker("b")["in_service"]


def test_the_last_worker_is_never_left(cluster):
    for name in "ab":
        cluster.add(name).configure(failing=True)
    assert set(statuses(cluster, 20)) == {500}
    assert cluster.worker("a")["in_service"] or cluster.worker("b")["in_service"]


def test_a_sick_worker_serves_again_when_its_peers_are_gone(cluster):
    sick, sound = cluster.add("sick"), cluster.add("sound")
    sick.configure(failing=True)
    statuses(cluster, 8)
    sound.kill()
    eventually(lambda: cluster.worker("sick")["in_service"])


def test_a_sick_worker_is_proved_before_it_returns_at_a_new_version(cluster):
    sick, _ = cluster.add("sick"), cluster.add("sound")
    sick.configure(failing=True)
    statuses(cluster, 8)
    cluster.pause()
    cluster.load(1, ["sound"])
    cluster.resume(1)
    sick.configure(failing=False)
    eventually(lambda: "still holds the weights" in (cluster.worker("sick")["fault"] or ""))


def test_so_is_one_that_was_failing_but_not_yet_left_at_the_resume(cluster):
    sick, _ = cluster.add("sick"), cluster.add("sound")
    sick.configure(failing=True)
    cluster.pause()
    cluster.load(1, ["sound"])
    assert "taken on trust" in cluster.resume(1)["warnings"][0]
    statuses(cluster, 8)
    sick.configure(failing=False)
    eventually(lambda: "still holds the weights" in (cluster.worker("sick")["fault"] or ""))


def test_a_503_does_not_move_a_rollout_out_of_a_pause_that_waits_for_it(cluster, gateway, session_id):
    old = cluster.add("old")
    cluster.turn(session_id)
    cluster.add("new", version=1)
    pausing = cluster.pool.submit(cluster.pause, "rollout", workers=["old"])
    eventually(lambda: cluster.worker("old")["paused"])
    old.script(fault="error", status=503)
    assert_sampled_by(cluster.turn(session_id), 0)
    gateway.post(f"/sessions/{session_id}/finish")
    pausing.result(20)


def test_a_turn_outlasts_a_long_pause_of_its_engine(cluster, gateway, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id, CHAT_STREAM)
    gateway.http.post(f"{sim.url}/pause?mode=keep")
    time.sleep(2.5)
    gateway.http.post(f"{sim.url}/resume")
    sim.release(session_id)
    assert_sampled_by(cluster.trace_of(session_id, running), 0)


@each_form()
def test_a_503_is_retried_elsewhere_unseen(cluster, session_id, form):
    sims = {name: cluster.add(name) for name in "ab"}
    home = cluster.turn(session_id)["worker_id"]
    sims[home].script(fault="error", status=503)
    trace = cluster.trace_of(session_id, cluster.start(session_id, form))
    assert_sampled_by(trace, 0)
    assert trace["worker_id"] != home


def test_a_503_from_the_only_worker_is_held(cluster, session_id):
    cluster.add("a").script(fault="error", status=503, times=5)
    trace = cluster.turn(session_id)
    assert_sampled_by(trace, 0)
    assert trace["notes"] == ["redone: worker a answered 503"]


def test_a_503_without_end_reaches_the_harness(tmp_path):
    with running(Options()) as sim, Gateway(tmp_path, [sim.url], "--hold-timeout-s=0.5") as gateway:
        sim.script(fault="error", status=503, match="Hello", times=1000)
        answer = CHAT.send(gateway, "s", CHAT.body())
        assert (answer.status, answer.error["code"]) == (503, "turn_lost")


@each_form([CHAT, CHAT_STREAM])
def test_a_turn_that_never_starts_is_redone_elsewhere(cluster, session_id, form):
    sims = {name: cluster.add(name) for name in "ab"}
    home = cluster.turn(session_id)["worker_id"]
    sims[home].configure(prefill_s_per_token=60)
    trace = cluster.trace_of(session_id, cluster.start(session_id, form, text="Something else"))
    assert trace["worker_id"] != home
    assert "gave nothing" in trace["notes"][0]
    sims[home].wait(running=0, waiting=0)


def test_a_stream_that_stops_ends_in_an_error(cluster, session_id):
    answer = cluster.start_running(cluster.add("a"), session_id, CHAT_STREAM).result(20)
    assert answer.broken and "gave nothing" in answer.error["message"]


@each_form([CHAT, CHAT_STREAM])
def test_a_slow_turn_is_no_stall(cluster, session_id, form):
    cluster.add("a").script(text="word " * 20, token_delay_s=0.15)
    assert cluster.trace_of(session_id, cluster.start(session_id, form))["notes"] == []


def test_a_paused_engine_gets_no_requests(cluster, gateway, session_id):
    sims = cluster.add("a"), cluster.add("b")
    gateway.http.post(f"{sims[0].url}/pause")
    eventually(lambda: "paused or asleep" in (cluster.worker("a")["fault"] or ""))
    assert {cluster.turn()["worker_id"] for _ in range(4)} == {"b"}
    gateway.http.post(f"{sims[1].url}/pause")
    eventually(lambda: not cluster.worker("b")["in_service"])
    held = cluster.start_held(session_id)
    gateway.http.post(f"{sims[0].url}/resume")
    assert cluster.trace_of(session_id, held)["worker_id"] == "a"


def test_an_idle_worker_of_a_large_fleet_is_looked_at_before_its_next_request(tmp_path):
    with Gateway(tmp_path, [], "--health-interval-s=1") as gateway, cluster_on(gateway) as cluster:
        many = cluster.add("many", model="other")
        for rank in range(200):
            gateway.post("/admin/workers", url=f"{many.url}?rank={rank}")
        sims = cluster.add("a"), cluster.add("b")
        gateway.http.post(f"{sims[0].url}/pause")
        time.sleep(2.1)  # two rounds, of the seven that reach every worker
        assert cluster.turn(model="sim")["worker_id"] == "b"


def test_many_choices_claim_the_room_of_one(cluster):
    cluster.add("a")
    trace = cluster.turn(n=64)
    assert cluster.worker("a")["context_tokens"] < 2 * len(
        trace["prompt_token_ids"] + trace["completion_token_ids"]
    )


@pytest.fixture
def patient_cluster(plain_gateway):
    """With the default turn_stall_s, for a reply that the simulator takes seconds to write."""
    with cluster_on(plain_gateway) as cluster:
        yield cluster
    plain_gateway.clear()


def test_no_read_waits_for_a_harness_that_stops_reading_at_the_last_event(patient_cluster, session_id):
    """The stream comes as one event that is larger than the sockets' buffers, and holds the finish reason."""
    cluster, gateway = patient_cluster, patient_cluster.gateway
    sim = cluster.add("a")
    sim.script(text="word " * 2500)  # 9 MB with its logprobs, twice what Linux buffers for a socket
    keys = {"max_tokens": 50_000, "logprobs": True, "top_logprobs": 20, "stream_interval": 50_000}
    body, url = json.dumps(CHAT_STREAM.body(**keys)).encode(), gateway.http.base_url
    with socket.socket() as harness:
        harness.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        harness.connect((url.host, url.port))
        head = f"POST {CHAT.path(session_id)} HTTP/1.1\r\nhost: {url.host}:{url.port}\r\ncontent-length: {len(body)}"
        harness.sendall(f"{head}\r\ncontent-type: application/json\r\n\r\n".encode() + body)
        eventually(lambda: gateway.traces(session_id), 60)
        assert gateway.traces(session_id)[0]["problems"] == []
        harness.settimeout(30)
        received = bytearray()
        while not received.endswith(b"0\r\n\r\n"):
            received += harness.recv(1 << 20)
        assert b"data: [DONE]" in received[-100:]
