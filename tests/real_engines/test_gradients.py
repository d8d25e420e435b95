"""Every layout trains the same thing, judged by a tiny transformer's loss and gradient. It needs no vLLM."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gateway.simulator import Options, running
from tests.real_engines.vllm import ENGINE
from tests.sessions.test_lineage import SYSTEM, Harness, calling, user
from tests.support.gateway import Gateway

SAME = 1e-5  # of the gradient's length; the model's norms and rotations compute in float32
DIFFERENT = 1e-2


def forked_rollout(harness):
    """Its paths from root to leaf, as the simulator saw them."""
    root = harness.ask([SYSTEM, user("Find it")], calling())
    left = harness.ask(root.then("The door on the left is open."), calling("Left."))
    right = harness.ask(root.then("The door on the right is open."), calling("Right."))
    choices = harness.choices(left.then("A key."), n=3, max_tokens=8)
    twins = harness.choices(right.then("A wall."), "Nothing here.", n=2)
    onward = harness.ask(choices[1].then("And then?"), "Done.")
    subagent = harness.ask([SYSTEM, user("Read the map")], "North.", {"x-pane-agent": "reader"})
    return [
        [root, left, choices[0]],
        [root, left, choices[1], onward],
        [root, left, choices[2]],
        *([root, right, twin] for twin in twins),
        [subagent],
    ]


def sample_of(path, weight):
    """Made from the simulator's own record, without Pane."""
    ids = path[-1].prompt + path[-1].ids
    mask, logprobs = np.zeros(len(ids)), np.zeros(len(ids))
    for turn in path:
        assert turn is path[-1] or path[-1].extends(turn)
        sampled = slice(len(turn.prompt), len(turn.prompt) + len(turn.ids))
        mask[sampled], logprobs[sampled] = 1, turn.logprobs
    arrays = {"loss_mask": mask, "logprobs": logprobs, "loss_weights": mask * weight}
    return {"token_ids": ids, "segments": None} | {name: array.tolist() for name, array in arrays.items()}


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    with (
        running(Options(noncanonical=0.5)) as sim,
        Gateway(tmp_path_factory.mktemp("gateway"), [sim.url]) as gateway,
    ):
        harness = Harness(gateway, sim)
        paths = forked_rollout(harness)
        batches = {
            f"{layout} {weights}": harness.samples(layout=layout, weights=weights)
            for layout in ("packed", "turns", "tree")
            for weights in ("uniform", "branch_share", "rollout_mean")
        }
    turns = {id(turn): turn for path in paths for turn in path}.values()
    [tree] = batches["tree branch_share"]
    return batches | {
        "turns apart": [sample_of([turn], 1) for turn in turns],
        "paths apart": [sample_of(path, 1 / len(paths)) for path in paths],
        "tree without its mask": [
            tree | {"segments": [{"start": 0, "end": len(tree["token_ids"]), "parent": -1}]}
        ],
        "tree without its positions": [tree | {"position_ids": list(range(len(tree["token_ids"])))}],
    }


@pytest.fixture(scope="module")
def gaps(batches, tmp_path_factory):
    """How far two batches are apart, relatively: in loss, and in gradient."""
    directory = tmp_path_factory.mktemp("gradients")
    source, target = directory / "samples.json", directory / "gradients.npz"
    source.write_text(json.dumps(batches))
    command = [ENGINE / "bin/python", "-P", Path(__file__).with_name("gradients.py"), source, target]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    with np.load(target) as file:
        results = dict(file)

    def between(one, other):
        gap, size = results[one] - results[other], results[other]
        return abs(gap[0] / size[0]), np.linalg.norm(gap[1:]) / np.linalg.norm(size[1:])

    return between


def test_the_layouts_really_differ(batches):
    layouts = [batches[f"{layout} uniform"] for layout in ("turns", "packed", "tree")]
    assert [len(samples) for samples in layouts] == [10, 6, 1]
    turns, packed, tree = (sum(len(sample["token_ids"]) for sample in samples) for samples in layouts)
    assert turns > packed > tree


@pytest.mark.parametrize("weights", ["uniform", "branch_share", "rollout_mean"])
@pytest.mark.parametrize("layout", ["packed", "tree"])
def test_a_layout_trains_what_its_turns_do(gaps, layout, weights):
    assert max(gaps(f"{layout} {weights}", f"turns {weights}")) < SAME


def test_turns_train_what_the_worker_sampled(gaps):
    assert max(gaps("turns uniform", "turns apart")) < SAME


def test_a_tree_with_branch_share_trains_what_its_paths_do_apart(gaps):
    assert max(gaps("tree branch_share", "paths apart")) < SAME


@pytest.mark.parametrize(
    "wrong", ["tree rollout_mean", "tree without its mask", "tree without its positions"]
)
def test_the_gradient_tells_a_wrong_tree(gaps, wrong):
    _, gradient = gaps(wrong, "paths apart")
    assert gradient > DIFFERENT
