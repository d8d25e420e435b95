"""Sessions whose ids would not fit in the recorder's memory as text are held compressed."""

import random

from tests.support.gateway import Gateway
from tests.support.metrics import Scrape
from tests.support.rollouts import Rollout, assert_scores_again

BUDGET_BYTES = 140_000


def test_compressed_sessions_are_bridged_and_forked_with_no_reload(sim, tmp_path):
    rng = random.Random(0)

    def noise():
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=8000))

    with Gateway(tmp_path, [sim.url], f"--tree-cache-bytes={BUDGET_BYTES}") as gateway:
        rollouts = [Rollout(gateway, f"crowded-{number}") for number in range(3)]
        for rollout in rollouts * 2:
            rollout.say(noise())
        fork = rollouts[0].fork()
        for rollout in rollouts:
            rollout.say(noise())
        fork.say("Try another way.")

        samples = [rollout.samples() for rollout in rollouts]
        assert [len(each) for each in samples] == [2, 1, 1]
        assert sum(len(f"{token},") for each in samples for token in each[0].token_ids) > BUDGET_BYTES
        assert Scrape(gateway)("pane_tree_reloads_total") == 0
        for rollout, each in zip(rollouts, samples, strict=True):
            assert all(trace["bridged"] for trace in rollout.traces()[1:])
            for sample in each:
                assert_scores_again(sample, "base")
