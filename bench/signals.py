"""What routed experts and screenshots cost: `python -m bench.signals`.

One rollout of each kind runs against the simulator, whose experts, like the screenshots, do not compress.
Sizes are the growth of everything in the database's folder, once the gateway has stopped.

Lag comes from the gateway's own probe, in every process that has a loop. Its usual beat of 100 ms would miss most
of a single turn, so here it beats every millisecond.
"""

import argparse
import base64
import math
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from bench.checks import Check, report
from bench.errors import BenchError
from bench.lag import MAX_LAG_S, Beats, beats_of
from gateway.runtime.local import LocalGateway
from gateway.simulator import Options, running
from gateway.simulator.tokenizer import WORDS

MAX_RATIO = 1.1
LAYERS, PER_TOKEN = 48, 8
SCREENSHOT_BYTES = 1_000_000
_TOKENS_AROUND_A_MESSAGE = 25  # the template's, and the reply
_FAST_BEATS = "import probes.heartbeat\nprobes.heartbeat.BEAT_S = 0.001\n"


class _Rollout:
    def __init__(self, gateway: LocalGateway) -> None:
        self.http = httpx.Client(base_url=gateway.url, timeout=120, trust_env=False)
        self._messages: list[Any] = []

    def turn(self, content: Any) -> None:
        """Returns once the turn is on disk."""
        self._messages.append({"role": "user", "content": content})
        reply = self.http.post("/sessions/bench/v1/chat/completions", json={"messages": self._messages})
        self._messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        self.http.post("/admin/flush").raise_for_status()

    def tokens(self) -> int:
        """A figure counts only if every turn was trainable and extended the one before."""
        traces = self.http.get("/sessions/bench/traces").raise_for_status().json()
        if not all(trace["trainable"] for trace in traces) or not all(
            trace["bridged"] for trace in traces[1:]
        ):
            raise BenchError("some turns were untrainable or not bridged")
        return len(traces[-1]["prompt_token_ids"]) + len(traces[-1]["completion_token_ids"])


def _stored_bytes(gateway: LocalGateway) -> int:
    files = (path for path in gateway.db.parent.rglob("*") if path.is_file() and path != gateway.log_path)
    return sum(path.stat().st_size for path in files)


@contextmanager
def _gateway(options: Options, *flags: str) -> Iterator[LocalGateway]:
    """Stopped, with an empty database."""
    with tempfile.TemporaryDirectory() as folder, running(options) as sim:
        Path(folder, "sitecustomize.py").write_text(_FAST_BEATS)
        env = {"PYTHONPATH": os.pathsep.join([folder, str(Path(__file__).parents[1])])}
        gateway = LocalGateway(Path(folder, "data"), [sim.url], "--bridge-timeout-s=60", *flags, env=env)
        gateway.start().stop()
        yield gateway


def _size_check(what: str, stored: int, raw: int) -> Check:
    text = f"{what}: {stored / 1e6:.1f} MB on disk for {raw / 1e6:.1f} MB, {stored / raw:.3f}x (at most {MAX_RATIO})"
    return Check(raw <= stored <= MAX_RATIO * raw, text)


def _experts(turns: int, tokens: int) -> Check:
    options = Options(expert_layers=LAYERS, experts_per_token=PER_TOKEN, max_model_len=2 * tokens, tap=False)
    words = random.Random(0)
    with _gateway(options, "--record=routed_experts") as gateway:
        empty = _stored_bytes(gateway)
        with gateway:
            rollout = _Rollout(gateway)
            for _ in range(turns):
                rollout.turn(" ".join(words.choices(WORDS, k=tokens // turns - _TOKENS_AROUND_A_MESSAGE)))
            rows = rollout.tokens() - 1
        return _size_check(
            f"experts of {rows} tokens", _stored_bytes(gateway) - empty, rows * LAYERS * PER_TOKEN
        )


def _lag_check(process: str, beats: Beats) -> Check:
    """The worst lag is the upper bound of the last bucket that holds a beat. With no beats, it fails."""
    worst_s = min((bound for bound, count in beats.items() if count == beats[math.inf]), default=math.inf)
    text = f"{process}'s worst lag in the last turn: under {worst_s * 1e3:g} ms over {beats[math.inf]} beats"
    return Check(worst_s <= MAX_LAG_S, f"{text} (at most {MAX_LAG_S * 1e3:g})")


def _screenshot(seed: int) -> list[dict[str, Any]]:
    image = b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(SCREENSHOT_BYTES - 8)
    return [
        {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(image).decode()},
        }
    ]


def _screenshots(turns: int) -> list[Check]:
    with _gateway(Options(vision=True, scale_out=True, tap=False)) as gateway:
        empty = _stored_bytes(gateway)
        with gateway:
            rollout = _Rollout(gateway)
            for seed in range(turns - 1):
                rollout.turn(_screenshot(seed))
            before = rollout.http.get("/metrics").text
            rollout.turn(_screenshot(turns))
            after = rollout.http.get("/metrics").text
            rollout.tokens()
        stored = _stored_bytes(gateway) - empty
    checks = [
        _lag_check(name, beats_of(after, name) - beats_of(before, name))
        for name in ("relay", "recorder", "api")
    ]
    return [_size_check(f"{turns} screenshots", stored, turns * SCREENSHOT_BYTES), *checks]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.signals", description="Measure experts and screenshots."
    )
    parser.add_argument("--turns", type=int, default=50, help="of each rollout (default: 50)")
    parser.add_argument(
        "--tokens", type=int, default=100_000, help="of the rollout with experts (default: 100000)"
    )
    arguments = parser.parse_args()
    try:
        passed = [report(_experts(arguments.turns, arguments.tokens)), report(*_screenshots(arguments.turns))]
    except BenchError as error:
        parser.exit(1, f"FAIL  {error}\n")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
