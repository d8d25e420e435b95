"""Fingerprints and adapters on two real workers. The second can load LoRA adapters."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.real_engines import vllm
from tests.real_engines.trainer import training
from tests.real_engines.vllm import MODEL, TINY
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.skipif(vllm.TESTED is not TINY, reason="both workers must serve the tiny model")

BLOCK = 128
SAME_WEIGHTS = 0.15  # a bound on how far bfloat16 moves a turn's logprobs, on average
ADAPTER = "tuned"
QUESTION = [{"role": "user", "content": "Name a colour."}]
SHORT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    directory, script = tmp_path_factory.mktemp("variants"), Path(__file__).with_name("variants.py")
    subprocess.run([vllm.ENGINE / "bin/python", "-P", script, TINY.weights, directory], check=True)
    return directory


@pytest.fixture(scope="module")
def lora_url(tmp_path_factory):
    # If LoRA may apply to the head, vLLM on a CPU dies of a request for prompt_logprobs that shares its batch.
    model = replace(TINY, flags=("--enable-lora", "--lora-target-modules", "qkv_proj"))
    with vllm.running(tmp_path_factory.mktemp("lora") / "vllm.log", model) as url:
        yield url


@pytest.fixture(scope="module")
def trainers(vllm_url, lora_url):
    with training(vllm_url) as first, training(lora_url) as second:
        yield first, second


@pytest.fixture
def pair(tmp_path, vllm_url, lora_url, trainers):
    for trainer in trainers:
        trainer.load(0)
    with Gateway(tmp_path, [vllm_url, lora_url]) as gateway:
        eventually(lambda: in_service(gateway) == [True, True])
        yield gateway


def in_service(gateway):
    return [worker["in_service"] for worker in gateway.get("/admin/workers")]


def worker_ids(gateway):
    return [worker["worker_id"] for worker in gateway.get("/admin/workers")]


def turn(gateway, session_id, messages=QUESTION, model=MODEL, **options):
    gateway.chat(session_id, messages, model=model, **SHORT, **options).raise_for_status()
    return gateway.traces(session_id)[-1]


def assert_sampled_by(trainer, traces, version):
    assert {(trace["weight_version"], trace["trainable"]) for trace in traces} == {(version, True)}
    assert max(errors.mean() for errors in trainer.errors(traces).values()) < SAME_WEIGHTS


def test_a_worker_that_skipped_a_reload_serves_no_turn_until_it_is_loaded(pair, trainers):
    (skipped, loaded), (skipped_id, loaded_id) = trainers, worker_ids(pair)
    with ThreadPoolExecutor(4) as pool:
        pair.post("/admin/pause")
        held = [pool.submit(turn, pair, f"held-{number}") for number in range(4)]
        eventually(lambda: pair.get("/health")["held_requests"] == 4)
        loaded.load(1)
        resumed = pair.post("/admin/resume", weight_version=1)
        traces = [future.result() for future in held]
    assert list(resumed["out_of_service"]) == [skipped_id]
    assert "still holds the weights of version 0" in resumed["out_of_service"][skipped_id]
    assert in_service(pair) == [False, True]
    assert {trace["worker_id"] for trace in traces} == {loaded_id}
    assert_sampled_by(loaded, traces, 1)

    skipped.load(1)
    assert "out_of_service" not in pair.post("/admin/resume", weight_version=1)
    assert in_service(pair) == [True, True]
    traces = [turn(pair, f"later-{number}") for number in range(4)]
    assert skipped_id in {trace["worker_id"] for trace in traces}
    assert_sampled_by(loaded, traces, 1)


def test_a_worker_whose_weights_give_nan_is_out_until_they_are_mended(pair, trainers, variants):
    (broken, sound), (broken_id, _) = trainers, worker_ids(pair)
    pair.post("/admin/pause")
    broken.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(variants / "nan")})
    sound.load(1)
    resumed = pair.post("/admin/resume", weight_version=1)
    assert resumed["out_of_service"][broken_id].startswith("its logprobs are NaN")
    assert in_service(pair) == [False, True]
    direct = broken.http.post("/v1/completions", json={"prompt": "One, two", "prompt_logprobs": 0})
    assert direct.status_code == 400  # as the simulator answers
    assert "not JSON compliant" in direct.json()["error"]["message"]

    broken.load(1)
    assert "out_of_service" not in pair.post("/admin/resume", weight_version=1)
    traces = [turn(pair, f"later-{number}") for number in range(4)]
    assert broken_id in {trace["worker_id"] for trace in traces}
    assert_sampled_by(sound, traces, 1)


def test_a_reloaded_adapter_gets_no_stale_cache_hit(tmp_path, lora_url, trainers, variants, session_id):
    _, trainer = trainers
    through_pane, direct = ([{"role": "user", "content": word + " red" * BLOCK}] for word in ("A", "B"))

    def load_adapter(name):
        path = shutil.copytree(variants / name, tmp_path / "adapter", dirs_exist_ok=True)
        body = {"lora_name": ADAPTER, "lora_path": str(path), "load_inplace": True}
        trainer.http.post("/v1/load_lora_adapter", json=body).raise_for_status()

    def cached_in_a_direct_call():
        reply = trainer.post("/v1/chat/completions", model=ADAPTER, messages=direct, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    load_adapter("adapter-1")
    with Gateway(tmp_path / "gateway", [lora_url]) as gateway, ThreadPoolExecutor(1) as pool:
        before = [turn(gateway, session_id, through_pane, ADAPTER) for _ in range(2)]
        assert [trace["cached_tokens"] for trace in before] == [0, BLOCK]
        assert turn(gateway, "base", through_pane)["cached_tokens"] == cached_in_a_direct_call() == 0

        gateway.post("/admin/pause", model=ADAPTER)
        held = pool.submit(turn, gateway, session_id, through_pane, ADAPTER)
        eventually(lambda: gateway.get("/health")["held_requests"])
        assert_sampled_by(trainer, [turn(gateway, "base")], 0)
        load_adapter("adapter-2")
        assert not held.done()
        assert gateway.post("/admin/resume", weight_version=1, model=ADAPTER)["warnings"] == []

        after = held.result()
        assert (after["cached_tokens"], after["weight_version"], after["trainable"]) == (0, 1, True)
        errors = trainer.errors([before[0], after], ADAPTER)
        assert errors[after["trace_id"]].mean() < SAME_WEIGHTS < errors[before[0]["trace_id"]].mean()
        assert turn(gateway, "base", through_pane)["cached_tokens"] == BLOCK
    assert cached_in_a_direct_call() == BLOCK  # what vLLM does by itself: those are the old adapter's entries


@pytest.mark.parametrize(("stop", "start"), [("/sleep", "/wake_up"), ("/pause", "/resume")])
def test_an_engine_that_sleeps_or_is_paused_gets_no_requests(pair, vllm_url, stop, start):
    pair.http.post(vllm_url + stop).raise_for_status()
    try:
        eventually(lambda: in_service(pair) == [False, True])
        assert {turn(pair, f"awake-{number}")["worker_id"] for number in range(3)} == {worker_ids(pair)[1]}
    finally:
        pair.http.post(vllm_url + start).raise_for_status()
    eventually(lambda: in_service(pair) == [True, True])
