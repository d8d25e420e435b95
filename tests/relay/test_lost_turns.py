"""A turn that is cut, aborted or lost is redone unseen, or ends in an error. It is never trained on."""

import json

import openai
import pytest

from tests.support.calls import CHAT, CHAT_STREAM, COMPLETIONS_STREAM, each_form
from tests.support.cluster import assert_sampled_by, cluster_on
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

HELLO = [{"role": "user", "content": "Hello"}]
FAULTS = ["abort", "reset_before_headers", "reset_after_headers", "reset_after_events", "early_end"]
# No periodic check runs, so a worker that is left was left because of the failure.
FLAGS = ("--health-interval-s", "3600", "--max-attempts", "2")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("live"), [], *FLAGS) as started:
        yield started


@pytest.fixture(scope="module")
def whole_gateway(tmp_path_factory):
    flags = (*FLAGS, "--stream", "whole", "--stream-keepalive-s", "0.05")
    with Gateway(tmp_path_factory.mktemp("whole"), [], *flags) as started:
        yield started


@pytest.fixture
def whole(whole_gateway):
    with cluster_on(whole_gateway) as cluster:
        yield cluster


def assert_redone_once(cluster, session_id, version=0):
    [trace] = cluster.gateway.traces(session_id)
    assert_sampled_by(trace, version)
    assert len(cluster.calls(session_id)) == 2
    return trace


def assert_not_trained_on(gateway, session_id, status):
    [trace] = eventually(lambda: gateway.traces(session_id))
    assert (trace["status"], trace["trainable"]) == (status, False)
    assert gateway.samples(session_id, include_mixed=True) == []


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_an_unstreamed_turn_is_redone_unseen(cluster, gateway, session_id):
    sim = cluster.add("a")
    for fault in FAULTS:
        sim.script(fault=fault, text="This attempt is lost.")
        [answer] = cluster.start(f"{session_id}-{fault}").result().documents
        trace = assert_redone_once(cluster, f"{session_id}-{fault}")
        assert answer["choices"][0]["message"]["content"] == trace["response_message"]["content"]
        assert "attempt" not in trace["response_message"]["content"]


def test_a_redo_is_noted_and_counted(cluster, gateway, session_id):
    before = Scrape(gateway)("pane_redone_attempts_total")
    cluster.add("a").script(fault="abort")
    assert "redone: the engine aborted the turn" in cluster.turn(session_id)["notes"]
    assert Scrape(gateway)("pane_redone_attempts_total") == before + 1


@pytest.mark.parametrize("fault", ["reset_before_headers", "reset_after_headers"])
def test_a_live_stream_is_redone_unseen_before_its_first_event(cluster, session_id, fault):
    cluster.add("a").script(fault=fault)
    cluster.trace_of(session_id, cluster.start(session_id, CHAT_STREAM))
    assert_redone_once(cluster, session_id)


@pytest.mark.parametrize("loss, status", [("pause", "aborted"), ("abort", "aborted"), ("death", "failed")])
def test_a_live_stream_that_has_begun_ends_in_an_error(cluster, gateway, session_id, loss, status):
    sim = cluster.add("a")
    sim.script(hold="begun", hold_at=2, fault="abort", after=3)
    stream = gateway.openai(session_id).chat.completions.create(model="sim", messages=HELLO, stream=True)
    chunks = [next(stream)]
    cluster.add("b")
    {"pause": lambda: cluster.pause("rewind"), "abort": lambda: sim.release("begun"), "death": sim.kill}[
        loss
    ]()
    with pytest.raises(openai.APIError, match="try again"):
        chunks.extend(stream)
    assert not any(choice.finish_reason for chunk in chunks for choice in chunk.choices)
    assert_not_trained_on(gateway, session_id, status)
    assert cluster.sims["b"].state()["running"] == 0


@each_form([CHAT_STREAM, COMPLETIONS_STREAM])
def test_a_whole_stream_is_redone_unseen_whenever_it_is_lost(whole, session_id, form):
    sim = whole.add("a")
    for fault in FAULTS:
        sim.script(fault=fault, text="Doomed doomed doomed doomed.", after=4)
        answer = whole.start(f"{session_id}-{fault}", form).result()
        assert (answer.status, answer.broken) == (200, False)
        events = [line[6:] for line in answer.content.splitlines() if line.startswith(b"data: ")]
        assert events.pop() == b"[DONE]"
        assert len({json.loads(event)["id"] for event in events}) == 1
        assert b"oomed" not in answer.content
        assert_redone_once(whole, f"{session_id}-{fault}")


def test_the_sdk_reads_a_whole_stream_that_was_kept_alive_across_a_swap(whole, session_id):
    sim = whole.add("a")
    sim.script(hold="begun", hold_at=2, text="Doomed doomed doomed doomed.")
    # The headers come with the first keep-alive, so this returns while the turn is still running.
    client = whole.gateway.openai(session_id, default_headers={"x-request-id": session_id})
    stream = client.chat.completions.create(model="sim", messages=HELLO, stream=True)
    sim.wait(hold="begun")
    assert whole.pause("rewind")["cut"] == 1
    whole.load_and_resume(1)
    assert text_of(stream) == assert_redone_once(whole, session_id, 1)["response_message"]["content"]


def test_a_whole_stream_gets_only_keep_alives_while_it_is_held_or_running(whole, session_id):
    sim = whole.add("a")
    sim.script(hold="begun", hold_at=2)
    whole.pause()
    with whole.gateway.http.stream("POST", CHAT.path(session_id), json=CHAT_STREAM.body()) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        whole.resume(None)
        sim.wait(hold="begun")
        assert [next(lines) for _ in range(4)] == [": keep-alive"] * 4
        sim.release("begun")
        assert list(lines)[-1] == "data: [DONE]"


def test_an_error_after_a_keep_alive_reaches_the_sdk(whole, session_id):
    whole.add("a")
    whole.pause()
    stream = whole.gateway.openai(session_id).chat.completions.create(
        model="other", messages=HELLO, stream=True
    )
    whole.resume(None)
    with pytest.raises(openai.APIError, match="other"):
        list(stream)
    assert_not_trained_on(whole.gateway, session_id, "failed")


def test_hanging_up_on_a_whole_stream_ends_its_turn(whole, session_id):
    sim = whole.add("a")
    sim.script(hold="begun", hold_at=2)
    with whole.gateway.http.stream("POST", CHAT.path(session_id), json=CHAT_STREAM.body()):
        sim.wait(hold="begun")
    sim.wait(running=0)
    assert_not_trained_on(whole.gateway, session_id, "client_gone")
    assert whole.worker("a")["active_requests"] == 0


@pytest.mark.parametrize("fault, status", [("abort", "aborted"), ("early_end", "failed")])
def test_redoing_is_bounded(cluster, gateway, session_id, fault, status):
    cluster.add("a")
    answer = cluster.start(session_id, sim={"fault": fault}).result()
    assert (answer.status, answer.error["code"]) == (503, "turn_lost")
    assert len(cluster.calls(session_id)) == 2
    assert_not_trained_on(gateway, session_id, status)


def test_cuts_are_bounded_at_eight_to_an_attempt(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start(session_id, sim={"hold": "for ever"})
    for _ in range(16):
        sim.wait(hold="for ever")
        assert cluster.pause("rewind")["cut"] == 1
        sim.wait(running=0)
        cluster.resume(None)
    assert running.result().error["code"] == "turn_lost"
    assert len(cluster.calls(session_id)) == 16


def test_the_error_of_a_living_worker_is_not_redone(cluster, session_id):
    cluster.add("a").script(fault="error")
    assert cluster.start(session_id).result().status == 500
    assert len(cluster.calls(session_id)) == 1
    assert cluster.worker("a")["healthy"]


@pytest.mark.parametrize("failure", ["dies under the turn", "is dead", "answers errors"])
def test_a_failed_worker_is_left_at_once(cluster, session_id, failure):
    sim = cluster.add("a")
    cluster.turn(session_id)
    cluster.add("b")
    running = failure == "dies under the turn" and cluster.start_running(sim, session_id)
    if failure == "answers errors":
        sim.script(fault="unhealthy")
    else:
        sim.kill()
    assert_sampled_by(trace := cluster.trace_of(session_id, running or cluster.start(session_id)), 0)
    assert trace["worker_id"] == "b"
    assert not cluster.worker("a")["healthy"]


def test_a_drain_waits_for_running_turns_and_spreads_the_sessions(cluster, session_id):
    sim = cluster.add("a")
    others = [cluster.turn()["session_id"] for _ in range(4)]
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    cluster.add("c")
    draining = cluster.pool.submit(cluster.drain, "a")
    eventually(lambda: cluster.worker("a")["drained"])
    assert {cluster.turn(other)["worker_id"] for other in others} == {"b", "c"}
    assert not draining.done()
    sim.release(session_id)
    assert (draining.result()["finished"], draining.result()["cut"]) == (1, 0)
    assert cluster.trace_of(session_id, running)["worker_id"] == "a"


def test_a_turn_that_overruns_a_drain_moves(cluster, session_id):
    sim = cluster.add("a")
    running = cluster.start_running(sim, session_id)
    cluster.add("b")
    assert cluster.drain("a", timeout_s=0.05)["cut"] == 1
    sim.wait(running=0)
    assert cluster.trace_of(session_id, running)["worker_id"] == "b"
    assert_redone_once(cluster, session_id)


@pytest.mark.parametrize("warm", [True, False])
def test_warming_fills_the_new_workers_cache_ahead_of_the_next_turn(cluster, gateway, session_id, warm):
    cluster.add("a")
    first = cluster.turn(session_id, "Say something about the weather. " * 20, cache_salt="own")
    sim = cluster.add("b")
    cluster.swap(1)
    before = sim.state()["requests"]
    cluster.drain("a", warm=warm)
    sim.wait(requests=before + warm, running=0)
    messages = [*first["messages"], first["response_message"], *HELLO]
    cluster.turn(session_id, messages=messages, cache_salt="own")
    cached = cluster.calls(session_id)[-1]["cached_tokens"]
    assert cached > len(first["prompt_token_ids"]) - 16 if warm else cached == 0
    assert len(gateway.traces(session_id)) == 2


def test_requests_wait_for_a_drained_fleet_and_a_restore_needs_the_version(cluster, gateway, session_id):
    sim = cluster.add("a", dev_mode=False)
    text = "Say something about the weather. " * 20
    cluster.turn(text=text)
    cluster.drain("a")
    held = cluster.start(session_id, text=text)
    cluster.wait_until_held(1)
    cluster.swap(1)
    assert cluster.worker("a")["weight_version"] == 0
    refused = gateway.http.post("/admin/workers/a/restore", json={})
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "version_needed")
    assert cluster.restore("a", weight_version=1)["in_service"]
    assert_sampled_by(cluster.trace_of(session_id, held), 1)
    assert sim.state()["stale_hits"] == 0


def test_a_worker_that_restarted_while_drained_needs_its_version(cluster, gateway):
    cluster.add("a")
    cluster.swap(1)
    cluster.drain("a")
    assert cluster.restore("a")["in_service"]
    cluster.drain("a")
    cluster.replace("a")
    assert gateway.http.post("/admin/workers/a/restore", json={}).status_code == 409
    cluster.load(1)
    cluster.restore("a", weight_version=1)
    assert_sampled_by(cluster.turn(), 1)


def test_kv_transfer_params_reach_the_worker_beside_panes_own(cluster, session_id):
    cluster.add("a")
    params = {"do_remote_prefill": True, "remote_block_ids": [1, 2]}
    first = cluster.turn(session_id, kv_transfer_params=params)
    messages = [*first["messages"], first["response_message"], *HELLO]
    assert_sampled_by(cluster.turn(session_id, messages=messages, kv_transfer_params=params), 0)
    for call in (calls := cluster.calls(session_id)):
        assert params.items() <= json.loads(call["body"])["kv_transfer_params"].items()
    assert len(calls) == 2
