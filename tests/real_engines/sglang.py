"""Starts real SGLang on the CPU, on loopback. `scripts/install-sglang.sh` installs it.

By hand: `python -m tests.real_engines.sglang --port 30000 [--model tiny|full]`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.real_engines.vllm import (
    LONG_CONTEXT,
    LONG_CONTEXT_MODEL,
    MODEL,
    MODELS,
    ROOT,
    TESTED,
    Model,
    free_port,
    wait_until_healthy,
)

ENGINE = ROOT / ".cache/sglang"
KV_TOKENS = 65536
# On a CPU each chunk of a prefill attends over the whole prompt again, so the prompt is taken in one piece.
LONG_CONTEXT_FLAGS = (
    *("--load-format", "dummy", "--json-model-override-args", json.dumps(LONG_CONTEXT_MODEL)),
    *("--max-total-tokens", "262144", "--chunked-prefill-size", "-1", "--mem-fraction-static", "0.5"),
)

ENVIRONMENT = {
    # These keep SGLang from contacting other hosts or listening beyond loopback.
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_USE_CPU_ENGINE": "1",
    # One compute thread leaves a core for the gateway.
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # Three processes import the same modules, and each would compile them again.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPATH": "",
}


def command(port: int, model: Model) -> list[str]:
    if not (ENGINE / "installed").exists():
        raise RuntimeError(f"{ENGINE} is missing: run scripts/install-sglang.sh")
    return [
        *(str(ENGINE / "bin/python"), "-m", "sglang.launch_server", "--model-path", str(model.weights)),
        *("--served-model-name", MODEL, "--host", "127.0.0.1", "--port", str(port)),
        *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
        *("--dtype", "float32", "--disable-overlap-schedule", "--watchdog-timeout", "900"),
        *("--max-total-tokens", str(KV_TOKENS), "--max-running-requests", "32"),
        *("--enable-cache-report", "--tool-call-parser", "qwen", "--load-snapshot-publish-interval", "1"),
        *("--chat-template", str(ROOT / "tests/fixtures/vllm/tools.jinja")),
        *(LONG_CONTEXT_FLAGS if model is LONG_CONTEXT else ()),
    ]


@contextmanager
def running(log: Path, model: Model = TESTED) -> Iterator[str]:
    """Yields the URL of a healthy SGLang, and ends all its processes afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command(port, model),
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        wait_until_healthy(url, process, log)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Serve a small model as '{MODEL}' with SGLang on the CPU.")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--model", choices=MODELS, default="full", help="random weights, or SmolLM2-135M")
    arguments = parser.parse_args()
    try:
        argv = command(arguments.port, MODELS[arguments.model])
    except RuntimeError as error:
        sys.exit(str(error))
    os.execve(argv[0], argv, os.environ | ENVIRONMENT)


if __name__ == "__main__":
    main()
