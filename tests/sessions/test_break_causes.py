"""A prefix break names its true cause, and the turn after it keeps its agent."""

import copy

import pytest

from gateway.sessions.tree import Tree
from gateway.simulator import Options, running
from tests.sessions.test_lineage import PICTURE, Harness, calling, user
from tests.sessions.test_parents import HELLO, HI, MORE, NEXT, SURE, place_of
from tests.sessions.turns import add_turn, assistant
from tests.support.gateway import Gateway

PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
# It changes nothing in a reply, so every break is the harness's doing.
VERBATIM = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def sim():
    with running(Options(adapters=("tuned=/tuned",))) as simulator:
        yield simulator


@pytest.fixture
def harness(gateway, sim):
    return Harness(gateway, sim)


def labels(harness):
    return [node["label"] for node in harness.gateway.get(f"/sessions/{harness.session_id}/tree")["nodes"]]


def test_white_space_that_the_harness_strips_is_its_edit(tmp_path):
    with (
        running(Options(chat_template=VERBATIM)) as sim,
        Gateway(tmp_path, [sim.url], "--exact-tokens", "off") as gateway,
    ):
        for stripped_at, breaks in [(1, [None, "harness_edit", None]), (2, [None, None, "harness_edit"])]:
            harness, messages = Harness(gateway, sim), [user("Count")]
            for turn, says in enumerate(["One.\n\n", "Two.", "Three."]):
                if turn == stripped_at:
                    messages[1]["content"] = messages[1]["content"].strip()
                messages = harness.ask(messages, says, tools=None).then()
            assert harness.breaks() == breaks


def test_white_space_that_the_template_strips_is_the_templates(harness):
    first = harness.ask([user([PICTURE])], "One.\n\n", tools=None)  # with media, the worker renders each turn
    assert first.reply["content"] == "One.\n\n"
    harness.ask(first.then(), tools=None)
    assert harness.breaks() == [None, "template"]


def test_a_passing_reminder_is_an_edit(harness):
    messages = [user("Find it")]
    for left in (3, 2, 1):
        messages = harness.ask([*messages, user(f"{left} steps left")], calling()).then()
        del messages[-3]
    assert harness.breaks() == [None, "harness_edit", "harness_edit"]
    assert labels(harness) == ["main"] * 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "messages"])
@pytest.mark.parametrize("kept", ["Answer:", ""], ids=["joined", "dropped"])
def test_a_prefill_on_each_turn_stays_the_main_agent(harness, sim, route, stream, kept):
    messages = [user("Count")]
    for says in (" one.", " two.", " three."):
        sim.script(text=says)
        body = {"messages": [*messages, assistant("Answer:")], "stream": stream, "model": "sim"}
        body |= {} if route == "messages" else PREFILL
        harness.gateway.http.post(f"/sessions/{harness.session_id}/v1/{route}", json=body).raise_for_status()
        messages += assistant(kept + says), user("Next")
    assert labels(harness) == ["main"] * 3
    if kept:
        traces = harness.traces()
        assert [trace["parent_id"] for trace in traces[1:]] == [trace["trace_id"] for trace in traces[:2]]
    else:
        assert harness.breaks() == [None, "harness_edit", "harness_edit"]


def test_a_prefilled_turn_is_continued_with_its_own_tokens(harness):
    first = harness.ask([user("Count"), assistant("Answer:")], " one.  ", **PREFILL)
    second = harness.ask([user("Count"), assistant("Answer: one."), user("Next")])
    assert second.call["pretokenized"] and second.extends(first)
    assert harness.trained() == [[0, 1]]


@pytest.mark.parametrize(
    ("messages", "place"),
    [
        ([HI, assistant("A: Hello"), MORE, assistant("A:")], ("A", None, ("unexplained", "A", 1))),
        ([user("Ho"), assistant("A: Hello"), MORE, assistant("A:")], (None, None, ("harness_edit", "A", 1))),
        ([HI, assistant("B: Hello"), MORE], (None, None, ("harness_edit", "A", 1))),
        ([HI, assistant("A:")], (None, None, None)),
    ],
    ids=["joined", "an earlier edit", "another prefill", "a retry"],
)
def test_where_the_turn_after_a_prefill_is_placed(messages, place):
    tree = Tree()
    add_turn(tree, "A", [HI, assistant("A:")], [1, 2, 3], assistant(" Hello"), [4, 5])
    assert place_of(add_turn(tree, "new", messages, [1, 9]).turn) == place


def test_a_change_of_adapter_is_a_change_of_model(harness, sim):
    first = harness.ask([user("Find it")], calling(), model=sim.options.model)
    harness.ask(first.then(), model="tuned")
    assert harness.breaks() == [None, "model_changed"]


@pytest.mark.parametrize(
    ("limits", "prompt", "kind"),
    [
        ((None, 4), [22, 23, 24, 25], "prompt_truncated"),
        ((None, "4"), [1, 2, 3, 4], "prompt_truncated"),
        ((None, -1), [22, 23, 24, 25], "prompt_truncated"),
        ((12, None), [0, 1, 2, 3], "prompt_truncated"),
        ((100, 100), [1, 2, 9, 4], "unexplained"),
        ((-1, -1), [*range(1, 13), 9, 9], "unexplained"),
    ],
)
def test_a_limit_on_the_prompt_is_the_cause_only_if_it_was_reached(limits, prompt, kind):
    tree = Tree()
    first, second = ({"truncate_prompt_tokens": limit} for limit in limits)
    add_turn(tree, "A", [HI], list(range(1, 13)), HELLO, [20, 21], keys=first)
    assert add_turn(tree, "new", [HI, HELLO, NEXT], prompt, keys=second).turn.prefix_break.kind == kind


@pytest.mark.parametrize("swapped", [None, 0, 2])
def test_another_image_of_the_same_size_starts_a_branch(harness, swapped):
    first = harness.ask([user([PICTURE])], "A door.", tools=None)
    second = harness.ask(first.then([PICTURE]), "A key.", tools=None)
    messages = second.then()
    if swapped is not None:
        messages[swapped]["content"] = [copy.deepcopy(PICTURE)]
        messages[swapped]["content"][0]["image_url"]["url"] = "data:image/png;base64,BBBB"
    assert harness.ask(messages, tools=None).extends(second)
    assert harness.trained() == ([[0, 1, 2]] if swapped is None else [[0, 1], [2]])
    assert harness.breaks() == [None, None, None if swapped is None else "harness_edit"]
    assert labels(harness) == ["main"] * 3


def test_tokens_alone_do_not_match_a_turn_that_saw_another_image():
    tree = Tree()
    add_turn(tree, "A", [user([PICTURE])], [1, 2, 3], HELLO, [4, 5])
    other = user([PICTURE | {"image_url": {"url": "data:image/png;base64,BBBB"}}])
    assert place_of(add_turn(tree, "new", [other], [1, 2, 3, 4, 5, 6]).turn) == (None, None, None)


def test_a_clock_that_steps_back_does_not_hide_a_summary():
    tree, summary = Tree(), "We greeted each other twice."
    add_turn(tree, "A", [HI, HELLO, MORE, SURE, NEXT], [1, 2, 3], assistant(summary), [4, 5], timestamp=100)
    opening = [user(f"So far: {summary}")]
    add_turn(tree, "B", opening, [1, 4], HELLO, timestamp=70)
    assert add_turn(tree, "retry", opening, [1, 4], timestamp=71).turn.summary_id == "A"
