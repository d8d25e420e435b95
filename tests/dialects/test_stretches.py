"""Translating only a request's new turns gives, byte for byte, what translating all of it gives."""

import json
import random

import pytest

from gateway.http.refusal import Refusal
from gateway.ipc.bodies import limits_of, read_body
from gateway.ipc.calls import ReadBody
from gateway.relay.translations import Translations
from gateway.runtime.settings import Settings

LIMITS = limits_of(Settings())
TASK = {"role": "user", "content": "A long task. " * 1500}
MARKER = {"cache_control": {"type": "ephemeral"}}


def text(rng):
    return rng.choice(["", "Same", "Same", 'é "assistant" ]},', f"word {rng.random()}"])


def messages_item(rng, ids):
    said = {"type": "text", "text": text(rng)}
    kind = rng.random()
    if kind < 0.4:
        ids.append(rng.choice(["call_0", f"call_0_pane_{len(ids):012x}", f"id{len(ids)}"]))
        call = {"type": "tool_use", "id": ids[-1], "name": "run", "input": {"a": text(rng)}}
        thought = rng.choice(
            [{"type": "thinking", "thinking": text(rng)}, {"type": "redacted_thinking"}, said]
        )
        return {"role": "assistant", "content": [thought, call]}
    if kind < 0.7 and ids:
        image = {"type": "image", "source": {"type": "url", "url": "data:,"}}
        result = {"type": "tool_result", "tool_use_id": rng.choice(ids), "is_error": rng.random() < 0.1}
        return {"role": "user", "content": [result | {"content": rng.choice([text(rng), [said, image]])}]}
    content = rng.choice([text(rng), [], [said], [said | MARKER]])
    return {"role": rng.choice(["user", "assistant", "system"]), "content": content}


def responses_item(rng, ids):
    ours = rng.choice([{}, {"id": f"msg_{rng.randrange(3):024x}_0"}])
    kind = rng.random()
    if kind < 0.3:
        ids.append(rng.choice(["call_0", f"id{len(ids)}"]))
        arguments = rng.choice(["{}", "{}", "{broken"])
        return ours | {"type": "function_call", "call_id": ids[-1], "name": "run", "arguments": arguments}
    if kind < 0.55:
        return {"type": "function_call_output", "call_id": rng.choice([*ids, None]), "output": text(rng)}
    if kind < 0.65:
        thought = [{"type": "reasoning_text", "text": text(rng)}]
        return ours | {"type": "reasoning", rng.choice(["content", "summary"]): thought}
    if kind < 0.665:
        return {"type": "additional_tools", "tools": [{"type": "function", "name": f"tool{rng.random()}"}]}
    return ours | {"role": rng.choice(["user", "assistant", "assistant", "developer"]), "content": text(rng)}


def outcome(call, limits=LIMITS):
    try:
        return read_body(call, limits)
    except Refusal:
        return None


def meaning(read):
    return read and (read.new_body, read.head, read.notes, read.context, read.prefill)


@pytest.mark.parametrize(
    ("route", "key", "item"),
    [("messages", "messages", messages_item), ("responses", "input", responses_item)],
)
def test_a_growing_and_edited_conversation_translates_as_it_does_whole(route, key, item):
    abridged = 0
    for seed in range(25):
        rng, translations, ids = random.Random(seed), Translations(), []
        items, indent = [TASK], rng.choice([None, 1])
        for _ in range(25):
            items += [item(rng, ids) for _ in range(rng.randrange(5))]
            if len(items) > 1 and rng.random() < 0.2:
                at = rng.randrange(max(1, len(items) - 12), len(items))
                items.insert(at, item(rng, []))
            system = rng.choice([None, "Be brief", [{"type": "text", "text": "Be kind"} | MARKER]])
            rest = {"system": system} if route == "messages" else {"instructions": text(rng)}
            sent = items[: rng.randrange(len(items)) + 1] if rng.random() < 0.1 else items
            body = json.dumps({"model": "m", key: sent, "stream": rng.random() < 0.5, **rest}, indent=indent)
            call = ReadBody(route, "", body.encode())
            read = whole = outcome(call)
            if (kept := translations.of("s")) and (short := kept.abridged(call)):
                read = (rest := outcome(short)) and kept.completed(rest)
                assert meaning(read) == meaning(whole), seed
                abridged += bool(read)
            if read:
                translations.keep("s", call, read)
    assert abridged > 150


def conversation(turns, tail=b"}"):
    said = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    return ReadBody("messages", "", json.dumps({"messages": [TASK, *said * turns]}).encode()[:-1] + tail)


def kept_of(call, translations=None, session_id="s"):
    translations = translations or Translations()
    translations.keep(session_id, call, outcome(call))
    return translations.of(session_id)


@pytest.mark.parametrize(
    "tail", [b',"top_p":NaN}', b',"messages":"x"}', b"," + conversation(9).body[1:], b""]
)
def test_a_body_that_is_odd_after_the_stretch_is_left_to_the_whole_translation(tail):
    assert outcome(kept_of(conversation(8)).abridged(conversation(9, tail))) is None


def test_the_turns_that_were_left_out_count_towards_the_limit():
    short = kept_of(conversation(8)).abridged(conversation(9))
    assert outcome(short, LIMITS._replace(max_messages=19))
    assert outcome(short, LIMITS._replace(max_messages=18)) is None


def test_a_session_for_which_there_is_no_room_is_not_kept():
    translations = Translations(max_bytes=30_000)
    assert kept_of(conversation(8), translations, "first")
    assert kept_of(conversation(8), translations, "second") is None
    assert kept_of(conversation(9), translations, "first")


def test_a_long_rollout_is_bridged_and_a_fault_is_named_by_its_place(gateway, session_id):
    messages, url = [TASK], f"/sessions/{session_id}/v1/messages"

    def ask(messages):
        return gateway.http.post(url, json={"model": "any", "max_tokens": 4, "messages": messages})

    for turn in range(8):
        said = ask(messages).raise_for_status().json()["content"]
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": f"Turn {turn}"}]
    refused = ask([*messages, {"role": "user", "content": [{"type": "odd"}]}])
    assert refused.status_code == 400 and "messages.17" in refused.text
    nodes = gateway.http.get(f"/sessions/{session_id}/tree").json()["nodes"]
    assert [node["bridged"] for node in nodes] == [False] + [True] * 7
