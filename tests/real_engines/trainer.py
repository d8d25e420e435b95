"""A trainer's own dealings with its engine, which do not pass through the gateway."""

import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from tests.real_engines import sglang
from tests.real_engines.vllm import ENGINE, MODEL, TESTED, TINY

# Two layers need more noise than thirty to move the logprobs as far.
NOISE = 1.0 if TESTED is TINY else 0.3


class Trainer:
    """Even versions are the original weights, and odd ones a perturbed copy. This one drives vLLM."""

    python = ENGINE / "bin/python"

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

    def generated(self):
        return self.metric("generation_tokens_total")

    def running(self):
        return self.metric("num_requests_running")

    def label(self):
        """None on a release that has no label."""
        return self.http.get("/weight_info").json().get("weight_version")

    def restore(self, label):
        try:
            self.post("/pause?mode=abort&clear_cache=true")
            self.load(0)
            if label is not None:
                self.post("/update_weight_version", new_version=label)
        finally:
            self.post("/resume")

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


class SglangTrainer(Trainer):
    python = sglang.ENGINE / "bin/python"

    def post(self, path, **body):
        reply = self.http.post(path, json=body).raise_for_status()
        return reply.json() if "json" in reply.headers.get("content-type", "") else None

    def load(self, version, **options):
        """It leaves the cache alone, since that is the gateway's job."""
        path = self._directories[version % 2]
        self.post("/update_weights_from_disk", model_path=path, **{"flush_cache": False} | options)

    @contextmanager
    def slowed(self, seconds_per_token):
        self.post("/slow_down", forward_sleep_time=seconds_per_token)
        try:
            yield
        finally:
            self.post("/slow_down", forward_sleep_time=None)

    def loads(self):
        return self.http.get("/v1/loads").json()["loads"][0]

    def generated(self):
        moments = self.loads().get("decode_moments")
        return moments[-1] if moments else 0

    def running(self):
        return self.loads()["num_running_reqs"]

    def label(self):
        return self.http.get("/model_info").json()["weight_version"]

    def restore(self, label):
        try:
            self.post("/pause_generation", mode="abort")
            self.load(0, weight_version=label, flush_cache=True)
        finally:
            self.post("/continue_generation")

    def errors(self, traces):
        errors = {}
        for trace in traces:
            reply = self.post(
                "/generate",
                input_ids=trace["prompt_token_ids"] + trace["completion_token_ids"],
                sampling_params={"max_new_tokens": 1},
                return_logprob=True,
                logprob_start_len=0,
                cache_salt=uuid.uuid4().hex,
            )
            scored = reply["meta_info"]["input_token_logprobs"][len(trace["prompt_token_ids"]) :]
            errors[trace["trace_id"]] = np.abs(np.subtract([row[0] for row in scored], trace["logprobs"]))
        return errors


@contextmanager
def training(url, engine="vllm"):
    """Leaves the engine as it found it, for the other tests."""
    with TemporaryDirectory() as perturbed, httpx.Client(base_url=url, timeout=180, trust_env=False) as http:
        trainer = {"vllm": Trainer, "sglang": SglangTrainer}[engine](http, perturbed)
        script = Path(__file__).with_name("perturb.py")
        subprocess.run([trainer.python, "-P", script, TESTED.weights, perturbed, str(NOISE)], check=True)
        label = trainer.label()
        try:
            yield trainer
        finally:
            trainer.restore(label)
