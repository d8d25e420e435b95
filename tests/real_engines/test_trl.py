"""TRL's own trainers, through Pane and real vLLM, with an agent that crashes and edits its history."""

import json

import numpy as np
import pytest

from examples.recall_task import WORDS
from gateway.client import Client
from tests.real_engines import example, vllm
from tests.real_engines.trainer import training
from tests.support.gateway import Gateway

# The tiny model has so few weights that a step of the usual size is lost in the noise of bfloat16.
LEARNING_RATE = 1e-2 if vllm.TESTED is vllm.TINY else 1e-4


def seen_by_trl(script, vllm_url, folder, *options, **how):
    options = ("--num_generations=4", *options, script)
    module = "tests.real_engines.trl_scripts"
    run = example.run(module, vllm_url, folder, *options, capture_output=True, text=True, **how)
    assert run.returncode == 0, run.stderr[-6000:]
    return json.loads(run.stdout.splitlines()[-1]), run.stderr


def test_two_steps_of_the_example_with_crashed_and_edited_rollouts(tmp_path, vllm_url):
    options = ("--max_steps=2", "--gradient_accumulation_steps=1", f"--learning_rate={LEARNING_RATE}")
    with training(vllm_url) as engine, Gateway(tmp_path, []) as gateway, Client(gateway.url) as pane:
        seen, warned = seen_by_trl("synchronous", vllm_url, tmp_path / "out", *options, pane_url=gateway.url)
        assert len(seen["rows"]) == 16
        for start in range(0, 16, 4):
            check_group(pane, seen["rows"][start : start + 4], version=1 + start // 8)
        traces = [trace for row in seen["rows"][:8] for trace in gateway.traces(row["session_id"])]
        error = np.concatenate(list(engine.errors(traces).values())).mean()
    assert error > 0.1  # the engine no longer holds the weights that it began with

    for step in seen["log"]:
        assert (step["pane/failed"], step["pane/samples"]) == (0.25, 1.0)
        assert step["reward"] == pytest.approx(step["pane/reward"])
        assert step["pane/dropped_tokens"] > 0 and step["grad_norm"] > 0
        assert 0 < step["pane/logprob_gap"] < 0.1
    assert "the sandbox did not start" in warned and "sampled tokens are dropped" in warned
    assert "off_by_one" in seen["refusal"]


def check_group(pane, rows, version):
    base = 10 * WORDS.index(rows[0]["word"])
    by_reward = {pane.get_session(row["session_id"]).reward: row for row in rows}
    assert by_reward.keys() == {None, base + 1, base + 2, base + 3}
    crashed = by_reward.pop(None)
    assert (crashed["advantage"], crashed["trained"]) == (0, [])
    for reward, row in by_reward.items():
        assert row["advantage"] == pytest.approx(reward - base - 2, abs=1e-3)
        samples = pane.samples(row["session_id"])
        assert len(samples) == (2 if reward == base + 1 else 1)
        assert row["trained"] in [each.token_ids[each.loss_mask == 1].tolist() for each in samples]
        assert {int(v) for each in samples for v in each.weight_versions[each.loss_mask == 1]} == {version}


def test_the_asynchronous_loop_gives_trl_every_sample_across_a_sync(tmp_path, vllm_url):
    seen, _ = seen_by_trl("asynchronous", vllm_url, tmp_path, "--max_steps=2", "--max_concurrent_rollouts=4")
    rows = sorted([reward - 100, ids, mask] for reward, _, ids, mask in seen["rows"])
    assert rows == sorted(seen["samples"])
    advantages = sorted(advantage for _, advantage, *_ in seen["rows"])
    assert advantages == pytest.approx(np.array([-1, -1, 0, 1]) * 1.5**0.5)  # the crash is not in the mean
    assert (seen["versions"], seen["problems"]) == ([1, 2], [])
    assert {"pane/failed", "pane/context_cost"} <= set(seen["figures"])
