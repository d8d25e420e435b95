"""Which turn becomes a request's parent, and where its tokens break from that turn's."""

import pytest

from gateway.sessions.tree import Tree
from storage.vocabulary import INHERITED_AUDIT_FAILURE, cause_of
from tests.sessions.turns import add_turn, assistant, user

HI, HELLO, MORE, SURE = user("Hi"), assistant("Hello"), user("More"), assistant("Sure")
NEXT = user("Next")
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture
def tree():
    """A and its sibling answer the same request. B continues A."""
    tree = Tree()
    add_turn(tree, "A", [HI], [1, 2, 3], HELLO, [4, 5])
    add_turn(tree, "sibling", [HI], [1, 2, 3], assistant("Hey"), [40, 5])
    add_turn(tree, "B", [HI, HELLO, MORE], [1, 2, 3, 4, 5, 6], SURE, [7, 5])
    return tree


def place_of(turn):
    broken = turn.prefix_break
    return turn.parent_id, turn.extends_id, broken and (broken.kind, broken.against, broken.position)


# The request's messages and prompt ids, then its parent, the turn that it extends, and its break.
PLACES = {
    "continues the last turn": ([HI, HELLO, MORE, SURE, NEXT], [1, 2, 3, 4, 5, 6, 7, 5, 8], ("B", "B", None)),
    "forks from an earlier turn": ([HI, HELLO, NEXT], [1, 2, 3, 4, 5, 8], ("A", "A", None)),
    "continues the sibling": (
        [HI, assistant("Hey"), NEXT],
        [1, 2, 3, 40, 5, 8],
        ("sibling", "sibling", None),
    ),
    "repeats the first request": ([HI], [1, 2, 3], (None, None, None)),
    "starts another conversation": ([NEXT], [1, 8, 3], (None, None, None)),
    "reformats the echo": (
        [HI, assistant([{"type": "text", "text": "Hello\n"}]), NEXT],
        [1, 2, 3, 4, 5, 8],
        ("A", "A", None),
    ),
    "same messages, other tokens": (
        [HI, HELLO, NEXT],
        [1, 2, 3, 9, 5, 8],
        ("A", None, ("unexplained", "A", 3)),
    ),
    "an id only begins like the sampled one": (
        [HI, HELLO, NEXT],
        [1, 2, 3, 4, 55, 8],
        ("A", None, ("unexplained", "A", 4)),
    ),
    "breaks from its parent and extends its grandparent": (
        [HI, HELLO, MORE, SURE, NEXT],
        [1, 2, 3, 4, 5, 6, 9, 5, 8],
        ("B", "A", ("unexplained", "B", 6)),
    ),
    "other messages, same tokens": ([NEXT], [1, 2, 3, 4, 5, 6, 7, 5, 8], ("B", "B", None)),
    "edits an earlier message": (
        [user("Ho"), HELLO, NEXT],
        [1, 9, 3, 4, 5, 8],
        (None, None, ("harness_edit", "A", 1)),
    ),
    "edits the last reply": (
        [HI, HELLO, MORE, assistant("No"), NEXT],
        [1, 2, 3, 4, 5, 6, 9, 5, 8],
        ("A", "A", ("harness_edit", "B", 6)),
    ),
    "drops messages from the middle": (
        [HI, SURE, NEXT],
        [1, 2, 3, 7, 5, 8],
        (None, None, ("compaction", "B", 3)),
    ),
    "has no prompt ids": ([HI, HELLO, NEXT], [], ("A", None, None)),
}


@pytest.mark.parametrize(("messages", "prompt", "place"), PLACES.values(), ids=PLACES)
def test_where_a_request_is_placed(tree, messages, prompt, place):
    assert place_of(add_turn(tree, "new", messages, prompt).turn) == place


def test_other_tools_break_the_prefix(tree):
    turn = add_turn(tree, "new", [HI, HELLO, NEXT], [9, 1, 2, 3, 4, 5, 8], tools=TOOLS).turn
    assert place_of(turn) == (None, None, ("tools_changed", "A", 0))


def test_a_break_shows_the_ids_around_it():
    tree, ids = Tree(), list(range(100, 200))
    add_turn(tree, "A", [HI], ids, HELLO)
    broken = add_turn(tree, "new", [HI, HELLO, NEXT], [*ids[:50], 7, 8]).turn.prefix_break
    assert (broken.position, broken.expected_ids, broken.found_ids) == (50, ids[42:74], [*ids[42:50], 7, 8])


# Two siblings say "Hello" after different reasoning. The echo's reasoning and the prompt, then the parent and notes.
LOOK_ALIKES = {
    "the reasoning names the first": ("one", [1, 8], "first", []),
    "the reasoning names the second": ("two", [1, 8], "second", []),
    "the tokens name the first": (None, [1, 11, 4, 8], "first", ["ambiguous_parent", "echo_altered"]),
    "nothing tells, so the latest": (None, [1, 4, 8], "second", ["ambiguous_parent", "echo_altered"]),
}


@pytest.mark.parametrize(("reasoning", "prompt", "parent", "notes"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_siblings_with_the_same_text(reasoning, prompt, parent, notes):
    tree = Tree()
    add_turn(tree, "first", [HI], [1], assistant("Hello", reasoning="one"), [11, 4])
    add_turn(tree, "second", [HI], [1], assistant("Hello", reasoning="two"), [22, 4])
    turn = add_turn(tree, "new", [HI, assistant("Hello", reasoning=reasoning), NEXT], prompt).turn
    assert (turn.parent_id, [cause_of(note) for note in turn.notes]) == (parent, notes)


def test_of_two_identical_turns_the_retry_is_the_parent(tree):
    add_turn(tree, "retry", [HI], [1, 2, 3], HELLO, [4, 5])
    turn = add_turn(tree, "new", [HI, HELLO, NEXT], [1, 2, 3, 4, 5, 8]).turn
    assert (turn.parent_id, turn.notes) == ("retry", [])


def test_a_conversation_that_opens_with_a_summary_is_a_compaction(tree):
    summary = "We greeted each other twice."
    add_turn(tree, "summary", [HI, HELLO, user("Sum up")], [1, 2, 3, 4, 5, 20], assistant(summary), [21, 5])
    turn = add_turn(tree, "new", [user(f"So far: {summary}")], [1, 21, 3]).turn
    assert (turn.summary_id, place_of(turn)) == ("summary", (None, None, ("compaction", "summary", 1)))


@pytest.mark.parametrize(
    ("messages", "same"), [([HI], True), ([HI, user("Try again")], True), ([NEXT], False)]
)
def test_which_roots_share_an_opening(tree, messages, same):
    turn = add_turn(tree, "new", messages, [1, 9]).turn
    assert (turn.opening == tree.nodes["A"].turn.opening) == same


@pytest.mark.parametrize(
    ("problem", "inherited"),
    [("audit_failed: it differs", [INHERITED_AUDIT_FAILURE]), ("bad_logprob: NaN", [])],
)
def test_only_a_failed_audit_passes_to_a_child(tree, problem, inherited):
    tree.nodes["A"].turn.problems.append(problem)
    assert add_turn(tree, "new", [HI, HELLO, NEXT], [1, 2, 3, 4, 5, 8]).turn.problems == inherited
