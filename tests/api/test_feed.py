"""Rewards, and the feed of finished rollouts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sessions.test_lineage import Harness, user
from tests.support.gateway import eventually
from tests.support.metrics import Scrape


@pytest.fixture(scope="module")
def gateway(own_gateway):
    return own_gateway


@pytest.fixture
def cursor(gateway):
    return gateway.get("/finished")["cursor"]


def finish(gateway, name, group=None, **outcome):
    gateway.post("/sessions", session_id=name, group=group)
    gateway.post(f"/sessions/{name}/finish", **outcome)


def names(page):
    return [session["session_id"] for session in page["sessions"]]


@pytest.mark.no_front("it kills the recorder")
def test_rewards_reach_the_samples_and_survive_a_crash(gateway, sim):
    harness = Harness(gateway, sim)
    harness.ask(harness.ask([user("Hi")], "One.").then(), "Two.")
    last = harness.traces()[1]["trace_id"]
    path = f"/sessions/{harness.session_id}/finish"
    for bad in (
        b'{"turn_rewards": {"absent": 1}}',
        b'{"reward": NaN}',
        b'{"reward": 1e999}',
        b'{"rewards": 1}',
    ):
        assert gateway.http.post(path, content=bad).status_code == 400
    assert harness.session_id not in names(gateway.get("/finished"))
    gateway.post(path, reward=0.5, turn_rewards={last: -1})
    gateway.child("recorder").kill()
    [sample] = harness.samples()
    assert (sample["reward"], sample["turn_rewards"]) == (0.5, [None, -1])
    assert gateway.http.post("/sessions/absent/finish").status_code == 404


@pytest.mark.no_front("it does arithmetic on a cursor, and a front's is text")
def test_each_session_comes_once_across_pages_deletions_and_restarts(gateway, cursor):
    for name in ("a", "b", "a", "c"):
        finish(gateway, name, reward=1)
    first = gateway.get("/finished", after=cursor, limit=2)
    second = gateway.get("/finished", after=first["cursor"])
    gateway.post("/sessions/batch_delete", session_ids=["a", "b", "c"])
    gateway.restart()
    finish(gateway, "c")
    third = gateway.get("/finished", after=second["cursor"])
    assert list(map(names, (first, second, third))) == [["a", "b"], ["c"], ["c"]]
    assert gateway.http.get("/finished", params={"after": third["cursor"] + 1}).status_code == 400


def test_groups_come_whole(gateway, cursor):
    pages = []
    for name, group in [("x1", "x"), ("y1", "y"), ("alone", None), ("y2", "y"), ("x2", "x"), ("x3", "x")]:
        finish(gateway, name, group)
        page = gateway.get("/finished", after=cursor, group_size=2, limit=1)
        pages.append(names(page))
        cursor = page["cursor"]
    assert pages == [[], [], ["alone"], ["y1", "y2"], ["x1", "x2"], []]


@pytest.mark.no_front("it does arithmetic on a cursor, and a front's is text")
def test_a_long_poll_ends_with_the_next_finish_or_with_the_gateway(gateway, cursor):
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(gateway.get, "/finished", after=cursor, wait_s=50)
        eventually(lambda: Scrape(gateway)("pane_requests_open") == 2)
        finish(gateway, "awaited")
        assert names(poll.result()) == ["awaited"]
        poll = pool.submit(gateway.http.get, f"/finished?after={cursor + 1}&wait_s=50")
        eventually(lambda: Scrape(gateway)("pane_requests_open") == 2)
        gateway.process.terminate()
        assert poll.result().status_code == 503
    gateway.restart()


def test_deleting_a_member_neither_strands_its_group_nor_mixes_rounds(gateway, cursor):
    for number in range(3):
        finish(gateway, f"m{number}", "m")
    gateway.http.delete("/sessions/m0")
    first = gateway.get("/finished", after=cursor, group_size=3)
    for number in range(3, 6):
        finish(gateway, f"m{number}", "m")
    second = gateway.get("/finished", after=first["cursor"], group_size=3)
    assert (names(first), names(second)) == (["m1", "m2"], ["m3", "m4", "m5"])


def test_a_finished_session_takes_no_second_rollout(gateway, sim):
    harness = Harness(gateway, sim)
    first = harness.ask([user("Hi")], "One.")
    again = gateway.http.post("/sessions", json={"session_id": harness.session_id, "exist_ok": False})
    gateway.post(f"/sessions/{harness.session_id}/finish", reward=1)
    harness.ask(first.then(), "Two.")
    assert (again.status_code, harness.trained()) == (409, [[0]])


@pytest.mark.no_front("it does arithmetic on a cursor, and a front's is text")
def test_deleted_sessions_do_not_count_towards_a_page(gateway, cursor):
    for name in "abcde":
        finish(gateway, f"page-{name}")
    gateway.post("/sessions/batch_delete", session_ids=["page-a", "page-c"])
    page = gateway.get("/finished", after=cursor, limit=2)
    assert (names(page), page["cursor"]) == (["page-b", "page-d"], cursor + 4)


def test_polls_at_the_same_time_each_get_the_whole_page(gateway, cursor):
    expected = [f"together-{index}" for index in range(8)]
    for index, name in enumerate(expected):
        finish(gateway, name, group=f"pair-{index // 2}")
    with ThreadPoolExecutor(16) as pool:
        pages = pool.map(lambda _: gateway.get("/finished", after=cursor, group_size=2), range(32))
    assert [names(page) for page in pages] == [expected] * 32
