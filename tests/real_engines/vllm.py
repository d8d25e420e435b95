"""Starts real vLLM on the CPU, on loopback. `make engine` installs what it needs.

By hand: `python -m tests.real_engines.vllm --port 8000 [--long-context]`.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
ENGINE = ROOT / ".cache/engine"
WEIGHTS = ROOT / ".cache/model"
MODEL = "smol"
START_TIMEOUT_S = 600

ENVIRONMENT = {
    # These keep vLLM from contacting other hosts or listening beyond loopback.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # One unpinned compute thread leaves a core for the gateway.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # Turns on /pause, /resume and the other controls.
    "VLLM_SERVER_DEV_MODE": "1",
}

# Random weights and one narrow layer, so that a CPU can prefill 100k tokens.
LONG_CONTEXT_MODEL = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 131072,
}


def command(port: int, long_context: bool) -> list[str]:
    if not (ENGINE / "installed").exists():
        raise RuntimeError(f"vLLM is not installed in {ENGINE}: run `make engine`")
    return [
        *(str(ENGINE / "bin/python"), "-m", "vllm.entrypoints.cli.main", "serve", str(WEIGHTS)),
        *("--served-model-name", MODEL, "--host", "127.0.0.1", "--port", str(port)),
        *("--dtype", "bfloat16", "--enforce-eager"),
        *("--max-model-len", "131072" if long_context else "8192"),
        *("--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--chat-template", str(ROOT / "tests/fixtures/vllm/tools.jinja")),
        *(
            ("--load-format", "dummy", "--hf-overrides", json.dumps(LONG_CONTEXT_MODEL))
            if long_context
            else ()
        ),
    ]


@contextmanager
def running(log: Path, long_context: bool = False) -> Iterator[str]:
    """Yields the URL of a healthy vLLM, and ends all its processes afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command(port, long_context),
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        wait_until_healthy(url, process, log)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def wait_until_healthy(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        time.sleep(1)
    cause = f"was not ready in {START_TIMEOUT_S} s" if process.poll() is None else "exited while starting"
    raise RuntimeError(f"vLLM {cause}. The end of {log}:\n{log.read_text(errors='replace')[-4000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Serve a small model as '{MODEL}' with vLLM on the CPU.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--long-context", action="store_true", help="a dummy model with 131,072 positions")
    arguments = parser.parse_args()
    try:
        argv = command(arguments.port, arguments.long_context)
    except RuntimeError as error:
        sys.exit(str(error))
    os.execve(argv[0], argv, os.environ | ENVIRONMENT)


if __name__ == "__main__":
    main()
