"""Signals and media in samples, on sessions written as in test_packing.py."""

import numpy as np
import pytest

from gateway.columns import COLUMNS
from gateway.training.packing import Packer
from gateway.training.selection import LatestVersions, SampleOptions
from storage.rows import Media, Signals, StoredSession, VersionSpan
from tests.training.test_packing import CHAIN, FORK, Written, written

ALL = ["routed_experts", "sampling_mask", "top_logprobs"]
UNTRAINABLE = {"problems": ["aborted: cut"]}


class WithSignals(Written):
    """A row of experts is its turn's number and its token. A mask is the sampled token, once more at each step."""

    def __init__(self, texts, facts, widths=None):
        super().__init__(texts, {str(n): {"signals": ALL} | facts.get(str(n), {}) for n in range(len(texts))})
        self.widths = widths or {}
        for turn in self.turns.values():
            if (base := self.turns.get(turn.extends_id)) and base.expert_rows:
                turn.experts_base_id, turn.experts_start = base.trace_id, base.expert_rows

    def signals(self, turn):
        fed, sampled = self.sequence(turn)[turn.experts_start : -1], self.tokens(turn).completion_ids
        top = np.tile(sampled[:, None], self.widths.get(turn.trace_id, 2))
        sizes = np.arange(1, len(sampled) + 1, dtype=np.int32)
        experts = np.array([[[int(turn.trace_id), token]] for token in fed], np.uint8)
        return Signals(experts, top, -top.astype(np.float32), np.repeat(sampled, sizes), sizes)


def pack(texts, facts=None, widths=None, **options):
    packer = Packer(
        StoredSession(session_id="rollout", created_at=0), WithSignals(texts, facts or {}, widths)
    )
    return list(packer.samples(SampleOptions(**options), LatestVersions()))


@pytest.mark.parametrize(
    ("texts", "facts", "layout", "expected"),
    [
        (CHAIN, {}, "packed", {"abCdE": "0011"}),
        (CHAIN, {}, "turns", {"abC": "00", "abcdE": "0011"}),
        (FORK, {}, "packed", {"abCdE": "0011", "abcfG": "0022"}),
        (FORK, {}, "tree", {"abCdEfG": "0011-2"}),
        (["abC", "axY"], {}, "packed", {"abC": "00", "axY": "11"}),  # a prefix break
        (["abC", "axY"], {}, "tree", {"abCxY": "00-1"}),
        (["abC", "aX"], {}, "tree", {"abCX": "10-"}),  # the row that predicts X is of X's turn
        (["aBCD", "abxY"], {}, "tree", {"aBCDxY": "000-1"}),  # a fork inside a completion
        (["aB", "xY"], {}, "tree", {"aBxY": "0-1"}),
        (CHAIN, {"0": UNTRAINABLE}, "packed", {"abcdE": "0011"}),
        (CHAIN, {"0": UNTRAINABLE}, "tree", {"abcdE": "0011"}),
        (["aB", "abC", "abcD"], {"1": UNTRAINABLE | {"signals": []}}, "packed", {"aBcD": "022"}),
        (["aBCD", "abcdeFG"], {"0": {"forced": [(1, 2)]}}, "packed", {"aBcDeFG": "000111"}),
    ],
)
def test_each_row_comes_from_the_turn_that_first_held_the_next_token(texts, facts, layout, expected):
    versions = {str(n): {"weight_version": n} | facts.get(str(n), {}) for n in range(len(texts))}
    found = {}
    for sample in pack(texts, versions, layout=layout):
        turns, tokens = sample.routed_experts[:, 0].T
        found[written(sample)] = "".join("-" if turn < 0 else str(turn) for turn in turns)
        assert tokens.tolist() == np.where(turns < 0, -1, sample.token_ids[:-1]).tolist()
        assert sample.routing_versions.tolist() == turns.tolist()
        trained, offsets = sample.token_ids[sample.loss_mask == 1], sample.sampling_mask_offsets
        assert (
            sample.top_token_ids[:, 0].tolist() == (-sample.top_logprobs[:, 1]).tolist() == trained.tolist()
        )
        assert offsets[0] == 0 and np.diff(offsets).all()
        assert sample.sampling_mask_ids.tolist() == np.repeat(trained, np.diff(offsets)).tolist()
        given = {name: array for name in COLUMNS if (array := getattr(sample, name)) is not None}
        assert all(array.dtype == COLUMNS[name].dtype for name, array in given.items()) and not sample.notes
    assert found == expected


def test_rows_follow_a_change_of_weights_inside_a_turn():
    [sample] = pack(["abCDE"], {"0": {"version_spans": [VersionSpan(3, 0, 2), VersionSpan(4, 2, 3)]}})
    assert sample.routing_versions.tolist() == [3, 3, 3, 4]


def test_a_signal_of_only_some_turns_is_withheld():
    [sample] = pack(CHAIN, {"0": {"signals": ["sampling_mask", "top_logprobs"]}}, widths={"1": 3})
    assert (
        sample.routed_experts
        is sample.routing_versions
        is sample.top_token_ids
        is sample.top_logprobs
        is None
    )
    assert (sample.notes, sample.sampling_mask_offsets.tolist()) == (["signal_partial"], [0, 1, 2])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("packed", [[("b", 1), ("d", 3)], [("b", 1), ("f", 3)]]),
        ("turns", [[("b", 1)], [("b", 1), ("d", 3)], [("b", 1), ("f", 3)]]),
        ("tree", [[("b", 1), ("d", 3), ("f", 5)]]),
    ],
)
def test_media_offsets_are_positions_in_the_sample(layout, expected):
    facts = {
        name: {
            "new_media": [Media(token, "image/png", at, 1)],
            "media_base_id": base,
            "media_digest": ord(token),
        }
        for name, token, at, base in (("0", "b", 1, None), ("1", "d", 3, "0"), ("2", "f", 3, "0"))
    }
    samples = pack(FORK, facts, layout=layout)
    assert [[(each["sha256"], each["offset"]) for each in sample.media] for sample in samples] == expected
