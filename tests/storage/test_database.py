"""`pane db`, files that Pane must refuse, and files of earlier releases."""

import json
import resource
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from storage import mounts, schema
from tests.support.gateway import Gateway, eventually
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow  # most tests start a gateway on a file of their own

FIXTURES = Path(__file__).parents[1] / "fixtures" / "store"
HELLO = [{"role": "user", "content": "Hello"}]


def pane(*arguments, prepare="", **options):
    program = f"import sys\n{prepare}\nfrom gateway.commands.cli import main\nsys.exit(main())"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, **options)


def refusal(path, prepare=""):
    result = pane("serve", "--port=0", f"--db={path}", prepare=prepare)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def overwrite_root_page(path, name):
    [(page,)] = sql(path, f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


@pytest.fixture(scope="module")
def added_url():
    with Upstream() as upstream:
        yield upstream.url


@pytest.fixture
def copy(tmp_path, added_url):
    """Its added worker is moved, since the recorded port may be anybody's by now."""
    path = Path(shutil.copy(FIXTURES / "v1.db", tmp_path / "pane.db"))
    moved = f"json_set(value, '$.added_workers.added.url', '{added_url}')"
    sql(path, f"UPDATE state SET value = {moved} WHERE name = 'fleet'")
    return path


def assert_kept(recorded, found, where):
    """A later release may add fields, and change none."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_kept(value, found[key], f"{where}.{key}")
    elif isinstance(recorded, list):
        for index, pair in enumerate(zip(recorded, found, strict=True)):
            assert_kept(*pair, f"{where}[{index}]")
    else:
        assert found == recorded, where


def test_a_version_1_database_opens_whole_and_takes_new_turns(copy, sim):
    recorded = json.loads((FIXTURES / "v1.json").read_text())
    [(expired_trace,)] = sql(copy, "SELECT id FROM removed_traces")
    with Gateway(copy.parent, [sim.url]) as gateway:
        for path, answer in recorded.items():
            assert_kept(answer, gateway.get(path), path)
        for path in ("/sessions/expired", f"/traces/{expired_trace}"):
            assert "retention_s" in gateway.http.get(path).json()["error"]["message"]
        workers = {worker["worker_id"]: worker for worker in gateway.get("/admin/workers")}
        added = {"model_name": "other", "weight": 2, "weight_version": 3, "drained": True}
        assert_kept(added, workers["added"], "added")
        assert [(each["paused"], each["pause_mode"]) for each in workers.values()] == [(True, "rewind")] * 2

        gateway.post("/admin/resume", weight_version=None)
        *_, with_tools, last = recorded["/sessions/task/1:a/traces"]
        for prefix, turn in (("/sessions/task/1:a", last), ("", with_tools)):  # with an id, and without
            messages = [*turn["messages"], turn["response_message"], *HELLO]
            gateway.post(f"{prefix}/v1/chat/completions", messages=messages, tools=turn["tools"])
            assert gateway.traces("task/1:a")[-1]["parent_id"] == turn["trace_id"]


def test_db_reads_both_versions_and_the_migration_rewrites_no_row(copy):
    sql(
        copy,
        """WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 2000)
           INSERT INTO sessions (session_id, created_at, metadata) SELECT n, n, json_quote(hex(zeroblob(500)))
           FROM numbers""",
    )

    first_turn = "SELECT facts, tokens, text FROM turns ORDER BY seq LIMIT 1"
    sql(
        copy,
        f"""INSERT INTO turns (trace_id, session_id, facts, tokens, text)
            SELECT 'copy-' || created_at, session_id,
                json_set(facts, '$.trace_id', 'copy-' || created_at, '$.session_id', session_id), tokens, text
            FROM sessions, ({first_turn}) WHERE created_at <= 2000""",
    )
    turns = sql(copy, "SELECT * FROM turns")

    def inspected():
        assert pane("db", "check", "--db", copy).stdout == "ok\n"
        stats = json.loads(pane("db", "stats", "--db", copy).stdout)
        return stats["schema_version"], stats["sessions"], stats["turns"], stats["set_aside"]

    version, *counts = inspected()
    with closing(schema.open_for_writing(copy)):
        assert Path(f"{copy}-wal").stat().st_size < 256 << 10 < 2 << 20 < copy.stat().st_size
    assert (version, inspected()) == (1, (2, *counts))
    assert sql(copy, "SELECT DISTINCT policy, train FROM sessions") == [("[]", 1)]
    assert sql(copy, "SELECT * FROM turns") == [(*turn, None) for turn in turns]


def test_check_stats_and_backup_work_while_turns_are_recorded(gateway, tmp_path):
    stop, target = threading.Event(), tmp_path / "backup.db"

    def keep_recording():
        while not stop.wait(0.02):
            gateway.chat("busy", HELLO, max_tokens=4).raise_for_status()

    gateway.chat("before", HELLO)
    gateway.post("/admin/flush")
    with ThreadPoolExecutor() as pool:
        recording = pool.submit(keep_recording)
        try:
            assert pane("db", "check", "--db", gateway.db).stdout == "ok\n"
            stats = json.loads(pane("db", "stats", "--db", gateway.db).stdout)
            assert pane("db", "backup", "--db", gateway.db, target).returncode == 0
        finally:
            stop.set()
        recording.result()
    assert stats["sessions"] == 2 and stats["live_bytes"] > 0
    assert pane("db", "check", "--db", target).stdout == "ok\n"
    assert sql(target, "SELECT count(*) FROM turns")[0][0] >= stats["turns"] > 1
    assert list(tmp_path.iterdir()) == [target]


def test_a_backup_replaces_nothing_and_leaves_no_half_file(copy):
    target = copy.with_name("backup.db")
    small_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    result = pane("db", "backup", "--db", copy, target, preexec_fn=small_disk)
    assert result.returncode == 2 and "cannot write the backup" in result.stderr
    assert list(copy.parent.iterdir()) == [copy]
    target.write_text("precious")
    assert "already exists" in pane("db", "backup", "--db", copy, target).stderr
    assert target.read_text() == "precious"


def test_stats_lists_what_was_set_aside(copy):
    [row] = json.loads(pane("db", "stats", "--db", copy).stdout)["set_aside"]
    assert row.keys() == {"exchange_id", "session_id", "received_at", "cause"}
    assert row["session_id"] == "unread" and "token_ids" in row["cause"]


def test_check_finds_a_missing_base_and_a_turn_that_does_not_decode(copy):
    [(base,)] = sql(copy, "DELETE FROM turns WHERE seq = (SELECT min(seq) FROM turns) RETURNING trace_id")
    sql(copy, "UPDATE turns SET tokens = substr(tokens, 1, 30) WHERE session_id = 'text'")
    result = pane("db", "check", "--db", copy)
    assert result.returncode == 1
    assert f"lacks its base {base}" in result.stdout and "'text' cannot be decoded" in result.stdout


def test_a_missing_file_is_named_and_not_created(tmp_path):
    assert "there is no database" in pane("db", "check", "--db", tmp_path / "typo.db").stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cut", [100, 8192])
def test_a_file_cut_short_is_refused(copy, cut):
    copy.write_bytes(copy.read_bytes()[:-cut])
    assert "corrupt or cut short" in refusal(copy)


def test_a_damaged_table_is_refused(copy):
    overwrite_root_page(copy, "turns")
    assert "corrupt" in refusal(copy)


def test_damage_met_while_running_is_named(copy, sim):
    overwrite_root_page(copy, "turns_by_session")
    overwrite_root_page(copy, "sessions_by_age")
    result = pane("db", "check", "--db", copy)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    with Gateway(copy.parent, [sim.url], "--shutdown-timeout-s=0.1") as gateway:
        answer = gateway.http.get("/sessions/text/traces")
        assert answer.status_code == 500 and "malformed" in answer.text
        gateway.post("/admin/resume", weight_version=None)
        gateway.chat("text", HELLO)
        eventually(lambda: sql(copy, "SELECT 1 FROM set_aside WHERE cause LIKE '%malformed%'"))
        gateway.chat("new", HELLO)
        eventually(lambda: "is corrupt" in gateway.log_path.read_text())
        children = [gateway.child(name) for name in ("relay", "recorder", "api")]
        gateway.process.kill()  # a clean stop would wait out its deadline for the held record
        for child in children:
            child.kill()


def test_a_newer_schema_is_refused(copy):
    sql(copy, "PRAGMA user_version = 999")
    assert "schema version 999" in refusal(copy)


def test_a_second_gateway_is_refused_also_through_a_symlink(gateway, tmp_path):
    (tmp_path / "alias.db").symlink_to(gateway.db)
    assert "in use by another gateway" in refusal(tmp_path / "alias.db")
    assert gateway.chat("still-here", HELLO).status_code == 200


def test_a_network_file_system_is_refused(tmp_path, monkeypatch):
    table, share = tmp_path / "mountinfo", tmp_path.resolve() / "team share"
    share.mkdir()
    point = str(share).replace(" ", "\\040")
    table.write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:50 / {point} rw shared:7 - nfs4 filer:/export rw\n"
        f"3 2 8:2 / {point}/scratch rw - xfs /dev/sdb rw\n"
    )
    (tmp_path / "link").symlink_to(share)
    prepare = f"import pathlib, storage.mounts as m; m.MOUNT_TABLE = pathlib.Path({str(table)!r})"
    assert "network file system (nfs4)" in refusal(tmp_path / "link" / "pane.db", prepare)
    assert not list(share.iterdir())
    monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
    assert mounts.network_file_system(share / "scratch" / "pane.db") is None
    assert mounts.network_file_system(tmp_path / "team share 2" / "pane.db") is None


def test_a_failed_migration_changes_nothing_and_the_process_exits(copy):
    def contents():
        with closing(sqlite3.connect(copy)) as db:
            return list(db.iterdump()), db.execute("PRAGMA user_version").fetchall()

    before = contents()
    steps = ["DELETE FROM turns; CREATE TABLE added (a)", "ALTER TABLE absent ADD b"]
    message = refusal(copy, f"import storage.schema as s; s.MIGRATIONS += {steps}; s.VERSION += 2")
    assert f"version 1 to {schema.VERSION + 2}" in message and "no such table: absent" in message
    assert contents() == before
