"""A trainer syncs real SGLang by itself. No gateway outlives its test here, since it would relabel the engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_engines.harness import chat
from tests.real_engines.test_sglang import QUESTION, ask
from tests.real_engines.trainer import training
from tests.support.gateway import Gateway, eventually


@pytest.fixture(scope="module")
def trainer(sglang_url):
    with training(sglang_url, "sglang") as trainer:
        yield trainer


def test_after_somebody_elses_pause_the_fingerprint_decides(tmp_path, sglang_url, trainer):
    trainer.restore("default")
    with Gateway(tmp_path, [sglang_url]) as gateway:
        for weights in (0, 1):
            assert ask(gateway, f"before-{weights}")["trainable"]
            trainer.post("/pause_generation", mode="retract")
            try:
                trainer.load(weights, flush_cache=True)
                eventually(lambda: not gateway.get("/admin/workers")[0]["in_service"])
            finally:
                trainer.post("/continue_generation")
            assert ask(gateway, f"after-{weights}")["trainable"] == (weights == 0)


def test_versions_can_come_from_the_replies(tmp_path, sglang_url, trainer):
    """The trainer never calls the gateway, and both kinds of turn still get true spans."""
    trainer.load(0, weight_version="2", flush_cache=True)
    options = {"messages": QUESTION, "max_tokens": 24, "temperature": 1, "extra_body": {"ignore_eos": True}}
    with Gateway(tmp_path, [sglang_url], "--weight-versions=engine") as gateway, ThreadPoolExecutor() as pool:
        assert ask(gateway, "before")["weight_version"] == 2
        with trainer.slowed(seconds_per_token=0.1):
            under_way = trainer.generated() + 8
            turns = [pool.submit(chat, gateway, str(stream), stream, **options) for stream in (False, True)]
            eventually(lambda: trainer.generated() >= under_way and trainer.running() == 2)
            trainer.post("/pause_generation", mode="retract")
            trainer.load(1, weight_version="3", flush_cache=True)
            trainer.post("/continue_generation")
        for turn in turns:
            turn.result()
        for trace in gateway.traces("False") + gateway.traces("True"):
            old, new = trace["version_spans"]
            assert (old["version"], new["version"], trace["trainable"]) == (2, 3, True)
            errors = trainer.errors([trace])[trace["trace_id"]]
            assert errors[new["start"] :].max() < 0.001 < errors[: old["end"]].min()
        after = ask(gateway, "after", stream=True)
        assert (after["weight_version"], after["trainable"]) == (3, True)
