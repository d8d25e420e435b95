"""Rollouts across real reloads of an engine's weights, judged by scoring each turn again under both sets."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.real_engines.harness import chat
from tests.real_engines.trainer import training
from tests.real_engines.vllm import MODEL
from tests.support.gateway import Gateway, eventually

SHORT, LONG = 5, 16  # tokens; the pause comes in the long turn
STREAMED = (False, True)  # one rollout of each kind
BLOCK = 128
SAME_WEIGHTS = 0.15  # a bound on how far bfloat16 and batching move a turn's logprobs, on average
# Each run takes the weights one version on.
RUNS = [
    ("turn", "rebuild"),
    ("rollout", "rebuild"),
    ("rewind", "rebuild"),
    ("continue", "rebuild"),
    ("continue", "reuse"),
]

pytestmark = pytest.mark.both_engines


@dataclass
class Run:
    old: int
    paused: dict
    resumed: dict
    rollouts: list  # the three traces of each rollout that was under way
    latecomer: dict  # the trace of a session that began during the pause

    @property
    def traces(self):
        return [*(trace for rollout in self.rollouts for trace in rollout), self.latecomer]


@pytest.fixture(scope="module")
def trainer(real_engine):
    with training(real_engine.url, real_engine.name) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def live(tmp_path_factory, real_engine):
    """Not behind the tap, which would hide from the engine that a turn was cut."""
    with Gateway(tmp_path_factory.mktemp("live"), [real_engine.url]) as gateway:
        yield gateway


def has_spans(real_engine, stream):
    """Whether a chat reply says which tokens each version sampled."""
    return real_engine.name == "sglang" and not stream


def take_turn(gateway, session_id, stream, messages, tokens):
    messages.append({"role": "user", "content": "Tell a story."})
    options = {"max_tokens": tokens, "temperature": 1, "extra_body": {"ignore_eos": True}, "timeout": 120}
    [choice] = chat(gateway, session_id, stream, messages=messages, **options)
    assert choice.finish_reason == "length"
    messages.append({"role": "assistant", "content": choice.message.content})


def run_across_a_reload(gateway, trainer, old, mode, kv):
    """The SDK does not retry here, so any error that a harness sees is raised."""
    names, late = [f"{old}-{stream}" for stream in STREAMED], f"{old}-late"
    first_turns_done, go_on = threading.Barrier(len(names) + 1, timeout=120), threading.Event()

    def rollout(session_id, stream):
        messages = [{"role": "system", "content": "Be brief."}]
        try:
            take_turn(gateway, session_id, stream, messages, SHORT)
        finally:
            first_turns_done.wait()
        go_on.wait(120)
        for tokens in (LONG, SHORT):
            take_turn(gateway, session_id, stream, messages, tokens)
        gateway.post(f"/sessions/{session_id}/finish", reward=1)

    gateway.post("/admin/weight_version", weight_version=old)
    with ThreadPoolExecutor(len(names) + 2) as pool:
        harnesses = [pool.submit(rollout, *pair) for pair in zip(names, STREAMED, strict=True)]
        first_turns_done.wait()
        under_way = trainer.generated() + len(names) * SHORT
        go_on.set()
        eventually(lambda: trainer.generated() >= under_way, 60)
        assert trainer.running() == len(names)
        try:
            pausing = pool.submit(gateway.post, "/admin/pause", mode=mode)
            eventually(lambda: gateway.get("/health")["paused"])
            harnesses.append(pool.submit(take_turn, gateway, late, False, [], SHORT))
            paused = pausing.result()
            eventually(lambda: gateway.get("/health")["held_requests"])
            trainer.load(old + 1)
        finally:
            resumed = gateway.post("/admin/resume", weight_version=old + 1, kv=kv)
        for harness in harnesses:
            harness.result()
    gateway.post(f"/sessions/{late}/finish")
    [latecomer] = gateway.traces(late)
    return Run(old, paused, resumed, [gateway.traces(name) for name in names], latecomer)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, real_engine, live, trainer):
    trainer.load(0)
    # A stream that the harness has begun to read cannot be rewound unseen.
    with (
        Gateway(tmp_path_factory.mktemp("whole"), [real_engine.url], "--stream=whole") as whole,
        trainer.slowed(seconds_per_token=0.1),
    ):
        return {
            (mode, kv): run_across_a_reload(whole if mode == "rewind" else live, trainer, old, mode, kv)
            for old, (mode, kv) in enumerate(RUNS)
        }


@pytest.fixture(scope="module")
def errors(runs, trainer):
    """`errors(trace, version)` is each token's distance from its logprob under that version."""
    traces, by_weights = [trace for run in runs.values() for trace in run.traces], {}
    for weights in (1, 0):
        trainer.load(weights)
        by_weights[weights] = trainer.errors(traces)
    return lambda trace, version: by_weights[version % 2][trace["trace_id"]]


@pytest.mark.parametrize(
    ("mode", "counts", "steps"),
    [
        ("turn", {"finished": 2, "cut": 0, "frozen": 0}, [0, 0, 1]),
        ("rollout", {"finished": 4, "cut": 0, "frozen": 0}, [0, 0, 0]),
        ("rewind", {"finished": 0, "cut": 2, "frozen": 0}, [0, 1, 1]),
        ("continue", {"finished": 0, "cut": 0, "frozen": 2}, [0, 0, 1]),
    ],
)
def test_each_mode_treats_running_turns_as_it_says(runs, real_engine, mode, counts, steps):
    run = runs[mode, "rebuild"]
    assert {name: run.paused[name] for name in counts} == counts
    assert run.paused["warnings"] == run.resumed["warnings"] == []
    assert list(run.resumed["cache_reset"].values()) == [True]
    assert run.latecomer["weight_version"] == run.old + 1
    for stream, rollout in zip(STREAMED, run.rollouts, strict=True):
        is_mixed = mode == "continue" and not has_spans(real_engine, stream)
        assert [trace["weight_version"] - run.old for trace in rollout] == steps
        assert [len(trace["logprobs"]) for trace in rollout] == [SHORT, LONG, SHORT]
        assert [trace["trainable"] for trace in rollout] == [True, not is_mixed, True]
        assert any(note.startswith("redone") for note in rollout[1]["notes"]) == (mode == "rewind")


@pytest.mark.parametrize("mode", ["turn", "rollout", "rewind", "continue"])
def test_a_turn_with_one_version_came_from_those_weights(runs, errors, mode):
    traces = [trace for trace in runs[mode, "rebuild"].traces if trace["final_version"] is None]
    assert len(traces) == (5 if mode == "continue" else 7)
    own = [errors(trace, trace["weight_version"]).mean() for trace in traces]
    other = [errors(trace, trace["weight_version"] + 1).mean() for trace in traces]
    print(f"{mode}: at most {max(own):.3f} under its own weights, at least {min(other):.3f} under the others")
    assert max(own) < SAME_WEIGHTS < min(other)


# SGLang computes a frozen turn's KV again either way.
@pytest.mark.parametrize("kv", ["rebuild", pytest.param("reuse", marks=pytest.mark.only_on("vllm"))])
def test_a_frozen_turn_goes_on_as_the_new_weights_would_only_after_a_rebuild(runs, real_engine, errors, kv):
    run = runs["continue", kv]
    for stream, (_, frozen, _) in zip(STREAMED, run.rollouts, strict=True):
        assert (frozen["weight_version"], frozen["final_version"]) == (run.old, run.old + 1)
        old, new = errors(frozen, run.old), errors(frozen, run.old + 1)
        swap = min(range(LONG + 1), key=lambda at: old[:at].sum() + new[at:].sum())
        if has_spans(real_engine, stream):
            assert frozen["problems"] == []
            assert frozen["version_spans"] == [
                {"version": run.old, "start": 0, "end": swap},
                {"version": run.old + 1, "start": swap, "end": LONG},
            ]
        else:
            assert frozen["problems"] == [f"mixed_versions: from {run.old} to {run.old + 1}"]
        unexplained = (old[:swap].sum() + new[swap:].sum()) / LONG
        print(f"{kv}: {unexplained:.3f} from the old weights up to token {swap} and the new ones after it")
        if kv == "rebuild":
            assert 0 < swap < LONG
            assert unexplained < SAME_WEIGHTS < min(new[:swap].mean(), old[swap:].mean())
        else:
            assert old[0] < SAME_WEIGHTS < unexplained


@pytest.mark.only_on("sglang")
def test_a_frozen_stream_has_spans_if_it_is_sent_whole(tmp_path, real_engine, trainer):
    trainer.load(0)
    with (
        Gateway(tmp_path, [real_engine.url], "--stream=whole") as whole,
        trainer.slowed(seconds_per_token=0.1),
    ):
        run = run_across_a_reload(whole, trainer, 0, "continue", "rebuild")
    for _, frozen, _ in run.rollouts:
        old, new = frozen["version_spans"]
        assert (old["version"], new["version"], frozen["trainable"]) == (0, 1, True)
        errors = trainer.errors([frozen])[frozen["trace_id"]]
        assert errors[new["start"] :].max() < SAME_WEIGHTS < errors[: old["end"]].mean()


@pytest.mark.core
def test_a_rollout_crosses_one_reload_with_true_versions(live, trainer, session_id):
    messages = []
    for version in (0, 1):
        live.post("/admin/pause")
        trainer.load(version)
        live.post("/admin/resume", weight_version=100 + version)
        take_turn(live, session_id, bool(version), messages, LONG)
    old, new = traces = live.traces(session_id)
    assert [(trace["weight_version"], trace["trainable"]) for trace in traces] == [(100, True), (101, True)]
    errors = trainer.errors(traces)
    assert errors[new["trace_id"]].mean() < SAME_WEIGHTS < errors[old["trace_id"]].mean()


def test_old_cache_entries_are_hit_after_reuse_and_never_after_rebuild(live, trainer, session_id):
    messages = [{"role": "user", "content": session_id + " red" * BLOCK}]

    def cached_tokens():
        reply = live.chat(session_id, messages, model=MODEL, max_tokens=1).raise_for_status().json()
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return cached // BLOCK * BLOCK  # SGLang counts single tokens

    def swap(kv, load=True):
        version = live.get("/health")["weight_version"] + 1
        live.post("/admin/pause")
        if load:
            trainer.load(version)
        return list(live.post("/admin/resume", weight_version=version, kv=kv)["cache_reset"].values())

    assert (cached_tokens(), cached_tokens()) == (0, BLOCK)
    assert swap("reuse") == []
    assert cached_tokens() == BLOCK
    assert swap("rebuild") == [True]
    assert (cached_tokens(), cached_tokens()) == (0, BLOCK)

    # Somebody else's request makes the engine refuse the reset, which leaves only the salt.
    endless = {"model": MODEL, "prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with trainer.slowed(seconds_per_token=0.02), trainer.http.stream("POST", "/v1/completions", json=endless):
        eventually(lambda: trainer.running())
        assert swap("rebuild", load=False) == [False]  # SGLang's load would wait for that request
    assert (cached_tokens(), cached_tokens()) == (0, BLOCK)


@pytest.mark.only_on("vllm")
def test_pane_reads_the_kv_capacity(live, trainer):
    blocks = int(re.search(r'\bnum_gpu_blocks="(\d+)"', trainer.http.get("/metrics").text)[1])
    assert eventually(lambda: live.get("/admin/workers")[0]["kv_capacity_tokens"]) == blocks * BLOCK


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.only_on("vllm")
def test_asking_for_version_spans_does_not_change_the_reply(gateway, tap, trainer, session_id, route):
    prompt = {"prompt": "Hi"} if route == "completions" else {"messages": [{"role": "user", "content": "Hi"}]}
    request = {"model": MODEL, "user": session_id, "max_tokens": 2, "temperature": 0} | prompt
    relayed = gateway.post(f"/sessions/{session_id}/v1/{route}", **request)
    [sent] = tap.exchanges_of(session_id)
    assert sent.request["return_weight_versions"] is True
    direct = trainer.post(f"/v1/{route}", **request)
    assert (relayed.keys(), relayed["choices"]) == (direct.keys(), direct["choices"])
    assert [trace["trainable"] for trace in gateway.traces(session_id)] == [True]
