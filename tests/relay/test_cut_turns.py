"""A turn that is cut goes on from its tokens."""

import pytest

from tests.support.agent import WAYS, Agent, Said, in_each_way
from tests.support.cluster import cluster_on, logprobs_under
from tests.support.gateway import Gateway, eventually

CALL = '{"name": "look", "arguments": {"path":"the search page"}}'
TEXT = f"<think>look at the file first</think>I will read it now.<tool_call>\n{CALL}\n</tool_call>"
WHOLE = Said("I will read it now.", [("look", {"path": "the search page"})])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("cut"), [], "--cut-turns=continue") as gateway:
        yield gateway


def cut_after(sim, words):
    return len(sim.tokenizer.encode(TEXT[: TEXT.index(words) + len(words)]))


def start(cluster, sim, session_id, way, at, **keys):
    """Returns once the turn has `at` tokens, and Pane has them too."""
    sim.script(text=TEXT, hold="cut", hold_at=at)
    said = cluster.pool.submit(Agent(cluster.gateway, session_id, way, **keys).turn)
    sim.wait(hold="cut")
    cluster.gateway.get("/health")
    return said


def sampled_by(sim):
    return [
        id_
        for call in sim.requests()
        if call["max_tokens"] != 1
        for choice in call["choices"]
        for id_ in choice["token_ids"]
    ]


@in_each_way
@pytest.mark.parametrize("words", ["look at", "I will", "the search"])
def test_a_turn_goes_on_elsewhere_when_its_worker_dies(cluster, session_id, way, words):
    first = cluster.add("a", scale_out=True)
    at = cut_after(first, words)
    said = start(cluster, first, session_id, way, at)
    second = cluster.add("b", scale_out=True)
    second.script(text=TEXT)
    first.kill()
    assert said.result(30) == WHOLE
    [trace] = cluster.gateway.traces(session_id)
    ids = trace["completion_token_ids"]
    assert (trace["problems"], first.tokenizer.decode(ids[:-1]), sampled_by(second)) == ([], TEXT, ids[at:])
    assert trace["logprobs"] == logprobs_under([0] * len(ids), trace["prompt_token_ids"], ids)
    assert trace["response_message"]["reasoning"] == "look at the file first"


@pytest.mark.parametrize("way", WAYS[:2], ids=str)
def test_each_token_has_its_own_version_across_two_syncs(cluster, session_id, way):
    sim = cluster.add("a", scale_out=True)
    said = start(cluster, sim, session_id, way, 4)
    for version in (1, 2):
        assert cluster.pause("rewind")["cut"] == 1
        eventually(lambda: not sim.state()["held"])
        sim.script(text=TEXT, **({"hold": "cut", "hold_at": 5} if version == 1 else {}))
        cluster.load_and_resume(version)
        if version == 1:
            sim.wait(hold="cut")
            cluster.gateway.get("/health")
    assert said.result(30) == WHOLE
    [trace], [sample] = cluster.gateway.traces(session_id), cluster.gateway.samples(session_id)
    ids = trace["completion_token_ids"]
    versions = [0] * 4 + [1] * 5 + [2] * (len(ids) - 9)
    assert sample["weight_versions"][-len(ids) :] == versions
    assert trace["logprobs"] == logprobs_under(versions, trace["prompt_token_ids"], ids)


def drained_turn(cluster, session_id, way, words, **keys):
    first = cluster.add("a", scale_out=True)
    said = start(cluster, first, session_id, way, cut_after(first, words), **keys)
    cluster.add("b", scale_out=True).script(text=TEXT)
    cluster.drain("a", timeout_s=0)
    return said


@pytest.mark.parametrize("way", WAYS[:2], ids=str)
def test_a_stop_string_that_spans_the_cut_holds(cluster, session_id, way):
    assert drained_turn(cluster, session_id, way, "I will", stop="will read").result(30) == Said("I ", [])
    [trace] = cluster.gateway.traces(session_id)
    assert cluster.sims["a"].tokenizer.decode(trace["completion_token_ids"]).endswith("I will read")
    assert (trace["problems"], trace["stop_reason"]) == ([], "will read")


@pytest.mark.parametrize("way", [way for way in WAYS if way.stream], ids=str)
def test_a_stream_goes_on_though_its_reasoning_showed_the_opening_mark(cluster, session_id, way):
    first = cluster.add("a", scale_out=True, leaks_opening_mark=True)
    said = start(cluster, first, session_id, way, cut_after(first, "look at"))
    cluster.add("b", scale_out=True).script(text=TEXT)
    cluster.drain("a", timeout_s=0)
    assert said.result(30) == WHOLE
    [trace] = cluster.gateway.traces(session_id)
    assert (trace["problems"], first.tokenizer.decode(trace["completion_token_ids"][:-1])) == ([], TEXT)
    assert trace["response_message"]["reasoning"] == "<think>look at the file first"


def test_the_token_limit_holds(cluster, session_id):
    drained_turn(cluster, session_id, WAYS[0], "look at", max_tokens=6).result(30)
    [trace] = cluster.gateway.traces(session_id)
    assert (len(trace["logprobs"]), trace["status"], trace["problems"]) == (6, "truncated", [])


@pytest.mark.parametrize(
    "keys", [{"seed": 1}, {"presence_penalty": 1}, {"structured_outputs": {"regex": ".*"}}], ids=str
)
def test_what_cannot_go_on_soundly_is_redone(cluster, session_id, keys):
    assert drained_turn(cluster, session_id, WAYS[0], "I will", **keys).result(30) == WHOLE
    [trace] = cluster.gateway.traces(session_id)
    assert sampled_by(cluster.sims["b"]) == trace["completion_token_ids"]
    assert any(note.startswith("redone") and next(iter(keys)) in note for note in trace["notes"])


def test_a_stream_that_cannot_go_on_fails_as_before(cluster, session_id):
    with pytest.raises(Exception, match="lost"):
        drained_turn(cluster, session_id, WAYS[1], "I will", seed=1).result(30)
    assert cluster.gateway.samples(session_id) == []


def test_a_turn_is_redone_where_only_its_whole_reply_names_its_weights(tmp_path, session_id):
    flags = ("--cut-turns=continue", "--weight-versions=engine")
    with Gateway(tmp_path, [], *flags) as gateway, cluster_on(gateway) as cluster:
        labelled = {"scale_out": True, "return_weight_versions": True, "weight_version": "0"}
        said = start(cluster, cluster.add("a", **labelled), session_id, WAYS[0], 4)
        cluster.add("b", **labelled).script(text=TEXT)
        cluster.drain("a", timeout_s=0)
        assert said.result(30) == WHOLE
        assert sampled_by(cluster.sims["b"]) == gateway.traces(session_id)[0]["completion_token_ids"]
