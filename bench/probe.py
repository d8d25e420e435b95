"""What the lag probe costs: `python -m bench.probe`.

All that an idle gateway with no workers spends is charged to the probe, so the figure is an upper bound.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from bench.processes import ProcessTree
from gateway.local import LocalGateway

LIMIT = 0.01  # of one core


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.probe", description="Measure the lag probe's cost."
    )
    parser.add_argument("--seconds", type=float, default=10, help="time to measure (default: 10)")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder, LocalGateway(Path(folder), []) as gateway:
        tree = ProcessTree(gateway.process.pid)
        asyncio.run(tree.wait_until_idle())
        before, began_ns = tree.cpu_ns(), time.monotonic_ns()
        time.sleep(seconds)
        used, elapsed_ns = tree.cpu_ns() - before, time.monotonic_ns() - began_ns
    for name, used_ns in [*sorted(used.items()), ("all", used.total())]:
        print(f"{name:<12}{used_ns / elapsed_ns:.2%} of a core")
    if used.total() / elapsed_ns >= LIMIT:
        print(f"FAILED the probe must cost under {LIMIT:.0%} of a core", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
