"""How fast a batch of long rollouts becomes NumPy arrays: `python -m bench.fetch`.

The yardstick is a thread that holds the same arrays ready and sends them over a bare loopback socket: first
into new arrays, as a fetch must, and then into the same ones again, which spares the page faults. The aim is held
against the first, since a fetch gives its caller new arrays and no transport could spare it those page faults.
During each fetch, another process asks the relay for /health every few milliseconds.
"""

import argparse
import multiprocessing
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from bench.checks import Check, report
from bench.lag import MAX_LAG_S, Beats, beats_of, lag_check
from bench.processes import ProcessTree
from gateway.client import Client
from gateway.runtime.local import LocalGateway
from storage import codec, writing
from storage.rows import Text, Turn
from storage.schema import open_for_writing

MAX_RATIO = 3.0  # Pane also reads, unpacks and joins the turns, which the yardstick holds ready
TURNS, TURN_TOKENS, SAMPLED_TOKENS = 50, 2000, 500
PROBE_EVERY_S = 0.005
ARRAYS = ("token_ids", "loss_mask", "logprobs", "weight_versions", "loss_weights")

Arrays = list[NDArray[Any]]


def write_rollouts(path: Path, session_ids: list[str], turns: int = TURNS) -> None:
    """Stores them as the recorder would, side by side. Ids and logprobs are random, so they compress badly."""
    random = np.random.default_rng(0)
    with closing(open_for_writing(path)) as db, db:
        db.execute("BEGIN")
        for number in range(turns):
            for index, session_id in enumerate(session_ids):
                before = f"{index:016x}{number - 1:016x}" if number else None
                turn = Turn(
                    trace_id=f"{index:016x}{number:016x}",
                    session_id=session_id,
                    exchange_id=f"{index:016x}{number:016x}",
                    model="model",
                    timestamp=time.time(),
                    http_status=200,
                    finish_reason="stop",
                    worker_id="worker",
                    weight_version=1,
                    sampling={"temperature": 1.0},
                    prompt_tokens=(number + 1) * TURN_TOKENS - SAMPLED_TOKENS,
                    completion_tokens=SAMPLED_TOKENS,
                    latency_ms=1234.5,
                    parent_id=before,
                    extends_id=before,
                    request_digest=number,
                    token_base_id=before,
                    shared_tokens=number * TURN_TOKENS,
                )
                ids = random.integers(150_000, size=TURN_TOKENS, dtype=np.int32).tolist()
                logprobs = -random.standard_exponential(SAMPLED_TOKENS, np.float32).astype(np.float64)
                tokens = codec.NewTokens(ids[:-SAMPLED_TOKENS], ids[-SAMPLED_TOKENS:], logprobs.tolist())
                writing.add_turn(db, codec.encode_turn(turn, tokens, Text([], {}), None))


def _fetch(pane: Client, session_ids: list[str]) -> Arrays:
    return [getattr(sample, name) for sample in pane.samples(session_ids) for name in ARRAYS]


def _send_raw(listener: socket.socket, arrays: Arrays) -> None:
    with listener.accept()[0] as connection:
        for array in arrays:
            connection.sendall(array.data)


def _raw_seconds(arrays: Arrays, into: Arrays) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = threading.Thread(target=_send_raw, args=(listener, arrays), daemon=True)
        sender.start()
        began = time.perf_counter()
        with socket.create_connection(listener.getsockname()) as connection:
            for array in into:
                if connection.recv_into(array.data, 0, socket.MSG_WAITALL) != array.nbytes:
                    raise ConnectionError("the raw arrays did not all arrive")
        return time.perf_counter() - began


def _probe(port: int, parent: Connection) -> None:
    waits = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        parent.send("ready")
        while not parent.poll(PROBE_EVERY_S):
            began = time.perf_counter()
            connection.sendall(b"GET /health HTTP/1.1\r\nhost: pane\r\n\r\n")
            while (piece := connection.recv(1 << 16)) and not piece.endswith(b"}"):
                pass
            waits.append(time.perf_counter() - began)
    parent.send(waits)


@contextmanager
def _probing(port: int, waits: list[float]) -> Iterator[None]:
    ours, theirs = multiprocessing.Pipe()
    prober = multiprocessing.get_context("spawn").Process(target=_probe, args=(port, theirs), daemon=True)
    prober.start()
    theirs.close()
    ours.recv()
    yield
    ours.send(None)
    waits += ours.recv()
    prober.join()


def _beats(gateway: LocalGateway) -> Beats:
    return beats_of(httpx.get(f"{gateway.url}/metrics", trust_env=False, verify=False).text)


def _measure(gateway: LocalGateway, pane: Client, session_ids: list[str], rounds: int) -> bool:
    tree = ProcessTree(gateway.process.pid)
    _fetch(pane, session_ids[:2])  # both sides import pyarrow
    fetch_s, raw_new_s, raw_s = [], [], []
    waits: list[float] = []
    cpu_ns: Counter[str] = Counter()
    beats: Beats = Counter()
    for _ in range(rounds):
        with _probing(gateway.port, waits):
            beats.subtract(_beats(gateway))
            cpu_ns.subtract(tree.cpu_ns() + Counter(client=time.process_time_ns()))
            began = time.perf_counter()
            arrays = _fetch(pane, session_ids)
            fetch_s.append(time.perf_counter() - began)
            cpu_ns.update(tree.cpu_ns() + Counter(client=time.process_time_ns()))
        beats.update(_beats(gateway))
        if [len(array) for array in arrays] != [TURNS * TURN_TOKENS] * len(ARRAYS) * len(session_ids):
            sys.exit("FAILED the samples are not those that were stored")
        size = sum(array.nbytes for array in arrays)
        received = [np.empty_like(array) for array in arrays]
        raw_new_s.append(_raw_seconds(arrays, received))
        raw_s.append(_raw_seconds(arrays, received))
        del arrays, received
    ratio = statistics.median(fetch_s) / statistics.median(raw_new_s)
    probe_p99 = float(np.quantile(waits, 0.99))
    print(f"{len(session_ids)} rollouts of {TURNS * TURN_TOKENS:,} tokens: {size / 1e6:.0f} MB of arrays")
    for name, times in (("raw, new", raw_new_s), ("raw, reused", raw_s), ("through Pane", fetch_s)):
        print(f"{name:<14}{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(
        f"{'CPU a fetch':<14}" + ", ".join(f"{k} {v / rounds / 1e9:.2f} s" for k, v in cpu_ns.most_common(3))
    )
    return report(
        Check(
            ratio <= MAX_RATIO,
            f"ratio to new arrays: {ratio:.1f} (at most {MAX_RATIO:g}); "
            f"{statistics.median(fetch_s) / statistics.median(raw_s):.1f} to reused ones",
        ),
        Check(
            probe_p99 <= MAX_LAG_S,
            f"probes: p99 {probe_p99 * 1e3:.1f} ms (at most {MAX_LAG_S * 1e3:g}), "
            f"longest {max(waits) * 1e3:.1f} ms, of {len(waits)}",
        ),
        lag_check(beats),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fetch", description="Measure a bulk fetch.")
    parser.add_argument("--rollouts", type=int, default=256, help="in the batch (default: 256)")
    parser.add_argument("--rounds", type=int, default=5, help="fetches to take the median of (default: 5)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the database here for the next run")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.rollouts < 2 or not find_spec("pyarrow"):
        parser.error("the client fetches Arrow only with pyarrow installed and --rollouts of at least 2")
    session_ids = [f"rollout-{number}" for number in range(arguments.rollouts)]
    with tempfile.TemporaryDirectory() as scratch:
        gateway = LocalGateway((arguments.keep or Path(scratch)) / f"fetch-{len(session_ids)}", [])
        if not gateway.db.exists():
            write_rollouts(gateway.db, session_ids)
        with gateway, Client(gateway.url, admin_key="", front_url="") as pane:
            return 0 if _measure(gateway, pane, session_ids, arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
