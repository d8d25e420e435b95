"""What the lag probe costs: `python -m bench.probe`.

An idle gateway is measured with and without heartbeats; idle is the dearest case, as each beat must wake a
process. All that the supervisor spends is charged to the probe.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from bench.processes import ProcessTree
from gateway.runtime.local import LocalGateway

LIMIT = 0.01  # of one core
_NO_BEATS = "import probes.heartbeat\nprobes.heartbeat.BEAT_S = 1e6\n"


def _idle_shares(seconds: float, sitecustomize: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(sitecustomize)
        with LocalGateway(Path(folder), [], env={"PYTHONPATH": folder}) as gateway:
            tree = ProcessTree(gateway.process.pid)
            asyncio.run(tree.wait_until_idle())
            before, began_ns = tree.cpu_ns(), time.monotonic_ns()
            time.sleep(seconds)
            after, elapsed_ns = tree.cpu_ns(), time.monotonic_ns() - began_ns
    return {name: (after[name] - before[name]) / elapsed_ns for name in before}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.probe", description="Measure the probe's cost.")
    parser.add_argument("--seconds", type=float, default=10, help="length of each run (default: 10)")
    seconds = parser.parse_args().seconds
    probed = _idle_shares(seconds, "")
    bare = _idle_shares(seconds, _NO_BEATS) | {"supervisor": 0.0}
    probed["all"], bare["all"] = sum(probed.values()), sum(bare.values())
    print(f"{'share of a core':<16}{'with':>8}{'without':>9}{'probe':>8}")
    for name, share in probed.items():
        print(f"{name:<16}{share:>8.2%}{bare[name]:>9.2%}{share - bare[name]:>8.2%}")
    if probed["all"] - bare["all"] >= LIMIT:
        print(f"FAILED the probe must cost under {LIMIT:.0%} of a core", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
