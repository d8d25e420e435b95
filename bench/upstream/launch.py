"""How a benchmark starts the canned upstream, and where it then finds the workers."""

import sys
from ipaddress import IPv4Address

ENGINES = ("vllm", "sglang")
MODEL = "canned"
# A reply takes all of its limit, so Pane counts it as truncated. Under this one limit, the model stops by itself.
ROOMY_LIMIT, ROOMY_REPLY_TOKENS = 32_000, 100


def upstream_command(port: int, *, workers: int = 1, kv_tokens: int = 0, model: str = MODEL) -> list[str]:
    options = [f"--workers={workers}", f"--kv-tokens={kv_tokens}", f"--model={model}"]
    return [sys.executable, "-m", "bench.upstream", str(port), *options]


def worker_hosts(count: int) -> list[str]:
    """Linux answers at every address of 127.0.0.0/8."""
    return [str(IPv4Address("127.0.0.1") + number) for number in range(count)]


def worker_urls(port: int, count: int) -> list[str]:
    return [f"http://{host}:{port}" for host in worker_hosts(count)]
