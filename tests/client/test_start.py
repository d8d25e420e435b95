"""Starting a gateway from Python."""

import subprocess
import sys

import httpx
import psutil
import pytest

from gateway.client import Client, PaneError, start
from tests.support.gateway import eventually

pytestmark = pytest.mark.slow  # each test starts a gateway

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def take_turn(session):
    headers = {"authorization": f"Bearer {session.api_key}"}
    reply = httpx.post(f"{session.base_url}/chat/completions", json=HELLO, headers=headers, trust_env=False)
    assert reply.status_code == 200, reply.text


def test_it_serves_without_workers_takes_settings_and_keeps_a_named_store(sim, tmp_path):
    db = tmp_path / "run.db"
    with start(db=db, admin_key="secret", max_choices=2) as gateway, gateway.client() as client:
        assert client.workers() == []
        with pytest.raises(PaneError, match="unauthorized"), Client(gateway.url, "") as stranger:
            stranger.workers()
        client.add_worker(sim.url)
        with client.session() as session:
            take_turn(session)
    assert not psutil.pid_exists(gateway.pid)
    with start(db=db) as gateway, gateway.client() as client:
        assert len(client.samples(session.id)) == 1


def test_with_shards_its_url_answers_for_all_and_model_calls_go_past_it(sim):
    with start(shards=2, workers=[sim.url], admin_key="secret") as gateway, gateway.client() as client:
        sessions = []
        while len({session.base_url.split("/sessions/")[0] for session in sessions}) < 2 or len(sessions) % 2:
            with client.session(group=len(sessions) // 2) as session:
                take_turn(session)
                session.finish(len(sessions))
            sessions.append(session)
        ids = [session.id for session in sessions]
        assert not any(session.base_url.startswith(gateway.url + "/") for session in sessions)
        assert [sample.session_id for sample in client.samples(ids)] == ids
        assert [each.session_id for group in client.finished_groups(2, wait_s=0) for each in group] == ids
        assert [each.session_id for each in client.sessions(sort="reward")] == ids
        assert client.stats()[0]["rollouts"] == len(ids)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"shard": 2}, "unknown setting 'shard' in start.*did you mean shards"),
        ({"audit_rate": 7}, "bad value for --audit-rate"),
        ({"db": "/no/such/folder/pane.db"}, "cannot lock the database"),
    ],
)
def test_it_raises_with_the_cause(settings, cause):
    with pytest.raises(PaneError, match=cause):
        start(**settings)


def test_it_stops_when_its_parent_is_killed_even_if_a_fork_lives_on():
    script = """
import os, sys
from gateway.client import start
print(start().pid, flush=True)
os.fork()
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        gateway = psutil.Process(int(parent.stdout.readline()))
        processes = [gateway, *gateway.children()]
        parent.kill()

        def has_ended(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        eventually(lambda: all(map(has_ended, processes)))
