"""The Arrow route, its decoder and `pane export`."""

import json
import os
import signal
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench.fetch import write_rollouts
from gateway.client.arrow import ArrowReader
from gateway.commands import cli
from tests.support.gateway import Gateway, eventually

LONG = [f"long-{number}" for number in range(12)]
MANY = LONG * 20  # far more bytes than the sockets on the way can hold
SMALL = ["a/forked:é", "empty", "plain"]


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("gateway"), [sim.url])
    write_rollouts(gateway.db, [*LONG, "doomed"])
    with gateway:
        for session_id in SMALL:
            gateway.post("/sessions", session_id=session_id, group="small")
        opening = [{"role": "user", "content": "Hello"}]
        gateway.chat("plain", opening).raise_for_status()
        opening.append(gateway.chat(SMALL[0], opening).json()["choices"][0]["message"])
        for question in ("Left?", "Right?"):
            gateway.chat(SMALL[0], [*opening, {"role": "user", "content": question}]).raise_for_status()
        first = gateway.traces(SMALL[0])[0]["trace_id"]
        gateway.post(f"/sessions/{SMALL[0]}/finish", reward=0.5, turn_rewards={first: 1.0})
        yield gateway


@pytest.fixture
def export(gateway, capsys):
    def run(*arguments):
        status = cli.main(["export", f"--url={gateway.url}", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def stream_of(gateway, session_ids, **options):
    return (
        gateway.http.post("/samples", json={"session_ids": session_ids, **options}).raise_for_status().content
    )


def as_json(gateway, session_ids, **options):
    return [sample for session_id in session_ids for sample in gateway.samples(session_id, **options)]


@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "turns", "weights": "rollout_mean"}, {"layout": "tree", "weights": "branch_share"}],
)
@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_both_readers_get_what_the_json_route_gives(gateway, options, chunk_bytes):
    stream, expected = stream_of(gateway, SMALL, **options), as_json(gateway, SMALL, **options)
    assert pa.ipc.open_stream(stream).read_all().to_pylist() == expected
    reader = ArrowReader()
    got = [s for at in range(0, len(stream), chunk_bytes) for s in reader.feed(stream[at : at + chunk_bytes])]
    reader.close()
    assert [session_id for session_id, _, _ in got] == SMALL
    rows = [row for _, _, rows in got for row in rows]
    assert json.loads(json.dumps(rows, default=np.ndarray.tolist)) == expected
    arrays = [value for value in rows[0].values() if isinstance(value, np.ndarray)]
    assert [array.dtype for array in arrays[:5]] == ["int32", "uint8", "float64", "int64", "float64"]
    assert all(array.flags.writeable for array in arrays)


def test_each_session_says_what_was_left_out(gateway):
    (_, left_out, [row]), nothing = ArrowReader().feed(
        stream_of(gateway, [LONG[0], "empty"], max_tokens=80_000)
    )
    assert (left_out, nothing) == ({"max_tokens": 10}, ("empty", {}, []))
    assert row["token_ids"].tolist() == gateway.samples(LONG[0])[0]["token_ids"][:80_000]
    assert pa.ipc.open_stream(stream_of(gateway, [])).read_all().num_rows == 0


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"session_ids": ["plain", "unknown"]}, 404),
        ({"session_ids": ["plain"], "layout": "heap"}, 400),
        ({"session_ids": ["plain"], "max_path": 1}, 400),
        ({}, 400),
    ],
)
def test_a_bad_request_is_refused_before_any_sample(gateway, body, status):
    reply = gateway.http.post("/samples", json=body)
    assert reply.status_code == status and reply.json()["error"]["message"]


def test_the_decoder_takes_only_a_whole_stream(gateway):
    stream = stream_of(gateway, ["empty", "plain"])
    for length in range(0, len(stream), 4):
        reader = ArrowReader()
        reader.feed(stream[:length])
        with pytest.raises(ValueError, match="cut short"):
            reader.close()
    for wrong in (stream + stream, b"<html>Hello</html>"):
        with pytest.raises(ValueError, match="Arrow stream"):
            ArrowReader().feed(wrong)


@pytest.mark.slow
@pytest.mark.no_front("it measures the relay's process")
def test_harnesses_are_served_during_an_export_that_a_deletion_then_breaks(gateway):
    relay = gateway.child("relay")
    before = relay.memory_info().rss
    with gateway.http.stream("POST", "/samples", json={"session_ids": [*MANY, "doomed"]}) as reply:
        chunks = reply.iter_raw()
        received = bytearray(next(chunks))
        for number in range(40):
            received += next(chunks)
            messages = [{"role": "user", "content": f"{number} " + "word " * 400}]
            assert gateway.chat(f"busy-{number}", messages).status_code == 200
        assert len(gateway.traces("busy-39")) == 1
        assert relay.memory_info().rss - before < 50 << 20  # the export waits for its reader
        gateway.http.delete("/sessions/doomed").raise_for_status()
        with pytest.raises(httpx.RemoteProtocolError):
            for chunk in chunks:
                received += chunk
    with pytest.raises((pa.ArrowInvalid, OSError)):
        for _ in pa.ipc.open_stream(received):
            pass


def test_without_pyarrow_json_lines_still_work(gateway, tmp_path, export):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('not installed')")
    bare = Gateway(tmp_path, [], env={"PYTHONPATH": str(tmp_path)})
    write_rollouts(bare.db, ["only"], turns=1)
    with bare:
        reply = bare.http.post("/samples", json={"session_ids": ["only"]})
        assert (reply.status_code, reply.json()["error"]["code"]) == (501, "arrow_missing")
        status, said = export(tmp_path / "out.parquet", f"--url={bare.url}")
        assert status == 2 and "pane-gateway[arrow]" in said
        assert export(tmp_path / "out.jsonl", f"--url={bare.url}")[0] == 0
    assert [path.name for path in tmp_path.glob("*out*")] == ["out.jsonl"]


def rows_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_an_export_holds_the_samples_and_reports_the_rest(gateway, export, tmp_path, name):
    status, said = export(
        tmp_path / name, "--group=small", "--layout=tree", "--max-paths=1", "--include-mixed"
    )
    assert status == 0
    assert rows_in(tmp_path / name) == as_json(gateway, SMALL, layout="tree", max_paths=1)
    assert "2 samples of 2 sessions" in said and "1 max_paths" in said and "nothing to train: 1" in said


def test_flags_choose_the_sessions(gateway, export, tmp_path):
    def exported(*flags):
        assert export(tmp_path / "out.parquet", "--force", *flags)[0] == 0
        return [row["session_id"] for row in rows_in(tmp_path / "out.parquet")]

    assert exported("--finished") == [SMALL[0]] * 2
    assert exported("--session=plain", f"--session={SMALL[0]}", "--session=plain") == [
        "plain",
        *[SMALL[0]] * 2,
    ]
    assert exported("--group=small", f"--since={gateway.get('/sessions/plain')['created_at']}") == ["plain"]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("kept.jsonl", [], "--force"),
        ("kept.jsonl", ["--force", "--session=plain", "--session=unknown"], "unknown"),
        ("new.jsonl", ["--group=small", "--group=typo"], "typo"),
        ("new.jsonl", ["--since=2999-01-01"], "no session matches"),
        ("new.parquet", ["--max-paths=0"], "max_paths"),
        ("new.csv", [], ".parquet or .jsonl"),
        ("absent/new.jsonl", [], "cannot write"),
    ],
)
def test_a_refused_export_changes_no_file(export, tmp_path, name, flags, cause):
    (tmp_path / "kept.jsonl").write_text("kept")
    status, said = export(tmp_path / name, *flags)
    assert status == 2 and cause in said
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept.jsonl": "kept"}


@pytest.mark.no_front("it suspends the api process")
def test_a_terminated_export_leaves_nothing(gateway, tmp_path):
    api = gateway.child("api")
    api.suspend()
    try:
        command = [sys.executable, "-m", "gateway", "export", f"--url={gateway.url}", tmp_path / "out.jsonl"]
        with subprocess.Popen(command) as process:
            # Once it waits for the gateway: interrupted inside an import, Python ends by the signal instead.
            eventually(lambda: os.listdir(tmp_path) and psutil.Process(process.pid).net_connections())
            process.terminate()
    finally:
        api.resume()
    assert process.returncode == 130 and not os.listdir(tmp_path)
