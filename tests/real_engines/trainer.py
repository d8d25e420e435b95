"""A trainer's own dealings with vLLM, which do not pass through the gateway."""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from tests.real_engines.vllm import ENGINE, MODEL, TESTED, TINY

# Two layers need more noise than thirty to move the logprobs as far.
NOISE = 1.0 if TESTED is TINY else 0.3


class Trainer:
    """Even versions are the original weights, and odd ones a perturbed copy."""

    def __init__(self, http, perturbed):
        self.http = http
        self._directories = (str(TESTED.weights), perturbed)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def load(self, version):
        path = self._directories[version % 2]
        self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})

    @contextmanager
    def slowed(self, seconds_per_token):
        self.post("/collective_rpc", method="pace", args=[str(seconds_per_token)])
        try:
            yield
        finally:
            self.post("/collective_rpc", method="pace", args=["0"])

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def errors(self, traces, model=MODEL):
        """For each trace, how far each stored logprob is from that of the weights now loaded."""
        sequences = [trace["prompt_token_ids"] + trace["completion_token_ids"] for trace in traces]
        # vLLM reads no cache for a request with prompt_logprobs.
        reply = self.post("/v1/completions", model=model, prompt=sequences, max_tokens=1, prompt_logprobs=0)
        errors = {}
        for trace, ids, choice in zip(traces, sequences, reply["choices"], strict=True):
            sampled = range(len(trace["prompt_token_ids"]), len(ids))
            scores = [choice["prompt_logprobs"][at][str(ids[at])]["logprob"] for at in sampled]
            errors[trace["trace_id"]] = np.abs(np.subtract(scores, trace["logprobs"]))
        return errors


@contextmanager
def training(vllm_url):
    """Leaves the engine as it found it, for the other tests."""
    with (
        TemporaryDirectory() as perturbed,
        httpx.Client(base_url=vllm_url, timeout=180, trust_env=False) as http,
    ):
        script = Path(__file__).with_name("perturb.py")
        subprocess.run(
            [ENGINE / "bin/python", "-P", script, TESTED.weights, perturbed, str(NOISE)], check=True
        )
        trainer = Trainer(http, perturbed)
        label = http.get("/weight_info").json()["weight_version"]
        try:
            yield trainer
        finally:
            try:
                trainer.post("/pause?mode=abort&clear_cache=true")
                trainer.load(0)
                trainer.post("/update_weight_version", new_version=label)
            finally:
                trainer.post("/resume")
