"""Writes the advantages of a batch in which group b has one rollout left. It runs where verl is installed."""

import json
import sys
from pathlib import Path

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from gateway.client.trainers.verl import SyncTrainer

REWARDS = {"a_0_0": 1.0, "a_1_0": 0.0, "b_2_0": 7.0, "b_2_1": 7.0}

ray.init(num_cpus=8, include_dashboard=False, object_store_memory=100_000_000, _node_ip_address="127.0.0.2")
tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
trainer = object.__new__(SyncTrainer)
algorithm = {"use_kl_in_reward": False, "adv_estimator": "grpo", "gamma": 1, "lam": 1}
trainer.config = OmegaConf.create({"algorithm": algorithm, "actor_rollout_ref": {"rollout": {"n": 3}}})
rows = [
    {
        "uid": key[0],
        "response_mask": torch.ones(length, dtype=torch.int64),
        "rm_scores": torch.tensor([0.0] * (length - 1) + [reward]),
    }
    for length, (key, reward) in enumerate(REWARDS.items(), 2)
]
keys = list(REWARDS)
batch = tq.kv_batch_put(keys=keys, partition_id="train", fields=list_of_dict_to_tensordict(rows))
trainer._compute_advantage(batch, {})
advantages = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=["advantages"])["advantages"]
Path(sys.argv[1]).write_text(json.dumps([float(row[-1]) for row in advantages.unbind()]))
ray.shutdown()
