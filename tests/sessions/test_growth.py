"""Placing a turn costs what its own request costs, however much the session already holds."""

from collections import Counter

import pytest
from xxhash import xxh3_128

from gateway.engines import prompt_ids
from gateway.sessions.tree import Node, Tree
from tests.sessions.turns import add_turn, assistant, user
from tests.support.work import lines_run, peak_bytes


@pytest.fixture
def spent(monkeypatch):
    """The bytes of sequences that are joined, and of prompts that are hashed."""
    counts, sequence = Counter(), Node.sequence

    def counted_sequence(node):
        counts["joined"] += node.total_bytes
        return sequence(node)

    class CountedHasher:
        def __init__(self):
            self._hasher = xxh3_128()
            self.copy = self._hasher.copy

        def update(self, text):
            counts["hashed"] += len(text)
            self._hasher.update(text)

    monkeypatch.setattr(Node, "sequence", counted_sequence)
    monkeypatch.setattr(prompt_ids, "xxh3_128", CountedHasher)
    return counts


def test_the_turn_after_1024_identical_siblings_reads_their_tokens_once(spent):
    tree, prompt, reply = Tree(), list(range(10_000, 15_000)), assistant("Same")
    for number in range(1024):
        last = add_turn(tree, f"sibling-{number}", [user("Task")], prompt, reply)
    spent.clear()
    peak = peak_bytes(lambda: add_turn(tree, "next", [user("Task"), reply, user("Go on")], [*prompt, 99, 5]))
    turn = tree.nodes["next"].turn
    assert (turn.extends_id, turn.notes) == ("sibling-1023", [])
    assert last.turn.token_base_id == "sibling-0"
    assert spent.total() < 4 * last.total_bytes
    assert peak < 30 * last.total_bytes


def test_siblings_of_one_length_with_different_tokens_stay_apart():
    tree, reply = Tree(), assistant("Same")
    for name, completion in [("A", [11, 12]), ("B", [11, 12]), ("C", [13, 12]), ("D", [13, 12])]:
        add_turn(tree, name, [user("Task")], [1, 2], reply, completion)
    turn = add_turn(tree, "next", [user("Task"), reply, user("Go on")], [1, 2, 11, 12, 5]).turn
    assert turn.extends_id == "B"


def test_an_unrelated_request_costs_no_more_in_a_long_session():
    def cost_after(count):
        tree = Tree()
        for number in range(count):
            add_turn(tree, str(number), [user(f"Question {number}")], [1, 10_000 + number])
        return lines_run(lambda: add_turn(tree, "last", [user("Another")], [1, 2, 3, 4, 5, 6, 7, 8]))

    assert cost_after(1000) < 1.1 * cost_after(50)


def test_an_edit_that_moves_no_token_is_found_in_one_pass_over_the_prompt(spent):
    """A clock in the system prompt does this: the end of every earlier turn still stands in its place."""
    tree, messages, ids = Tree(), [user("It is 10:00")], [10]
    for number in range(100):
        ids += range(100, 120)
        last = add_turn(tree, str(number), messages, ids)
        messages, ids = [*messages, assistant(f"Reply {number}"), user("Go on")], [*ids, 99]
    spent.clear()
    turn = add_turn(tree, "edited", [user("It is 10:01"), *messages[1:]], [11, *ids[1:], 5]).turn
    assert (turn.extends_id, turn.prefix_break.position) == (None, 0)
    assert spent["hashed"] < 3 * last.total_bytes
