"""The file and its WAL stay small, and retention says what it removes."""

import base64
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest

from gateway.client import Client, LostRolloutsWarning
from storage import schema, writing
from storage.rows import StoredSession
from storage.upkeep import sizes
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

pytestmark = pytest.mark.slow  # most tests start a gateway and wait for its sweeps

MB = 1 << 20
HELLO = [{"role": "user", "content": "Hello"}]
BALLAST = base64.b64encode(random.Random(0).randbytes(150_000)).decode()  # 200 kB


@pytest.fixture(scope="module")
def gateway(own_gateway):
    return own_gateway


def fill(gateway, prefix, count):
    names = [f"{prefix}-{number}" for number in range(count)]
    for name in names:
        gateway.post("/sessions", session_id=name, metadata={"ballast": BALLAST})
    return names


def measure(gateway):
    with closing(schema.open_for_reading(gateway.db)) as db:
        return sizes(db)


@contextmanager
def held_read(gateway):
    with closing(schema.open_for_reading(gateway.db)) as db:
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sessions").fetchall()
        yield


def test_the_wal_stays_bounded_under_readers_and_the_file_shrinks_after_deletes(gateway, session_id):
    gateway.chat(session_id, HELLO)
    kept, stop = gateway.traces(session_id), threading.Event()

    def read_without_a_gap(hold_s):
        peak = 0
        while not stop.is_set():
            with held_read(gateway):
                stop.wait(hold_s)
                peak = max(peak, measure(gateway).wal_bytes)
        return peak

    names = fill(gateway, "early", 50)
    with ThreadPoolExecutor() as pool, httpx.stream("GET", f"{gateway.url}/sessions", trust_env=False):
        readers = [pool.submit(read_without_a_gap, hold_s) for hold_s in (0.07, 0.11)]
        try:
            names += fill(gateway, "late", 400)
            assert measure(gateway).live_bytes > 80 * MB
            gateway.post("/sessions/batch_delete", session_ids=names[:-100])
            eventually(lambda: (now := measure(gateway)).file_bytes <= 1.3 * now.live_bytes < 30 * MB)
        finally:
            stop.set()
        assert 4 * MB < max(reader.result() for reader in readers) < 64_000_000
    assert gateway.traces(session_id) == kept
    gateway.post("/sessions/batch_delete", session_ids=names)


def test_reclaim_frees_what_vacuum_would_leave_and_says_if_a_reader_was_in_the_way(gateway):
    names = fill(gateway, "reclaim", 30)
    gateway.post("/admin/reclaim")
    with held_read(gateway):
        gateway.http.delete(f"/sessions/{names[0]}").raise_for_status()
        blocked = gateway.post("/admin/reclaim")
    assert blocked["before"]["free_bytes"] > 0
    assert not blocked["wal_truncated"] and blocked["after"]["wal_bytes"] > 0
    done = gateway.post("/admin/reclaim")
    assert done["wal_truncated"] and done["after"]["wal_bytes"] == done["after"]["free_bytes"] == 0
    assert gateway.db.stat().st_size == done["after"]["live_bytes"] < blocked["before"]["file_bytes"]


def test_the_last_commit_before_a_silence_reaches_the_file(gateway, session_id):
    gateway.post("/sessions", session_id=session_id)
    eventually(lambda: session_id.encode() in gateway.db.read_bytes())


def test_retention_by_age_leaves_a_log_line_a_metric_and_a_tombstone(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--retention-s=1", "--session-idle-s=1") as gateway:
        gateway.chat("old", HELLO)
        [trace] = gateway.traces("old")
        eventually(lambda: gateway.http.get("/sessions/old").status_code != 200)
        paths = [f"/sessions/old{part}" for part in ("", "/traces", "/samples", "/tree")]
        answers = [gateway.http.get(path) for path in (*paths, f"/traces/{trace['trace_id']}")]
        answers.append(gateway.http.post("/traces/query", json={"session_ids": ["never", "old"]}))
        for answer in answers:
            assert answer.status_code == 410 and "retention_s" in answer.json()["error"]["message"]
        assert gateway.http.get("/sessions/never").status_code == 404
        eventually(lambda: "removed 1 sessions with 1 turns" in gateway.log_path.read_text())
        assert Scrape(gateway)("pane_retention_removed_total", rule="retention_s") == 1

        gateway.chat("old", [*HELLO, trace["response_message"], *HELLO])
        [again] = gateway.traces("old")
        assert again["parent_id"] is None and len(again["messages"]) == 3
        gateway.http.delete("/sessions/old")
        assert gateway.http.get("/sessions/old").status_code == 404


def seed(folder, sessions):
    """Each session is (id, age in seconds, finished, open, metadata)."""
    with closing(schema.open_for_writing(folder / "pane.db")) as db:
        for name, age_s, finished, live, metadata in sessions:
            at = time.time() - age_s
            db.execute(
                "INSERT INTO sessions (session_id, created_at, finished_at, live, metadata) VALUES (?,?,?,?,?)",
                (name, at, at if finished else None, live, f'{{"ballast": "{metadata}"}}'),
            )


def test_retention_by_size_takes_finished_sessions_first_and_never_an_open_one(sim, tmp_path):
    seed(
        tmp_path,
        [
            ("open", 90, True, True, BALLAST),
            ("older", 80, False, False, BALLAST),
            ("newer", 70, False, False, BALLAST),
            ("finished", 10, True, False, BALLAST),
        ],
    )
    with Gateway(tmp_path, [sim.url], "--retention-bytes=600000") as gateway:

        def left():
            return {session["session_id"] for session in gateway.get("/sessions")}

        eventually(lambda: measure(gateway).live_bytes <= 600_000)
        assert left() == {"open", "newer"}
        assert "retention_bytes" in gateway.http.get("/sessions/finished").text
        names = fill(gateway, "open", 3)
        eventually(lambda: "retention_bytes cannot be met" in gateway.log_path.read_text())
        assert left() == {"open", *names}
        assert Scrape(gateway)("pane_retention_unmet_bytes") > 0


def test_tombstones_are_bounded(sim, tmp_path):
    seed(tmp_path, [(f"s{number}", 9000 - number, False, False, "") for number in range(450)])
    with Gateway(tmp_path, [sim.url], "--retention-s=1", "--retention-bytes=800000") as gateway:
        eventually(lambda: gateway.http.get("/sessions/s449").status_code == 410)
        eventually(lambda: gateway.get("/sessions") == [])
        assert gateway.http.get("/sessions/s0").status_code == 404
    with closing(sqlite3.connect(gateway.db)) as db:
        assert db.execute("SELECT count(*) FROM removed_sessions").fetchall() == [(200,)]


def finish(gateway, name, group=None, **metadata):
    gateway.post("/sessions", session_id=name, group=group, metadata=metadata)
    gateway.post(f"/sessions/{name}/finish")


def is_removed(gateway, name):
    return gateway.http.get(f"/sessions/{name}").status_code == 410


def test_rollouts_that_the_feed_has_not_handed_out_go_last(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--retention-bytes=850000") as gateway:
        finish(
            gateway, "waiting", "pair", ballast=BALLAST
        )  # the cursor passes it, but its group is not whole
        gateway.post("/sessions/{}/release".format(*fill(gateway, "abandoned", 1)))
        finish(gateway, "read", ballast=BALLAST)
        assert [each["session_id"] for each in gateway.get("/finished", group_size=2)["sessions"]] == ["read"]
        order = ["read", "abandoned-0", "waiting"]
        for count, name in enumerate(order, 1):
            fill(gateway, f"open-{count}", 1)
            eventually(lambda name=name: is_removed(gateway, name))
            assert [each for each in order if is_removed(gateway, each)] == order[:count]


def seed_feed(folder, rollouts):
    """Each is (id, group). One whose id begins with "old" is due for removal."""
    folder.mkdir(exist_ok=True)
    with closing(schema.open_for_writing(folder / "pane.db")) as db:
        for name, group in rollouts:
            writing.save_session(db, StoredSession(session_id=name, created_at=1.0, group=group))
            writing.finish_session(db, name, 1.0, {}, {})
        db.execute("UPDATE sessions SET finished_at = rowid WHERE session_id LIKE 'old%'")


def read_groups(urls):
    with Client(urls) as client, pytest.warns(LostRolloutsWarning) as told:
        groups = [[rollout.session_id for rollout in group] for group in client.finished_groups(2, wait_s=0)]
    return groups, sorted(name for warning in told for name in warning.message.session_ids)


def test_the_feed_tells_of_lost_rollouts_and_keeps_their_groups_apart(tmp_path):
    pairs = [("old-1", "x"), ("old-2", "x"), ("old-3", "x"), ("x4", "x"), ("x5", "x"), ("x6", "x")]
    seed_feed(tmp_path / "a", [("old-0", None), *pairs, ("old-4", "y")])
    seed_feed(tmp_path / "b", [("y2", "y"), ("y3", "y"), ("y4", "y")])
    rules = ("--retention-s=9000", "--retention-bytes=9000000")  # the second makes it look every second
    with Gateway(tmp_path / "a", [], *rules) as a, Gateway(tmp_path / "b", []) as b:
        eventually(lambda: is_removed(a, "old-4"))
        page = a.get("/finished", group_size=2, limit=1)
        assert [session["session_id"] for session in page["sessions"]] == ["x4"]
        assert [(each["session_id"], each["group"], each["rule"]) for each in page["lost"]] == [
            (f"old-{number}", "x" if number else None, "retention_s") for number in range(4)
        ]
        assert "lost" not in a.get("/finished", group_size=2, after=page["cursor"])
        assert read_groups(a.url) == ([["x4"], ["x5", "x6"]], [f"old-{number}" for number in range(4)])
        groups, lost = read_groups([a.url, b.url])
        assert sorted(groups) == [["x4"], ["x5", "x6"], ["y2"], ["y3", "y4"]]
        assert lost == [f"old-{number}" for number in range(5)]
        a.http.delete("/sessions/old-0")
        assert "old-0" not in a.http.get("/finished").text


def test_the_feed_says_so_when_it_has_forgotten_names(tmp_path):
    seed_feed(tmp_path, [(f"old-{number}", None) for number in range(250)])
    with Gateway(tmp_path, [], "--retention-s=9000", "--retention-bytes=800000") as gateway:
        eventually(lambda: is_removed(gateway, "old-249"))
        page = gateway.get("/finished")
        assert (len(page["lost"]), page["more_lost"], page["cursor"]) == (200, True, 250)
        assert "more_lost" not in gateway.get("/finished", after=50)
    with closing(sqlite3.connect(gateway.db)) as db:
        assert db.execute("SELECT count(*) FROM finished").fetchall() == [(200,)]
