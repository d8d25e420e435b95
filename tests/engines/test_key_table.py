"""From a request's keys to notes and problems, and the checking of pins."""

import json
from pathlib import Path

import pytest

from gateway.engines.key_effects import remarks_on
from gateway.engines.parsing import read_request
from gateway.engines.pins import check_pins
from gateway.engines.skimming import skim
from gateway.engines.vllm.forced import forced_ranges
from gateway.engines.vllm.keys import KEYS
from gateway.http.refusal import Refusal
from gateway.ipc.bodies import limits_of, read_body
from gateway.ipc.calls import ReadBody
from gateway.runtime.settings import Settings
from storage.vocabulary import cause_of

HARNESSES = sorted((Path(__file__).parents[1] / "fixtures/harnesses").glob("*.jsonl"))


def tools(**keys):
    return {"tools": [{"type": "function", "function": {"name": "f", **keys}}]}


def remarks(body, pins=None):
    if isinstance(body, dict):
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | body).encode()
    return remarks_on(KEYS, read_request(body, pins or {}), list(pins or ()), forced_known=False)


def causes(body, pins=None):
    return tuple(list(map(cause_of, found)) for found in remarks(body, pins))


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0.7, "top_p": 0.9, "stop": ["\n"], "seed": 1, "user": "u", "store": False},
        {"logit_bias": {}, "bad_words": [], "allowed_token_ids": None, "vllm_xargs": {}, "novel": None},
        {"logit_bias": {"5": 0, "6": "0.0"}, "use_beam_search": "false", "thinking_token_budget": -1},
        {"presence_penalty": 0.0, "frequency_penalty": "0", "repetition_penalty": 1, "min_tokens": "0"},
        {"response_format": {"type": "text"}, "tool_choice": "auto", "parallel_tool_calls": False},
        {"kv_transfer_params": {"do_remote_decode": True}},
        tools(strict=False) | {"parallel_tool_calls": "true"},
        tools(strict="false"),
        tools(parameters={"properties": {"a": {"strict": True}}}),
        tools(strict=True) | {"tool_choice": "none", "parallel_tool_calls": False},
    ],
    ids=str,
)
def test_ordinary_and_neutral_values_gain_nothing(keys):
    assert causes(keys) == ([], [])


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        (tools(strict=True), "constrained"),
        (tools(strict="yes"), "constrained"),
        (tools() | {"parallel_tool_calls": "false"}, "constrained"),
        (tools() | {"tool_choice": "required"}, "constrained"),
        ({"response_format": {"type": "json_object"}}, "constrained"),
        ({"structured_outputs": {"regex": "a"}}, "constrained"),
        ({"presence_penalty": 1.5, "repetition_penalty": "1.05"}, "steered"),
        ({"min_tokens": "5"}, "steered"),
        ({"thinking_token_budget": 0}, "forced_tokens"),
        ({"kv_transfer_params": {"prompt_token_ids": [1]}}, "prompt_overridden"),
        ({"truncate_prompt_tokens": 5}, "prompt_overridden"),
        ({"guided_json": {}}, "unknown_key"),
    ],
    ids=str,
)
def test_notes(keys, note):
    assert causes(keys) == ([note], [])


@pytest.mark.parametrize(
    "keys",
    [
        {"logit_bias": {"5": 100}},
        {"allowed_token_ids": [5]},
        {"bad_words": ["no"]},
        {"use_beam_search": "on"},
        {"vllm_xargs": {"target": 5}},
    ],
    ids=str,
)
def test_steering_bars_training_unless_the_trainer_pinned_it(keys):
    assert causes(keys) == ([], ["steered"])
    assert causes({}, keys) == (["steered"], [])


def test_the_last_of_duplicate_keys_counts_and_a_pin_comes_last():
    assert causes(b'{"logit_bias":{"5":9},"logit_bias":{}}') == ([], [])
    assert causes(b'{"logit_bias":{},"logit_bia\\u0073":{"5":9}}') == ([], ["steered"])
    assert causes({"logit_bias": {"5": 9}}, {"logit_bias": None}) == ([], [])
    assert causes({"bad_words": ["no"]}, {"logit_bias": {"5": 9}}) == (["steered"], ["steered"])


def test_the_note_on_unknown_keys_is_bounded():
    [note] = remarks({f"{number}{'k' * 1000}": 1 for number in range(1000)}).notes
    assert len(note) < 600
    assert note.endswith("and 992 more")


def test_numbers_in_text_are_read_as_numbers():
    body = b'{"max_tokens":"5","n":"2.0","temperature":"0.5"}'
    head = skim(body, "chat")
    assert (head.max_tokens, head.n) == (5, 2)
    assert read_request(body, {}).sampling == {"max_tokens": 5, "n": 2, "temperature": 0.5}


@pytest.mark.parametrize("path", HARNESSES, ids=lambda path: path.stem)
def test_real_harnesses_gain_a_note_only_for_strict_tools(path):
    sent = [json.loads(line) for line in path.read_text().splitlines()]
    calls = [(call["path"].partition("/v1/")[2].partition("?")[0], call.get("body")) for call in sent]
    calls = [(route, body) for route, body in calls if route in ("messages", "responses")]
    assert calls
    for route, body in calls:
        chat = read_body(ReadBody(route, "", json.dumps(body).encode()), limits_of(Settings())).new_body
        strict = any(tool.get("strict") for tool in body.get("tools", ()))
        assert causes(chat) == (["constrained"] if strict else [], [])


@pytest.mark.parametrize(
    ("tokens", "budget", "forced"),
    [
        ("SxxxEx", 3, [(4, 5)]),
        ("SEx", 0, [(1, 2)]),
        ("SxxxExSxExSxxxE", 3, [(4, 5), (14, 15)]),
        ("SxxEx", 3, []),
        ("Sxxx", 3, []),
        ("xxEx", 3, None),
        ("xxxx", 3, None),
        ("SxxxxxE", 3, None),
        ("SxSxE", 3, None),
        ("SxExxxE", 3, None),
    ],
)
def test_forced_tokens_are_given_only_where_they_are_proved(tokens, budget, forced):
    spellings = [{"S": "<think>", "E": "</think>"}.get(token, token) for token in tokens]
    assert forced_ranges(spellings, budget) == forced


@pytest.mark.parametrize(
    ("pins", "named"),
    [
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"max_tokens": -5}, ">= 1"),
        ({"max_tokens": 5.5}, "max_tokens"),
        ({"top_p": 0}, "top_p"),
        ({"stop": [""]}, "stop"),
        ({"stop_token_ids": 5}, "stop_token_ids"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"ignore_eos": None}, "ignore_eos"),
        ({"thinking_token_budget": "4"}, "thinking_token_budget"),
        ({"cache_salt": "a/b"}, "cache_salt"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"stream": True}, "cannot set stream"),
        ({"temprature": 1}, "mean 'temperature'"),
        ({"Top-P": 1}, "mean 'top_p'"),
    ],
    ids=str,
)
def test_a_wrong_pin_is_refused_with_its_cause(pins, named):
    with pytest.raises(Refusal, match=named) as refused:
        check_pins(pins)
    assert (refused.value.status, refused.value.code) == (400, "bad_request")


def test_pins_that_the_engine_takes_pass():
    pins = {"temperature": 1, "top_p": "0.9", "top_k": -1, "max_tokens": 5.0, "seed": None, "stop": "\n"}
    pins |= {"ignore_eos": "yes", "stop_token_ids": ["5"], "logit_bias": {"5": 1}, "sim": {}, "top_a": 1}
    assert check_pins(pins | {"response_format": {"type": "json_schema", "json_schema": {}}}) is None


@pytest.mark.parametrize("name", KEYS)
def test_every_row_can_judge_any_value(name):
    faults = [KEYS[name].fault_in(value) for value in (None, True, -7, 10**400, 0.5, "x", [[]], {"a": []})]
    assert all(fault is None or isinstance(fault, str) for fault in faults)
