"""Retries, truncations and subagents as branches, and whose each path is."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sessions.test_lineage import SYSTEM, Harness, calling, three_turns, user

SUMMARY = "We found a door and a key."


@pytest.fixture
def harness(gateway, sim):
    return Harness(gateway, sim)


def paths(harness):
    tree = harness.gateway.get(f"/sessions/{harness.session_id}/tree")
    numbers = {node["trace_id"]: number for number, node in enumerate(tree["nodes"])}
    return [
        (path["label"], path["labelled_by"], [numbers[each] for each in path["trace_ids"]])
        for path in tree["paths"]
    ]


@pytest.mark.parametrize("continued", [0, 1])
def test_of_two_attempts_the_one_that_is_continued_counts(harness, continued):
    attempts = [harness.ask([user("Find it")], calling(), stream=stream) for stream in (True, False)]
    assert harness.trained() == [[0], [1]]
    assert harness.ask(attempts[continued].then()).extends(attempts[continued])
    assert harness.trained() == [[continued, 2]]
    assert [1 - continued] in harness.trained(include_superseded=True)


@pytest.mark.parametrize("position", [0, 1], ids=["question", "reply"])
def test_an_attempt_that_is_continued_with_an_edit_counts(harness, position):
    first, _ = [harness.ask([user("Find it")], f"<think>{side}</think>Done.") for side in ("Left", "Right")]
    messages = first.then()
    messages[position]["content"] = "Something else"
    harness.ask(messages)
    assert harness.trained() == [[0], [2]]


def test_an_abandoned_attempt_may_finish_last(harness, sim):
    hold = {"hold": harness.session_id}
    with ThreadPoolExecutor(1) as pool:
        abandoned = pool.submit(harness.ask, [user("Find it")], calling(), script=hold)
        sim.wait(**hold)
        second = harness.ask(harness.ask([user("Find it")], calling()).then())
        sim.release(hold["hold"])
        abandoned.result()
    assert harness.ask(second.then()).extends(second)
    [sample] = harness.samples()
    assert len(sample["trace_ids"]) == 3


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("junk", [7, {"role": "assistant", "tool_calls": 7}, {"content": [7]}], ids=str)
def test_a_malformed_retry_changes_nothing(gateway, sim, named, junk):
    harness = Harness(gateway, sim, named)
    first = harness.ask([user(harness.session_id)], calling())
    messages = [*first.then(), junk]
    direct = gateway.http.post(f"{sim.url}/v1/chat/completions", json={"messages": messages})
    assert harness.post(messages).status_code == direct.status_code >= 400
    assert harness.ask(first.then()).extends(first)


def test_a_reply_that_repeats_the_question_is_no_summary(harness):
    for _ in range(2):
        harness.ask([SYSTEM, user(f"Say: {SUMMARY}")], SUMMARY)
    assert harness.breaks() == [None, None]
    assert paths(harness) == [("main", "shape", [0]), ("main", "shape", [1])]


def test_leaving_a_bad_first_reply_out_starts_no_subagent(harness):
    harness.ask([SYSTEM, user("Find it")], "No call here.")
    again = harness.ask([SYSTEM, user("Find it"), user("Call a tool.")], calling())
    harness.ask(again.then())
    assert paths(harness) == [("main", "shape", [0]), ("main", "shape", [1, 2])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [{"max_tokens": 3}, {"stop": "behind"}], ids=str)
def test_a_cut_turn_is_closed_with_masked_tokens(harness, limit, stream):
    first = harness.ask([user("Find it")], "It is right there behind the door.", stream=stream, **limit)
    second = harness.ask(first.then())
    [sample] = harness.samples()
    between = second.prompt[len(first.prompt) + len(first.ids) :]
    assert second.extends(first)
    assert harness.sim.tokenizer.decode(between).startswith("<|im_end|>\n<|im_start|>user\nGo on.")
    masks = [0] * len(first.prompt), [1] * len(first.ids), [0] * len(between), [1] * len(second.ids)
    assert sample["loss_mask"] == [bit for mask in masks for bit in mask]


def test_interleaved_subagents_give_a_sample_each(harness):
    harness.ask([user("Write a title")], tools=None)
    turns = [harness.ask([SYSTEM, user(task)], calling()) for task in ("Find it", "Search the attic")]
    for turn in turns:
        assert harness.ask(turn.then()).extends(turn)
    assert harness.trained() == [[0], [1, 3], [2, 4]]
    assert paths(harness) == [
        ("main", "shape", [1, 3]),
        ("subagent", "shape", [0]),
        ("subagent", "shape", [2, 4]),
    ]


def test_two_agents_given_one_task_are_not_retries(harness):
    harness.ask([user("Find it")], "No need.", {"X-Pane-Agent": "one"})
    other = harness.ask([user("Find it")], calling(), {"X-Pane-Agent": "two"})
    harness.ask(other.then(), None, {"X-Pane-Agent": "two"})
    assert harness.trained() == [[0], [1, 2]]


def test_a_summary_is_known_by_what_quotes_it(harness):
    *_, third = three_turns(harness)
    harness.ask(third.then("Sum up."), SUMMARY)
    harness.ask(harness.ask([SYSTEM, user(f"So far: {SUMMARY}")], calling()).then())
    assert paths(harness) == [
        ("main", "shape", [0, 1, 2]),
        ("main", "shape", [4, 5]),
        ("summary", "shape", [0, 1, 2, 3]),
    ]


CLAUDE = {"X-Claude-Code-Session-Id": "s"}
CODEX_CHILD = {"thread-id": "b", "x-codex-parent-thread-id": "a"}
COMPACTING = {"x-codex-turn-metadata": '{"request_kind": "compaction"}'}


@pytest.mark.parametrize(
    ("headers", "label", "source"),
    [
        ({"X-Pane-Agent": "main"}, "main", "pane_header"),
        ({"X-Pane-Agent": "scout"}, "subagent", "pane_header"),
        ({"X-Pane-Kind": "summary"}, "summary", "pane_header"),
        ({"X-Pane-Kind": "subagent"} | CLAUDE, "subagent", "pane_header"),
        ({"X-Pane-Agent": "scout", "X-Pane-Kind": "summary"}, "subagent_summary", "pane_header"),
        (CLAUDE, "main", "harness_header"),
        (CLAUDE | {"x-claude-code-agent-id": "a1"}, "subagent", "harness_header"),
        ({"thread-id": "a"}, "main", "harness_header"),
        ({"thread-id": "a"} | COMPACTING, "summary", "harness_header"),
        (CODEX_CHILD, "subagent", "harness_header"),
        (CODEX_CHILD | COMPACTING, "subagent_summary", "harness_header"),
        ({"x-session-id": "b", "x-parent-session-id": "a"}, "subagent", "harness_header"),
    ],
)
def test_headers_label_a_path(harness, headers, label, source):
    harness.ask([user("Find it")], None, headers)
    assert paths(harness) == [(label, source, [0])]


def test_an_unknown_kind_is_refused(harness):
    refused = harness.post([user("Find it")], {"X-Pane-Kind": "boss"})
    assert refused.status_code == 400 and "X-Pane-Kind" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("says", "sizes"), [(calling(), [2, 2]), ("Done.", [1, 1, 1, 1])], ids=["one", "two"]
)
def test_a_request_without_an_id_joins_a_session_if_only_one_fits(gateway, sim, says, sizes):
    harness, task = Harness(gateway, sim, named=False), [user(uuid.uuid4().hex)]
    before = {session["session_id"] for session in gateway.get("/sessions")}
    for turn in [harness.ask(task, says, stream=stream) for stream in (False, True)]:
        harness.ask(turn.then(uuid.uuid4().hex))
    opened = {session["session_id"] for session in gateway.get("/sessions")} - before
    assert [len(gateway.traces(session_id)) for session_id in opened] == sizes


def test_a_look_alike_sibling_earlier_in_the_history_is_not_swapped_in(harness):
    alike = {"fault": "repeat_call_ids"}
    one, other = (
        harness.ask([user("Find it")], calling(arguments=f'{{"path":"{side}"}}'), script=alike)
        for side in ("left", "right")
    )
    done = harness.ask(one.then(), "Done.")
    turn = harness.ask([*other.then(), done.reply, user("More")])
    assert "right" in turn.seen
    assert "left" not in turn.seen


def test_a_counted_call_id_does_not_join_another_rollout(gateway, sim):
    harness, question = Harness(gateway, sim, named=False), [user(uuid.uuid4().hex)]
    first = harness.ask(question, calling(arguments='{"path":"left"}'), script={"fault": "repeat_call_ids"})
    messages = first.then()
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"path":"right"}'
    assert "left" not in harness.ask(messages).seen


def test_rewritten_arguments_are_noted(harness):
    first = harness.ask([user("Find it")], calling())
    messages = first.then()
    messages[1]["tool_calls"][0]["function"]["arguments"] = "{}"
    assert harness.ask(messages).extends(first)
    assert any(note.startswith("echo_altered") for note in harness.traces()[-1]["notes"])


def test_a_guessed_parent_supersedes_nothing(harness):
    for side in ("Left", "Right"):
        harness.ask([user("Find it")], f"<think>{side}</think>Yes.")
    harness.ask([user("Find it"), {"role": "assistant", "content": "Yes."}, user("Go on.")])
    assert sorted(turn for sample in harness.trained() for turn in sample) == [0, 1, 2]


def test_a_task_handed_on_in_plain_text_is_no_summary(harness):
    task = "Please review the parser module for bugs."
    first = harness.ask([SYSTEM, user("Mend it"), user("Quickly")], task)
    harness.ask([{"role": "system", "content": "You review."}, user(task)], "Fine.")
    harness.ask(first.then("The review is in."))
    assert paths(harness) == [("main", "shape", [0, 2]), ("subagent", "shape", [1])]
