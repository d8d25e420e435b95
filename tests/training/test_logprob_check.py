"""The logprob check and its snapshots, through a real gateway."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.simulator import Options, running
from storage.snapshots import MAX_BYTES
from tests.support.gateway import Gateway, eventually


def talk(gateway, session_id, messages=(), text="Go on", tokens=100):
    messages = [*messages, {"role": "user", "content": text}]
    reply = gateway.chat(session_id, messages, max_tokens=tokens, ignore_eos=True).raise_for_status()
    return [*messages, reply.json()["choices"][0]["message"]]


def rollout(gateway, session_id, **options):
    talk(gateway, session_id, talk(gateway, session_id))
    return gateway.samples(session_id, **options)


def noisy(logprobs, mean_gap=0.025):
    return logprobs + np.random.default_rng(0).laplace(0, mean_gap, len(logprobs))


def post(gateway, samples, trainer=noisy, **options):
    given = [
        {"sample_id": sample["sample_id"], "logprobs": trainer(np.array(sample["logprobs"])).tolist()}
        for sample in samples
    ]
    path = f"/sessions/{samples[0]['session_id']}/logprob_check"
    return gateway.http.post(path, content=json.dumps({"samples": given, **options}))


def check(*arguments, **options):
    return post(*arguments, **options).raise_for_status().json()


def changed(position, value):
    return lambda logprobs: np.where(np.arange(len(logprobs)) == position, value, noisy(logprobs))


def trained(sample):
    return np.flatnonzero(sample["loss_mask"]).tolist()


def metric(gateway, name, **labels):
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    found = [one for family in families for one in family.samples if one.name == name]
    return sum(one.value for one in found if labels.items() <= one.labels.items())


@pytest.fixture(scope="module")
def samples(gateway):
    return rollout(gateway, "a/rollout")


def test_honest_noise_passes_and_masked_positions_do_not_count(gateway, samples):
    sample = samples[0]
    report = check(gateway, [sample], lambda logprobs: np.where(sample["loss_mask"], noisy(logprobs), None))
    gap = (noisy(np.array(sample["logprobs"])) - sample["logprobs"])[trained(sample)]
    assert (report["ok"], report["cause"], report["snapshots"]) == (True, None, [])
    assert report["mean_gap"] == pytest.approx(np.abs(gap).mean())
    assert report["max_gap"] == pytest.approx(np.abs(gap).max())
    assert report["kl"] == pytest.approx((np.exp(gap) - 1 - gap).mean())
    assert report["samples"][0]["ratio"] == pytest.approx(np.exp(gap.sum()))
    assert [part["tokens"] for part in (*report["by_worker"].values(), *report["by_version"].values())] == [
        len(gap)
    ] * 2


@pytest.mark.parametrize(
    ("trainer", "cause"),
    [
        (lambda logprobs: np.roll(noisy(logprobs), 1), "off_by_one"),
        (lambda logprobs: np.append(noisy(logprobs)[1:], np.nan), "off_by_one"),
        (lambda logprobs: noisy(logprobs / 0.7), "temperature"),
        (lambda logprobs: noisy(logprobs * 0.7), "temperature"),
        (lambda logprobs: noisy(logprobs, 0.2), "other_weights"),
        (lambda logprobs: logprobs - 0.2, "unknown"),
        (np.zeros_like, "unknown"),
        (lambda logprobs: logprobs + 1e20, "unknown"),
    ],
)
def test_a_mismatch_fails_with_its_cause(gateway, samples, trainer, cause):
    report = check(gateway, samples, trainer)
    assert (report["ok"], report["cause"]) == (False, cause)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(-9, "wild_tokens"), (None, "not_finite"), (np.nan, "not_finite"), (-np.inf, "not_finite")],
)
def test_one_bad_token_fails_and_is_named(gateway, samples, value, cause):
    position = trained(samples[0])[7]
    report = check(gateway, samples[:1], changed(position, value))
    assert (report["ok"], report["cause"]) == (False, cause)
    assert report["worst"][0]["position"] == position
    assert report["worst"][0]["token_id"] == samples[0]["token_ids"][position]


def test_a_short_turn_is_allowed_its_noise_but_is_not_diluted(gateway, session_id):
    messages = ()
    for tokens in (1000, 1, 31):
        messages = talk(gateway, session_id, messages, tokens=tokens)
    [sample] = gateway.samples(session_id, layout="tree")
    lone, short = trained(sample)[-32], np.arange(len(sample["token_ids"])) >= trained(sample)[-31]
    assert check(gateway, [sample], changed(lone, sample["logprobs"][lone] - 0.35))["ok"]
    report = check(gateway, [sample], lambda own: np.where(short, own - 1.9, noisy(own)))
    assert (report["mean_gap"] < report["limits"]["max_mean_gap"], report["ok"]) == (True, False)


def test_the_turns_of_a_sample_and_its_snapshot_are_tree_nodes_with_a_model(gateway, session_id):
    [sample] = rollout(gateway, session_id, layout="tree")
    turns = [node | {"model": "sim"} for node in gateway.get(f"/sessions/{session_id}/tree")["nodes"]]
    assert gateway.get(f"/samples/{sample['sample_id']}")["turns"] == turns
    [snapshot_id] = check(gateway, [sample], np.zeros_like)["snapshots"]
    assert gateway.get(f"/snapshots/{snapshot_id}")["turns"] == turns


def test_limits_can_be_given(gateway, samples):
    assert check(gateway, samples, lambda logprobs: logprobs - 0.2, max_mean_gap=0.3)["ok"]
    assert not check(gateway, samples, max_token_gap=0.01)["ok"]


def test_bad_requests_say_what_is_wrong(gateway, samples):
    sample = samples[0]
    for reply, status, words in [
        (
            post(gateway, [sample], lambda logprobs: logprobs[1:]),
            400,
            f"has {len(sample['token_ids'])} tokens",
        ),
        (post(gateway, [sample | {"sample_id": "nothing"}]), 404, "no sample with the id 'nothing'"),
        (post(gateway, [sample | {"session_id": "nobody"}]), 404, "No session"),
        (post(gateway, [sample, sample]), 400, "twice"),
        (post(gateway, [sample], max_gap=1), 400, "max_gap"),
        (post(gateway, [sample], max_mean_gap=float("nan")), 400, "max_mean_gap"),
        (post(gateway, [sample], lambda logprobs: logprobs.astype(str)), 400, "logprobs[0]"),
        (gateway.http.post("/sessions/a/rollout/logprob_check", json={"samples": []}), 400, "samples"),
    ]:
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text


def test_a_tree_is_checked_at_its_own_positions(gateway, session_id):
    trunk = talk(gateway, session_id)
    for text in ("Left", "Right"):
        talk(gateway, session_id, trunk, text)
    [tree] = gateway.samples(session_id, layout="tree")
    assert len(tree["segments"]) > 1
    assert check(gateway, [tree])["tokens"] == 300
    assert check(gateway, [tree])["ok"]
    [worst, *_] = check(gateway, [tree], changed(trained(tree)[-1], -9))["worst"]
    assert (worst["position"], worst["trace_id"]) == (
        trained(tree)[-1],
        tree["trace_ids"][tree["turn_spans"][-1][2]],
    )


def test_a_sample_of_100k_tokens_is_checked_and_pinned(gateway, session_id):
    gateway.post(
        f"/sessions/{session_id}/v1/completions", prompt=[300] * 100_000, max_tokens=50, ignore_eos=True
    )
    [sample] = gateway.samples(session_id)
    assert check(gateway, [sample])["ok"]
    [snapshot_id] = check(gateway, [sample], changed(100_010, -9))["snapshots"]
    assert gateway.get(f"/snapshots/{snapshot_id}")["sample"] == sample


def test_staleness_is_told_from_mismatch(gateway, session_id):
    gateway.post("/admin/weight_version", weight_version=40)
    first = talk(gateway, session_id)
    gateway.post("/admin/weight_version", weight_version=41)
    talk(gateway, session_id, first)
    [sample] = gateway.samples(session_id, layout="tree")

    def verdict(*differing, **options):
        differs = np.isin(sample["weight_versions"], differing)
        report = check(
            gateway, [sample], lambda own: np.where(differs, noisy(own, 0.4), noisy(own)), **options
        )
        return report["ok"], report["cause"], len(report["snapshots"])

    assert verdict(weight_version=41) == (True, None, 0)
    assert verdict(40, weight_version=41) == (True, "staleness", 0)
    assert verdict(40) == (False, "staleness", 1)
    assert verdict(41, weight_version=41) == (False, "other_weights", 1)
    assert verdict(40, 41, weight_version=41) == (False, "other_weights", 1)
    assert verdict(40, 41, weight_version=50) == (False, "all_stale", 0)
    assert check(gateway, [sample], lambda own: np.roll(own, 1), weight_version=50)["cause"] == "off_by_one"
    assert metric(gateway, "pane_logprob_tokens_total", staleness="3+") == 400


def test_one_bad_worker_is_not_diluted_by_good_tokens(gateway, session_id):
    first = talk(gateway, session_id, tokens=600)
    [good] = gateway.get("/admin/workers")
    with running(Options()) as other:
        gateway.post("/admin/workers", url=other.url, worker_id="bad", weight_version=good["weight_version"])
        gateway.post(f"/admin/workers/{good['worker_id']}/drain")
        talk(gateway, session_id, first, tokens=50)
        gateway.post(f"/admin/workers/{good['worker_id']}/restore", weight_version=good["weight_version"])
        gateway.http.delete("/admin/workers/bad").raise_for_status()
    [sample] = gateway.samples(session_id, layout="tree")
    report = check(gateway, [sample], lambda own: np.append(noisy(own)[:-50], noisy(own, 0.4)[-50:]))
    assert report["mean_gap"] < report["limits"]["max_mean_gap"]
    assert (report["ok"], report["cause"]) == (False, "one_worker")
    assert metric(gateway, "pane_logprob_checks_total", cause="one_worker", ok="false") == 1
    assert metric(gateway, "pane_logprob_gap_total", worker="bad") == pytest.approx(
        report["by_worker"]["bad"]["mean_gap"] * 50
    )


def test_a_full_store_of_snapshots_refuses_aloud_and_evicts_nothing(gateway, session_id):
    samples = rollout(gateway, session_id)[:1]
    [large] = check(gateway, samples, np.zeros_like)["snapshots"]
    with closing(sqlite3.connect(gateway.db)) as db, db:
        db.execute("UPDATE snapshots SET size_bytes = ? WHERE snapshot_id = ?", (MAX_BYTES, large))
    before = gateway.get("/snapshots")
    report = check(gateway, samples, np.ones_like)
    assert (report["ok"], report["snapshots"]) == (False, [])
    assert "limit" in report["snapshot_error"]
    assert gateway.get("/snapshots") == before
    assert metric(gateway, "pane_snapshots_refused_total") == 1
    assert gateway.http.delete(f"/snapshots/{large}").json() == {"removed": large}
    assert gateway.http.delete(f"/snapshots/{large}").status_code == 404
    assert gateway.http.get(f"/snapshots/{large}").status_code == 404
    assert len(check(gateway, samples, np.ones_like)["snapshots"]) == 1


@pytest.mark.slow
def test_a_snapshot_outlives_deletion_retention_and_a_restart(sim, tmp_path):
    with Gateway(tmp_path, [sim.url]) as gateway:
        pinned = {}
        for name in ("deleted", "expired"):
            sample = rollout(gateway, name)[0]
            [snapshot_id] = check(gateway, [sample], np.zeros_like)["snapshots"]
            assert check(gateway, [sample], np.zeros_like)["snapshots"] == [snapshot_id]
            pinned[snapshot_id] = sample
        gateway.post("/sessions/expired/finish")
        gateway.http.delete("/sessions/deleted").raise_for_status()
    with Gateway(tmp_path, [sim.url], "--retention-s", "0.01") as gateway:
        eventually(lambda: gateway.http.get("/sessions/expired").status_code == 410)
        assert [snapshot["snapshot_id"] for snapshot in gateway.get("/snapshots")] == [*pinned][::-1]
        for snapshot_id, sample in pinned.items():
            snapshot = gateway.get(f"/snapshots/{snapshot_id}")
            assert snapshot["sample"] == sample
            assert snapshot["trainer_logprobs"] == [0] * len(sample["token_ids"])
            assert [turn["trace_id"] for turn in snapshot["turns"]] == sample["trace_ids"]


GRAMMAR = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("keys", "shift", "cause"),
    [
        (GRAMMAR, -1.5, "constrained"),
        (GRAMMAR, 1.5, "unknown"),  # no grammar makes a sampled token less likely
        ({"presence_penalty": 1.5}, 1.5, "steered"),
        ({}, -1.5, "unknown"),
    ],
)
def test_a_grammar_or_steering_is_named_only_where_it_fits(gateway, session_id, keys, shift, cause):
    messages = [*talk(gateway, session_id), {"role": "user", "content": "More"}]
    gateway.chat(session_id, messages, max_tokens=100, ignore_eos=True, **keys).raise_for_status()
    [sample] = gateway.samples(session_id)

    def trainer(logprobs):
        logprobs[-90::3] += shift
        return noisy(logprobs)

    report = check(gateway, [sample], trainer)
    assert (report["ok"], report["cause"]) == (False, cause)


def test_a_grammar_does_not_excuse_other_weights(gateway, session_id):
    gateway.chat(session_id, [{"role": "user", "content": "Hi"}], max_tokens=200, ignore_eos=True, **GRAMMAR)
    report = check(gateway, gateway.samples(session_id), lambda logprobs: noisy(logprobs, 0.4))
    assert report["cause"] == "other_weights"
