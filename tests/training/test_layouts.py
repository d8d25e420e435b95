"""Layouts, weights and filters, held against what the worker sampled."""

import json
import random
from collections import Counter

import pytest

from tests.sessions.test_lineage import SYSTEM, Harness, user


@pytest.fixture
def harness(gateway, sim):
    return Harness(gateway, sim)


def contexts_of(sample):
    """For each trained token: all that it attends to, itself, and its logprob."""
    ids = sample["token_ids"]
    before = []
    for segment in sample["segments"] or [{"start": 0, "end": len(ids), "parent": -1}]:
        context = list(before[segment["parent"]]) if segment["parent"] >= 0 else []
        for at in range(segment["start"], segment["end"]):
            assert not sample["position_ids"] or sample["position_ids"][at] == len(context)
            context.append(ids[at])
            if sample["loss_mask"][at]:
                yield (tuple(context), sample["logprobs"][at]), sample["loss_weights"][at]
        before.append(context)


def left_out(harness, **options):
    reply = harness.gateway.http.get(f"/sessions/{harness.session_id}/samples", params=options)
    return json.loads(reply.headers["x-pane-left-out"])


@pytest.mark.parametrize("seed", range(6))
def test_every_layout_trains_each_token_once_in_its_true_context(harness, seed):
    rng, turns = random.Random(seed), []
    for step in range(10):
        messages = (
            rng.choice(turns).then(rng.choice(["Go on.", "Go back."])) if turns and rng.random() < 0.8 else []
        )
        if messages and rng.random() < 0.2:
            messages[1]["content"] += " Edited."
        texts = [f"Yes, {step} {rng.choice('ab')} {choice}." for choice in range(rng.choice([1, 1, 3]))]
        turns += harness.choices(messages or [SYSTEM, user(f"Task {step}")], texts, n=len(texts))
    sampled = Counter(
        (tuple(turn.prompt + turn.ids[: at + 1]), logprob)
        for turn in turns
        for at, logprob in enumerate(turn.logprobs)
    )
    sizes = []
    for layout in ("tree", "packed", "turns"):
        samples = harness.samples(layout=layout, include_superseded=True, weights="rollout_mean")
        trained = [each for sample in samples for each in contexts_of(sample)]
        assert Counter(token for token, _ in trained) == sampled
        assert sum(weight for _, weight in trained) == pytest.approx(1)
        sizes.append(sum(len(sample["token_ids"]) for sample in samples))
    assert sizes[0] < sizes[1] < sizes[2]


def test_a_tree_writes_shared_tokens_once_and_weighs_them_by_their_paths(harness):
    first = harness.ask([user("Task")], "Start.")
    forks = harness.choices(first.then(), ["Left.", "Right.", "Up."], n=3)
    [tree] = harness.samples(layout="tree", weights="branch_share")
    assert len(tree["token_ids"]) == len(forks[0].prompt) + sum(len(fork.ids) for fork in forks)
    assert [segment["parent"] for segment in tree["segments"]] == [-1, 0, 0, 0]
    weights = [(turn, set(tree["loss_weights"][start:end])) for start, end, turn in tree["turn_spans"]]
    assert weights == [(0, {1}), (1, {1 / 3}), (2, {1 / 3}), (3, {1 / 3})]


def test_max_paths_keeps_the_main_agent_then_summaries_then_subagents(harness):
    def ask(messages, agent, kind):
        return harness.ask(messages, "Done.", {"x-pane-agent": agent, "x-pane-kind": kind})

    ask([user("Sum the search up")], "helper", "summary")
    ask([user("Search")], "helper", "turn")
    ask([user("Sum it up")], "main", "summary")
    ask(ask([user("Task")], "main", "turn").then("Sum it up"), "main", "summary")
    kept = [sorted(harness.trained(max_paths=count)) for count in (1, 2, 3, 4)]
    assert kept == [[[3, 4]], [[2], [3, 4]], [[1], [2], [3, 4]], [[0], [1], [2], [3, 4]]]
    assert left_out(harness, max_paths=1) == {"max_paths": 3}


def test_filters_say_what_they_left_out(harness):
    first = harness.ask([user("Task")], "One.")
    second = harness.ask(first.then(), "Two words and more.", max_tokens=2)
    harness.ask(second.then(), script={"fault": "floored_logprob"})
    assert left_out(harness) == {"untrainable": 1}
    for options, reason in [
        ({"status": "complete"}, "status"),
        ({"max_tokens": len(second.prompt)}, "max_tokens"),
    ]:
        assert harness.trained(**options) == [[0]]
        assert left_out(harness, **options) == {"untrainable": 1, reason: 1}
    assert left_out(harness, min_version=1) == {"untrainable": 1, "stale": 2}
    assert harness.samples(min_version=1, layout="tree", weights="rollout_mean") == []
