"""As much of slime as its plug-in touches, since slime itself needs GPUs. docs/slime.md names the commit it follows."""

import asyncio
import enum
import importlib
import json
import sys
import threading
from argparse import Namespace
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx

from tests.support.gateway import eventually

PLUG_IN = "gateway.client.trainers.slime"
ARGUMENTS = {
    "custom_reward_post_process_path": f"{PLUG_IN}.advantages",
    "custom_rollout_log_function_path": f"{PLUG_IN}.end_round",
    "advantage_estimator": "grpo",
    "rewards_normalization": True,
    "rollout_top_p": 1.0,
    "rollout_top_k": -1,
    **dict.fromkeys(("reward_key", "eval_reward_key", "dynamic_sampling_filter_path")),
    **dict.fromkeys(("offload_rollout", "partial_rollout", "group_rm", "use_rollout_routing_replay"), False),
    "grpo_std_normalization": False,
    "custom_convert_samples_to_train_data_path": None,
}


@dataclass
class Sample:
    Status = enum.Enum("Status", "PENDING COMPLETED TRUNCATED ABORTED FAILED")

    prompt: str
    index: int
    group_index: int
    label: str = "the answer"
    metadata: dict = field(default_factory=dict)

    def get_reward_value(self, args):
        return self.reward[args.reward_key] if args.reward_key else self.reward


class Slime:
    def __init__(self, router_port):
        self.args = Namespace(**ARGUMENTS, sglang_router_ip="127.0.0.1", sglang_router_port=router_port)
        self.state = SimpleNamespace(aborted=False)
        self.logged = {}
        self.plug_in = None

    def modules(self):
        def log_rollout_data(rollout_id, args, samples, metrics, seconds):
            assert args.custom_rollout_log_function_path is None  # or slime would call the hook again
            self.logged = metrics

        return {
            "slime.utils.types": SimpleNamespace(Sample=Sample),
            "slime.rollout.sglang_rollout": SimpleNamespace(GenerateState=lambda args: self.state),
            "slime.rollout.filter_hub.base_types": SimpleNamespace(DynamicFilterOutput=SimpleNamespace),
            "slime.observability.rollout_metrics": SimpleNamespace(log_rollout_data=log_rollout_data),
        }

    def round(self, generate, *groups, evaluation=False, **sampling):
        """Each group is a list of prompts. Returns each rollout's samples."""
        own = {"top_p": self.args.rollout_top_p, "top_k": self.args.rollout_top_k}
        sampling = {"temperature": 1.0, "max_new_tokens": 500} | own | sampling
        prompts = [(text, number) for number, group in enumerate(groups) for text in group]

        async def play():
            return await asyncio.gather(
                *(
                    generate(self.args, Sample(text, index, group), sampling, evaluation=evaluation)
                    for index, (text, group) in enumerate(prompts)
                )
            )

        try:
            return asyncio.run(play())
        finally:
            generate.close()


@contextmanager
def paused_for_sync(url):
    """What slime does around a load. It tells nobody else."""
    with httpx.Client(base_url=url, timeout=180, trust_env=False, verify=False) as engine:
        engine.post("/pause_generation", json={}).raise_for_status()
        try:
            eventually(lambda: engine.get("/flush_cache").is_success)  # once the aborted requests have left
            yield engine
        finally:
            engine.post("/continue_generation", json={}).raise_for_status()


@contextmanager
def slime_on(*engine_urls):
    """Imports the plug-in afresh, under a slime whose router lists these engines."""

    class Router(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/workers" else 404)
            self.end_headers()
            workers = [{"url": url, "worker_type": "regular"} for url in engine_urls]
            self.wfile.write(json.dumps({"workers": workers}).encode())

    with HTTPServer(("127.0.0.1", 0), Router) as router:
        threading.Thread(target=router.serve_forever, args=(0.01,), daemon=True).start()
        slime = Slime(router.server_port)
        sys.modules.update(slime.modules())
        try:
            slime.plug_in = importlib.import_module(PLUG_IN)
            yield slime
        finally:
            for name in [name for name in sys.modules if name.startswith(("slime.", PLUG_IN))]:
                del sys.modules[name]
            router.shutdown()
