"""python -m bench.scheduling.syncs: prints what `--cut-turns continue` saves over `redo`, as a Markdown table."""

import argparse
import itertools
from statistics import mean

from bench.scheduling.clock import simulate
from bench.scheduling.fleet import WORKERS, play_all
from bench.scheduling.gpu import KV_TOKENS, Gpu
from bench.scheduling.policies import pane
from bench.scheduling.workload import REPLY_TOKENS, Rollout, steady

LOAD = 0.5
REPLIES = (REPLY_TOKENS, 2000)
ROLLOUTS_PER_SYNC = (32, 8)


async def run(rollouts: list[Rollout], at_once: int, per_sync: int, *, continues: bool) -> tuple[float, int]:
    """The seconds until the last rollout has ended, and the tokens sampled."""
    gpus = [Gpu(continues=continues) for _ in range(WORKERS)]
    play, ended = pane(gpus), itertools.count(1)

    # By the clock, a turn that is longer than the time between syncs would be redone for ever.
    async def play_and_train(rollout: Rollout) -> None:
        await play(rollout)
        if next(ended) % per_sync == 0:
            for gpu in gpus:
                gpu.sync()

    return await play_all(gpus, play_and_train, rollouts, at_once), sum(gpu.sampled_tokens for gpu in gpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="workloads to average over")
    seeds = parser.parse_args().seeds
    print("| Median reply | Rollouts per sync | `redo` | `continue` | Tokens saved | Time saved |")
    print("|" + "--:|" * 6)
    for reply, per_sync in itertools.product(REPLIES, ROLLOUTS_PER_SYNC):
        workloads = [steady(seed, LOAD * WORKERS * KV_TOKENS, reply) for seed in seeds]
        means = []
        for continues in (False, True):
            runs = [simulate(run(*each, per_sync, continues=continues)) for each in workloads]
            means.append([mean(column) for column in zip(*runs, strict=True)])
        cells = [f"{seconds:,.0f} s, {tokens / 1e6:.2f}M" for seconds, tokens in means]
        time_saved, tokens_saved = (1 - continued / redone for redone, continued in zip(*means, strict=True))
        cells += [f"{tokens_saved:.1%}", f"{time_saved:.1%}"]
        print(f"| {reply:,} | {per_sync} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
