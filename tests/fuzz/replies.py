"""The filter that a worker's reply passes on the relay, and the reader that the recorder gives it to."""

import contextlib
import json

from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.capture import Asked
from gateway.engines.vllm.reply import read_reply
from gateway.engines.vllm.reply_filter import ServerId, VllmReplyFilter

PROMPT_IDS = [5, 6, 7]
USAGE = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}


def _tokens(inputs):
    def token():
        return inputs.text(), inputs.below(200_000), -inputs.below(1000) / 64

    return [token(), *inputs.some(token, 5)]


def _logprobs(tokens):
    entries = [{"token": text, "logprob": logprob, "top_logprobs": []} for text, _, logprob in tokens]
    return {"content": entries}


def _choice(key, tokens, finish_reason):
    return {
        "index": 0,
        key: {"content": "".join(text for text, _, _ in tokens)},
        "logprobs": _logprobs(tokens),
        "finish_reason": finish_reason,
        "token_ids": [id_ for _, id_, _ in tokens],
    }


def _events(tokens):
    choices = [_choice("delta", [token], None) for token in tokens[:-1]]
    choices.append(_choice("delta", tokens[-1:], "stop"))
    events = [{"id": "chat", "choices": [choice]} for choice in choices]
    events[0]["prompt_token_ids"] = PROMPT_IDS
    return [*events, {"id": "chat", "choices": [], "usage": USAGE}]


def _wire(inputs, events):
    separators, end = inputs.one_of((",", ":"), (", ", ": ")), inputs.one_of("\n\n", "\r\n\r\n")
    payloads = [json.dumps(event, separators=separators, ensure_ascii=False) for event in events]
    return [f"data: {payload}{end}".encode() for payload in [*payloads, "[DONE]"]]


def _as_asked(document, asked):
    """What the filter should leave, worked out on the parsed document."""
    hidden = ([] if asked.ids else ["token_ids", "prompt_token_ids"]) + (
        [] if asked.logprobs else ["logprobs"]
    )

    def without(part):
        return {key: None if key in hidden else value for key, value in part.items()}

    return without(document) | {"choices": [without(choice) for choice in document["choices"]]}


def _filtered(shown, chunks):
    """As the relay does it: each chunk is offered to the fast path first."""
    return b"".join(
        shown.events(chunk) if (event := shown.plain_event(chunk)) is None else event for chunk in chunks
    )


def _assert_read(raw, tokens, *, streamed):
    choice = read_reply(raw, TokenLimits(), streamed=streamed).choices[0]
    texts, ids, logprobs = map(list, zip(*tokens, strict=True))
    assert (choice.token_ids, choice.logprobs, choice.prompt_ids.text) == (ids, logprobs, b"5,6,7,")
    assert (choice.message.get("content") or "") == "".join(texts)


def stream_in_any_pieces(inputs):
    tokens, asked = _tokens(inputs), Asked(ids=inputs.flag(), logprobs=inputs.flag(), usage=inputs.flag())
    events = _events(tokens)
    wire = _wire(inputs, events)
    chunks = inputs.pieces(b"".join(wire))
    if inputs.flag():
        chunks = [piece for event in wire for piece in (inputs.pieces(event) if inputs.flag() else [event])]
    shown = VllmReplyFilter(asked, 1, ServerId())
    *payloads, done = [line[6:] for line in _filtered(shown, chunks).splitlines() if line]
    expected = [_as_asked(event, asked) for event in events if event["choices"] or asked.usage]
    assert ([json.loads(payload) for payload in payloads], done) == (expected, b"[DONE]")
    assert (shown.finished, shown.failed, shown.aborted, shown.context_tokens) == (True, False, False, 4)
    _assert_read(b"".join(wire), tokens, streamed=True)


def whole_reply(inputs):
    tokens = _tokens(inputs) * inputs.one_of(1, 40)  # a long reply is searched in another way
    asked = Asked(ids=inputs.flag(), logprobs=inputs.flag())
    reply = {"choices": [_choice("message", tokens, "stop")], "usage": USAGE, "prompt_token_ids": PROMPT_IDS}
    raw, shown = inputs.spelling()(reply), VllmReplyFilter(asked, 1, ServerId())
    assert json.loads(shown.whole(raw)) == _as_asked(reply, asked)
    assert (shown.finished, shown.aborted) == (True, False)
    _assert_read(raw, tokens, streamed=False)


def damaged_reply(inputs):
    """The filter never raises, since it runs on the relay's loop. The reader raises only ValueError."""
    events = _events(_tokens(inputs))
    part = inputs.one_of(*events, *(event["choices"][0] for event in events[:-1]))
    part[inputs.one_of(*part, "error", "weight_versions", "prompt_token_ids")] = inputs.value()
    raw = b"".join(_wire(inputs, events))
    raw = inputs.damaged(raw) if inputs.flag() else raw
    asked = Asked(*(inputs.flag() for _ in range(5)))
    _filtered(VllmReplyFilter(asked, 1, ServerId(b'"system_fingerprint":"a"')), inputs.pieces(raw))
    VllmReplyFilter(asked, 1, ServerId()).whole(raw)
    with contextlib.suppress(ValueError):
        read_reply(raw, TokenLimits(), streamed=True, echo=inputs.flag())
