"""Replays the recorded vLLM exchanges against the simulator, which must answer in the same form."""

import json
import re
from itertools import groupby
from pathlib import Path

import httpx
import pytest

from gateway.simulator import Options, running

FIXTURES = Path(__file__).parents[1] / "fixtures" / "vllm"
# The simulator has no /v1/messages, which gives no token ids.
NAMES = sorted(path.stem for path in FIXTURES.glob("*.json") if not path.stem.startswith("messages"))
CALL = 'The exhibit hall is .<tool_call>\n{"name": "browse", "arguments": {"url": "http", "headless":'
WHOLE_CALL = {"text": CALL + " false}}\n</tool_call>"}
# What the recorded model said. Where it ran into max_tokens, "cut" makes the simulator do so too.
SAID = {
    "chat": {"cut": "洗山基"},
    "chat-untouched": {"cut": "洗山基"},
    "chat-stream": {"cut": "洗山基"},
    "chat-stream-untouched": {"cut": "洗山基"},
    "chat-stop-string": {"cut": "洗山基国 火手\uff0e\uff19本、陶麦\uff0e蒜荷 火盗"},
    "chat-aborted": {"text": "洗山基国 火手洗", "fault": "abort", "after": 19},
    "chat-stream-aborted": {"text": "洗山基国 火手洗", "fault": "abort", "after": 19},
    "chat-stream-multibyte": {"text": "こんにちは 👋"},
    "chat-stream-n2": {"text": ["洗山", "**nara"]},
    "completions": {"cut": "comparing_"},
    "completions-stream": {"cut": "comparing_"},
    "completions-two-prompts": {"text": "."},
    "completions-rescore": {"text": " to"},
    "tool-call": WHOLE_CALL,
    "tool-call-stream": WHOLE_CALL,
    "tool-call-stream-truncated": {"cut": CALL},
    "tool-turn2-rerendered": WHOLE_CALL,
    "tool-turn2-pretokenized": WHOLE_CALL,
}
EXACT = {"object", "model", "role", "type", "name", "index", "finish_reason", "max_model_len"}


@pytest.fixture(scope="module")
def sim():
    options = Options(model="smol", max_model_len=8192, chat_template=(FIXTURES / "tools.jinja").read_text())
    with running(options) as sim:
        yield sim


@pytest.fixture(scope="module")
def client(sim):
    with httpx.Client(base_url=sim.url, headers={"content-type": "application/json"}) as client:
        yield client


def collapsed(items):
    return [item for item, _ in groupby(items)]


def form(value, key=None):
    """Keys in order, nulls and types; values only where they do not depend on the model."""
    if isinstance(value, dict):
        keyed_by_token = key in ("top_logprobs", "prompt_logprobs")
        return [("TOKEN" if keyed_by_token else name, form(item, name)) for name, item in value.items()]
    if key == "bytes":
        return type(value).__name__
    if isinstance(value, list):
        return collapsed(form(item, key) for item in value)
    return value if key in EXACT or value is None else type(value).__name__


def documents(text):
    if not text.startswith("data: "):
        return [json.loads(text)]
    assert text.endswith("\n\ndata: [DONE]\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-2]]


def said(replies):
    """The text and the tool arguments of choice 0."""
    choices = [choice for reply in replies for choice in reply.get("choices", ()) if choice["index"] == 0]
    parts = [
        choice.get("message") or choice.get("delta") or {"content": choice.get("text")} for choice in choices
    ]
    calls = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    return "".join(part.get("content") or "" for part in parts), "".join(
        c.get("arguments", "") for c in calls
    )


def replay(sim, client, name):
    recorded = json.loads((FIXTURES / f"{name}.json").read_text())
    request = recorded["request"]
    if isinstance(request, str):
        return recorded, client.post(recorded["path"], content=request)
    script = dict(SAID.get(name, {}))
    if "cut" in script:
        script["text"] = script.pop("cut")
        request["max_tokens"] = len(sim.tokenizer.encode(script["text"]))
    # The recorded ids come from a larger vocabulary.
    for holder, key in ((request, "prompt"), (request.get("kv_transfer_params", {}), "prompt_token_ids")):
        if key in holder and isinstance(holder[key][0], int):
            holder[key] = [id_ % 128 for id_ in holder[key]]
    return recorded, client.post(recorded["path"], json=request | {"sim": script})


@pytest.mark.parametrize("name", NAMES)
def test_reply_has_the_recorded_form(sim, client, name):
    recorded, response = replay(sim, client, name)
    assert response.status_code == recorded["status"]
    assert response.headers["content-type"] == recorded["content_type"]
    if response.is_error:
        assert response.text == recorded["reply"]
        return
    ours, theirs = documents(response.text), documents(recorded["reply"])
    assert said(ours) == said(theirs)
    ours_in_form, theirs_in_form = collapsed(map(form, ours)), collapsed(map(form, theirs))
    if name in ("chat-stream-aborted", "chat-stream-multibyte"):
        # A space is a token of its own in one vocabulary and not the other, so the middles differ in length.
        assert ours_in_form[:5] + ours_in_form[-3:] == theirs_in_form[:5] + theirs_in_form[-3:]
        assert all(event in theirs_in_form for event in ours_in_form)
    else:
        assert ours_in_form == theirs_in_form
    outside_strings = re.sub(r'"(?:\\.|[^"\\])*"|data: ', "", response.text)
    assert " " not in outside_strings


def test_metrics_use_the_recorded_names_and_labels(client):
    def labels(text):
        series = re.findall(r"^(vllm:\w+)\{(.*)\} [\d.e+]+$", text, re.MULTILINE)
        return {name: set(re.findall(r'(\w+)="', pairs)) for name, pairs in series}

    ours, theirs = labels(client.get("/metrics").text), labels((FIXTURES / "metrics.txt").read_text())
    assert len(ours) == 7
    assert all(names <= theirs[series] for series, names in ours.items())
