"""Stands in for the parts of verl that need a GPU: the model's workers, and the actors around the engine.

The engine is at ENGINE_URL. A sync loads one of the two folders in WEIGHTS, by turns, and each batch goes to BATCHES.
"""

import json
import os
from types import SimpleNamespace

import httpx
import ray
import transfer_queue as tq
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer.ppo.v1 import register_trainer
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerClient

from gateway.client.trainers.verl import ColocateAsyncTrainer, SyncTrainer


def post(path, **body):
    httpx.post(os.environ["ENGINE_URL"] + path, json=body, timeout=300, trust_env=False).raise_for_status()


class Replica:
    """A CPU engine cannot sleep, so it is paused. Its cache is never cleared: only Pane's salt keeps it true."""

    is_aborted = False

    async def sleep(self):
        post("/pause?mode=abort&clear_cache=false")

    async def abort_all_requests(self, reject_request):
        self.is_aborted = True
        await self.sleep()

    async def resume_generation(self):
        self.is_aborted = False
        post("/resume")

    def update_weights(self, global_steps, mode):
        folder = json.loads(os.environ["WEIGHTS"])[global_steps % 2]
        post("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
        if not self.is_aborted:
            post("/resume")
        return ray.put(None)


class OnCpu:
    def _setup(self):
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        replica = Replica()
        self.actor_rollout_wg = SimpleNamespace(_dispatch_info={"actor": [0]})
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        self.llm_server_manager = SimpleNamespace(
            get_addresses=lambda: [os.environ["ENGINE_URL"].removeprefix("http://")],
            get_client=lambda client_cls=LLMServerClient: client_cls(self.config),
        )
        settings = omega_conf_to_dataclass(self.config.actor_rollout_ref.rollout.checkpoint_engine)
        self.checkpoint_manager = CheckpointEngineManager(settings, replica, [replica])
        self.checkpoint_manager.sleep_replicas()
        self._load_checkpoint()

    def _get_n_gpus_for_throughput(self):
        return 1

    def _update_actor(self, batch, metrics):
        names = ["input_ids", "response_mask", "rollout_log_probs", "rm_scores", "advantages"]
        data = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=[*names, "extra_fields"])
        extra, client = data.pop("extra_fields").tolist(), self.pane.client()
        with open(os.environ["BATCHES"], "a") as file:
            for place, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
                if not tag.get("is_padding"):
                    row = {name: data[name][place].tolist() for name in names}
                    session = client.get_session(extra[place]["pane_session_id"])
                    row |= {"key": key, "step": self.global_steps, "pins": session.sampling_params}
                    print(json.dumps(tag | row | {"paused": client.workers()[0]["paused"]}), file=file)
        return batch


@register_trainer("cpu_sync")
class Sync(OnCpu, SyncTrainer):
    pass


@register_trainer("cpu_colocate_async")
class ColocateAsync(OnCpu, ColocateAsyncTrainer):
    pass
