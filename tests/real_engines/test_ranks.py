"""Two data-parallel ranks with a KV connector. To spare a start, the same server has a reasoning parser."""

import json
import re
import shutil
from dataclasses import replace

import httpx
import pytest

from tests.real_engines import vllm
from tests.real_engines.vllm import MODEL, TINY
from tests.support.gateway import Gateway, eventually

BLOCK = 128
THOUGHT_MARKS = {"<repo_name>": "<think>", "<reponame>": "</think>"}


def with_thought_marks(weights, copy):
    """Renames two tokens that the model does not use."""
    shutil.copytree(weights, copy)
    for path in copy.glob("*.json"):
        text = path.read_text()
        for old, new in THOUGHT_MARKS.items():
            text = text.replace(old, new)
        path.write_text(re.sub(r'("content": "</?think>",[^}]*"special": )true', r"\1false", text))
    return copy


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(folder / "kv")},
    }
    flags = (
        *("--data-parallel-size", "2", "--api-server-count", "1"),
        *("--kv-transfer-config", json.dumps(connector), "--reasoning-parser", "deepseek_r1"),
        *("--structured-outputs-config", json.dumps({"enable_in_reasoning": True})),
    )
    model = replace(TINY, weights=with_thought_marks(TINY.weights, folder / "model"), flags=flags)
    with vllm.running(folder / "vllm.log", model) as url:
        yield url


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, server):
    # An audit or a self-test would move the engine's counters too.
    with Gateway(tmp_path_factory.mktemp("gateway"), [], "--audit-rate=0") as gateway:
        # One after the other, since both ranks' self-tests send the same prompts. This connector counts an entry
        # as found once its folder exists, so one rank could load files that the other has yet to write.
        for rank in (0, 1):
            gateway.post("/admin/workers", url=f"{server}?rank={rank}")
            eventually(lambda: all(worker["exact_tokens"] for worker in gateway.get("/admin/workers")), 60)
        yield gateway


def counts(server, name):
    """A counter of vLLM's own, for each rank."""
    text = httpx.get(f"{server}/metrics", trust_env=False).text
    return [
        sum(map(float, re.findall(rf'^vllm:{name}\{{engine="{rank}".* (\S+)$', text, re.MULTILINE)))
        for rank in (0, 1)
    ]


def take_turn(gateway, session_id, messages, text, **keys):
    messages.append({"role": "user", "content": text})
    keys = {"model": MODEL, "max_tokens": 3, "temperature": 0, "ignore_eos": True} | keys
    reply = gateway.chat(session_id, messages, **keys).raise_for_status().json()
    messages.append(reply["choices"][0]["message"])
    return gateway.traces(session_id)[-1]


def rank_of(gateway, trace):
    [worker] = [each for each in gateway.get("/admin/workers") if each["worker_id"] == trace["worker_id"]]
    return int(worker["url"].rpartition("rank=")[2])


def test_sessions_stay_on_their_ranks(ranks, server):
    # Pane's own probes sample one token each, so only a rollout's turn ends above the first bucket.
    def long_turns():
        """From one scrape, since a probe that ended between two would count as a turn."""
        text = httpx.get(f"{server}/metrics", trust_env=False).text
        found = re.findall(r'request_generation_tokens_bucket\{engine="(\d)",le="(1.0|\+Inf)".* (\S+)', text)
        buckets = {(int(rank), edge): float(count) for rank, edge, count in found}
        return [buckets[rank, "+Inf"] - buckets[rank, "1.0"] for rank in (0, 1)]

    conversations, used = {f"stay-{number}": [] for number in range(4)}, {}
    for _ in range(3):
        for session_id, messages in conversations.items():
            expected = long_turns()
            rank = rank_of(ranks, take_turn(ranks, session_id, messages, f"Go on, {session_id}."))
            assert used.setdefault(session_id, rank) == rank
            expected[rank] += 1
            eventually(lambda expected=expected: long_turns() == expected)
    assert set(used.values()) == {0, 1}


def test_a_session_moved_by_a_drain_finds_its_prefix_through_the_connector(ranks, server, session_id):
    # This connector finds only an entry for all of a prompt's whole blocks, so both prompts end in the second.
    messages = []
    first = take_turn(ranks, session_id, messages, "Colours:" + " red" * BLOCK)
    hits = counts(server, "external_prefix_cache_hits_total")
    ranks.post(f"/admin/workers/{first['worker_id']}/drain", warm=False)
    try:
        second = take_turn(ranks, session_id, messages, "Go on.")
    finally:
        ranks.post(f"/admin/workers/{first['worker_id']}/restore")
    assert rank_of(ranks, second) == 1 - rank_of(ranks, first)
    assert (first["cached_tokens"], second["cached_tokens"], second["bridged"]) == (0, BLOCK, True)
    hits[rank_of(ranks, second)] += BLOCK
    eventually(lambda: counts(server, "external_prefix_cache_hits_total") == hits)


def streamed_parts(reply):
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    return ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]


def test_kept_reasoning_that_misleads_the_parser_does_not_reach_the_harness_as_content(
    ranks, server, session_id
):
    def post(path, **body):
        return httpx.post(server + path, json=body, timeout=60, trust_env=False).raise_for_status()

    # The bias keeps the model from spelling the marks in pieces.
    marks = post("/tokenize", prompt="<think></think>", add_special_tokens=False).json()["tokens"]
    keys = {"model": MODEL, "stream": True, "max_tokens": 20, "logit_bias": dict.fromkeys(marks, 100)}
    keys["structured_outputs"] = {"regex": "<think>Hmm</think>Yes"}
    messages = [{"role": "user", "content": "Think."}]
    for _ in range(2):
        reasoning, content = streamed_parts(ranks.chat(session_id, messages, **keys))
        # A busy vLLM may leave the opening mark in the reasoning.
        assert (reasoning.removeprefix("<think>"), content) == ("Hmm", "Yes")
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": "Again."}]
    last = ranks.traces(session_id)[-1]
    assert last["bridged"]
    carried = {"prompt_token_ids": last["prompt_token_ids"]}
    direct = post("/v1/chat/completions", messages=messages, kv_transfer_params=carried, **keys)
    assert "Hmm" in streamed_parts(direct)[1], "this release's parser is not misled"
