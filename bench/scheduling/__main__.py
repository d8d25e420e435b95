"""python -m bench.scheduling: prints each policy's finishing time and cache hits, as a Markdown table."""

import argparse
from collections.abc import Callable
from statistics import mean

from bench.scheduling.clock import simulate
from bench.scheduling.fleet import WORKERS, play_all
from bench.scheduling.gpu import KV_TOKENS, Gpu
from bench.scheduling.policies import POLICIES, Play
from bench.scheduling.workload import Rollout, batch, steady

LOADS = (0.25, 2.0)  # the live contexts, as a multiple of the fleet's KV capacity


async def run(
    policy: Callable[[list[Gpu]], Play], rollouts: list[Rollout], at_once: int
) -> tuple[float, float]:
    """The seconds until the last rollout has ended, and the share of prompt tokens that were cached."""
    gpus = [Gpu() for _ in range(WORKERS)]
    seconds = await play_all(gpus, policy(gpus), rollouts, at_once)
    return seconds, sum(gpu.cached_tokens for gpu in gpus) / sum(gpu.prompt_tokens for gpu in gpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="workloads to average over")
    seeds = parser.parse_args().seeds
    print("| Rollouts | Load |", " | ".join(POLICIES), "|\n|" + "---|" * (2 + len(POLICIES)))
    for load in LOADS:
        for shape in (batch, steady):
            workloads = [shape(seed, load * WORKERS * KV_TOKENS) for seed in seeds]
            cells = []
            for policy in POLICIES.values():
                seconds, hits = zip(*(simulate(run(policy, *each)) for each in workloads), strict=True)
                cells.append(f"{mean(seconds):,.0f} s, {mean(hits):.0%}")
            print(f"| {shape.__name__.title()} | {load:g}x |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
