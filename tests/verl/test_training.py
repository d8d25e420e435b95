"""verl's own `main_ppo` runs three steps through Pane, with two agent-loop actors. Only the GPU's work is left out."""

import json
import os
import secrets
import signal
import subprocess
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.real_engines.trainer import training
from tests.real_engines.vllm import ENGINE, ROOT, TESTED
from tests.support.loopback import other_interfaces

pytestmark = pytest.mark.timeout(1500)

SAME_WEIGHTS = 0.15  # a bound on how far bfloat16 and batching move a turn's logprobs, on average
SETTINGS = f"""
    data.train_batch_size=2 data.max_prompt_length=200 data.max_response_length=50 data.dataloader_num_workers=0
    data.shuffle=False algorithm.adv_estimator=grpo algorithm.rollout_correction.bypass_mode=True
    actor_rollout_ref.model.path={TESTED.weights} actor_rollout_ref.actor.ppo_mini_batch_size=2
    actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=3
    actor_rollout_ref.rollout.agent.num_workers=2 actor_rollout_ref.rollout.agent.default_agent_loop=pane
    actor_rollout_ref.rollout.agent.agent_loop_config_path={ROOT}/tests/verl/agents.yaml
    trainer.n_gpus_per_node=1 trainer.total_training_steps=3 trainer.val_before_train=False trainer.test_freq=3
    trainer.resume_mode=disable trainer.logger=[file] transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=8 +ray_kwargs.ray_init.include_dashboard=False
    +ray_kwargs.ray_init.object_store_memory=100000000 +ray_kwargs.ray_init._node_ip_address=127.0.0.2
""".split()
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / ".cache/verl", ROOT / ".cache/ray"))),
    "VERL_USE_EXTERNAL_MODULES": "gateway.client.trainers.verl,tests.verl.cpu_trainer",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so that Ray does not look for this machine's outside address
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray writes one into the home folder
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def train(folder, mode, engine_url, weights):
    assert not other_interfaces(), "Run `make test-verl`: these tests allow loopback alone."
    for name, count in (("train", 8), ("val", 2)):
        prompts = [[{"role": "user", "content": f"Say something about {n}."}] for n in range(count)]
        rows = [
            {
                "prompt": prompt,
                "data_source": "toy",
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": n},
            }
            for n, prompt in enumerate(prompts)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")
    command = [
        ENGINE / "bin/python",
        "-m",
        "verl.trainer.main_ppo",
        *SETTINGS,
        f"trainer.v1.trainer_mode=cpu_{mode}",
    ]
    command += [f"data.{name}_files={folder}/{name}.parquet" for name in ("train", "val")]
    variables = {
        "ENGINE_URL": engine_url,
        "WEIGHTS": json.dumps(weights),
        "BATCHES": str(folder / "batches"),
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics"),
        "HF_HOME": str(folder),
    }
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | ENVIRONMENT | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        assert process.wait() == 0, (folder / "log").read_text()[-6000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    rows, logged = (
        map(json.loads, (folder / name).read_text().splitlines()) for name in ("batches", "metrics")
    )
    return SimpleNamespace(mode=mode, rows=list(rows), metrics=[each["data"] for each in logged])


@pytest.fixture(scope="module")
def engine(vllm_url):
    with training(vllm_url) as engine:
        yield engine


@pytest.fixture(scope="module", params=["sync", "colocate_async"])
def run(request, tmp_path_factory, vllm_url, engine):
    return train(tmp_path_factory.mktemp(request.param), request.param, vllm_url, engine._directories)


def test_each_sample_has_its_own_reward_and_a_crashed_rollout_is_in_no_group(run):
    groups = defaultdict(list)
    for row in run.rows:
        uid, member, index = row["key"].split("_")
        groups[uid].append((int(member), int(index), sum(row["rm_scores"]), row["advantages"][0]))
    assert len(groups) == 6
    for rows in map(sorted, groups.values()):
        assert {member for member, *_ in rows} == {0, 1}
        assert [index for member, index, *_ in rows if member == 1] == [0, 1]
        for member, _, reward, advantage in rows:
            assert reward == rows[0][2] + member and reward % 10 == member
            assert advantage == pytest.approx((member - 0.5) * 2**0.5, abs=1e-3)


def test_sampling_is_the_trainers_and_the_gate_is_closed_while_it_trains(run):
    assert all(row["pins"]["temperature"] == 1 and row["paused"] for row in run.rows)


def test_each_version_is_that_of_the_weights_that_sampled(run, engine):
    rows = [row for row in run.rows if row["min_global_steps"] == row["max_global_steps"]]
    if run.mode == "sync":
        assert [row["min_global_steps"] for row in rows] == [row["step"] - 1 for row in run.rows]
    traces = [
        {
            "trace_id": row["key"],
            "prompt_token_ids": row["input_ids"][: row["prompt_len"]],
            "completion_token_ids": row["input_ids"][row["prompt_len"] :],
            "logprobs": row["rollout_log_probs"],
        }
        for row in rows
    ]
    gaps = defaultdict(list)
    for loaded in (0, 1):
        engine.load(loaded)
        errors = engine.errors(traces)
        for row in rows:
            trained = np.array(errors[row["key"]])[np.array(row["response_mask"], bool)]
            gaps[row["min_global_steps"] % 2 == loaded].append(np.abs(trained).mean())
    print(
        f"{len(rows)} rows; mean gap under their own weights {np.mean(gaps[True])}, else {np.mean(gaps[False])}"
    )
    assert max(gaps[True]) < SAME_WEIGHTS < np.mean(gaps[False])


def test_verl_logs_the_figures_of_all_actors_and_validates(run):
    first, _, last = run.metrics
    assert first["pane/untrainable_turns"] == 0 and first["pane/dropped_tokens"] > 0
    if run.mode == "sync":
        assert first["pane/failed"] == last["pane/failed"] == pytest.approx(1 / 3)
        assert (first["pane/reward"], last["pane/reward"]) == (5.5, 45.5)
        assert last["training/off_policy/trajectory_staleness_worst/max"] == 0
    assert last["val-core/toy/reward/mean@1"] == 5


def test_a_rollout_whose_peers_all_failed_has_no_advantage(tmp_path):
    assert not other_interfaces(), "Run `make test-verl`: these tests allow loopback alone."
    command = [ENGINE / "bin/python", "-m", "tests.verl.lone_rollout", tmp_path / "advantages"]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
    advantages = json.loads((tmp_path / "advantages").read_text())
    assert advantages == pytest.approx([0.5**0.5, -(0.5**0.5), 0, 0], abs=1e-3)
