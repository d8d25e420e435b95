"""What a request's keys and its finish reason do to the recorded turn, in every dialect, streamed and not."""

import json
from typing import NamedTuple

import pytest

from storage.vocabulary import cause_of
from tests.support.calls import CHAT, COMPLETIONS, each_form
from tests.support.gateway import Gateway

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {}}
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
THOUGHT = "<think>first read the page and then check the result</think>done"
OWN_IDS = {"kv_transfer_params": {"prompt_token_ids": [5, 6, 7]}}


class Api(NamedTuple):
    route: str
    body: dict
    tool: dict
    one_call: dict
    cut_off: tuple[str, ...]  # what its reply holds when the turn was cut off, without spaces

    def tools(self, **keys):
        tool = self.tool | keys
        return [{"type": "function", "function": tool} if self.route == "chat/completions" else tool]


APIS = [
    Api(
        "chat/completions",
        {"messages": HELLO},
        {"name": "f", "parameters": SCHEMA},
        {"parallel_tool_calls": False},
        (),
    ),
    Api(
        "messages",
        {"messages": HELLO, "max_tokens": 500},
        {"name": "f", "input_schema": SCHEMA},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ('"stop_reason":"max_tokens"', '"stop_sequence":null'),
    ),
    Api(
        "responses",
        {"input": "Hello"},
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {"parallel_tool_calls": False},
        ('"status":"incomplete"', '"reason":"max_output_tokens"'),
    ),
]


@pytest.fixture(params=APIS, ids=lambda api: api.route)
def api(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def call(request, api, gateway, sim, session_id):
    """Gives the reply, and the turn as it was recorded."""

    def call(pins=None, **keys):
        gateway.post("/sessions", session_id=session_id, sampling_params=pins)
        body = api.body | {"model": sim.options.model, "stream": request.param} | keys
        reply = gateway.http.post(f"/sessions/{session_id}/v1/{api.route}", json=body)
        return reply, gateway.traces(session_id)[-1]

    return call


def verdict(trace):
    return trace["trainable"], [*map(cause_of, trace["notes"])], [*map(cause_of, trace["problems"])]


def test_a_strict_tool_or_a_single_call_is_noted(api, call):
    assert verdict(call(tools=api.tools())[1]) == (True, [], [])
    assert verdict(call(tools=api.tools(strict=True))[1]) == (True, ["constrained"], [])
    assert verdict(call(tools=api.tools(), **api.one_call)[1]) == (True, ["constrained"], [])


@each_form()
def test_the_harness_cannot_have_a_biased_token_trained(gateway, form, session_id):
    assert form.send(gateway, session_id, form.body(logit_bias={"5": 100})).status == 200
    assert verdict(gateway.traces(session_id)[0]) == (False, [], ["steered"])
    assert gateway.samples(session_id) == []


def test_a_pinned_bias_is_only_noted(call):
    assert verdict(call({"logit_bias": {"5": 100}})[1]) == (True, ["steered"], [])


def masked_in(gateway, trace):
    """The positions in the completion that its sample does not train."""
    [sample] = gateway.samples(trace["session_id"])
    return [
        at for at, trained in enumerate(sample["loss_mask"][len(trace["prompt_token_ids"]) :]) if not trained
    ]


def test_the_forced_end_of_a_thought_is_masked(call, gateway, sim):
    sim.script(text=THOUGHT)
    _, trace = call({"thinking_token_budget": 4})
    assert (masked_in(gateway, trace), verdict(trace)) == ([5], (True, [], []))
    assert sim.tokenizer.decode(trace["completion_token_ids"][5:6]) == "</think>"


@each_form()
@pytest.mark.parametrize(
    ("text", "budget", "forced", "notes"),
    [(THOUGHT, 2, [3], []), (THOUGHT, 99, [], []), ("a</think>b", 4, [], ["forced_tokens"])],
    ids=["reached", "not reached", "opened in the prompt"],
)
def test_a_harnesss_own_thinking_budget(gateway, sim, form, session_id, text, budget, forced, notes):
    sim.script(text=text)
    form.send(gateway, session_id, form.body(thinking_token_budget=budget))
    [trace] = gateway.traces(session_id)
    assert (masked_in(gateway, trace), verdict(trace)) == (forced, (True, notes, []))


@pytest.mark.parametrize("text", ["again again", CALL], ids=["text", "call"])
@pytest.mark.parametrize(("reason", "notes"), [("repetition", []), ("unheard_of", ["unknown_finish"])])
def test_repetition_and_an_unknown_reason_are_cut_offs(api, call, sim, text, reason, notes):
    sim.script(text=text, finish_reason=reason)
    reply, trace = call(tools=api.tools())
    assert (trace["status"], verdict(trace)) == ("truncated", (True, notes, []))
    assert all(sign in reply.text.replace(" ", "") for sign in api.cut_off)


@pytest.mark.parametrize("pins", [{"n": 2}, {"echo": "true"}], ids=str)
def test_a_pin_that_the_dialect_cannot_show_is_refused(api, call, gateway, session_id, pins):
    reply, _ = call(pins)
    shown = api.route == "chat/completions"
    assert reply.status_code == (200 if shown else 400)
    assert shown or f"pins {next(iter(pins))}" in reply.text
    assert {trace["trainable"] for trace in gateway.traces(session_id)} == {shown}


@each_form()
def test_own_prompt_ids_are_noted_where_the_engine_takes_them(gateway, form, session_id):
    form.send(gateway, session_id, form.body(**OWN_IDS))
    [trace] = gateway.traces(session_id)
    assert (trace["prompt_token_ids"] == [5, 6, 7]) == form.chat
    assert verdict(trace) == (True, ["prompt_overridden"] if form.chat else [], [])


def test_own_prompt_ids_are_refused_under_require(sim, tmp_path):
    with Gateway(tmp_path, [sim.url], "--exact-tokens", "require") as gateway:
        for keys in ({}, {"stream": True}, {"padding": "x" * (3 << 20)}):
            reply = gateway.chat("s", HELLO, **OWN_IDS, **keys)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "exact_tokens_unavailable")
        assert gateway.chat("s", HELLO, kv_transfer_params={"prompt_token_ids": None}).status_code == 200


@each_form()
@pytest.mark.parametrize(
    "keys",
    [
        {"logprobs": True, "top_logprobs": None, "logprob_token_ids": [5]},
        {"logprob_token_ids": [5]},
        {"logprobs": False, "top_logprobs": 2},
        {"logprobs": "false", "top_logprobs": 2},
        {"top_logprobs": 2},
        {"logprobs": "maybe"},
        {"logprobs": 5},
        {"return_token_ids": "maybe"},
        {"include_reasoning": "maybe"},
    ],
    ids=json.dumps,
)
def test_logprob_keys_work_as_in_a_direct_call(gateway, sim, form, session_id, keys):
    direct = form.send_directly(gateway, sim, form.body(**keys))
    relayed = form.send(gateway, session_id, form.body(**keys))

    def shown(answer):
        events = [event for event in answer.documents if event != "[DONE]"]
        logprobs = [choice["logprobs"] for event in events for choice in event.get("choices", ())]
        return answer.status, events[0].get("error"), [*filter(None, logprobs)]

    assert shown(relayed) == shown(direct)
    assert gateway.traces(session_id)[0]["trainable"] == (direct.status == 200)


@each_form([CHAT, COMPLETIONS])
def test_logprob_token_ids_need_logprobs(gateway, form, session_id):
    assert form.send(gateway, session_id, form.body(logprob_token_ids=[5])).status == 400


def test_false_in_text_costs_only_its_own_turn_the_bridge(gateway, session_id):
    messages = [*HELLO, gateway.chat(session_id, HELLO).json()["choices"][0]["message"], *HELLO]
    gateway.chat(session_id, messages, add_generation_prompt="false").raise_for_status()
    gateway.chat(session_id, messages, continue_final_message="false").raise_for_status()
    _, declined, bridged = gateway.traces(session_id)
    assert "not_bridged: the request turns add_generation_prompt off" in declined["notes"]
    assert (declined["trainable"], bridged["trainable"], bridged["bridged"]) == (True, True, True)
    assert gateway.get("/admin/workers")[0]["exact_tokens_fault"] is None
