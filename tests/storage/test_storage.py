"""The database file: its settings, its size, and that deltas give back exactly what went in."""

import random
import sqlite3
import string
from contextlib import closing

import pytest

from storage import schema
from tests.support.gateway import Gateway


def marked_calls(sim, marker):
    return [call for call in sim.requests() if call["headers"].get("x-request-id", "").startswith(marker)]


def test_the_file_has_wal_incremental_vacuum_and_a_version(gateway):
    with closing(schema.open_for_reading(gateway.db)) as db:
        found = [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "auto_vacuum")]
        assert found == ["wal", 2]
        assert db.execute("PRAGMA user_version").fetchone()[0] == schema.VERSION >= 1


@pytest.mark.parametrize(
    ("stamp", "cause"),
    [
        ("PRAGMA user_version = 999", "schema version 999"),
        ("PRAGMA application_id = 1", "another program's"),
        (None, "not a database"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_refused_untouched(tmp_path, stamp, cause):
    path = tmp_path / "pane.db"
    if stamp:
        with closing(schema.open_for_writing(path)) as db:
            db.execute(stamp)
    else:
        path.write_text("Some notes.\n" * 100)
    before = path.read_bytes()
    with pytest.raises(schema.StoreError, match=cause):
        schema.open_for_writing(path)
    assert path.read_bytes() == before


def test_traces_give_back_exactly_what_was_sent(gateway, sim, session_id):
    """Requests extend, cut and edit one another at random, so deltas lean on parts of other deltas."""
    rng = random.Random(2)
    contents = ['q"uo\\te\n', "日本語 🎉", "", "nul\x00", "long " * 90, [{"type": "text", "text": "a part"}]]
    parameters = {"type": "object", "properties": {"z": {"maximum": 1.5}, "a": {"maximum": 2**60}}}
    toolsets = [
        None,
        *([{"type": "function", "function": {"name": n, "parameters": parameters}}] for n in "fg"),
    ]
    conversations, sent = [[]], []
    for number in range(40):
        messages = list(rng.choice(conversations[-4:]))
        if messages and rng.random() < 0.3:
            messages = messages[: rng.randrange(len(messages))]
        if messages and rng.random() < 0.3:
            messages[rng.randrange(len(messages))] = {"role": "user", "content": f"edit {number}"}
        messages.append({"content": rng.choice(contents), "role": "user", "name": f"n{number}"})
        tools = rng.choice(toolsets)
        headers = {"X-Request-Id": f"{session_id}-{number}"}
        reply = gateway.chat(session_id, messages, headers, tools=tools).raise_for_status()
        conversations.append([*messages, reply.json()["choices"][0]["message"]])
        sent.append((messages, tools))
    traces = gateway.traces(session_id)
    # As text, so that the order of keys counts: chat templates render it.
    assert repr([(trace["messages"], trace["tools"]) for trace in traces]) == repr(sent)
    for trace, call in zip(traces, marked_calls(sim, session_id), strict=True):
        [choice] = call["choices"]
        assert trace["prompt_token_ids"] == choice["prompt_token_ids"]
        assert (trace["completion_token_ids"], trace["logprobs"]) == (choice["token_ids"], choice["logprobs"])
    unmasked = sum(sum(sample["loss_mask"]) for sample in gateway.samples(session_id))
    assert unmasked == sum(len(trace["completion_token_ids"]) for trace in traces)


@pytest.mark.slow
def test_fifty_turns_growing_to_100k_tokens_take_at_most_a_megabyte(sim, tmp_path, request):
    rng = random.Random(1)

    def varied_text(tokens):
        words = ("".join(rng.choices(string.ascii_letters, k=rng.randint(2, 9))) for _ in range(tokens))
        return sim.tokenizer.decode(sim.tokenizer.encode(" ".join(words))[:tokens]).strip()

    messages = []
    sim.configure(tap=False)
    request.addfinalizer(lambda: sim.configure(tap=True))
    with Gateway(tmp_path, [sim.url]) as gateway:
        for _ in range(50):
            messages.append({"role": "user", "content": varied_text(1700)})
            reply = gateway.chat("long", messages, sim={"text": varied_text(300)}).raise_for_status().json()
            messages.append(reply["choices"][0]["message"])
        [sample] = gateway.samples("long")
        last = gateway.get(f"/traces/{sample['trace_ids'][-1]}")
    assert len(sample["trace_ids"]) == 50
    assert len(sample["token_ids"]) == reply["usage"]["total_tokens"] >= 100_000
    assert last["messages"] == messages[:-1]
    assert sum(file.stat().st_size for file in tmp_path.glob("pane.db*")) <= 1_000_000
    with closing(sqlite3.connect(gateway.db)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
