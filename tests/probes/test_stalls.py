"""Real gateway processes, stalled from outside and read by the real py-spy."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.commands.cli import main
from gateway.runtime.local import LocalGateway
from probes.kernel import identity_of
from probes.stacks import find_py_spy
from probes.stalls import MAX_STALLS, Stall, StallHistory, history_path
from tests.support.gateway import Gateway, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and uses ptrace"),
]

# Stands first on the gateway's PATH. It is the real py-spy unless a test has asked for a fault.
PY_SPY = """#!{python} -I
import ctypes, os, signal, sys, time
if os.path.exists("{folder}/hang"):
    os.kill(int(sys.argv[-1]), signal.SIGSTOP)
    open("{folder}/hung", "w").write(str(os.getpid()))
    time.sleep(60)
if os.path.exists("{folder}/deny"):
    ctypes.CDLL(None).prctl(24, 19, 0, 0, 0)  # PR_CAPBSET_DROP of CAP_SYS_PTRACE, in case this is root
os.execv("{real}", sys.argv)
"""


def stallable(folder, *flags):
    shutil.copy(Path(__file__).parents[1] / "support/stall_injector.py", folder / "sitecustomize.py")
    os.mkfifo(folder / "pipe")
    (folder / "py-spy").write_text(PY_SPY.format(python=sys.executable, folder=folder, real=find_py_spy()))
    (folder / "py-spy").chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    env = {"PYTHONPATH": str(folder), "STALL_ORDER": str(folder / "order"), "PATH": path}
    return Gateway(folder, [], *flags, env=env)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with stallable(tmp_path_factory.mktemp("stalls"), "--stall-cooldown-s=0") as started:
        yield started


def metric(gateway, name, **labels):
    families = text_string_to_metric_families(gateway.http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    [value] = [sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)]
    return value


def beating(gateway, name):
    """The process, once its loop has beaten again."""
    beats = metric(gateway, "pane_event_loop_lag_seconds_count", process=name)
    eventually(lambda: metric(gateway, "pane_event_loop_lag_seconds_count", process=name) > beats)
    return gateway.child(name)


class Watch:
    """Follows a stall in the saved history, which can be read also while the relay stands still."""

    def __init__(self, gateway, name):
        self.process = beating(gateway, name)
        self._path = history_path(gateway.db)
        self._since = time.time() - 0.1

    def until(self, condition):
        def find():
            stalls = json.loads(self._path.read_text()) if self._path.exists() else []
            ours = [s for s in stalls if s["pid"] == self.process.pid and s["time"] > self._since]
            return next(filter(condition, ours), None)

        return eventually(find)

    def recovered(self):
        return self.until(lambda stall: stall["outcome"] == "recovered")


@contextlib.contextmanager
def stalled(gateway, name, function):
    watch, order = Watch(gateway, name), gateway.db.with_name("order")
    order.write_text(function)
    pipe = os.open(order.with_name("pipe"), os.O_RDWR)
    watch.process.send_signal(signal.SIGUSR1)
    try:
        yield watch
    finally:
        order.unlink()
        os.write(pipe, b"x")
        os.close(pipe)


def stall_with_stacks(gateway, name, function):
    with stalled(gateway, name, function) as watch:
        assert watch.until(lambda stall: stall["stacks"])["outcome"] == "ongoing"
    return watch.recovered()


@pytest.mark.parametrize(("name", "function"), [("relay", "guilty_sleep"), ("recorder", "guilty_c_call")])
def test_py_spy_names_the_guilty_function(gateway, name, function, capsys):
    before = metric(gateway, "pane_stalls_total", process=name, kind="blocked")
    stall = stall_with_stacks(gateway, name, function)
    assert (stall["stacks_from"], stall["process"], stall["kind"]) == ("py-spy", name, "blocked")
    assert f"{function} (sitecustomize.py" in stall["stacks"]
    assert "libc" in stall["stacks"]
    assert "secret" not in stall["stacks"]
    assert stall["lag_s"] > 0.25
    assert name != "relay" or stall["load"]["in_flight"] == 0
    eventually(lambda: stall in gateway.get("/admin/stalls"))
    assert metric(gateway, "pane_stalls_total", process=name, kind="blocked") > before
    eventually(lambda: f"the {name} process was blocked for" in gateway.log_path.read_text())
    assert main(["stalls", "--url", gateway.url]) == 0
    assert function in capsys.readouterr().out


def test_time_in_garbage_collection_is_told(gateway):
    stall = stall_with_stacks(gateway, "api", "guilty_collection")
    assert stall["gc_s"] > stall["lag_s"] / 2


def test_a_stopped_process_is_frozen_and_is_left_stopped(gateway):
    watch = Watch(gateway, "recorder")
    watch.process.suspend()
    try:
        stall = watch.until(lambda stall: stall["kind"] == "frozen")
        assert watch.process.status() == psutil.STATUS_STOPPED
    finally:
        watch.process.resume()
    assert stall["stacks"] is None and "stopped" in stall["stacks_note"]
    assert watch.recovered()["kind"] == "frozen"


def test_a_pause_of_the_whole_gateway_is_frozen(gateway):
    watch = Watch(gateway, "relay")
    everyone = [psutil.Process(gateway.process.pid), watch.process]
    for process in everyone:
        process.suspend()
    time.sleep(0.7)  # the fault itself: nothing runs that could be waited on
    for process in reversed(everyone):
        process.resume()
    assert watch.recovered()["kind"] == "frozen"


@pytest.mark.slow
def test_a_hung_profiler_is_killed_and_its_target_runs_on(gateway):
    hang = gateway.db.with_name("hang")
    hang.touch()
    try:
        stall = stall_with_stacks(gateway, "relay", "guilty_sleep")
    finally:
        hang.unlink()
    assert "py-spy was killed" in stall["stacks_note"]
    assert (stall["stacks_from"], stall["kind"]) == ("faulthandler", "blocked")
    assert "guilty_sleep" in stall["stacks"]
    assert not psutil.pid_exists(int(gateway.db.with_name("hung").read_text()))


def test_profile_writes_a_flame_graph(gateway, tmp_path, capsys):
    graph = tmp_path / "graph.svg"
    status = main(["profile", "--url", gateway.url, "--seconds=1", "--process=api", "-o", str(graph)])
    if status and "denied ptrace" in capsys.readouterr().err:
        pytest.skip("Yama lets only the supervisor trace its children")
    assert "<svg" in graph.read_text() and "run_child" in graph.read_text()


def test_denied_ptrace_warns_once_and_falls_back(gateway):
    gateway.db.with_name("deny").touch()
    for _ in range(2):
        stall = stall_with_stacks(gateway, "recorder", "untraceable_c_call")
        assert (stall["stacks_from"], stall["stacks_note"]) == ("faulthandler", "py-spy is denied ptrace")
        assert "guilty_c_call" in stall["stacks"]
    assert gateway.log_path.read_text().count("SYS_PTRACE capability") == 1


def test_a_process_that_gets_no_core_is_starved(gateway):
    cores = os.sched_getaffinity(0)
    watch = Watch(gateway, "api")
    pid = watch.process.pid
    os.sched_setaffinity(pid, {min(cores)})
    os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
    os.sched_setaffinity(0, {min(cores)})
    try:
        gateway.db.with_name("order").write_text("brief_work")
        watch.process.send_signal(signal.SIGUSR1)
        until = time.monotonic() + 1
        while time.monotonic() < until:
            pass
    finally:
        os.sched_setaffinity(0, cores)
        os.sched_setaffinity(pid, cores)
        with contextlib.suppress(PermissionError):  # else other tests go on starving it
            os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
    stall = watch.recovered()
    assert stall["kind"] == "starved" and stall["cpu_wait_s"] > stall["cpu_s"]
    watch.process.kill()  # only root may raise its priority again
    watch.process.wait()


@pytest.mark.slow
def test_the_cool_down_spares_stacks_and_the_history_outlives_deaths_and_restarts(tmp_path, capsys):
    with stallable(tmp_path) as gateway:
        first = stall_with_stacks(gateway, "recorder", "guilty_sleep")
        with stalled(gateway, "recorder", "guilty_sleep") as watch:
            watch.until(lambda stall: "cool-down" in stall["stacks_note"])
            watch.process.kill()
            second = watch.until(lambda stall: stall["outcome"] == "died")
        assert second["stacks"] is None
        assert metric(gateway, "pane_process_restarts_total", process="recorder") == 1
        assert metric(gateway, "pane_database_bytes") == gateway.db.stat().st_size
        gateway.restart()
        assert [stall for stall in gateway.get("/admin/stalls") if stall in (first, second)] == [
            second,
            first,
        ]
    assert main(["stalls", "--db", str(gateway.db)]) == 0
    assert "guilty_sleep" in capsys.readouterr().out
    assert main(["stalls", "--url", gateway.url]) == 2
    assert "cannot reach a gateway" in capsys.readouterr().err


def test_the_history_is_bounded_and_waits_for_no_disk(tmp_path):
    path, posted = tmp_path / "stalls.json", []
    path.write_text("torn")
    os.mkfifo(tmp_path / "stalls.json.new")  # opening it to write never returns
    history = StallHistory(path, posted.append)
    for number in range(MAX_STALLS + 5):
        history.add(Stall(process="relay", pid=1, time=number))
        history.publish()
    assert [stall["time"] for stall in json.loads(posted[-1])] == list(range(MAX_STALLS + 4, 4, -1))


@contextlib.contextmanager
def answering(answer, key):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["authorization"] == f"Bearer {key}" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_commands_send_the_key_and_escape_what_they_print(monkeypatch, capsys):
    with answering([{"process": "relay", "pid": 1, "time": 0, "stacks": "a\x1b[2Jb"}], "key") as url:
        monkeypatch.setenv("PANE_URL", url)
        assert main(["stalls"]) == 2
        assert "PANE_ADMIN_KEY" in capsys.readouterr().err
        monkeypatch.setenv("PANE_ADMIN_KEY", "key")
        assert main(["stalls"]) == 0
        assert r"a\x1b[2Jb" in capsys.readouterr().out


def test_profile_refuses_a_pid_that_is_another_process_here(gateway, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PANE_ADMIN_KEY", "key")
    api, relay = gateway.child("api").pid, gateway.child("relay").pid
    for pid, identity in [(api, identity_of(api)), (relay, "of another host")]:
        with answering([{"process": "relay", "pid": pid, "identity": identity}], "key") as url:
            assert main(["profile", "--url", url, "--seconds=1", "-o", str(tmp_path / "graph.svg")]) == 2
        assert "not visible here" in capsys.readouterr().err


def test_an_interrupted_start_leaves_no_gateway_behind(tmp_path, monkeypatch):
    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    gateway = LocalGateway(tmp_path, [])
    monkeypatch.setattr(time, "sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gateway.start()
    assert gateway.process.returncode is not None
