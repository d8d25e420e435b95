"""Whatever a harness does, samples hold what the worker saw, and train each sampled token once."""

import copy
import itertools
from collections import Counter
from random import Random

import pytest

from gateway.simulator import Options, running
from tests.sessions.test_lineage import SYSTEM, Harness, calling, user

STEPS = 30


@pytest.fixture(scope="module")
def sim():
    with running(Options(noncanonical=0.3)) as simulator:
        yield simulator


class Rollout:
    """Acts at random, and keeps its own account of which attempts it went on from."""

    def __init__(self, harness, random):
        self.harness, self.random = harness, random
        self.requests = []  # each a list of attempts, each a list of choices
        self.continued = set()
        self.numbers = itertools.count()

    @property
    def turns(self):
        return [turn for attempts in self.requests for attempt in attempts for turn in attempt]

    def fresh(self):
        return f"[{next(self.numbers)}] is the number of this text."

    def send(self, messages, limit):
        random, says = self.random, []
        for _ in range(limit["n"]):
            text = self.fresh()
            thought = f"<think>{self.fresh()}</think>{text}"
            says.append(text if "max_tokens" in limit else random.choice([text, thought, calling(text)]))
        script = random.choice([{}, {}, {"fault": "repeat_call_ids"}])
        choices = self.harness.choices(messages, says, script=script, stream=random.random() < 0.5, **limit)
        at = 0
        for message in messages:  # so every edit, and every observation, reached the model in its place
            at = choices[0].seen.index(message["content"].strip(), at)
        return choices

    def step(self):
        random, turns = self.random, self.turns
        action = random.choice(["continue"] * 4 + ["fork", "edit", "compact", "open"]) if turns else "open"
        parent = None if action == "open" else turns[-1] if action == "continue" else random.choice(turns)
        messages = parent.then(self.fresh()) if parent else [SYSTEM, user(self.fresh())]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if action == "edit":
            # A reply rewritten whole no longer tells which attempt it was.
            retried = any(parent in attempt for tries in self.requests if tries[1:] for attempt in tries)
            random.choice(messages[: replies[-1] if retried else -1])["content"] = self.fresh()
        elif action == "compact":
            messages[1 : replies[-1]] = [user(self.fresh())]
        elif parent and random.random() < 0.5:
            messages[replies[-1]].pop("reasoning", None)
            for call in messages[replies[-1]].get("tool_calls") or []:
                call["function"]["arguments"] = "{}"
        limit = {"n": random.choice([1, 1, 1, 3])} | ({"max_tokens": 8} if random.random() < 0.2 else {})
        attempts = [self.send(copy.deepcopy(messages), limit) for _ in range(random.choice([1, 1, 2]))]
        self.requests.append(attempts)
        if parent:
            self.continued.add(id(parent.call))
            for attempt in attempts:
                assert attempt[0].extends(parent) == (action in ("continue", "fork"))

    def counted(self):
        for attempts in self.requests:
            went_on = [attempt for attempt in attempts if id(attempt[0].call) in self.continued]
            yield from itertools.chain.from_iterable(went_on or attempts)


def as_sampled(turns):
    return Counter((tuple(turn.prompt), tuple(turn.ids), tuple(turn.logprobs)) for turn in turns)


def as_trained(samples):
    """Each unmasked run, with all that stands before it."""
    runs = Counter()
    for sample in samples:
        ids, start = tuple(sample["token_ids"]), 0
        for unmasked, run in itertools.groupby(sample["loss_mask"]):
            end = start + len(list(run))
            if unmasked:
                runs[ids[:start], ids[start:end], tuple(sample["logprobs"][start:end])] += 1
            start = end
    return runs


@pytest.mark.parametrize("seed", range(5))
def test_each_token_is_trained_once_in_the_context_it_was_sampled_in(gateway, sim, seed):
    sim.reset()
    harness = Harness(gateway, sim)
    rollout = Rollout(harness, Random(seed))
    for _ in range(STEPS):
        rollout.step()
    assert as_trained(harness.samples(include_superseded=True)) == as_sampled(rollout.turns)
    assert as_trained(harness.samples()) == as_sampled(rollout.counted())
