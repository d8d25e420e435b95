"""`python -m bench.fingerprint`: what moves a fingerprint on real vLLM, and what taking it adds to a resume."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from bench.errors import BenchError
from gateway.fleet import fingerprint
from gateway.fleet.proofs import TEXT
from gateway.runtime.local import LocalGateway
from tests.real_engines import vllm

REPEATS, SEEDS, RESUMES, NEIGHBOURS = 7, 3, 15, 3
LEARNING_RATES = ("1e-4", "1e-5", "1e-6", "1e-7")
BFLOAT16, FLOAT32 = (replace(vllm.FULL, dtype=dtype) for dtype in ("bfloat16", "float32"))


def _post(http: httpx.Client, path: str, **body: Any) -> Any:
    return http.post(path, json=body).raise_for_status().json()


@contextmanager
def _engine(folder: Path, model: vllm.Model) -> Iterator[httpx.Client]:
    with (
        vllm.running(folder / "vllm.log", model) as url,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        yield http


def _score(engine: httpx.Client) -> list[float]:
    ids = _post(engine, "/tokenize", prompt=TEXT, add_special_tokens=False)["tokens"]
    options = {"max_tokens": 1, "prompt_logprobs": 0, "cache_salt": uuid.uuid4().hex}
    entries = _post(engine, "/v1/completions", prompt=ids, **options)["choices"][0]["prompt_logprobs"]
    return [entry[str(token)]["logprob"] for token, entry in zip(ids[1:], entries[1:], strict=True)]


def _load(engine: httpx.Client, weights: Path) -> None:
    _post(engine, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(weights)})


@contextmanager
def _busy(engine: httpx.Client) -> Iterator[None]:
    """Other requests prefill and decode meanwhile. Their lengths differ, so that the batches do too."""
    done = threading.Event()

    def keep_asking(number: int) -> None:
        while not done.is_set():
            prompt = "Once upon a time" * number
            _post(engine, "/v1/completions", prompt=prompt, max_tokens=2 + number, ignore_eos=True)

    with ThreadPoolExecutor(NEIGHBOURS) as pool:
        neighbours = [pool.submit(keep_asking, number + 1) for number in range(NEIGHBOURS)]
        try:
            yield
        finally:
            done.set()
        for neighbour in neighbours:
            neighbour.result()


def _take_adam_steps(folder: Path) -> dict[str, float]:
    """For each directory that it writes into `folder`, the share of the weights that changed."""
    script = vllm.ROOT / "tests/real_engines/adam_steps.py"
    command = [vllm.ENGINE / "bin/python", "-P", script, vllm.FULL.weights, folder, SEEDS, *LEARNING_RATES]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    changed: dict[str, float] = json.loads(subprocess.check_output(list(map(str, command)), env=environment))
    return changed


def _print_row(name: str, values: list[float]) -> None:
    figures = (statistics.median(values), min(values), max(values))
    print(f"{name:<52}{len(values):>4}" + "".join(f"{figure:>10.3g}" for figure in figures), flush=True)


def _print_heading(title: str) -> None:
    print(f"{title:<52}{'n':>4}{'median':>10}{'least':>10}{'most':>10}")


def _measure_distances(folder: Path) -> None:
    def report(name: str, runs: list[list[float]]) -> None:
        gaps = ([abs(one - other) for one, other in zip(run, first, strict=True)] for run in runs)
        _print_row(name, [statistics.mean(each) for each in gaps])

    changed = _take_adam_steps(folder)
    with _engine(folder, BFLOAT16) as engine:
        first = _score(engine)
        _print_heading(f"Mean absolute difference of {len(first)} logprobs")
        report("repeat, alone", [_score(engine) for _ in range(REPEATS)])
        with _busy(engine):
            report("repeat, in a shared batch", [_score(engine) for _ in range(REPEATS)])
        for rate in LEARNING_RATES:
            names, runs = [f"{rate}-{seed}" for seed in range(SEEDS)], []
            for name in names:
                _load(engine, folder / name)
                runs.append(_score(engine))
            share = statistics.median(changed[name] for name in names)
            report(f"one Adam step at {rate} ({share:.2%} of the weights)", runs)
        _load(engine, BFLOAT16.weights)
        report("the first weights, loaded again", [_score(engine)])
    for name, model in (("after a restart", BFLOAT16), ("in float32", FLOAT32)):
        with _engine(folder, model) as engine:
            report(name, [_score(engine)])
    print(", ".join(f"{name} = {getattr(fingerprint, name):g}" for name in ("SAME", "MOVED", "NOISE", "FAR")))


def _time_resumes(folder: Path, worker: str, setting: str) -> list[float]:
    times_ms = []
    with (
        LocalGateway(folder / setting, [worker], f"--fingerprint={setting}") as gateway,
        httpx.Client(base_url=gateway.url, timeout=60, trust_env=False) as http,
    ):
        for version in range(1, RESUMES + 1):
            _post(http, "/admin/pause")
            started = time.monotonic()
            resumed = _post(http, "/admin/resume", weight_version=version)
            times_ms.append((time.monotonic() - started) * 1000)
            # Nothing was loaded, which only a fingerprint can tell.
            if version > 1 and resumed.get("unchanged", False) != (setting == "on"):
                raise BenchError(f"with --fingerprint={setting}, a resume answered {resumed}")
    return times_ms


def _measure_resumes(folder: Path) -> None:
    with vllm.running(folder / "vllm.log", vllm.TINY) as worker:
        _print_heading("A resume on the tiny model, in ms")
        for setting in ("off", "on"):
            _print_row(f"--fingerprint={setting}", _time_resumes(folder, worker, setting))


def main() -> int:
    parts = {"distances": _measure_distances, "resumes": _measure_resumes}
    parser = argparse.ArgumentParser(prog="python -m bench.fingerprint", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    only = parser.parse_args().only
    try:
        with tempfile.TemporaryDirectory(prefix="pane-bench-") as folder:
            for name in [only] if only else parts:
                parts[name](Path(folder))
    except (BenchError, RuntimeError, subprocess.CalledProcessError, httpx.HTTPError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
