"""A trainer syncs real SGLang by itself. No gateway outlives its test here, since it would relabel the engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.test_slime import say, session_of
from tests.real_engines.harness import chat
from tests.real_engines.test_sglang import QUESTION, ask
from tests.real_engines.trainer import training
from tests.support.gateway import Gateway, eventually
from tests.support.slime_stand_in import paused_for_sync, slime_on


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


def test_slimes_plug_in_across_slimes_own_sync(tmp_path, sglang_url, trainer, monkeypatch):
    """The sync comes between two turns of a rollout, so the second turn's prompt was cached under the old weights."""

    def sync(version):
        with paused_for_sync(sglang_url):
            trainer.load(version, weight_version=str(version))

    def errors_of(row):
        start = len(row.tokens) - row.response_length
        parts = {"prompt_token_ids": row.tokens[:start], "completion_token_ids": row.tokens[start:]}
        errors = trainer.errors([parts | {"trace_id": "row", "logprobs": row.rollout_log_probs}])["row"]
        return errors[[bool(trained) for trained in row.loss_mask]]

    def agent(session, sample):
        first = say(session, sample.prompt, max_tokens=8, ignore_eos=True)
        if "sync" in sample.prompt:
            sync(5)
        say(session, sample.prompt, first, "Go on.", max_tokens=8, ignore_eos=True)
        return 1.0

    sync(4)
    with Gateway(tmp_path, [], "--weight-versions=engine") as gateway, slime_on(sglang_url) as slime:
        monkeypatch.setenv("PANE_URL", gateway.url)
        generate = slime.plug_in.Generate(agent)
        ((across,),) = slime.round(generate, ["Name a colour, and sync."])
        assert across.weight_versions == ["4", "5"]
        assert [turn["weight_version"] for turn in gateway.traces(session_of(across))] == [4, 5]
        errors = errors_of(across)
        assert len(errors) == 16
        assert errors[8:].max() < 0.001 < errors[:8].mean()

        slime.args.offload_rollout = True
        slime.plug_in.end_round(0, slime.args, [across], {}, 1.0)
        sync(6)
        ((after,),) = slime.round(generate, ["Name a colour, and stop."])
        assert after.weight_versions == ["6"]
        assert errors_of(after).max() < 0.001

        slime.args.rollout_top_p, slime.args.rollout_top_k = 0.9, 5
        ((masked,),) = slime.round(generate, ["Name a colour."])
        ids, offsets = masked.rollout_top_p_token_ids, masked.rollout_top_p_token_offsets
        response = masked.tokens[-masked.response_length :]
        kept = [token in ids[offsets[at] : offsets[at + 1]] for at, token in enumerate(response)]
        assert kept == masked.loss_mask
        assert sum(kept) == 16
