"""GRPO through Pane, small enough for a CPU. `make example` runs it, and docs/training.md explains it."""

import argparse
import json
import random
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from openai import OpenAI

from examples.policy import Policy, batch_of
from examples.recall_task import WORDS, play
from gateway.client import Client, importance_weights

# Any other value would sample from another distribution than the one that the trainer scores.
# All are pinned, since vLLM fills in what a request leaves out from the model's generation_config.json.
SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def train(pane: Client, policy: Policy, options: argparse.Namespace) -> None:
    tasks = random.Random(options.seed)
    for step in range(1, options.steps + 1):
        started = time.monotonic()
        sync_weights(pane, policy, options.vllm, version=step)
        words = tasks.sample(WORDS, options.groups)
        session_ids, rewards = roll_out(pane, options.served_model, words, options.group_size)

        samples = pane.samples(session_ids, weights="rollout_mean")
        if samples.left_out:
            sys.exit(f"Step {step}: Pane left turns out: {samples.left_out}")
        logprobs = policy.logprobs(samples)
        rows = [row[: len(s.token_ids)] for row, s in zip(logprobs.detach().numpy(), samples, strict=True)]
        check = pane.logprob_check(samples, rows, weight_version=step)
        if not check.ok:
            sys.exit(f"Step {step}: the logprob check failed: {check.cause}, as in {check.worst[0]}")

        # With one update for each batch, GRPO's own ratio is 1 and its clipping has nothing to do.
        normalised = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
        advantages = dict(zip(session_ids, normalised.flat, strict=True))
        weights = [
            advantages[sample.session_id] * sample.loss_weights * importance
            for sample, importance in zip(samples, importance_weights(samples, rows), strict=True)
        ]
        policy.descend(-(batch_of(weights) * logprobs).sum() / len(session_ids))

        figures = {"step": step, "reward": round(rewards.mean(), 3), "samples": len(samples)}
        figures |= {"mean_gap": float(f"{check.mean_gap:.2g}"), "max_gap": float(f"{check.max_gap:.2g}")}
        figures |= {"seconds": round(time.monotonic() - started, 3)}
        print(json.dumps(figures), flush=True)


def sync_weights(pane: Client, policy: Policy, vllm_url: str, version: int) -> None:
    with TemporaryDirectory() as directory:
        policy.save(directory)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": directory}}
        with pane.weight_sync(version):
            httpx.post(f"{vllm_url}/collective_rpc", json=reload, timeout=300).raise_for_status()


def roll_out(pane: Client, model: str, words: list[str], group_size: int) -> tuple[list[str], np.ndarray]:
    """A group of rollouts for each word: their session ids, and their rewards with a row for each group."""
    batch = uuid.uuid4().hex[:8]

    def rollout(word: str) -> tuple[str, float]:
        with pane.session(group=f"{batch}-{word}", sampling_params=SAMPLING) as session:
            reward = play(llm.with_options(base_url=session.base_url, api_key=session.api_key), model, word)
            session.finish(reward=reward)
        return session.id, reward

    with OpenAI(api_key="set for each session") as llm, ThreadPoolExecutor(len(words) * group_size) as pool:
        played = list(pool.map(rollout, [word for word in words for _ in range(group_size)]))
    session_ids, rewards = zip(*played, strict=True)
    return list(session_ids), np.reshape(rewards, (len(words), group_size))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--pane", default="http://127.0.0.1:8090", help="the gateway")
    parser.add_argument("--vllm", default="http://127.0.0.1:8000", help="its one worker, in dev mode")
    parser.add_argument("--model", type=Path, default=".cache/model", help="the weights to start from")
    parser.add_argument("--served-model", default="smol", help="the model's name in vLLM")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="vLLM's --dtype")
    parser.add_argument("--steps", type=int, default=15, help="updates of the weights")
    parser.add_argument("--groups", type=int, default=4, help="words in a step")
    parser.add_argument("--group-size", type=int, default=8, help="rollouts for each word")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="Adam's")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of words")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    with Client(options.pane) as pane:
        train(pane, Policy(options.model, options.learning_rate, options.dtype), options)
