"""`python -m bench.engine`: a cached turn at 100k tokens on a real engine, directly and through Pane."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import msgspec

from bench.errors import BenchError
from bench.processes import ProcessTree
from gateway.engines.address import split_worker_url
from gateway.runtime.errors import UsageError
from gateway.runtime.local import LocalGateway
from tests.real_engines import sglang, vllm

CONTEXT_WORDS, TURN_WORDS = 100_000, 50
WARM_UP_TURNS = 2
TURNS = {"vllm": 15, "sglang": 3}  # on a CPU, SGLang takes 20 s for each
MIN_CACHED_SHARE = 0.99
ASKS_FOR_IDS = {
    "vllm": {"return_token_ids": True},
    "sglang": {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
}
# Each is one token.
WORDS = "the file test line value error page list result name function return open read write check".split()


class _Details(msgspec.Struct):
    cached_tokens: int = 0


class _Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    message: dict[str, Any]


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


def _text(words: int, seed: str | None) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@dataclass
class Route:
    """One way to the worker, with a conversation of its own. All share the opening, so one prefill serves."""

    name: str
    base_url: str
    keys: dict[str, Any] = field(default_factory=dict)
    gateway: LocalGateway | None = None
    bridges: bool = False
    messages: list[dict[str, Any]] = field(
        default_factory=lambda: [{"role": "user", "content": _text(CONTEXT_WORDS, "opening")}]
    )
    latencies_ms: list[float] = field(default_factory=list)

    def take_turn(self, http: httpx.Client) -> _Usage:
        body = msgspec.json.encode(
            {"messages": self.messages, "max_tokens": 1, "temperature": 0, **self.keys}
        )
        started = time.monotonic()
        response = http.post(f"{self.base_url}/v1/chat/completions", content=body)
        self.latencies_ms.append((time.monotonic() - started) * 1000)
        if not response.is_success:
            raise BenchError(f"{self.name} answered {response.status_code}: {response.text[:300]}")
        reply = msgspec.json.decode(response.content, type=_Reply)
        self.messages += [
            {"role": "assistant", "content": reply.choices[0].message["content"] or ""},
            {"role": "user", "content": _text(TURN_WORDS, seed=None)},  # never cached by an earlier run
        ]
        return reply.usage

    def cpu_ms(self, http: httpx.Client) -> float:
        """All that the gateway's processes have used, once its turns are stored."""
        if self.gateway is None:
            return 0.0
        http.post(f"{self.gateway.url}/admin/flush").raise_for_status()
        return ProcessTree(self.gateway.process.pid).cpu_ns().total() / 1e6

    def check_recording(self, http: httpx.Client, turns: int) -> None:
        nodes = http.get(f"{self.base_url}/tree").raise_for_status().json()["nodes"][WARM_UP_TURNS:]
        if [(node["trainable"], node["bridged"]) for node in nodes] != [(True, self.bridges)] * turns:
            remarks = {remark for node in nodes for remark in node["problems"] + node["notes"]}
            raise BenchError(f"{self.name} did not record and bridge its turns as it should: {remarks}")


def _routes(engine: str, worker: str, folder: Path, stack: ExitStack) -> list[Route]:
    routes = [
        Route("direct", worker),
        Route("direct, with ids and logprobs", worker, ASKS_FOR_IDS[engine] | {"logprobs": True}),
    ]
    for mode in ("off", "auto"):
        # The first bridge's audit would prefill the whole conversation again under the measured turns.
        flags = (f"--exact-tokens={mode}", "--audit-rate=0")
        gateway = stack.enter_context(LocalGateway(folder / mode, [worker], *flags))
        url = f"{gateway.url}/sessions/long"
        routes.append(Route(f"pane --exact-tokens {mode}", url, gateway=gateway, bridges=mode == "auto"))
    return routes


def _measure(routes: list[Route], http: httpx.Client, turns: int) -> None:
    for route in routes * WARM_UP_TURNS:
        route.take_turn(http)
    cpu_before = [route.cpu_ms(http) for route in routes]
    for route in routes * turns:  # in rotation, so that drift falls on all alike
        usage = route.take_turn(http)
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        if cached < MIN_CACHED_SHARE * usage.prompt_tokens:
            raise BenchError(f"{route.name}: only {cached} of {usage.prompt_tokens} tokens were cached")
    cpu_used = [route.cpu_ms(http) - before for route, before in zip(routes, cpu_before, strict=True)]
    print(f"{turns} cached turns each, of one sampled token, up to {usage.prompt_tokens:,} prompt tokens")
    print(f"{'':<30}{'median ms':>10}{'least':>8}{'most':>8}{'Pane CPU ms/turn':>18}")
    for route, cpu_ms in zip(routes, cpu_used, strict=True):
        if route.gateway:
            route.check_recording(http, turns)
        times = route.latencies_ms[WARM_UP_TURNS:]
        cpu = f"{cpu_ms / turns:.1f}" if route.gateway else "-"
        print(
            f"{route.name:<30}{statistics.median(times):>10.0f}{min(times):>8.0f}{max(times):>8.0f}{cpu:>18}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.engine", description=__doc__)
    parser.add_argument(
        "--worker",
        metavar="URL",
        help="a running `python -m tests.real_engines.vllm --long-context` (default: start one)",
    )
    parser.add_argument("--engine", choices=ASKS_FOR_IDS, default="vllm", help="(default: vllm)")
    arguments = parser.parse_args()
    running = sglang.running if arguments.engine == "sglang" else vllm.running
    try:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pane-bench-")))
            worker = arguments.worker or stack.enter_context(
                running(folder / "engine.log", vllm.LONG_CONTEXT)
            )
            headers = {"content-type": "application/json"}
            http = stack.enter_context(httpx.Client(headers=headers, timeout=600, trust_env=False))
            _measure(
                _routes(arguments.engine, split_worker_url(worker)[0], folder, stack),
                http,
                TURNS[arguments.engine],
            )
    except (BenchError, UsageError, RuntimeError, ValueError, httpx.HTTPError) as error:
        print(f"FAILED {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
