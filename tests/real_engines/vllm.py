"""Starts real vLLM on the CPU, on loopback. `make engine` installs what it needs.

By hand: `python -m tests.real_engines.vllm --port 8000 [--model tiny|full|vision|moe] [--long-context]`.
PANE_TEST_VLLM_RELEASE names an older release, which scripts/install-vllm-release.sh has installed.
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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

ROOT = Path(__file__).resolve().parents[2]
ENGINE = ROOT / ".cache/engine"
MODEL = "smol"
START_TIMEOUT_S = 600

RELEASE = os.environ.get("PANE_TEST_VLLM_RELEASE")
OVERLAYS = [ROOT / f".cache/vllm-{RELEASE}"] if RELEASE else []


def is_before(*release: int) -> bool:
    return RELEASE is not None and tuple(map(int, RELEASE.split("."))) < release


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
    # The worker runs inside the engine's process, which spares a third start of Python.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONPATH": os.pathsep.join(map(str, (*OVERLAYS, ROOT))),
    # Turns on /pause, /resume and the other controls.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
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


@dataclass(frozen=True)
class Model:
    weights: Path
    dtype: str
    flags: tuple[str, ...] = ()
    template: Path = ROOT / "tests/fixtures/vllm/tools.jinja"
    make_target: str = "engine"  # installs it
    overlays: tuple[Path, ...] = ()  # packages that only this model's server sees
    variables: dict[str, str] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([*map(str, self.overlays), ENVIRONMENT["PYTHONPATH"]])
        return os.environ | ENVIRONMENT | self.variables | {"PYTHONPATH": path}


# A CPU without bfloat16 instructions computes several times faster in float32.
FASTEST_DTYPE = "bfloat16" if "bf16" in Path("/proc/cpuinfo").read_text() else "float32"

TINY = Model(ROOT / ".cache/tiny-model", "bfloat16")
FULL = Model(ROOT / ".cache/model", FASTEST_DTYPE)
LONG_CONTEXT = Model(
    FULL.weights,
    "bfloat16",
    (
        *("--max-model-len", "131072", "--load-format", "dummy"),
        *("--hf-overrides", json.dumps(LONG_CONTEXT_MODEL)),
    ),
)
# One tile for each image, which a CPU encodes in seconds.
IMAGE_PROCESSING = {"do_image_splitting": False, "size": {"longest_edge": 512}}
VISION = Model(
    ROOT / ".cache/vision-model",
    "float32",
    (
        *("--max-model-len", "2048", "--skip-mm-profiling", "--limit-mm-per-prompt", '{"image": 4}'),
        *("--mm-processor-kwargs", json.dumps(IMAGE_PROCESSING)),
        *("--chat-template-content-format", "openai"),
    ),
    template=ROOT / "tests/fixtures/vllm/vision-tools.jinja",
    make_target="overlays",
    overlays=(ROOT / ".cache/with-torchvision",),
)
# Experts and masks come only from the V2 model runner, whose kernels a CPU runs in Triton's interpreter.
MOE = Model(
    ROOT / ".cache/tiny-moe",
    "float32",
    (
        *("--max-num-seqs", "4", "--max-num-batched-tokens", "512"),
        *("--enable-return-routed-experts", "--return-sampling-mask"),
        *("--logprobs-mode", "processed_logprobs"),
    ),
    make_target="test-signals",
    overlays=(ROOT / ".cache/with-triton",),
    variables={"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"},
)
MODELS = {"tiny": TINY, "full": FULL}
ALL_MODELS = MODELS | {"vision": VISION, "moe": MOE}
TESTED = MODELS[os.environ.get("PANE_TEST_MODEL", "tiny")]


def command(port: int, model: Model) -> list[str]:
    for needed in (ENGINE / "installed", model.weights / "model.safetensors"):
        if not needed.exists():
            raise RuntimeError(f"{needed} is missing: run `make {model.make_target}`")
    if not all((overlay / "installed").exists() for overlay in OVERLAYS):
        raise RuntimeError(f"vLLM {RELEASE} is missing: run `scripts/install-vllm-release.sh {RELEASE}`")
    return [
        *(str(ENGINE / "bin/python"), "-m", "vllm.entrypoints.cli.main", "serve", str(model.weights)),
        *("--served-model-name", MODEL, "--host", "127.0.0.1", "--port", str(port)),
        *("--dtype", model.dtype, "--enforce-eager"),
        *("--max-num-seqs", "16", "--max-num-batched-tokens", "1024"),
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--chat-template", str(model.template)),
        *("--worker-extension-cls", "tests.real_engines.pacing.Pacing"),
        *(() if is_before(0, 31) else ("--enable-scale-out",)),  # earlier, the token route is always on
        *model.flags,
    ]


@contextmanager
def running(log: Path, model: Model = TESTED) -> Iterator[str]:
    """Yields the URL of a healthy vLLM, and ends all its processes afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command(port, model),
            env=model.environment(),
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


def by_transformers(model: Model, samples: list[dict[str, Any]]) -> list[Any]:
    """What reference.py computes for each sample."""
    command = [ENGINE / "bin/python", "-m", "tests.real_engines.reference", model.weights]
    given = json.dumps(samples).encode()
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, env=model.environment(), check=True)
    return list(json.loads(done.stdout))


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
    parser.add_argument("--model", choices=ALL_MODELS, default="full", help="full is SmolLM2-135M")
    parser.add_argument("--long-context", action="store_true", help="a dummy model with 131,072 positions")
    arguments = parser.parse_args()
    model = LONG_CONTEXT if arguments.long_context else ALL_MODELS[arguments.model]
    try:
        argv = command(arguments.port, model)
    except RuntimeError as error:
        sys.exit(str(error))
    os.execve(argv[0], argv, model.environment())


if __name__ == "__main__":
    main()
