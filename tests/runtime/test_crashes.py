"""What survives when a process is killed, the gateway is stopped, or the disk stalls or fills."""

import contextlib
import json
import os
import resource
import socket
import sqlite3
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway.runtime.launch import CHILDREN
from tests.support.calls import CHAT, CHAT_STREAM, assert_recorded_exactly
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape
from tests.support.upstream import Upstream, whole

pytestmark = pytest.mark.slow  # each test kills a process or breaks the disk

PROMISE_S = 0.1
OVERLOAD_WAIT_S = 0.5
BACKLOG_BYTES = 200_000


@pytest.fixture(scope="module")
def gateway(own_gateway):
    return own_gateway


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture(scope="module")
def impatient(sim, tmp_path_factory):
    flags = "--max-backlog-s=0.3", f"--overload-wait-s={OVERLOAD_WAIT_S}"
    with Gateway(tmp_path_factory.mktemp("impatient"), [sim.url], *flags) as started:
        yield started


@pytest.fixture(scope="module")
def mortal_gateway(sim, tmp_path_factory):
    flags = "--shutdown-timeout-s=3", "--max-backlog-s=600", f"--max-backlog-bytes={BACKLOG_BYTES}"
    with Gateway(tmp_path_factory.mktemp("mortal"), [sim.url], *flags) as started:
        yield started


@pytest.fixture
def mortal(mortal_gateway):
    """A gateway that a test may end. The next test gets it started again."""
    if mortal_gateway.process.poll() is not None:
        mortal_gateway.restart()
    return mortal_gateway


def take_turn(gateway, session_id, text="Hello"):
    assert CHAT.send(gateway, session_id, CHAT.body(text)).status == 200


def hold_turn(gateway, sim, pool, session_id, form=CHAT):
    """Returns once the worker runs it. It ends after `sim.release(session_id)`."""
    body = form.body(sim={"hold": session_id, "hold_at": 2 if form.stream else None})
    answer = pool.submit(form.send, gateway, session_id, body)
    sim.wait(hold=session_id)
    return answer


def questions(gateway, session_id):
    return [trace["messages"][0]["content"] for trace in gateway.traces(session_id) if trace["trainable"]]


def may_lack_turns(gateway, session_id):
    return gateway.get(f"/sessions/{session_id}")["may_lack_turns"]


def on_disk(gateway, query, *values):
    with contextlib.closing(sqlite3.connect(gateway.db)) as db:
        return db.execute(query, values).fetchall()


def turns_on_disk(gateway, session_id):
    return len(on_disk(gateway, "SELECT 1 FROM turns WHERE session_id = ?", session_id))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children_of(gateway):
    return [gateway.child(name) for name in CHILDREN]


def wait_until_ended(processes):
    eventually(lambda: all(map(has_ended, processes)))


def kill(gateway, name):
    victim = gateway.child(name)
    victim.kill()
    eventually(lambda: not victim.is_running())


def wait_until_draining(gateway):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", gateway.port)) != 0

    eventually(refuses)


@contextlib.contextmanager
def stalled_disk(gateway):
    gateway.post("/admin/flush")
    with contextlib.closing(sqlite3.connect(gateway.db, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full_disk(gateway):
    """The limit holds for the log file too, so nothing is logged meanwhile."""
    gateway.post("/admin/flush")
    recorder = gateway.child("recorder")
    usual = recorder.rlimit(resource.RLIMIT_FSIZE)
    recorder.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        yield
    finally:
        recorder.rlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("name", ["api", "relay"])
def test_a_killed_process_is_replaced_and_costs_no_turn_answered_before(gateway, session_id, name):
    for text in "abc":
        take_turn(gateway, session_id, text)
    before = children_of(gateway)
    time.sleep(PROMISE_S)  # the promise itself; a read or a flush here would prove less
    kill(gateway, name)
    assert questions(gateway, session_id) == list("abc")
    assert may_lack_turns(gateway, session_id) is (name == "relay")
    after = children_of(gateway)
    assert [old != new for old, new in zip(before, after, strict=True)] == [n == name for n in CHILDREN]
    assert len(psutil.Process(gateway.process.pid).children()) == len(CHILDREN)
    take_turn(gateway, f"{session_id}-new")
    assert may_lack_turns(gateway, f"{session_id}-new") is False


def test_what_a_killed_recorder_had_not_committed_is_sent_again(gateway, sim, pool, session_id):
    running = hold_turn(gateway, sim, pool, f"{session_id}-running", CHAT_STREAM)
    take_turn(gateway, session_id, "committed")
    with stalled_disk(gateway):
        take_turn(gateway, session_id, "held")
        kill(gateway, "recorder")
        assert turns_on_disk(gateway, session_id) == 1
    take_turn(gateway, session_id, "meanwhile")
    sim.release(f"{session_id}-running")
    assert running.result().documents[-1] == "[DONE]"
    assert questions(gateway, session_id) == ["committed", "held", "meanwhile"]
    assert_recorded_exactly(gateway, sim, f"{session_id}-running")
    assert may_lack_turns(gateway, session_id) is False


def link_of(process, listener):
    """The api process calls the recorder too, and may come first."""
    while True:
        link = listener.accept()[0]
        pid, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if pid == process.pid:
            return link
        link.close()


def test_a_turn_committed_but_not_acknowledged_is_kept_once(gateway, session_id):
    take_turn(gateway, session_id, "first")
    gateway.post("/admin/flush")
    path = next(end.laddr for end in gateway.child("recorder").net_connections("unix") if end.laddr)
    os.rename(path, f"{path}-real")
    # The relay's next link runs through here, and no answer is passed back.
    with socket.create_server(path, family=socket.AF_UNIX) as tap, socket.socket(socket.AF_UNIX) as onward:
        tap.settimeout(20)
        kill(gateway, "recorder")
        with link_of(gateway.child("relay"), tap) as link:
            os.rename(f"{path}-real", path)
            onward.connect(path)
            take_turn(gateway, session_id, "twice")

            def committed():
                with contextlib.suppress(BlockingIOError):
                    onward.sendall(link.recv(1 << 20, socket.MSG_DONTWAIT))
                return turns_on_disk(gateway, session_id) == 2

            eventually(committed)
            kill(gateway, "recorder")
    assert questions(gateway, session_id) == ["first", "twice"]
    assert gateway.get(f"/sessions/{session_id}")["trace_count"] == 2


def test_a_recorder_whose_relay_died_commits_what_it_holds(gateway, sim, session_id):
    with stalled_disk(gateway):
        take_turn(gateway, session_id)
        Scrape(gateway)  # calls are taken in order, so the recorder now holds the turn
        kill(gateway, "relay")
        assert turns_on_disk(gateway, session_id) == 0
    assert_recorded_exactly(gateway, sim, session_id)


def test_a_record_that_cannot_be_parsed_is_set_aside_and_stops_nothing(impatient, sim, session_id):
    reply = json.dumps(
        {"choices": [{"index": 0, "finish_reason": "stop", "token_ids": "not a list"}]}
    ).encode()
    with Upstream() as upstream:
        marker = upstream.script(whole(reply))
        (usual,) = impatient.get("/admin/workers")
        odd = impatient.post("/admin/workers", url=upstream.url)
        impatient.http.delete(f"/admin/workers/{usual['worker_id']}").raise_for_status()
        try:
            assert CHAT.send(impatient, session_id, CHAT.body(), marker).status == 200
        finally:
            impatient.post("/admin/workers", url=sim.url)
            impatient.http.delete(f"/admin/workers/{odd['worker_id']}").raise_for_status()
    take_turn(impatient, session_id, "next")
    unread, following = impatient.traces(session_id)
    assert (unread["trainable"], following["trainable"]) == (False, True)
    query = "SELECT cause, request, reply FROM set_aside WHERE session_id = ?"
    ((cause, kept_request, kept_reply),) = on_disk(impatient, query, session_id)
    assert "token_ids" in cause and cause in unread["problems"][0]
    assert (json.loads(kept_request), kept_reply) == (CHAT.body(), reply)


@pytest.mark.parametrize("trouble", [stalled_disk, full_disk])
def test_a_disk_in_trouble_refuses_new_work_and_drops_nothing(impatient, sim, pool, session_id, trouble):
    running = hold_turn(impatient, sim, pool, f"{session_id}-running", CHAT_STREAM)
    recorder = impatient.child("recorder")
    with trouble(impatient):
        take_turn(impatient, session_id, "early")
        eventually(lambda: impatient.http.get("/health").status_code == 503)
        calls_before = len(sim.requests())
        refused = [
            pool.submit(impatient.chat, session_id, CHAT.body("refused")["messages"]),
            pool.submit(impatient.http.get, f"/sessions/{session_id}/traces"),
            pool.submit(impatient.http.post, "/admin/flush"),
        ]
        sim.release(f"{session_id}-running")
        assert running.result().documents[-1] == "[DONE]"
        for reply in (future.result() for future in refused):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
            assert int(reply.headers["retry-after"]) > 0
            assert reply.elapsed.total_seconds() > OVERLOAD_WAIT_S * 0.9
        assert len(sim.requests()) == calls_before
        assert turns_on_disk(impatient, session_id) == 0
    eventually(lambda: impatient.http.get("/health").status_code == 200)
    take_turn(impatient, session_id, "late")
    assert questions(impatient, session_id) == ["early", "late"]
    assert_recorded_exactly(impatient, sim, f"{session_id}-running")
    assert impatient.child("recorder") == recorder


def test_too_many_uncommitted_bytes_hold_new_requests_until_the_disk_is_back(mortal, sim, pool, session_id):
    with stalled_disk(mortal):
        assert (
            CHAT.send(mortal, session_id, json.dumps(CHAT.body("big")).encode() + b" " * BACKLOG_BYTES).status
            == 200
        )
        waiting = pool.submit(take_turn, mortal, session_id, "waiting")
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.3)
    waiting.result()
    assert questions(mortal, session_id) == ["big", "waiting"]


def test_with_all_killed_at_once_what_was_shown_survives_and_open_sessions_say_so(mortal, session_id):
    read, flushed = f"{session_id}-read", f"{session_id}-flushed"
    take_turn(mortal, read)
    shown = mortal.traces(read)
    take_turn(mortal, flushed)
    everyone = [psutil.Process(mortal.process.pid), *children_of(mortal)]
    with stalled_disk(mortal):  # it begins with a flush
        take_turn(mortal, flushed, "lost")
        for process in everyone:
            process.suspend()  # so that none can act on another's death
        for process in everyone:
            process.kill()
        wait_until_ended(everyone)
    mortal.restart()
    assert mortal.traces(read) == shown
    assert questions(mortal, flushed) == ["Hello"]
    assert may_lack_turns(mortal, flushed) is True
    assert on_disk(mortal, "PRAGMA integrity_check") == [("ok",)]


def test_sigterm_drains_and_records_though_the_recorder_dies_meanwhile(mortal, sim, pool, session_id):
    running = hold_turn(mortal, sim, pool, session_id, CHAT_STREAM)
    before = children_of(mortal)
    mortal.process.terminate()
    wait_until_draining(mortal)
    kill(mortal, "recorder")
    replacement = mortal.child("recorder")
    sim.release(session_id)
    assert running.result().documents[-1] == "[DONE]"
    assert mortal.process.wait(20) == 0
    assert all(map(has_ended, [*before, replacement]))
    mortal.restart()
    assert_recorded_exactly(mortal, sim, session_id)
    assert may_lack_turns(mortal, session_id) is False


def test_a_stop_that_may_have_lost_turns_says_so(mortal, sim, pool, session_id):
    hold_turn(mortal, sim, pool, session_id)
    mortal.process.terminate()
    wait_until_draining(mortal)
    kill(mortal, "relay")
    assert mortal.process.wait(20) != 0
    assert "the relay did not stop cleanly" in mortal.log_path.read_text()


def test_a_killed_supervisor_leaves_no_orphan_and_loses_no_turn(mortal, sim, pool, session_id):
    running = hold_turn(mortal, sim, pool, session_id, CHAT_STREAM)
    children = children_of(mortal)
    mortal.process.kill()
    wait_until_draining(mortal)
    sim.release(session_id)
    assert running.result().documents[-1] == "[DONE]"
    wait_until_ended(children)
    mortal.restart()
    assert_recorded_exactly(mortal, sim, session_id)


def test_sigterm_cuts_what_overruns_the_deadline_and_records_that(sim, pool, tmp_path, session_id):
    with Gateway(tmp_path, [sim.url], "--shutdown-timeout-s=0.2") as gateway:
        running = hold_turn(gateway, sim, pool, session_id, CHAT_STREAM)
        gateway.process.terminate()
        assert gateway.process.wait(20) == 0
        assert b"[DONE]" not in running.result().content
        ((facts,),) = on_disk(gateway, "SELECT facts FROM turns WHERE session_id = ?", session_id)
    assert "the gateway shut down" in facts


def test_a_turn_that_the_store_rejects_is_set_aside_or_else_stops_the_gateway(tmp_path, sim):
    reject = "CREATE TRIGGER no_{0} BEFORE INSERT ON {0} BEGIN SELECT RAISE(ABORT, 'no'); END"
    hello = [{"role": "user", "content": "Hello"}]
    with Gateway(tmp_path, [sim.url]) as gateway, contextlib.closing(sqlite3.connect(gateway.db)) as db:
        db.execute(reject.format("turns"))
        gateway.chat("s", hello).raise_for_status()
        eventually(lambda: gateway.get("/sessions/s")["may_lack_turns"])
        assert db.execute("SELECT cause FROM set_aside").fetchall() == [("IntegrityError: no",)]
        db.execute(reject.format("set_aside"))
        gateway.chat("s", hello).raise_for_status()
        eventually(lambda: gateway.http.get("/health").status_code == 503)
