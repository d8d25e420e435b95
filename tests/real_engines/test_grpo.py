"""The example trainer, run as a user runs it."""

import json

import numpy as np
import pytest

from tests.real_engines import example, vllm
from tests.real_engines.trainer import training
from tests.support.gateway import Gateway

ROLLOUTS = 32  # in a step
# The tiny model has so few weights that a step of the usual size is lost in the noise of bfloat16.
LEARNING_RATE = 1e-2 if vllm.TESTED is vllm.TINY else 1e-4


@pytest.fixture(scope="module")
def trainer(vllm_url):
    with training(vllm_url) as trainer:
        yield trainer


@pytest.fixture
def live(tmp_path, vllm_url, trainer):
    with Gateway(tmp_path, [vllm_url]) as gateway:
        yield gateway


def test_two_steps_pass_the_check_and_change_the_engines_weights(live, vllm_url, trainer):
    options = ("--steps=2", f"--learning-rate={LEARNING_RATE}")
    run = example.run("examples.grpo", live.url, vllm_url, *options, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    steps = [json.loads(line) for line in run.stdout.splitlines()]
    assert [step["step"] for step in steps] == [1, 2]
    assert all(0 < step["mean_gap"] < 0.1 for step in steps)

    sessions = live.get("/finished")["sessions"]
    assert len(sessions) == 2 * ROLLOUTS
    rollouts = [live.traces(session["session_id"]) for session in sessions]
    errors = []
    for number, step in enumerate(steps):
        batch = slice(number * ROLLOUTS, (number + 1) * ROLLOUTS)
        assert step["samples"] == ROLLOUTS  # so both turns of each rollout were packed into one
        assert step["reward"] == round(np.mean([session["reward"] for session in sessions[batch]]), 3)
        versions = [[trace["weight_version"] for trace in traces] for traces in rollouts[batch]]
        assert versions == [[step["step"]] * 2] * ROLLOUTS
        scored = trainer.errors([traces[-1] for traces in rollouts[batch][:8]])
        errors.append(np.concatenate(list(scored.values())).mean())
    assert errors[1] < 0.1  # the engine holds the weights that sampled the second step
    if steps[0]["reward"]:  # now and then every rollout fails, which leaves no gradient
        assert errors[0] > 2 * errors[1]


def test_logprobs_shifted_by_one_fail_the_check_before_any_update(live, vllm_url):
    module = "tests.real_engines.shifted_grpo"
    run = example.run(module, live.url, vllm_url, "--groups=1", capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, "")
    assert "Step 1: the logprob check failed: off_by_one" in run.stderr
