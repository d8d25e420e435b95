"""Runs examples/grpo.py against a gateway, in the engine's Python, which has torch.

By hand, with a vLLM and a gateway of its own: `python -m tests.real_engines.example [OPTIONS OF THE EXAMPLE]`.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gateway.runtime.local import LocalGateway
from tests.real_engines import vllm


def run(module, pane_url, vllm_url, *options, model=vllm.TESTED, **how):
    command = [vllm.ENGINE / "bin/python", "-m", module, "--pane", pane_url, "--vllm", vllm_url]
    command += ["--model", model.weights, "--dtype", model.dtype, *options]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "no_proxy": "*"}
    return subprocess.run(command, cwd=vllm.ROOT, env=environment, **how)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that vLLM is stopped too
    print("Starting vLLM on the CPU, which takes about a minute", file=sys.stderr)
    with (
        TemporaryDirectory() as folder,
        vllm.running(Path(folder) / "vllm.log", vllm.FULL) as vllm_url,
        LocalGateway(Path(folder), [vllm_url]) as gateway,
    ):
        return run("examples.grpo", gateway.url, vllm_url, *sys.argv[1:], model=vllm.FULL).returncode


if __name__ == "__main__":
    sys.exit(main())
