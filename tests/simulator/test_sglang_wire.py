"""Replays the recorded SGLang exchanges against the simulator, which must answer in the same form."""

import json
from pathlib import Path

import httpx
import pytest

from gateway.simulator import Options, running
from tests.simulator.test_simulator_wire import collapsed, documents, form

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sglang"
SCRIPTS = {
    "input-ids-tool-call": {
        "text": 'Ok.<tool_call>\n{"name": "browse", "arguments": {"url": "a"}}\n</tool_call>'
    },
    "aborted-by-pause-stream": {"fault": "abort", "after": 7},
}
WORD_FOR_WORD = """too-long input-ids-too-long stream-return-token-ids-refused pause-retract continue flush-cache
    update-weight-version update-weights-other-path""".split()
IN_PART = {"generate": ["meta_info"], "loads": ["loads", 0], "model-info": []}


@pytest.fixture(scope="module")
def sim():
    with running(Options(engine="sglang", model="smol", max_model_len=4096)) as sim:
        yield sim


@pytest.fixture(scope="module")
def shared_client(sim):
    with httpx.Client(base_url=sim.url) as client:
        yield client


@pytest.fixture
def client(sim, shared_client):
    sim.reset()
    return shared_client


def replay(client, name):
    recorded = json.loads((FIXTURES / f"{name}.json").read_text())
    request = recorded["request"]
    if request and "input_ids" in request:  # the recorded ids come from a larger vocabulary
        request["input_ids"] = [id_ % 128 for id_ in request["input_ids"]]
    if name in SCRIPTS:
        request["sim"] = SCRIPTS[name]
    response = client.request(recorded["method"], recorded["path"], json=request)
    assert response.status_code == recorded["status"]
    return response.text, recorded["reply"]


@pytest.mark.parametrize("name", ["chat-sglext", "stream", "models", *SCRIPTS])
def test_reply_has_the_recorded_form(client, name):
    ours, theirs = (collapsed(map(form, documents(text))) for text in replay(client, name))
    assert ours == theirs


@pytest.mark.parametrize("name", WORD_FOR_WORD)
def test_reply_has_the_recorded_words(client, name):
    ours, theirs = replay(client, name)
    assert ours == theirs


@pytest.mark.parametrize("name", [*IN_PART, "tokenize-messages"])
def test_reply_has_only_recorded_keys(client, name):
    ours, theirs = map(json.loads, replay(client, name))
    for step in IN_PART.get(name, ()):
        ours, theirs = ours[step], theirs[step]
    assert ours
    assert all(theirs[key] is None or type(value) is type(theirs[key]) for key, value in ours.items())


def test_a_get_flushes_the_cache(sim, client):
    for flushes in (False, True, False):
        client.post("/generate", json={"input_ids": [7] * 40}).raise_for_status()
        if flushes:
            client.get("/flush_cache").raise_for_status()
    assert [call["cached_tokens"] for call in sim.requests()] == [0, 32, 0]
