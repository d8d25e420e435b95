"""Routed experts, sampling masks and top logprobs of a tiny mixture of experts on real vLLM, against transformers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.engines.test_recorded_signals import RECORDING
from tests.real_engines import vllm
from tests.real_engines.tap import tapping
from tests.support import signal_rollouts
from tests.support.gateway import Gateway
from tests.support.recorded_engine import recording_of

SERVED = "moe"

pytestmark = pytest.mark.signals
by_either_route = pytest.mark.parametrize("name", signal_rollouts.RECORDED)


@pytest.fixture(scope="module")
def rollouts(tmp_path_factory, own_vllm_url):
    """Each rollout's sample, with transformers' figures for it."""
    names = list(signal_rollouts.RECORDED)
    with (
        tapping(own_vllm_url) as tap,
        Gateway(tmp_path_factory.mktemp("gateway"), [tap.url], *signal_rollouts.FLAGS) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        samples = list(pool.map(partial(signal_rollouts.roll_out, gateway), names))
    given = [{"token_ids": each.token_ids.tolist(), "loss_mask": each.loss_mask.tolist()} for each in samples]
    figures = vllm.by_transformers(vllm.MOE, given)
    if os.environ.get("PANE_TEST_RECORD"):
        lines = [dict(zip(names, figures, strict=True)), *recording_of(tap.exchanges)]
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        RECORDING.write_text(text.replace(str(vllm.MOE.weights), "tiny-moe"))
    return dict(zip(names, zip(samples, figures, strict=True), strict=True))


@by_either_route
def test_the_experts_are_those_of_transformers_at_every_position(rollouts, name):
    signal_rollouts.check_experts(*rollouts[name])


def test_the_masks_reproduce_the_logprobs(rollouts):
    signal_rollouts.check_masks(*rollouts["with-masks"])


@by_either_route
def test_the_top_logprobs_are_the_likeliest_tokens(rollouts, name):
    signal_rollouts.check_top_logprobs(*rollouts[name])
