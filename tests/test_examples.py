"""Every Python example of the manual, run against a gateway and a simulated worker."""

import re
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from gateway.client import Client, Driver, converters
from gateway.simulator.policy import Scorer
from tests.support.examples import examples

# By page: what marks an example that is only compiled here, and what it needs. "" marks all of a page's.
ONLY_COMPILED = {
    "README.md": {"trl": "TRL"},
    "harnesses.md": dict.fromkeys(
        ("def agent(", "inspect_ai"), "a framework; `make test-frameworks` runs it"
    ),
    "queries.md": {"SFTTrainer": "TRL"},
    "ray.md": {"": "Ray"},
    "signals.md": {"PIL.": "Pillow, which comes with verl"},
    "slime.md": {"": "slime"},
    "client.md": {"tinker.Datum": "Tinker"},
    "trl.md": {"": "TRL"},
    "verl.md": {"": "verl"},
}
WORKER = {
    "expert_layers": 2,
    "sampling_masks": True,
    "scale_out": True,
}  # for the example that records signals
VOCABULARY = 1 << 16

pytestmark = pytest.mark.filterwarnings("ignore:Resuming at version")


def needs_more(example):
    return any(mark in example.code for mark in ONLY_COMPILED.get(example.page, ()))


def each_of(chosen):
    return pytest.mark.parametrize("example", list(chosen), ids=lambda each: f"{each.page}: {each.heading}")


@pytest.fixture
def user(gateway, cluster, monkeypatch, tmp_path):
    """`run` runs an example with the names that it leaves to its reader. `trained` is what `train_on` got."""
    import agents
    import anthropic
    import openai

    gateway.clear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PANE_URL", gateway.url)
    trained, cursors, client = [], [0], Client(gateway.url)

    def run_harness(base_url, api_key, task="Hello"):
        messages = [{"role": "user", "content": task}]
        for _ in range(3):
            body = {"model": "sim", "messages": messages, "top_k": 50}
            reply = httpx.post(f"{base_url}/chat/completions", json=body, trust_env=False, verify=False)
            assert reply.is_success, reply.text
            messages += [reply.json()["choices"][0]["message"], messages[0]]
        return 1.0

    def run(example):
        options = WORKER if example.page == "signals.md" else {}
        if "my-adapter" in example.code:
            options = {"adapters": ("my-adapter=/adapter",)}
        sim = cluster.sims.get("gpu-1") or cluster.add("gpu-1", **options)

        def recompute(sample):
            first, *rest = sample.token_ids.tolist()
            scorer = Scorer([first])
            return [0.0, *(scorer.score(token, f"v{client.weight_version()}") for token in rest)]

        names = {"client": client, "Driver": Driver, "converters": converters, "key": "unused"}
        names |= {"openai": openai, "anthropic": anthropic, "agents": agents}
        names |= {
            "tasks": ["Fix it.", "Test it."],
            "run_harness": run_harness,
            "run_agent": run_harness,
            "agent": lambda session, task: run_harness(session.base_url, session.api_key, task),
            "score": lambda task, result: len(task),
            "train_on": trained.append,
            "recompute": recompute,
            "model": lambda token_ids, *_: np.zeros((len(token_ids), VOCABULARY), np.float32),
            "temperature": 1.0,
            "load_weights_into_vllm": lambda: cluster.load(client.weight_version() + 1),
            "load_weights_into": lambda url: cluster.load(client.weight_version() + 1),
            "load_adapter": lambda: sim.configure(adapter_contents=("/adapter=next",)),
            "load_cursor": lambda: cursors[-1],
            "save_cursor": cursors.append,
        }
        if not client.sessions():
            for number in range(1, 9 if "finished_groups" in example.code else 2):
                with client.session(f"rollout-{number}", group="old", metadata={"difficulty": "hard"}) as old:
                    old.finish(run_harness(old.base_url, old.api_key))
            names["sample"] = client.samples("rollout-1")[0]
        code = re.sub(r"http://127.0.0.1:[89]090", gateway.url, example.code)
        code = re.sub(r"http://(gpu-\d:8000|127.0.0.1:8001)", sim.url, code)
        assert set(re.findall(r"https?://[\w.:-]+", code)) <= {gateway.url, sim.url}
        exec(compile(code, example.page, "exec"), names)

    with client:
        yield SimpleNamespace(run=run, trained=trained)


@each_of(filter(needs_more, examples()))
def test_an_example_that_needs_more_than_the_simulator_compiles(example):
    assert compile(example.code, example.page, "exec").co_names


@each_of(each for each in examples() if not needs_more(each))
@pytest.mark.slow
def test_an_example_runs_and_never_trains_a_rollout_twice(user, example):
    user.run(example)
    if "train_on(" in example.code:
        user.run(example)
        batches = [{each.session_id for each in batch} for batch in user.trained]
        assert batches and all(batches)
        assert len(set().union(*batches)) == sum(map(len, batches))
