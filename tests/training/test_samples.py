"""Packing and parents, held against the tokens that the worker really produced."""

import uuid
from contextlib import nullcontext
from typing import NamedTuple

import pytest

from tests.support.gateway import Gateway

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


class Turn(NamedTuple):
    messages: list  # with the reply
    prompt: list
    ids: list
    logprobs: list
    text: str

    def then(self, content):
        return [*self.messages, *ask(content)]


def ask(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def call(gateway, sim, session_id):
    """One model call; returns a Turn for each choice."""

    def call(messages=None, through=gateway, **body):
        marker = uuid.uuid4().hex
        route, body = (
            ("chat/completions", body | {"messages": messages}) if messages else ("completions", body)
        )
        path = f"/sessions/{session_id}/v1/{route}"
        reply = through.http.post(path, json=body, headers={"X-Request-Id": marker}).raise_for_status().json()
        [sent] = [sent for sent in sim.requests() if sent["headers"].get("x-request-id") == marker]
        return [
            Turn(
                [*(messages or []), shown.get("message")],
                *(made[name] for name in ("prompt_token_ids", "token_ids", "logprobs")),
                shown.get("text"),
            )
            for shown, made in zip(reply["choices"], sent["choices"], strict=True)
        ]

    return call


def assert_packed(samples, *runs):
    """Each sample is its run's last turn, with the completions of that run and nothing else unmasked."""
    assert len(samples) == len(runs)
    for sample, run in zip(samples, runs, strict=True):
        tokens = run[-1].prompt + run[-1].ids
        mask, logprobs = [0] * len(tokens), [0.0] * len(tokens)
        for turn in run:
            span = slice(len(turn.prompt), len(turn.prompt) + len(turn.ids))
            assert tokens[: span.stop] == turn.prompt + turn.ids
            mask[span], logprobs[span] = [1] * len(turn.ids), turn.logprobs
        assert sample["token_ids"] == tokens
        assert sample["loss_mask"] == mask
        assert sample["logprobs"] == logprobs
        assert [weight > 0 for weight in sample["loss_weights"]] == mask
        assert len(sample["weight_versions"]) == len(tokens)
        assert len(sample["trace_ids"]) == len(run)


def parents(traces):
    numbers = {trace["trace_id"]: number for number, trace in enumerate(traces)}
    return [numbers.get(trace["parent_id"]) for trace in traces]


def test_a_rollout_with_tools_packs_into_one_sample(gateway, call, session_id):
    messages, turns = ask("Look around"), []
    for version in (1, 2, 3):
        gateway.post("/admin/weight_version", weight_version=version)
        turns += call(messages, tools=TOOLS)
        calls = turns[-1].messages[-1].get("tool_calls") or []
        assert bool(calls) == (version < 3)
        results = [{"role": "tool", "tool_call_id": made["id"], "content": "A door"} for made in calls]
        messages = turns[-1].messages + results
    [sample] = gateway.samples(session_id)
    assert_packed([sample], turns)
    versions = [v for v, mask in zip(sample["weight_versions"], sample["loss_mask"], strict=True) if mask]
    assert versions == [version for version, turn in enumerate(turns, 1) for _ in turn.ids]
    assert sample["trace_ids"] == [trace["trace_id"] for trace in gateway.traces(session_id)]
    assert gateway.get(f"/sessions/{session_id}")["prefix_breaks"] == 0


def test_a_fork_trains_the_shared_turn_once(gateway, call, session_id):
    [root] = call(ask("Start"))
    [left], [right] = call(root.then("Go left")), call(root.then("Go right"))
    assert_packed(gateway.samples(session_id), [root, left], [right])
    assert gateway.get(f"/sessions/{session_id}")["prefix_breaks"] == 0


def test_every_choice_stays_and_the_continued_one_packs(gateway, call, session_id):
    choices = call(ask("Start"), n=3, sim={"text": ["One", "Two", "Three"]})
    [after] = call(choices[1].then("Go on"))
    assert parents(gateway.traces(session_id)) == [None, None, None, 1]
    assert_packed(gateway.samples(session_id), [choices[1], after], [choices[0]], [choices[2]])


@pytest.mark.parametrize("edited", [0, 1], ids=["user", "assistant"])
def test_edited_history_starts_a_new_sample_and_is_counted(gateway, call, session_id, edited):
    [first] = call(ask("Start"))
    messages = first.then("Go on")
    messages[edited] = messages[edited] | {"content": "Something else entirely"}
    [second] = call(messages)
    [third] = call(second.then("Finish"))
    assert_packed(gateway.samples(session_id), [first], [second, third])
    assert gateway.get(f"/sessions/{session_id}")["prefix_breaks"] == 1
    traces = gateway.traces(session_id)
    assert [trace["prefix_break"] is not None for trace in traces] == [False, True, False]
    broken, before = traces[1]["prefix_break"], first.prompt + first.ids
    assert (broken["kind"], broken["against"]) == ("harness_edit", traces[0]["trace_id"])
    assert broken["position"] == next(at for at, token in enumerate(before) if token != second.prompt[at])


def test_an_untrainable_turn_is_context_only(gateway, call, session_id):
    [first] = call(ask("Start"))
    [faulty] = call(first.then("Go on"), sim={"fault": "floored_logprob"})
    [third] = call(faulty.then("And on"))
    call(third.then("Finish"), sim={"fault": "no_logprobs"})
    assert_packed(gateway.samples(session_id), [first, third])


def test_an_abandoned_attempt_is_left_out_unless_asked_for(gateway, call, session_id):
    [lost] = call(ask("Start"), sim={"text": "Lost"})
    [kept] = call(ask("Start"), sim={"text": "Kept"})
    assert_packed(gateway.samples(session_id), [lost], [kept])
    [after] = call(kept.then("Go on"))
    assert_packed(gateway.samples(session_id), [kept, after])
    assert_packed(gateway.samples(session_id, include_superseded=True), [lost], [kept, after])


def test_completions_with_token_prompts_pack(gateway, sim, call, session_id):
    [first] = call(prompt=sim.tokenizer.encode("Once upon a time"))
    [second] = call(prompt=first.prompt + first.ids + sim.tokenizer.encode(" and then"))
    assert_packed(gateway.samples(session_id), [first, second])
    assert parents(gateway.traces(session_id)) == [None, 0]


def test_completions_with_text_prompts_pack(gateway, call, session_id):
    opening = "Once upon a time, é.\n" * 200
    [first] = call(prompt=opening, sim={"text": "The end"})
    longer = f"{opening}{first.text}<|im_end|> And then"
    [second] = call(prompt=longer)
    assert_packed(gateway.samples(session_id), [first, second])
    assert [trace["prompt"] for trace in gateway.traces(session_id)] == [opening, longer]


def test_several_prompts_with_several_choices_give_a_sample_each(gateway, call, session_id):
    prompts = ["The first", "The second, longer one"]
    choices = call(prompt=prompts, n=2)
    assert_packed(gateway.samples(session_id), *([choice] for choice in choices))
    assert [trace["prompt"] for trace in gateway.traces(session_id)] == sorted(prompts * 2)


@pytest.mark.parametrize("forgetting", ["never", "restart", "no cache"])
def test_a_parent_is_the_turn_continued_not_the_latest(gateway, sim, call, session_id, tmp_path, forgetting):
    uncached = Gateway(tmp_path, [sim.url], "--tree-cache-bytes=0")
    with uncached if forgetting == "no cache" else nullcontext(gateway) as gateway:

        def turn(messages):
            gateway.chat("other", ask("Takes the cache"))
            gateway.post("/admin/flush")
            return call(messages, through=gateway, tools=TOOLS, sim={"text": f"Reply {len(messages)}"})[0]

        main, aside = turn(ask("The main task")), turn(ask("A side task"))
        main_2 = turn(main.then("Go on"))
        if forgetting == "restart":
            gateway.restart()
        aside_2, main_3, fork = turn(aside.then("More")), turn(main_2.then("End")), turn(main.then("Or"))
        traces, samples = gateway.traces(session_id), gateway.samples(session_id)
    assert parents(traces) == [None, None, 0, 1, 2, 0]
    assert [trace["prefix_break"] for trace in traces] == [None] * 6
    for trace, made in zip(traces, [main, aside, main_2, aside_2, main_3, fork], strict=True):
        assert (trace["messages"], trace["tools"]) == (made.messages[:-1], TOOLS)
        assert (trace["prompt_token_ids"], trace["completion_token_ids"]) == (made.prompt, made.ids)
    assert_packed(samples, [main, main_2, main_3], [fork], [aside, aside_2])
