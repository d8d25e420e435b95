"""The table of request keys against real engines."""

import httpx
import pytest

from gateway.engines.sglang.keys import KEYS as SGLANG_KEYS
from gateway.engines.vllm.keys import KEYS as VLLM_KEYS
from tests.real_engines.vllm import MODEL

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
COMPLETION = {"model": MODEL, "prompt": "Hello", "max_tokens": 2}
KEYS = {"vllm": VLLM_KEYS, "sglang": SGLANG_KEYS}

pytestmark = pytest.mark.both_engines


@pytest.fixture(scope="module")
def engine(real_engine):
    with httpx.Client(base_url=real_engine.url, trust_env=False, timeout=120) as client:
        yield client


@pytest.mark.parametrize("name", ["ChatCompletionRequest", "CompletionRequest"])
def test_the_table_has_every_key_of_the_engines_schema(engine, real_engine, name):
    fields = engine.get("/openapi.json").json()["components"]["schemas"][name]["properties"]
    assert "temperature" in fields
    assert fields.keys() - KEYS[real_engine.name].keys() == set()


def test_a_strict_tool_is_noted(gateway, session_id):
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    for strict in (False, True):
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}
        gateway.chat(session_id, **CHAT, temperature=1, tools=[tool]).raise_for_status()
    plain, noted = gateway.traces(session_id)
    assert (plain["notes"], noted["trainable"]) == ([], True)
    assert noted["notes"][0].startswith("constrained")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (CHAT | {"logprobs": True, "top_logprobs": None, "logprob_token_ids": [5]}, 200),
        (CHAT | {"logprobs": True, "top_logprobs": None}, 200),
        (CHAT | {"logprobs": "false", "top_logprobs": 2}, 200),
        (CHAT | {"top_logprobs": None}, 200),
        (CHAT | {"logprob_token_ids": [5]}, 400),
        (CHAT | {"logprobs": False, "top_logprobs": 2}, 400),
        (CHAT | {"logprobs": 5}, 400),
        (CHAT | {"return_token_ids": "maybe"}, 400),
        (CHAT | {"include_reasoning": "maybe"}, 400),
        (COMPLETION | {"logprob_token_ids": [5]}, 400),
    ],
)
@pytest.mark.only_on("vllm")
def test_logprob_keys_work_as_in_a_direct_call(engine, gateway, session_id, body, status):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    direct, relayed = (
        engine.post(path, json=body),
        gateway.http.post(f"/sessions/{session_id}{path}", json=body),
    )
    assert (direct.status_code, relayed.status_code) == (status, status)
    assert relayed.text.count('"logprob"') == direct.text.count('"logprob"')
    assert gateway.traces(session_id)[0]["trainable"] == (status == 200)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in ("warm", "0.5", -1, 2, 2.5)),
        *(("max_tokens", value) for value in (-5, "2", 1.5)),
        *(("top_p", value) for value in (0, 1, 1.5)),
        *(("top_k", value) for value in (-2, -1)),
        *(("ignore_eos", value) for value in (None, "yes", 2)),
        *(("stop", value) for value in ("", ["a"], [""])),
        *(("logit_bias", value) for value in ({"five": 1}, {"5": "1"})),
        *(("cache_salt", value) for value in ("a/b", "a.b")),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("allowed_token_ids", []),
    ],
    ids=str,
)
@pytest.mark.only_on("vllm")
def test_the_table_refuses_the_values_that_the_engine_refuses(engine, name, value):
    status = engine.post("/v1/chat/completions", json=CHAT | {name: value}).status_code
    assert status == (400 if VLLM_KEYS[name].fault_in(value) else 200)


@pytest.mark.only_on("vllm")
def test_a_repeating_turn_is_truncated(gateway, session_id):
    pins = {"logit_bias": {"100": 100}, "repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    gateway.post("/sessions", session_id=session_id, sampling_params=pins | {"max_tokens": 20})
    gateway.chat(session_id, **CHAT).raise_for_status()
    [trace] = gateway.traces(session_id)
    assert (trace["finish_reason"], trace["status"], trace["trainable"]) == ("repetition", "truncated", True)
