"""The work of packing grows no faster than the session."""

import numpy as np
import pytest

from gateway.training.packing import Packer
from gateway.training.selection import LatestVersions, SampleOptions
from storage.history import History
from storage.rows import StoredSession, Tokens, Turn
from tests.support.work import lines_run, peak_bytes


class Stored(History):
    """A session as the store holds it: each turn has only the ids that its base lacks."""

    def __init__(self):
        super().__init__([])

    def add(self, new_ids, *, after=None, base=None, shared=0, **facts):
        """The turn extends `after`, or else shares `shared` ids with `base`."""
        name, parent_id = str(len(self.turns)), after and after.trace_id
        base, shared = (after, after.total_tokens) if after else (base, shared)
        self._tokens[name] = Tokens(np.array(new_ids, np.int32), np.array([7, 8], np.int32), np.full(2, -0.5))
        self.turns[name] = Turn(
            trace_id=name,
            session_id="rollout",
            exchange_id=name,
            request_digest=len(self.turns),
            timestamp=len(self.turns),
            prompt_tokens=shared + len(new_ids),
            completion_tokens=2,
            parent_id=parent_id,
            extends_id=parent_id,
            token_base_id=base and base.trace_id,
            shared_tokens=shared,
            weight_version=0,
            **facts,
        )
        return self.turns[name]

    def packer(self):
        return Packer(StoredSession(session_id="rollout", created_at=0), self)

    def pack(self, **options):
        return list(self.packer().samples(SampleOptions(**options), LatestVersions()))


def chain(count):
    stored, last = Stored(), None
    for number in range(count):
        last = stored.add([100 + number] * 50, after=last)
    return stored


def fork_at_every_turn(count):
    stored, last = Stored(), None
    for _ in range(count // 2):
        stored.add([1], after=last)
        last = stored.add([2], after=last)
    return stored


def questions_under_one_system_prompt(count):
    stored = Stored()
    first = stored.add([1, 2, 3, 4])
    for number in range(count - 1):
        stored.add([100 + number], base=first, shared=3)
    return stored


def growth(shape, **options):
    """How many times the work grows with four times the turns."""
    small, large = shape(100), shape(400)
    return lines_run(lambda: large.pack(**options)) / lines_run(lambda: small.pack(**options))


@pytest.mark.parametrize("shape", [chain, fork_at_every_turn, questions_under_one_system_prompt])
def test_the_tree_layout_is_linear(shape):
    assert growth(shape, layout="tree") < 4.4


@pytest.mark.parametrize("weights", ["uniform", "branch_share", "rollout_mean"])
def test_packing_a_chain_is_linear(weights):
    assert growth(chain, weights=weights, max_paths=1) < 4.4


def test_a_chain_of_2000_turns_is_the_same_sample_as_a_tree_in_little_more_memory():
    stored = chain(2000)
    [tree], [packed] = stored.pack(layout="tree"), stored.pack()
    assert np.array_equal(tree.token_ids, packed.token_ids)
    assert tree.turn_spans == packed.turn_spans
    assert stored.packer().sample(tree.sample_id).trace_ids == list(stored.turns)
    assert peak_bytes(lambda: stored.pack(layout="tree")) < 2 * peak_bytes(stored.pack)


def test_the_tree_layout_keeps_apart_equal_ids_that_stand_for_different_images():
    stored = Stored()
    first = stored.add([1, 2, 3], media_digest=11)
    stored.add([], base=first, shared=3, media_digest=22)
    stored.add([], base=first, shared=3, media_digest=11)
    [tree] = stored.pack(layout="tree")
    segments = [(tree.token_ids[each.start : each.end].tolist(), each.parent) for each in tree.segments]
    assert segments == [([1, 2, 3], -1), ([7, 8], 0), ([7, 8], 0), ([1, 2, 3, 7, 8], -1)]
    assert [turn for _, _, turn in tree.turn_spans] == [0, 2, 1]
