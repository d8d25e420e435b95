"""How long queries take on a large store: `python -m bench.queries`.

The rows of finished sessions are written straight into a new file, with their summaries and without their turns,
which no query reads. A real gateway then serves the file, and each time is the median of whole HTTP requests.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx

from gateway.runtime.local import LocalGateway
from storage.codec import to_json
from storage.schema import open_for_writing

_GROUP_SIZE = 8
_VERSIONS = 400
_LIMITS_MS = {"/sessions": 200, "/stats": 1000}
_QUERIES = """/sessions?limit=50
    /sessions?limit=50&group=task-1
    /sessions?limit=50&sort=reward
    /sessions?limit=50&sort=-tokens&state=finished
    /sessions?limit=50&sort=weight_version
    /sessions?limit=50&has=untrainable
    /sessions?limit=50&problem=steered
    /sessions?limit=50&metadata.task=77
    /sessions?limit=50&metadata.env=env-3&sort=reward
    /sessions?limit=50&search=nowhere
    /stats
    /stats?by=weight_version
    /stats?by=time
    /stats?by=group
    /stats?by=metadata.env
    /stats?by=weight_version&metadata.env=env-3""".split()


def _sessions(count: int) -> Iterator[dict[str, Any]]:
    rng, began = random.Random(0), time.time() - count / 10
    for number in range(count):
        task, turns, is_faulty = number // _GROUP_SIZE, rng.randint(1, 30), rng.random() < 0.02
        yield {
            "session_id": f"{rng.getrandbits(128):032x}",
            "created_at": began + number / 10,
            "finished_at": began + number / 10 + turns,
            "group_id": f"task-{task}",
            "metadata": to_json({"env": f"env-{task % 10}", "task": task, "split": "train", "seed": number}),
            "reward": rng.random(),
            "trace_count": turns,
            "prefix_breaks": rng.random() < 0.05,
            "context_tokens": 900 * turns,
            "completion_tokens": rng.randint(100, 400) * turns,
            "packed_tokens": 900 * turns,
            "unpacked_tokens": 450 * turns * (turns + 1),
            "oldest_version": number * _VERSIONS // count,
            "newest_version": number * _VERSIONS // count + rng.randrange(2),
            "untrainable_turns": is_faulty,
            "models": '["Qwen/Qwen3-8B"]',
            "problems": '{"aborted":1}' if is_faulty else "{}",
            "notes": "{}",
        }


def _fill(path: Path, count: int) -> None:
    names = list(next(_sessions(1)))
    insert = f"INSERT INTO sessions ({', '.join(names)}) VALUES (:{', :'.join(names)})"
    with closing(open_for_writing(path)) as db, db:
        db.execute("BEGIN")
        db.executemany(insert, _sessions(count))


def _median_ms(http: httpx.Client, query: str, repeats: int) -> float:
    return 1000 * statistics.median(
        http.get(query).raise_for_status().elapsed.total_seconds() for _ in range(repeats)
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.queries", description=__doc__)
    parser.add_argument("--sessions", type=int, default=200_000, help="size of the store (default: 200000)")
    parser.add_argument("--repeats", type=int, default=5, help="requests for each query (default: 5)")
    arguments = parser.parse_args()
    if not (1 <= arguments.sessions <= 5_000_000 and 1 <= arguments.repeats <= 100):
        parser.error("--sessions must be from 1 to 5000000, and --repeats from 1 to 100")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        gateway = LocalGateway(Path(scratch), [])
        _fill(gateway.db, arguments.sessions)
        with gateway, httpx.Client(base_url=gateway.url, timeout=60, trust_env=False) as http:
            if (counted := http.get("/stats").json()["rows"][0]["rollouts"]) != arguments.sessions:
                print(f"FAILED /stats counts {counted} rollouts", file=sys.stderr)
                return 1
            for query in _QUERIES:
                taken_ms = _median_ms(http, query, arguments.repeats)
                is_slow = taken_ms >= _LIMITS_MS[query.partition("?")[0]]
                failed |= is_slow
                print(f"{taken_ms:6.0f} ms  {query}{'  TOO SLOW' * is_slow}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
