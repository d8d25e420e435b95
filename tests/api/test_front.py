"""What only a front does. `make test-front` runs the other trainer-route tests through one."""

import contextlib
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.api import control, routes
from gateway.api.front.app import handler_for
from gateway.client import Client
from gateway.commands import cli
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

HELLO = [{"role": "user", "content": "Hello"}]
MISSING = "x-pane-missing-shards"
QUICK = "--health-interval-s=0.2"

pytestmark = [pytest.mark.slow, pytest.mark.no_front("it starts a front of its own")]


@pytest.fixture(scope="module")
def front(sim, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("front"), [sim.url], "--role=front", QUICK) as started:
        yield started


@pytest.fixture(scope="module", autouse=True)
def shards(front, tmp_path_factory):
    with contextlib.ExitStack() as running:
        started = [
            running.enter_context(Gateway(tmp_path_factory.mktemp("shard"), [], f"--join={front.url}", QUICK))
            for _ in range(3)
        ]
        eventually(lambda: len(front.get("/admin/shards")) == 3)
        yield started


@pytest.fixture
def cursor(front):
    return front.get("/finished", limit=10_000)["cursor"]


@pytest.fixture
def group():
    return uuid.uuid4().hex


@pytest.fixture
def pane(front, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `pane export` would take over SIGTERM

    def run(command, *arguments):
        status = cli.main([command, f"--url={front.url}", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def finish(shard, group=None):
    name = shard.post("/sessions", group=group)["session_id"]
    shard.post(f"/sessions/{name}/finish", reward=1)
    return name


def names(page):
    return [session["session_id"] for session in page["sessions"]]


@contextlib.contextmanager
def down(front, shard):
    """Yields the shard's id. It comes back on another port."""
    [name] = [each["shard_id"] for each in front.get("/admin/shards") if each["url"] == shard.url]
    shard.stop()
    try:
        yield name
    finally:
        shard.port = 0
        shard.start()
        eventually(lambda: {"shard_id": name, "url": shard.url, "up": True} in front.get("/admin/shards"))


def test_each_route_is_merged_or_is_the_fronts_own_on_purpose():
    own = {route.path for route in (*control.ROUTES, *routes.ROUTES) if not handler_for(route)}
    assert own == {
        *("/admin/workers", "/admin/workers/{worker_id:path}", "/ui/api/live_workers"),
        *("/admin/workers/{worker_id:path}/drain", "/admin/workers/{worker_id:path}/restore"),
        *("/admin/weight_version", "/admin/pause", "/admin/resume", "/admin/processes"),
        *("/admin/shards", "/admin/shards/{shard_id}", "/admin/front/view", "/admin/front/news"),
        *("/admin/shard/catch_up", "/admin/shard/pause", "/admin/shard/drain"),
        *("/ui", "/ui/", "/ui/{name}"),
    }


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("deleted", range(3))
@pytest.mark.parametrize("reader", ["front", "list"])
def test_a_member_deleted_alone_on_its_shard_neither_strands_its_group_nor_mixes_rounds(
    front, shards, group, reader, deleted, read_first
):
    with Client(front.url if reader == "front" else [shard.url for shard in shards]) as client:

        def groups():
            found = client.finished_groups(3, after=after, wait_s=0)
            return [[each.session_id for each in members] for members in found]

        finish(shards[0])
        *_, [last] = client.finished_groups(3, wait_s=0)
        rounds = [[finish(shard, group) for shard in shards[:2]]]
        if read_first:  # the cursor then names the two members
            finish(shards[0])
            [[last]] = client.finished_groups(3, after=last.cursor, wait_s=0)
        after = last.cursor
        rounds[0].append(finish(shards[2], group))
        rounds.append([finish(shard, group) for shard in reversed(shards)])
        gone = [members.pop(deleted) for members in rounds]
        front.post("/sessions/batch_delete", session_ids=gone)
        assert groups() == rounds
        front.post("/sessions/batch_delete", session_ids=rounds[0] + rounds[1])


def test_a_group_that_was_deleted_unfinished_does_not_count_towards_the_next_of_its_name(
    front, shards, cursor, group
):
    abandoned = [finish(shard, group) for shard in shards[:2]]
    cursor = front.get("/finished", after=cursor, group_size=3)["cursor"]
    front.post("/sessions/batch_delete", session_ids=abandoned)
    again = [finish(shard, group) for shard in shards]
    assert names(front.get("/finished", after=cursor, group_size=3)) == again


def test_a_cursor_outlives_the_front_and_a_shards_address(front, shards, cursor, group):
    members = [finish(shard, group) for shard in shards[:2]]
    page = front.get("/finished", after=cursor, group_size=3)
    front.restart()
    with down(front, shards[0]):
        members.append(finish(shards[2], group))
        waiting = front.http.get("/finished", params={"after": page["cursor"], "group_size": 3})
        assert (waiting.status_code, waiting.json()["error"]["code"]) == (503, "shards_missing")
    whole = front.get("/finished", after=page["cursor"], group_size=3)
    assert (names(page), names(whole)) == ([], members)
    assert names(front.get("/finished", after=whole["cursor"], group_size=3)) == []


def test_a_long_cursor_goes_by_post(front, shards, cursor):
    groups = ["".join(uuid.uuid4().hex for _ in range(7)) for _ in range(40)]
    first = [finish(shards[0], group) for group in groups]
    cursor = front.get("/finished", after=cursor, group_size=2)["cursor"]
    last = finish(shards[1], groups[7])
    assert len(cursor) > 4000
    assert names(front.post("/finished", after=cursor, group_size=2)) == [first[7], last]
    with Client(front.url) as client:
        [members] = client.finished_groups(2, after=cursor, wait_s=0)
    assert [each.session_id for each in members] == [first[7], last]
    assert front.get("/openapi.json")["paths"]["/finished"].keys() == {"get", "post"}


def test_a_long_poll_ends_with_the_next_finish(front, shards, cursor):
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(front.get, "/finished", after=cursor, wait_s=50)
        assert names(front.get("/finished", after=cursor, wait_s=0.3)) == []
        awaited = finish(shards[1])
        assert names(poll.result()) == [awaited]


@pytest.mark.parametrize("after", ["7", "eJwDAAAAAAE", "é"])
def test_a_cursor_from_elsewhere_is_refused(front, after):
    assert front.http.get("/finished", params={"after": after}).status_code == 400


def test_answers_say_which_shard_they_lack_and_no_training_data_is_short(
    front, shards, cursor, pane, tmp_path
):
    away, here = (finish(shard) for shard in shards[:2])
    with down(front, shards[0]) as name:
        for path in "sessions stats report snapshots admin/workers admin/stalls metrics health".split():
            assert front.http.get(f"/{path}").headers[MISSING] == name
        page = front.http.get("/finished", params={"after": cursor})
        assert (names(page.json()), page.headers[MISSING]) == ([here], name)
        for path in ("/samples", "/traces/query", "/sessions/batch_delete"):
            assert front.http.post(path, json={"session_ids": [away]}).status_code == 503
        for path in (f"/sessions/{away}/traces", "/traces/unknown"):
            assert front.http.get(path).status_code == 503
        assert front.http.post("/admin/flush").status_code == 503
        assert Scrape(front)("pane_shard_up") == 2
        status, said = pane("status")
        assert status == 1 and f"shard {name} does not answer" in said and "2 of 3 up" in said
        assert f"lacks the shard {name}" in pane("report")[1]
        status, said = pane("export", tmp_path / "out.jsonl")
        assert (status, name in said, list(tmp_path.iterdir())) == (2, True, [])
    assert names(front.get("/finished", after=page.json()["cursor"])) == [away]


def test_an_id_used_again_while_its_shard_was_down_never_passes_for_the_first_rollout(front, shards):
    shards[0].chat("twice", HELLO).raise_for_status()
    with down(front, shards[0]):
        eventually(lambda: not all(each["up"] for each in front.get("/admin/shards")))
        front.post("/sessions", session_id="twice", exist_ok=False)
        assert front.samples("twice") == []
    assert front.http.get("/sessions/twice/samples").json()["error"]["code"] == "session_split"
    assert front.http.delete("/sessions/twice").json() == {"deleted": 1}


def test_a_fork_opens_on_the_shard_of_its_source(front, shards):
    for number, shard in enumerate(shards):
        source, fork = f"source-{number}", f"fork-{number}"
        said = shard.chat(source, HELLO).json()["choices"][0]["message"]["content"]
        created = front.post("/sessions", session_id=fork, replay={"session_id": source})
        assert created["base_url"] == f"{shard.url}/sessions/{fork}/v1"
        assert front.chat(fork, HELLO).json()["choices"][0]["message"]["content"] == said
        assert front.traces(fork)[0]["replay_of"] == front.traces(source)[0]["trace_id"]
    body = {"session_id": "fork-0", "replay": {"session_id": "source-1"}}
    assert front.http.post("/sessions", json=body).status_code == 409


def test_the_commands_and_the_pages_calls_see_every_shard(front, shards, sim, pane, group, tmp_path):
    ids = [shard.post("/sessions", group=group)["session_id"] for shard in shards]
    for name in ids:
        front.chat(name, HELLO).raise_for_status()
    samples = [sample for name in ids for sample in front.samples(name)]
    assert pane("export", tmp_path / "out.jsonl", f"--group={group}")[0] == 0
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == samples
    status, said = pane("status", f"--group={group}")
    assert (status, said.count("relay under")) == (0, 1) and all(name in said for name in ids)
    assert pane("stalls")[0] == pane("report")[0] == 0
    assert front.get("/ui/api/live_workers") == [sim.url]
    for name, sample in zip(ids, samples, strict=True):
        assert "Hello" in pane("show", name)[1]
        assert pane("replay", sample["sample_id"])[0] == 0
        text = front.get("/ui/api/token_text", session=name, trace=sample["trace_ids"][0], workers=sim.url)
        assert text["fault"] is None and "Hello" in "".join(piece or "" for _, piece in text["runs"][0])


def test_reads_at_the_same_time_each_get_their_own_session_after_a_stream_of_samples(front, shards):
    ids = [finish(shards[0]) for _ in range(8)]
    front.http.post("/samples", json={"session_ids": ids}).raise_for_status()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda name: front.get(f"/sessions/{name}")["session_id"], ids)
    assert list(found) == ids
