"""Experts, masks and top logprobs through a real gateway, from a recording of real vLLM.

`PANE_TEST_RECORD=1 make test-signals` makes the recording anew.
"""

import json
from pathlib import Path

import pytest

from tests.support import signal_rollouts
from tests.support.gateway import Gateway
from tests.support.recorded_engine import replaying

RECORDING = Path(__file__).parents[1] / "fixtures/vllm/signal-rollouts.jsonl"


@pytest.fixture(scope="module")
def rollouts(tmp_path_factory):
    figures, *exchanges = map(json.loads, RECORDING.read_text().splitlines())
    with (
        replaying(exchanges) as url,
        Gateway(tmp_path_factory.mktemp("gateway"), [url], *signal_rollouts.FLAGS) as gateway,
    ):
        return {name: (signal_rollouts.roll_out(gateway, name), figures[name]) for name in figures}


@pytest.mark.parametrize("name", signal_rollouts.RECORDED)
def test_experts_and_top_logprobs_are_those_of_transformers(rollouts, name):
    signal_rollouts.check_experts(*rollouts[name])
    signal_rollouts.check_top_logprobs(*rollouts[name])


def test_the_masks_reproduce_the_logprobs(rollouts):
    signal_rollouts.check_masks(*rollouts["with-masks"])
