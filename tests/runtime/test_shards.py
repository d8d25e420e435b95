"""`pane serve --shards` and the client across its shards. The last test ends the shared gateway."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from gateway.client import AsyncClient, Client, PaneError
from gateway.simulator import Options, running
from tests.client.test_client import Awaited, talk
from tests.fleet.test_placement import KV_TOKENS, Rig
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.slow  # they start several gateways


@pytest.fixture(scope="module")
def sim():
    with running(Options(kv_blocks=KV_TOKENS // 16)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("shards"), [sim.url], "--shards=2") as started:
        yield started


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, verify=False, timeout=60) as client:
        yield client


@pytest.fixture(params=["blocking", "async"])
def connect(request, gateway):
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def connect(urls=gateway.shard_urls):
            if request.param == "blocking":
                return stack.enter_context(Client(urls, ""))
            return stack.enter_context(Awaited(AsyncClient(urls, ""), runner.get_loop()))

        yield connect


@pytest.fixture
def dead_url():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def finish_on(http, url, group=None):
    session_id = http.post(f"{url}/sessions", json={"group": group}).json()["session_id"]
    http.post(f"{url}/sessions/{session_id}/finish", json={"reward": 1}).raise_for_status()
    return session_id


def end_of_feed(client):
    return [0, *(rollout.cursor for rollout in client.finished(wait_s=0))][-1]


def serve(*flags):
    command = [sys.executable, "-m", "gateway", "serve", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_shard_fills_only_its_share_of_the_cache(gateway, sim):
    with ThreadPoolExecutor() as pool:
        rig = Rig(gateway, [sim], pool)
        try:
            rig.occupy("first", 0.3)
            waiting = rig.hold("second", 0.3)  # a lone gateway would have room for both
        finally:
            sim.release()
        rig.finish("first")
        waiting.result()
        rig.finish("second")


def test_another_client_finds_fetches_checks_and_deletes(connect, gateway):
    client, homes, ids = connect(), [], []
    while len(set(homes)) < 2 or len(ids) < 4:
        with client.session(f"a/b:c é?{uuid.uuid4().hex}") as session:
            talk(session)
        ids.append(session.id)
        homes.append(session.base_url.partition("/sessions/")[0])

    other = connect(",".join(reversed(gateway.shard_urls)))
    other.finish(ids[0], 0.5)
    samples = other.samples(ids)
    assert [sample.session_id for sample in samples] == ids and samples[0].reward == 0.5
    assert set(connect().logprob_check(samples, [sample.logprobs for sample in samples]).sessions) == set(ids)
    with pytest.raises(PaneError, match="session_exists"), other.session(ids[1]):
        pass
    assert connect().delete(ids) == len(ids)
    with pytest.raises(PaneError, match="session_not_found"):
        client.samples(ids[0])


def test_turns_that_went_to_another_shard_are_not_taken_for_none(connect, gateway, http):
    client = connect()
    with client.session() as session:
        [wrong] = [url for url in gateway.shard_urls if not session.base_url.startswith(url)]
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        http.post(f"{wrong}/sessions/{session.id}/v1/chat/completions", json=body).raise_for_status()
    with pytest.raises(PaneError) as raised:
        client.samples(session.id)
    assert raised.value.code == "session_split"


def test_groups_come_whole_across_shards_and_every_cursor_resumes(connect, gateway, http):
    client, (left, right) = connect(), gateway.shard_urls
    start, (one, two, late) = end_of_feed(client), (uuid.uuid4().hex for _ in range(3))
    early = finish_on(http, left, late)
    plan = [(left, one), (left, two), (right, two), (right, None), (right, one)]
    ids = [finish_on(http, url, group) for url, group in plan]

    def groups_after(cursor, reader=client):
        return list(reader.finished_groups(2, after=cursor, wait_s=0))

    def named(groups):
        return sorted(sorted(rollout.session_id for rollout in group) for group in groups)

    groups = groups_after(start)
    assert named(groups) == sorted([sorted([ids[0], ids[4]]), sorted(ids[1:3]), [ids[3]]])
    reordered = connect([right, left])
    for count, group in enumerate(groups):
        assert named(groups_after(group[-1].cursor, reordered)) == named(groups[count + 1 :])
        if len(group) > 1:
            assert named(groups_after(group[0].cursor)) == named(groups[count:])
    last = finish_on(http, right, late)
    assert named(groups_after(groups[-1][-1].cursor)) == [sorted([early, last])]
    with pytest.raises(ValueError, match="not from a list of shards"):
        groups_after(3)
    with pytest.raises(ValueError, match="was not given"):
        groups_after(groups[-1][-1].cursor, connect([left, left + "/other"]))


def test_a_group_name_used_again_keeps_its_rounds_apart_and_an_id_is_used_once(connect, gateway):
    client, name = connect(), uuid.uuid4().hex
    start = [0, *(rollout.cursor for rollout in client.finished(wait_s=0))][-1]
    for step in range(3):
        for member in range(5):
            with connect([gateway.shard_urls[member == 0]]).session(
                f"{name}-{step}-{member}", group=name
            ) as session:
                session.finish(step)
    groups = client.finished_groups(5, after=start, wait_s=0)
    assert [{rollout.reward for rollout in group} for group in groups] == [{0}, {1}, {2}]
    for member in range(5):
        with pytest.raises(PaneError) as refused, client.session(f"{name}-0-{member}"):
            pass
        assert refused.value.code == "session_exists"


def test_all_shards_pause_and_resume(connect, gateway, http):
    client = connect()

    def paused():
        return [http.get(f"{url}/health").json()["paused"] for url in gateway.shard_urls]

    version = client.weight_version() + 1
    with pytest.raises(ValueError, match="thaw"), client.weight_sync(version, mode="continue"):
        pytest.fail("the weights were changed")
    with client.weight_sync(version):
        assert paused() == [True, True]
    assert (paused(), client.weight_version()) == ([False, False], version)
    connect(gateway.url).resume(version + 1)
    with pytest.raises(PaneError, match="different weight versions"):
        client.weight_version()
    client.resume(version + 1)
    assert client.weight_version() == version + 1


def test_an_unreachable_shard_fails_safe(connect, gateway, http, dead_url):
    client, start = connect([dead_url, *gateway.shard_urls]), end_of_feed(connect())
    session_id = finish_on(http, gateway.url)
    assert client.samples(session_id).empty_sessions == [session_id]
    for call in (client.samples, client.finish, client.delete):
        with pytest.raises(PaneError) as raised:
            call("elsewhere")
        assert (raised.value.code, raised.value.shards) == ("unreachable", [dead_url])

    feed = client.finished(after=start, wait_s=0, retry_s=0.3)
    assert next(feed).session_id == session_id
    with pytest.raises(PaneError, match=dead_url):
        next(feed)

    with pytest.raises(PaneError, match="must not change"), client.weight_sync(99):
        pytest.fail("the weights were changed")
    assert gateway.get("/health")["paused"]
    with pytest.raises(PaneError, match="still be paused") as raised:
        client.resume(None)
    assert raised.value.shards == [dead_url] and not gateway.get("/health")["paused"]


def test_a_taken_port_and_another_count_are_refused(gateway, tmp_path):
    taken = serve("--shards=2", f"--port={gateway.port + 1}", f"--db={tmp_path / 'pane.db'}")
    assert taken.returncode == 2 and f"{gateway.port + 1}: the port is already in use" in taken.stderr
    assert list(tmp_path.iterdir()) == []
    assert sorted(path.name for path in gateway.db.parent.glob("*.db")) == ["pane-0.db", "pane-1.db"]
    fewer = serve("--port=0", f"--db={gateway.db}")
    assert fewer.returncode == 2 and "recorded with --shards 2, not 1" in fewer.stderr


def test_a_killed_shard_returns_and_a_killed_parent_leaves_nothing(gateway, http):
    session_id = finish_on(http, gateway.shard_urls[1])
    parent = psutil.Process(gateway.process.pid)
    [victim] = [shard for shard in parent.children() if shard.cmdline()[-1] == "shard 1"]
    os.killpg(victim.pid, signal.SIGKILL)

    def is_back():
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"{gateway.shard_urls[1]}/sessions/{session_id}").is_success

    eventually(lambda: "shard 1 ended with status -9" in gateway.log_path.read_text())
    eventually(is_back)

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    family = parent.children(recursive=True)
    assert len(family) >= 8
    parent.kill()
    eventually(lambda: all(map(has_ended, family)))
