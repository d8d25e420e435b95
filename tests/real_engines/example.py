"""Runs a script that trains with TRL, in the engine's Python, which has torch.

By hand, examples/grpo.py with a vLLM of its own: `python -m tests.real_engines.example [OPTIONS OF TRL]`.
"""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.real_engines import vllm

TRL = vllm.ROOT / ".cache/trl"


def run(module, vllm_url, folder, *options, model=vllm.TESTED, pane_url="", **how):
    """Without `pane_url`, the trainer starts a gateway."""
    command = [vllm.ENGINE / "bin/python", "-m", module, "--model_name_or_path", model.weights]
    command += ["--vllm_server_base_url", vllm_url, "--output_dir", folder, "--save_strategy=no"]
    command += [
        "--use_cpu",
        f"--bf16={model.dtype == 'bfloat16'}",
        "--gradient_checkpointing=False",
        *options,
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (vllm.ROOT, TRL))),
        "PANE_URL": pane_url,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRL_EXPERIMENTAL_SILENCE": "1",
        "no_proxy": "*",
    }
    return subprocess.run(command, cwd=vllm.ROOT, env=environment, **how)


def untied(model, folder):
    command = [vllm.ENGINE / "bin/python", "-m", "tests.real_engines.untie", model.weights, folder]
    subprocess.run(command, cwd=vllm.ROOT, check=True)
    return dataclasses.replace(model, weights=folder)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that vLLM is stopped too
    print("Starting vLLM on the CPU, which takes about a minute", file=sys.stderr)
    with TemporaryDirectory() as folder:
        model = untied(vllm.FULL, Path(folder) / "model")
        with vllm.running(Path(folder) / "vllm.log", model) as vllm_url:
            return run("examples.grpo", vllm_url, folder, *sys.argv[1:], model=model).returncode


if __name__ == "__main__":
    sys.exit(main())
