"""Stepping over the messages that a request repeats gives what reading all of it gives."""

import json
import random

import pytest

from gateway.engines.skimming import skim, skim_chat
from gateway.sessions.rereading import read_conversation


def facts(request, conversation):
    return list(map(bytes, request.messages)), request.options, conversation.prefixes, conversation.setting


@pytest.mark.parametrize("seed", range(40))
def test_over_growth_edits_and_decoys(seed):
    rng, messages, seen, last, abridged = random.Random(seed), [], None, None, 0
    spelling = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}])
    decoy = seed % 4 == 0
    for turn in range(12):
        messages += [{"role": role, "content": f'{turn}]}},"' * 4000} for role in ("assistant", "user")]
        if turn == 5:
            messages[rng.randrange(len(messages))] = rng.choice(
                [7, "text", {"role": "user", "content": "Edited"}]
            )
        before = {"model": "m"} | ({"metadata": {"messages": messages}} if decoy else {})
        body = json.dumps(before | {"messages": messages, "n": turn, "stream": turn % 2}, **spelling).encode()
        if turn == 8:
            body = body[:-1] + b',"messages":[{"role":"user","content":"The last key wins"}]}'
        abridged += bool(seen and seen.abridge(body) and last and last.seen.abridge(body))
        asked, seen = skim_chat(body, seen)
        *read, last = read_conversation(body, {}, last)
        assert asked == skim(body, "chat")
        assert facts(*read) == facts(*read_conversation(body, {})[:2])
    assert decoy or abridged >= 7
