"""A rollout's cost falls on that rollout: on the disk, in the recorder's life, and on both loops."""

import base64
import json
import os
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.gateway import Gateway, eventually
from tests.support.memory import peak_mib
from tests.support.metrics import Scrape
from tests.support.upstream import Upstream, whole

pytestmark = pytest.mark.slow  # they flood or kill the recorder

HI = {"role": "user", "content": "Hi"}

# On the gateway's path as sitecustomize.py. It stands in for a crash in a parser, or for the kernel's OOM killer.
DEADLY_PARSER = """
import os, sys
if "gateway.recorder" in sys.orig_argv:
    from gateway.sessions import rereading
    read = rereading.read_request
    rereading.read_request = lambda body, *rest: os.kill(os.getpid(), 9) if b"poison" in body else read(body, *rest)
"""


def test_a_call_that_kills_the_recorder_twice_is_put_aside_alone(sim, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DEADLY_PARSER)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    poison = {"role": "user", "content": "poison"}
    with Gateway(tmp_path, [sim.url], env={"PYTHONPATH": path}) as gateway:
        for name, message in (("before", HI), ("guilty", poison), ("after", HI)):
            assert gateway.chat(name, [message]).status_code == 200
        assert [gateway.traces(name)[0]["trainable"] for name in ("before", "after")] == [True, True]
        [stub] = gateway.traces("guilty")
        assert "died twice" in stub["problems"][0]
        assert gateway.log_path.read_text().count("starting another") == 2
        with closing(sqlite3.connect(gateway.db)) as db:
            [(session_id, request)] = db.execute("SELECT session_id, request FROM set_aside")
        assert (session_id, json.loads(request)["messages"]) == ("guilty", [poison])

        # Looking for the session of this request is deadly too.
        unnamed = {"messages": [HI, {"role": "assistant", "content": "Yes"}, poison]}
        refused = gateway.http.post("/v1/chat/completions", json=unnamed)
        assert (refused.status_code, "died twice" in refused.text) == (500, True)
        assert gateway.chat("after", [HI]).status_code == 200
        assert len(gateway.traces("after")) == 2


@pytest.fixture(scope="module")
def tight(sim, tmp_path_factory):
    flags = ("--max-session-bytes=20000", "--tree-cache-bytes=1")
    with Gateway(tmp_path_factory.mktemp("tight"), [sim.url], *flags) as started:
        yield started


def test_a_tree_cache_that_is_too_small_says_so(tight):
    assert Scrape(tight)("pane_tree_reloads_total") == 0
    for name in "ababab":
        tight.chat(name, [HI]).raise_for_status()
        tight.traces(name)
    assert Scrape(tight)("pane_tree_reloads_total") >= 4
    assert eventually(lambda: tight.log_path.read_text().count("do not fit in tree_cache_bytes")) == 1


def test_a_full_session_is_refused_and_keeps_every_turn_that_ran(tight):
    ran = 0
    while (reply := tight.chat("full", [HI], stop="x" * 6000)).status_code == 200:
        ran += 1
        assert len(tight.traces("full")) == ran < 6
        tight.chat(f"other-{ran}", [HI]).raise_for_status()  # evicts the tree, so its size is read back
        tight.traces(f"other-{ran}")
    assert (ran, reply.status_code, reply.json()["error"]["code"]) == (3, 400, "session_full")
    assert [trace["trainable"] for trace in tight.traces("full")] == [True] * ran
    tight.http.delete("/sessions/full").raise_for_status()
    assert tight.chat("full", [HI]).status_code == 200


def reply_of(tokens, alternatives):
    entry = {"token": "word", "logprob": -0.5, "bytes": [119, 111, 114, 100]}
    entries = ",".join([json.dumps(entry | {"top_logprobs": [entry] * alternatives})] * tokens)
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "word" * tokens},
        "logprobs": {"content": "ENTRIES"},
        "finish_reason": "stop",
        "token_ids": [7] * tokens,
    }
    usage = {"prompt_tokens": 3, "completion_tokens": tokens, "total_tokens": tokens + 3}
    document = {"choices": [choice], "usage": usage, "prompt_token_ids": [1, 2, 3]}
    return json.dumps(document, separators=(",", ":")).replace('"ENTRIES"', f"[{entries}]").encode()


@pytest.fixture
def scripted(tmp_path):
    with Upstream() as upstream, Gateway(tmp_path, [upstream.url]) as gateway:
        yield upstream, gateway


@pytest.mark.parametrize("tokens", [4096, pytest.param(65_536, marks=pytest.mark.slow)])
def test_a_huge_unstreamed_reply_is_read_in_helpers(scripted, tokens):
    upstream, gateway = scripted
    sent = reply_of(tokens, 20)
    marker = upstream.script(whole(sent))
    reply = gateway.chat("huge", [HI], marker, logprobs=True, top_logprobs=20, return_token_ids=True)
    assert reply.content == sent
    translated = gateway.http.post(
        "/sessions/huge/v1/messages", json={"messages": [HI], "max_tokens": 99_999}, headers=marker
    )
    assert translated.json()["content"] == [{"type": "text", "text": "word" * tokens}]
    translated = gateway.http.post("/sessions/huge/v1/responses", json={"input": "Hi"}, headers=marker)
    assert translated.json()["output"][0]["content"][0]["text"] == "word" * tokens
    traces = gateway.traces("huge")
    assert len(traces) == 3
    for trace in traces:
        assert (trace["problems"], trace["prompt_token_ids"]) == ([], [1, 2, 3])
        assert (trace["completion_token_ids"], trace["logprobs"]) == ([7] * tokens, [-0.5] * tokens)
    assert gateway.child("relay").children() and gateway.child("recorder").children()
    assert peak_mib(gateway) < 900


@pytest.mark.timeout(240)
def test_eight_rollouts_resend_50_screenshots(scripted):
    upstream, gateway = scripted
    rng, answer = random.Random(0), whole(reply_of(2, 0))
    urls = ["data:image/png;base64," + base64.b64encode(rng.randbytes(750_000)).decode() for _ in range(50)]
    shots = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]} for url in urls]
    said = {"role": "assistant", "content": "wordword"}
    bodies = [json.dumps({"messages": shots + [said, HI] * turn}).encode() for turn in range(3)]

    def rollout(name):
        for body in bodies:
            marker = upstream.script(answer)
            path = f"/sessions/{name}/v1/chat/completions"
            gateway.http.post(path, content=body, headers=marker).raise_for_status()
            upstream.seen(marker).clear()

    marker, turns = upstream.script(answer), 0
    with ThreadPoolExecutor(8) as pool:
        rollouts = [pool.submit(rollout, f"shots-{number}") for number in range(8)]
        while not all(each.done() for each in rollouts):
            health = gateway.http.get("/health")
            assert health.status_code == 200, health.text
            assert gateway.chat(f"plain-{turns}", [HI, said, HI], marker).status_code == 200
            turns += 1
    assert [each.result() for each in rollouts] == [None] * 8
    gateway.post("/admin/flush")
    assert [gateway.get(f"/sessions/shots-{number}")["trace_count"] for number in range(8)] == [3] * 8
    gateway.max_mib = 2000
