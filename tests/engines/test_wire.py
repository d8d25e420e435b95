"""Recorded vLLM replies through the filter and the reader, however they are spelled and cut."""

import itertools
import json
import re
from pathlib import Path

import pytest
from xxhash import xxh3_128_digest

from gateway.engines.prompt_ids import PromptIds
from gateway.engines.reply import TokenLimits
from gateway.engines.vllm.capture import Asked
from gateway.engines.vllm.reply import read_reply
from gateway.engines.vllm.reply_filter import ServerId, VllmReplyFilter
from tests.support.calls import documents_in

FIXTURES = Path(__file__).parents[1] / "fixtures" / "vllm"
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("*.json"))}
REPLIES = {
    name: exchange["reply"].encode()
    for name, exchange in RECORDED.items()
    if exchange["path"].endswith("completions") and exchange["status"] == 200
}
STREAMS = [name for name in REPLIES if "stream" in name]
EVERYTHING = Asked(ids=True, logprobs=True, usage=True)

each_reply = pytest.mark.parametrize("name", REPLIES)
each_spelling = pytest.mark.parametrize("spelling", ["recorded", "crlf", "spaced"])


def spelled(name, spelling):
    raw = REPLIES[name]
    if spelling == "recorded":
        return raw
    if name not in STREAMS:
        raw = json.dumps(json.loads(raw), indent=1 if spelling == "crlf" else None).encode()
    elif spelling == "spaced":
        payloads = [event if event == "[DONE]" else json.dumps(event) for event in documents_in(raw)]
        raw = "".join(f"data: {payload}\n\n" for payload in payloads).encode()
    return raw.replace(b"\n", b"\r\n") if spelling == "crlf" else raw


def parts_of(raw):
    return [part for document in documents_in(raw) if document != "[DONE]" for part in document["choices"]]


def filtered(name, raw, asked, step):
    learnt = b"".join(re.findall(rb'"system_fingerprint":"[^"]*"', REPLIES[name])[-1:])
    shown = VllmReplyFilter(asked, len({part["index"] for part in parts_of(raw)}), ServerId(learnt))
    if name in STREAMS:
        visible = b"".join(shown.events(raw[at : at + step]) for at in range(0, len(raw), step))
    else:
        visible = shown.whole(raw)
    assert shown.finished
    assert not shown.ended_early
    assert shown.aborted == ("aborted" in name)
    return visible


def unasked(raw, streamed):
    """What a client that asked for nothing should see, worked out on parsed documents."""
    documents = documents_in(raw)
    for document in documents[:-1] if streamed else documents:
        # Without a usage event, vLLM puts the fingerprint on the events that finish a choice.
        if streamed and any(part["finish_reason"] for part in document["choices"]):
            document.update(
                {key: value for key, value in documents[-2].items() if key == "system_fingerprint"}
            )
        for holder in (document, *document["choices"]):
            holder.update(dict.fromkeys(holder.keys() & {"prompt_token_ids", "token_ids", "logprobs"}))
    return [
        document
        for document in documents
        if document == "[DONE]"
        or any(part.get("delta") != {} or part["finish_reason"] for part in document["choices"])
    ]


@each_reply
@each_spelling
def test_the_filter_hides_only_what_was_not_asked_for(name, spelling):
    raw = spelled(name, spelling)
    for step in (len(raw), 1, 997):
        assert filtered(name, raw, EVERYTHING, step) == raw
        assert documents_in(filtered(name, raw, Asked(), step)) == unasked(raw, name in STREAMS)


@pytest.mark.parametrize("name", STREAMS)
@each_spelling
@pytest.mark.parametrize(
    "asked", [Asked(), Asked(ids=True), Asked(hides_reasoning=True), EVERYTHING], ids=str
)
def test_the_fast_path_shows_an_event_as_the_filter_does(name, spelling, asked):
    events = re.findall(rb"(?s).*?\n\r?\n", spelled(name, spelling))
    awkward = rb'"content":"\"},\"logprobs\":{\"content\":[{\"token\":}]},\\'
    events += [event.replace(b'"content":"', awkward) for event in events]
    shown = {event: VllmReplyFilter(asked, 1, ServerId()).plain_event(event) for event in events}
    for event, visible in shown.items():
        whole = VllmReplyFilter(asked, 1, ServerId())
        assert visible is None or (visible == whole.events(event) and not whole.finished)
        assert VllmReplyFilter(asked, 1, ServerId()).plain_event(event + event) is None
    assert any(shown.values()) or spelling != "recorded"


@pytest.mark.parametrize("separator", [b",", b", ", b",\n\t"])
def test_prompt_ids_read_as_their_text_wherever_they_are_cut(separator):
    listed = separator.join([b"7", b"150000", b"42"])
    ids, text = PromptIds(b"{[%s]}" % listed, 2, 2 + len(listed)), b"7,150000,42,"
    assert (len(ids), ids.count(), ids.text) == (len(text), 3, text)
    for start, end in itertools.product(range(len(text) + 2), repeat=2):
        assert ids[start:end] == text[start:end]
    for end, more in itertools.product([9, 2, 9, 12, 2], [b"", b"5,6,"]):
        assert ids.digest(end, more) == xxh3_128_digest((text[:end] + more)[:-1])


@each_reply
@each_spelling
def test_the_reader_finds_every_id_and_logprob(name, spelling):
    raw = spelled(name, spelling)
    reply = read_reply(raw, TokenLimits(), streamed=name in STREAMS)
    assert reply.choices.keys() == {part["index"] for part in parts_of(raw)}
    for index, choice in reply.choices.items():
        parts = [part for part in parts_of(raw) if part["index"] == index]
        logprobs = []
        for given in (part["logprobs"] for part in parts if part.get("logprobs")):
            logprobs += given.get("token_logprobs") or [entry["logprob"] for entry in given["content"]]
        assert choice.logprobs == logprobs
        assert choice.token_ids == [token for part in parts for token in part.get("token_ids") or ()]
        prompt = parts[0].get("prompt_token_ids") or documents_in(raw)[0].get("prompt_token_ids")
        assert choice.prompt_ids.text == b"".join(b"%d," % token for token in prompt or ())
        assert choice.finish_reason == parts[-1]["finish_reason"]


@pytest.mark.parametrize("name", ["chat", "tool-call", "completions"])
def test_a_stream_merges_to_the_unstreamed_message(name):
    whole = read_reply(REPLIES[name], TokenLimits(), streamed=False).choices[0].message
    merged = read_reply(REPLIES[f"{name}-stream"], TokenLimits(), streamed=True).choices[0].message
    for call in whole.get("tool_calls", []) + merged.get("tool_calls", []):
        assert call.pop("id")
    assert merged == whole


def test_a_stream_cut_anywhere_gives_a_prefix_of_its_tokens():
    raw = REPLIES["chat-stream"]
    ids = read_reply(raw, TokenLimits(), streamed=True).choices[0].token_ids
    for end in range(len(raw)):
        for choice in read_reply(raw[:end], TokenLimits(), streamed=True).choices.values():
            assert choice.token_ids == ids[: len(choice.logprobs)]
