"""Which turns a new turn is stored against, and that its tokens can be rebuilt from them."""

import pytest

from gateway.sessions import id_text
from gateway.sessions.tree import Tree
from tests.sessions.turns import add_turn, assistant, user

HI, HELLO, MORE, SURE = user("Hi"), assistant("Hello"), user("More"), assistant("Sure")
NEXT = user("Next")


@pytest.fixture
def tree():
    """B continues A. Two unrelated turns follow, so that neither A nor B is found merely by being recent."""
    tree = Tree()
    add_turn(tree, "A", [HI], [1, 2, 3], HELLO, [4, 5])
    add_turn(tree, "B", [HI, HELLO, MORE], [1, 2, 3, 4, 5, 6], SURE, [7, 5])
    add_turn(tree, "X", [user("X")], [50, 51])
    add_turn(tree, "Y", [user("Y")], [60, 61])
    return tree


# The request's messages and prompt ids, then its base and the number of ids that it shares.
TOKEN_BASES = {
    "a continuation shares all of its parent": (
        [HI, HELLO, MORE, SURE, NEXT],
        [1, 2, 3, 4, 5, 6, 7, 5, 8],
        "B",
        8,
    ),
    "a fork shares all of the turn it forks from": ([HI, HELLO, NEXT], [1, 2, 3, 4, 5, 8], "A", 5),
    "a retry shares the first try's prompt": ([HI, HELLO, MORE], [1, 2, 3, 4, 5, 6], "B", 6),
    "a break shares what precedes it": ([HI, HELLO, MORE, SURE, NEXT], [1, 2, 3, 4, 5, 6, 9, 8], "B", 6),
    "an edit shares with the edited turn": ([user("Ho"), HELLO, NEXT], [1, 2, 9, 4, 5, 8], "A", 2),
    "a new conversation shares with a recent turn": ([NEXT], [50, 8], "X", 1),
    "an id is never shared in part": ([NEXT], [60, 612], "Y", 1),
    "an old unrelated turn is not searched": ([NEXT], [1, 2, 8], None, 0),
    "nothing in common": ([NEXT], [8, 9], None, 0),
    "no prompt ids": ([HI, HELLO, NEXT], [], None, 0),
}


@pytest.mark.parametrize(("messages", "prompt", "base", "shared"), TOKEN_BASES.values(), ids=TOKEN_BASES)
def test_the_base_of_the_tokens(tree, messages, prompt, base, shared):
    node = add_turn(tree, "new", messages, prompt, completion=[98, 99])
    assert (node.turn.token_base_id, node.turn.shared_tokens) == (base, shared)
    assert id_text.to_ids(node.own_ids.text()) == [*prompt[shared:], 98, 99]
    assert id_text.to_ids(node.sequence()) == [*prompt, 98, 99]


# The request's messages, then its base and the number of messages that it shares.
MESSAGE_BASES = {
    "a continuation": ([HI, HELLO, MORE, SURE, NEXT], "B", 3),
    "a retry": ([HI, HELLO, MORE], "B", 3),
    "a fork shares the echo that its sibling stored": ([HI, HELLO, NEXT], "B", 2),
    "only the first message is the same": ([HI, NEXT], "A", 1),
    "the same meaning in other bytes": ([user([{"type": "text", "text": "Hi"}]), HELLO, MORE], None, 0),
    "no messages": ([], None, 0),
}


@pytest.mark.parametrize(("messages", "base", "shared"), MESSAGE_BASES.values(), ids=MESSAGE_BASES)
def test_the_base_of_the_messages(tree, messages, base, shared):
    turn = add_turn(tree, "new", messages, [8]).turn
    assert (turn.message_base_id, turn.shared_messages) == (base, shared)
