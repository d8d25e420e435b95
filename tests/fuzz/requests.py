"""Skimming and splicing, against the standard library's parser, which the engines use."""

import json

from gateway.engines.repeats import WORTHWHILE_BYTES
from gateway.engines.skimming import skim, skim_chat
from gateway.engines.splice import splice
from gateway.http.refusal import Refusal

KEYS = "messages prompt stream n model max_tokens logprobs stream_options echo other".split()
NOT_SKIMMED = (ValueError, RecursionError, Refusal)  # what the relay expects of a body that it cannot skim


def skim_and_splice(inputs):
    document = dict(inputs.some(lambda: (inputs.one_of(*KEYS), inputs.value()), 5))
    space = inputs.one_of(b"", b"\r\n", b" " * 70)
    body = space + inputs.spelling()(document) + space
    if damaged := inputs.flag():
        body = inputs.damaged(body) if inputs.flag() else inputs.blob()
    try:
        head = skim(body, inputs.one_of("chat", "completions"))
    except NOT_SKIMMED:
        assert damaged or "stream_options" in document, body
        return
    document = json.loads(body.decode(errors="replace"))
    assert head.model == (document["model"] if isinstance(document.get("model"), str) else None)
    added = {"logprobs": True, inputs.text(): inputs.value()}
    ids = {"ids": [1, 2]} if document and inputs.flag() else {}
    spliced = b"".join(splice(body, head, added, json.dumps(ids)[1:-1].encode()))
    assert json.loads(spliced.decode(errors="replace")) == document | ids | added


def skim_of_a_repeat(inputs):
    """Stepping over the messages of the request before changes nothing."""
    spell, seen = inputs.spelling(), None
    document = {"model": inputs.text(), "messages": [{"role": "user", "content": "x" * WORTHWHILE_BYTES}]}
    for _ in range(4):
        document["messages"] += inputs.some(inputs.value, 2)
        document[inputs.one_of(*KEYS[1:])] = inputs.value()
        body = spell(document)
        if inputs.flag():
            body = body[:WORTHWHILE_BYTES] + inputs.damaged(body[WORTHWHILE_BYTES:])
        try:
            expected = skim(body, "chat")
        except NOT_SKIMMED:
            expected = None
        try:
            head, seen = skim_chat(body, seen)
        except NOT_SKIMMED:
            head = None
        assert head == expected
