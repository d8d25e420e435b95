"""GET /sessions and GET /stats, held against plain Python over each session's traces and samples."""

import json
import random
import shutil
import sqlite3
import statistics
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from gateway.api.queries import cursor_after
from gateway.api.stats import StatsQuery
from gateway.queries.figures import Totals, rows_of
from gateway.queries.ordering import sort_key
from storage import codec, reading, schema, writing
from storage.queries import SORT_COLUMNS
from storage.rows import Text, Turn
from tests.support.gateway import Gateway, eventually

HELLO = [{"role": "user", "content": "Hello"}]
ODD = "x' OR 1=1; -- %_\\\"日本"
VALUES = [1, 1.5, True, "one", ODD, 2**70 + 1, None]


def rollout(gateway, rng, name):
    metadata = {"level": rng.choice(VALUES), "a.b": rng.randrange(2)} if rng.random() < 0.8 else {}
    group = rng.choice([None, "task-1", "task-10", ODD, *(f"g{number}" for number in range(9))])
    limits = {"max_turns": 1} if rng.random() < 0.1 else {}
    gateway.post("/sessions", session_id=name, group=group, metadata=metadata, limits=limits)
    messages = []
    for number in range(rng.randrange(6)):
        if messages and rng.random() < 0.2:
            messages[0] = {"role": "user", "content": f"Edited {number}"}
        if messages and rng.random() < 0.2:
            messages = messages[:-2]
        messages.append({"role": "user", "content": f"Step {number}"})
        for _ in range(rng.choice([1, 1, 1, 2])):  # a repeat supersedes the first attempt
            fault = {"sim": {"fault": "floored_logprob"}} if rng.random() < 0.12 else {}
            reply = gateway.chat(name, messages, n=rng.choice([1, 1, 3]), max_tokens=6, **fault)
        if reply.status_code != 200:
            break
        messages.append(reply.json()["choices"][0]["message"])
        if rng.random() < 0.05:
            gateway.post("/admin/pause")
            gateway.post("/admin/resume", weight_version=gateway.get("/health")["weight_version"] + 1)
    if rng.random() < 0.1:
        gateway.post(f"/sessions/{name}/cancel")
    if rng.random() < 0.75:
        gateway.post(f"/sessions/{name}/finish", reward=rng.choice([None, 0.1, 0.1, 0.1, -12345.6]))


def recomputed(gateway):
    """Each session, with its summary made anew."""
    sessions = gateway.get("/sessions")
    for session in sessions:
        traces, samples = gateway.traces(session["session_id"]), gateway.samples(session["session_id"])
        versions = [v for t in traces for v in (t["weight_version"], t["final_version"]) if v is not None]
        trained = {trace_id for sample in samples for trace_id in sample["trace_ids"]}
        session.update(
            models=sorted({trace["model"] for trace in traces if trace["prompt_token_ids"]}),
            oldest_version=min(versions, default=None),
            newest_version=max(versions, default=None),
            untrainable_turns=sum(not trace["trainable"] for trace in traces),
            completion_tokens=sum(len(trace["completion_token_ids"]) for trace in traces),
            problems=Counter(c for t in traces for c in {each.split(":")[0] for each in t["problems"]}),
            notes=Counter(c for t in traces for c in {each.split(":")[0] for each in t["notes"]}),
            packed=sum(len(sample["token_ids"]) for sample in samples),
            unpacked=sum(sum(t["token_counts"].values()) for t in traces if t["trace_id"] in trained),
        )
    return sessions


def figures(sessions):
    def total(name):
        return sum(session[name] for session in sessions)

    def near(compute, values):
        return pytest.approx(compute(values)) if values else None

    rewards = [session["reward"] for session in sessions if session["reward"] is not None]
    groups = {session["group"] for session in sessions} - {None}
    by_group = [
        [s["reward"] for s in sessions if s["group"] == g and s["reward"] is not None] for g in groups
    ]
    return {
        "rollouts": len(sessions),
        "rewarded": len(rewards),
        "mean_reward": near(statistics.mean, rewards),
        "reward_std": near(statistics.pstdev, rewards),
        "min_reward": min(rewards, default=None),
        "max_reward": max(rewards, default=None),
        "groups": len(groups),
        "equal_reward_groups": sum(len(each) > 1 and len(set(each)) == 1 for each in by_group),
        "turns": total("trace_count"),
        "untrainable_turns": total("untrainable_turns"),
        "untrainable_rollouts": sum(session["untrainable_turns"] > 0 for session in sessions),
        "completion_tokens": total("completion_tokens"),
        "mean_completion_tokens": near(statistics.mean, [s["completion_tokens"] for s in sessions]),
        "mean_context_tokens": near(statistics.mean, [s["context_tokens"] for s in sessions]),
        "packed_tokens": total("packed"),
        "unpacked_tokens": total("unpacked"),
        "packing": total("unpacked") / total("packed") if total("packed") else None,
        "breaks": total("prefix_breaks"),
        "logprob_gap": near(
            statistics.mean, [s["logprob_gap"] for s in sessions if s["logprob_gap"] is not None]
        ),
        "problems": sum((session["problems"] for session in sessions), Counter()),
        "ended": Counter(session["state"] for session in sessions),
    }


def assert_true_of(gateway, sessions):
    shown = [
        {name: session[name] for name in session.keys() - {"packed", "unpacked"}} for session in sessions
    ]
    assert gateway.get("/stats") == {"rows": [{"key": None, **figures(sessions)}], "more": False}
    assert gateway.get("/sessions") == shown


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def ids(sessions):
    return [session["session_id"] for session in sessions]


@pytest.fixture(scope="module")
def run(gateway):
    rng = random.Random(20)
    for number in range(50):
        rollout(gateway, rng, f"s{number}")
    for name in ("source", "checked", "deleted"):
        gateway.chat(name, HELLO, max_tokens=6).raise_for_status()
    gateway.post("/sessions/source/finish", reward=1)
    eventually(lambda: not sql(gateway.db, "SELECT 1 FROM changed_sessions WHERE session_id = 'source'"))
    gateway.post("/sessions", session_id="fork", replay={"session_id": "source", "train": True})
    gateway.chat("fork", HELLO, max_tokens=6).raise_for_status()
    [sample] = gateway.samples("checked")
    scored = {"sample_id": sample["sample_id"], "logprobs": [each - 0.001 for each in sample["logprobs"]]}
    gateway.post("/sessions/checked/logprob_check", samples=[scored])
    gateway.http.delete("/sessions/deleted").raise_for_status()
    return recomputed(gateway)


def test_summaries_are_true_before_and_after_the_recorder_has_measured_the_packing(gateway, run):
    assert_true_of(gateway, run)
    eventually(lambda: not sql(gateway.db, "SELECT 1 FROM changed_sessions JOIN finished USING (session_id)"))
    assert_true_of(gateway, run)
    assert gateway.get("/sessions/checked")["logprob_gap"] == pytest.approx(0.001, rel=0.01)
    assert len(figures(run)["ended"]) == 4 and figures(run)["packing"] > 1


def test_the_feed_tells_versions(gateway, run):
    spans = {session["session_id"]: (session["oldest_version"], session["newest_version"]) for session in run}
    fed = {
        s["session_id"]: (s["oldest_version"], s["newest_version"])
        for s in gateway.get("/finished")["sessions"]
    }
    assert fed.items() <= spans.items() and any(oldest != newest for oldest, newest in fed.values())


def test_each_filter_chooses_exactly_its_sessions(gateway, run):
    middle, [model] = run[25]["created_at"], gateway.get("/sessions/source")["models"]
    version = next(session["newest_version"] for session in run[25:] if session["newest_version"])
    cases = [
        ({"group": "task-1"}, lambda s: s["group"] == "task-1"),
        ({"group": ODD}, lambda s: s["group"] == ODD),
        *(
            (
                {"metadata.level": v if isinstance(v, str) else json.dumps(v)},
                lambda s, v=v: repr(s["metadata"].get("level")) == repr(v),
            )
            for v in VALUES
        ),
        (
            {"metadata.a.b": 1, "has": "reward,turns"},
            lambda s: s["metadata"].get("a.b") and s["reward"] and s["trace_count"],
        ),
        *(({"state": state}, lambda s, state=state: s["state"] == state) for state in figures(run)["ended"]),
        ({"min_reward": 0.1, "max_reward": 0.1}, lambda s: s["reward"] == 0.1),
        ({"model": model}, lambda s: model in s["models"]),
        ({"weight_version": version}, lambda s: s["newest_version"] == version),
        (
            {"min_version": version},
            lambda s: s["oldest_version"] is not None and s["oldest_version"] >= version,
        ),
        (
            {"max_version": version},
            lambda s: s["newest_version"] is not None and s["newest_version"] <= version,
        ),
        ({"since": middle}, lambda s: s["created_at"] >= middle),
        ({"until": middle}, lambda s: s["created_at"] < middle),
        ({"has": "untrainable"}, lambda s: s["untrainable_turns"]),
        ({"has": "breaks"}, lambda s: s["prefix_breaks"]),
        ({"has": "check"}, lambda s: s["session_id"] == "checked"),
        ({"has": "replay", "replay_of": "source"}, lambda s: s["session_id"] == "fork"),
        ({"problem": "bad_logprob"}, lambda s: "bad_logprob" in s["problems"]),
        ({"note": "audited"}, lambda s: "audited" in s["notes"]),
        ({"search": "TASK-1"}, lambda s: s["group"] in ("task-1", "task-10")),
    ]
    for filters, holds in cases:
        expected = list(filter(holds, run))
        assert 0 < len(expected) < len(run), filters
        assert ids(gateway.get("/sessions", **filters)) == ids(expected), filters
        assert gateway.get("/stats", **filters)["rows"] == [{"key": None, **figures(expected)}], filters
    for filters in ({"model": model[:-1]}, {"has": "media"}, {"metadata.') OR 1 --": ODD}, {"search": "%%"}):
        assert gateway.get("/sessions", **filters) == []
        assert gateway.get("/stats", **filters)["rows"] == [{"key": None, **figures([])}]


@pytest.mark.parametrize("sort", [sign + name for name in SORT_COLUMNS for sign in ("", "-")])
def test_pages_follow_one_another_in_each_order(gateway, run, sort):
    column, found, after = SORT_COLUMNS[sort.lstrip("-")], [], ""
    while after is not None:
        reply = gateway.http.get("/sessions", params={"sort": sort, "limit": 6, "after": after})
        found, after = found + reply.json(), reply.headers.get("x-pane-next")
        assert reply.json() and after in (None, cursor_after(found[-1], sort))
    ordered = sorted(run, key=lambda s: (s[column] or 0, s["session_id"]), reverse=sort.startswith("-"))
    assert ids(found) == ids(sorted(ordered, key=lambda session: session[column] is None))
    assert ids(found) == ids(sorted(run, key=lambda session: sort_key(session, sort)))


KEYS = {
    "weight_version": lambda session: session["newest_version"],
    "group": lambda session: session["group"],
    "metadata.level": lambda session: session["metadata"].get("level"),
    "time": lambda session: session["created_at"] // 0.5 * 0.5,
}


@pytest.mark.parametrize("by", KEYS)
def test_figures_by_each_key_also_when_merged_from_parts(gateway, run, by):
    expected = defaultdict(list)
    for session in run:
        expected[repr(KEYS[by](session))].append(session)
    query = {"by": by, "bucket_s": 0.5}
    rows = gateway.get("/stats", **query)["rows"]
    assert {repr(row["key"]): row | {"key": 0} for row in rows} == {
        key: {"key": 0, **figures(sessions)} for key, sessions in expected.items()
    }
    keys = [row["key"] for row in rows]
    assert keys == sorted(keys, key=lambda key: (key is None, isinstance(key, str), key))
    assert gateway.get("/stats", **query, limit=1) == {"rows": rows[:1], "more": len(rows) > 1}

    halves = [
        gateway.get("/stats/parts", **query, **{side: run[25]["created_at"]}) for side in ("since", "until")
    ]
    asked = StatsQuery(**query)
    merged = msgspec.to_builtins(rows_of(msgspec.convert(halves, list[list[Totals]]), asked.by, asked.limit))
    assert merged["rows"] == [{"key": key, **figures(expected[repr(key)])} for key in keys]


@pytest.mark.parametrize(
    "query",
    """sessions?colour=red sessions?state=done sessions?min_reward=nan sessions?has=luck sessions?problem=x
    sessions?note=x sessions?sort=reward;DROP sessions?after=abc sessions?weight_version=-1 sessions?metadata=x
    sessions?metadata.=x stats?by=worker stats?bucket_s=0 stats?sort=reward stats?until=soon""".split(),
)
def test_a_bad_filter_is_named(gateway, query):
    reply = gateway.http.get(f"/{query}")
    assert reply.status_code == 400 and query.split("?")[1].split("=")[0] in reply.json()["error"]["message"]


def test_one_call_with_many_choices_is_not_packed(gateway, session_id):
    gateway.chat(session_id, HELLO, n=8, max_tokens=6).raise_for_status()
    assert gateway.get("/stats", search=session_id)["rows"][0]["packing"] == 1.0
    gateway.post("/sessions", session_id=session_id, train=False)
    assert gateway.get("/stats", search=session_id)["rows"][0]["packing"] is None
    gateway.http.delete(f"/sessions/{session_id}")


def test_a_turn_that_is_marked_later_is_counted_once(tmp_path):
    turn = Turn(trace_id="t", session_id="s", exchange_id="e", weight_version=3)
    row = codec.encode_turn(turn, codec.NewTokens([], [], []), Text([], {}), None)
    with closing(schema.open_for_writing(tmp_path / "pane.db")) as db:
        for problems in (["audit_pending: a", "audit_pending: b"], ["audit_failed: c"], []):
            turn.problems = problems  # as an audit does to the tree's turn, perhaps before the row is stored
            for _ in range(2):
                writing.add_turn(db, row)
                writing.update_facts(db, "t", codec.to_json(turn))
            session = reading.find_session(db, "s")
            assert session.problems == {problem.split(":")[0]: 1 for problem in problems}
            assert (session.untrainable_turns, session.newest_version) == (bool(problems), 3)


@pytest.mark.no_front("it writes to the database")
def test_sessions_of_version_1_are_summarised_and_no_answer_is_wrong_meanwhile(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / "store" / "v1.db", tmp_path / "pane.db")
    sql(path, "DELETE FROM state WHERE name = 'fleet'")
    sql(
        path,
        """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 70)
           INSERT INTO sessions (session_id, created_at) SELECT i, i FROM n""",
    )
    sql(path, "CREATE TRIGGER held BEFORE UPDATE ON sessions BEGIN SELECT RAISE(ABORT, 'held'); END")
    sql(path, "UPDATE state SET value = '' WHERE name = 'run'")
    with Gateway(tmp_path, []) as gateway:
        assert {session["untrainable_turns"] for session in gateway.get("/sessions")} == {None}
        reply = gateway.http.get("/sessions?has=untrainable")
        assert reply.status_code == 503 and "being summarised" in reply.text
        sql(path, "DROP TRIGGER held")
        gateway.restart()
        eventually(lambda: gateway.http.get("/stats").status_code == 200)
        sessions = recomputed(gateway)
        assert_true_of(gateway, sessions)
        assert figures(sessions)["packing"] > 1
