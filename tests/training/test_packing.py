"""Packing, on sessions small enough to work out.

A turn is written as its tokens, one letter each: its prompt in lower case, then its completion in upper case.
A sample is written the same way, with its trained tokens in upper case. Turns are named "0", "1" and so on.
"""

import numpy as np
import pytest

from gateway.columns import COLUMNS
from gateway.training.labels import roles_of
from gateway.training.packing import Packer
from gateway.training.selection import LatestVersions, SampleOptions
from storage.rows import PrefixBreak, StoredSession, Tokens, Turn, VersionSpan

CHAIN = ["abC", "abcdE"]
FORK = ["abC", "abcdE", "abcfG"]


class Written:
    """A turn extends the longest earlier turn that its prompt begins with. `facts` are by turn name."""

    def __init__(self, texts, facts):
        self.texts, self.turns = {}, {}
        for number, text in enumerate(texts):
            name, prompt = str(number), "".join(filter(str.islower, text))
            bases = [earlier for earlier, tokens in self.texts.items() if prompt.startswith(tokens)]
            base = max(bases, key=self.texts.get, default=None)
            derived = {
                "timestamp": number,
                "request_digest": int(prompt, 36),
                "prompt_tokens": len(prompt),
                "completion_tokens": len(text) - len(prompt),
                "parent_id": base,
                "extends_id": base,
                "exchange_id": name,
                "weight_version": 0,
            }
            self.turns[name] = Turn(trace_id=name, session_id="rollout", **derived | facts.get(name, {}))
            self.texts[name] = text.lower()

    def sequence(self, turn):
        return np.array([*map(ord, self.texts[turn.trace_id])], np.int32)

    def tokens(self, turn):
        """Token 2 of turn 1's completion has the logprob -12."""
        logprobs = -10.0 * int(turn.trace_id) - np.arange(1, turn.completion_tokens + 1)
        return Tokens(*np.split(self.sequence(turn), [turn.prompt_tokens]), logprobs)


def packer_of(texts, facts=None):
    return Packer(StoredSession(session_id="rollout", created_at=0), Written(texts, facts or {}))


def pack(texts, facts=None, **options):
    return list(packer_of(texts, facts).samples(SampleOptions(**options), LatestVersions()))


def written(sample):
    pairs = zip(map(chr, sample.token_ids), sample.loss_mask, strict=True)
    return "".join(letter.upper() if trained else letter for letter, trained in pairs)


@pytest.mark.parametrize(
    ("texts", "packed", "tree"),
    [
        (["abC"], ["abC"], "abC"),
        (CHAIN, ["abCdE"], "abCdE"),
        (FORK, ["abCdE", "abcfG"], "abCdEfG"),
        ([*FORK, "abcfghI"], ["abCfGhI", "abcdE"], "abCdEfGhI"),  # the longer path trains the shared turn
        (["abC", "axY"], ["abC", "axY"], "abCxY"),  # a prefix break
        (["aB", "xY"], ["aB", "xY"], "aBxY"),
        (["aB", "aB"], ["aB", "aB"], "aBB"),  # equal completions have their own logprobs
        (["aBC", "abxY"], ["aBC", "abxY"], "aBCxY"),  # a fork inside a completion
    ],
)
def test_layouts(texts, packed, tree):
    assert [*map(written, pack(texts))] == packed
    assert [*map(written, pack(texts, layout="turns"))] == texts
    assert [*map(written, pack(texts, layout="tree"))] == [tree]


@pytest.mark.parametrize(
    ("texts", "position_ids", "segments"),
    [
        (CHAIN, [0, 1, 2, 3, 4], [(0, 5, -1)]),
        (FORK, [0, 1, 2, 3, 4, 3, 4], [(0, 3, -1), (3, 5, 0), (5, 7, 0)]),
        (["aB", "xY"], [0, 1, 0, 1], [(0, 2, -1), (2, 4, -1)]),
        (["aBC", "abxY"], [0, 1, 2, 2, 3], [(0, 2, -1), (2, 3, 0), (3, 5, 0)]),
    ],
)
def test_a_trees_positions_and_segments(texts, position_ids, segments):
    [tree] = pack(texts, layout="tree")
    assert tree.position_ids.tolist() == position_ids
    assert [(segment.start, segment.end, segment.parent) for segment in tree.segments] == segments


@pytest.mark.parametrize(
    ("texts", "facts", "options", "samples", "left_out"),
    [
        ([*CHAIN, "abcdefG"], {"1": {"problems": ["no_logprobs"]}}, {}, ["abCdefG"], {"untrainable": 1}),
        (["aB", "aC", "acdE"], {}, {}, ["aCdE"], {"superseded": 1}),
        (["aB", "aC", "acdE"], {}, {"include_superseded": True}, ["aB", "aCdE"], {}),
        (["aB", "aC", "acdE"], {"1": {"exchange_id": "0", "choice": 1}}, {}, ["aB", "aCdE"], {}),
        (CHAIN, {"1": {"weight_version": 1}}, {"min_version": 1}, ["abcdE"], {"stale": 1}),
        (CHAIN, {"1": {"status": "truncated"}}, {"status": "complete"}, ["abC"], {"status": 1}),
        (CHAIN, {}, {"max_tokens": 4}, ["abC"], {"max_tokens": 1}),
        (FORK, {}, {"max_paths": 1}, ["abCfG"], {"max_paths": 1}),
    ],
)
def test_turns_that_are_left_out(texts, facts, options, samples, left_out):
    packer = packer_of(texts, facts)
    assert [*map(written, packer.samples(SampleOptions(**options), LatestVersions()))] == samples
    assert dict(packer.left_out) == left_out


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("uniform", [[0, 0, 1, 0, 1], [0, 0, 0, 0, 1]]),
        ("branch_share", [[0, 0, 1, 0, 1 / 2], [0, 0, 0, 0, 1 / 2]]),
        ("rollout_mean", [[0, 0, 1 / 3, 0, 1 / 3], [0, 0, 0, 0, 1 / 3]]),
    ],
)
def test_loss_weights(weights, expected):
    assert [sample.loss_weights.tolist() for sample in pack(FORK, weights=weights)] == expected


def test_columns_line_up_where_a_fork_splits_a_completion():
    facts = {"0": {"version_spans": [VersionSpan(3, 0, 2), VersionSpan(4, 2, 3)]}, "1": {"weight_version": 5}}
    [tree] = pack(["aBCD", "abxY"], facts, layout="tree")
    assert written(tree) == "aBCDxY"
    assert tree.logprobs.tolist() == [0, -1, -2, -3, 0, -11]
    assert tree.weight_versions.tolist() == [-1, 3, 3, 4, -1, 5]
    assert tree.turn_spans == [(1, 2, 0), (2, 4, 0), (5, 6, 1)]
    given = {name: array for name in COLUMNS if (array := getattr(tree, name)) is not None}
    assert len(given) == 6 and all(array.dtype == COLUMNS[name].dtype for name, array in given.items())


def test_labels_follow_the_sessions_shape():
    compaction = PrefixBreak("compaction", against="2", position=0, expected_ids=[], found_ids=[])
    facts = {"1": {"opening": 1}, "3": {"opening": 2, "summary_id": "2", "prefix_break": compaction}}
    samples = pack(["aB", "xY", "abcD", "zdE"], facts, layout="turns")
    assert [sample.label for sample in samples] == ["main", "subagent", "summary", "main"]


@pytest.mark.parametrize(("layout", "ids"), [("packed", ["1.3", "2.1"]), ("tree", ["2.t7"])])
def test_an_id_names_the_same_sample_after_more_turns(layout, ids):
    samples, later = pack(FORK, layout=layout), packer_of([*FORK, "abcfghI"])
    assert [sample.sample_id for sample in samples] == ids
    assert [written(later.sample(sample_id)) for sample_id in ids] == [*map(written, samples)]


@pytest.mark.parametrize("sample_id", ["", "1", "9.1", "1.0", "1.2", "1.7", "1.-1", "1.x", "2.3"])
def test_an_id_that_names_no_sample(sample_id):
    with pytest.raises(LookupError):
        packer_of(FORK).sample(sample_id)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("packed", ["aBcDefG", "abcdE"]),
        ("turns", ["aB", "abcD", "abcdE", "abcdefG"]),
        ("tree", ["aBcDefG", "abcdE"]),
    ],
)
def test_a_sample_trains_one_model(layout, expected):
    facts = {name: {"model": "any", "served_model": "base"} for name in "013"} | {"2": {"model": "adapter"}}
    texts = ["aB", "abcD", "abcdE", "abcdefG"]
    samples = pack(texts, facts, layout=layout)
    assert [(written(each), each.model) for each in samples] == [
        (text, "adapter" if text == "abcdE" else "base") for text in expected
    ]
    assert [written(packer_of(texts, facts).sample(each.sample_id)) for each in samples] == expected
    for both_models in ("3.3", "3.t3"):
        with pytest.raises(LookupError):
            packer_of(texts, facts).sample(both_models)


@pytest.mark.parametrize("layout", ["packed", "turns", "tree"])
def test_forced_tokens_are_masked(layout):
    facts = {"0": {"forced": [(1, 3)], "version_spans": [VersionSpan(3, 0, 2), VersionSpan(4, 2, 4)]}}
    [sample] = pack(["aBCDE"], facts, layout=layout, weights="rollout_mean")
    assert written(sample) == "aBcdE"
    assert sample.logprobs.tolist() == [0, -1, 0, 0, -4]
    assert sample.loss_weights.tolist() == [0, 1 / 2, 0, 0, 1 / 2]
    assert sample.weight_versions.tolist() == [-1, 3, -1, -1, 4]
    assert sample.turn_spans == [(1, 2, 0), (4, 5, 0)]


def test_forced_tokens_are_masked_on_both_sides_of_a_fork():
    [tree] = pack(["aBCDE", "abcxY"], {"0": {"forced": [(1, 3)]}}, layout="tree")
    assert (written(tree), tree.logprobs.tolist()) == ("aBcdExY", [0, -1, 0, 0, -4, 0, -11])


@pytest.mark.parametrize(
    ("facts", "options", "reason"),
    [
        ({"kind": "aside"}, {}, "aside"),
        ({"in_policy": False}, {}, "other_model"),
        ({"after_finish": True}, {}, "after_finish"),
        ({"forced": [(0, 1)]}, {}, "forced"),
        ({"notes": ["constrained: a grammar"]}, {"exclude_notes": ["redone", "constrained"]}, "notes"),
    ],
)
def test_a_turn_is_left_out_for_what_it_is(facts, options, reason):
    packer = packer_of(CHAIN, {"1": facts})
    [sample] = packer.samples(SampleOptions(**options), LatestVersions())
    assert (written(sample), sample.notes, dict(packer.left_out)) == ("abC", [], {reason: 1})


def test_a_turn_of_schema_version_1_is_ordered_by_its_timestamp():
    session = StoredSession(session_id="rollout", created_at=0, finished_at=0.5)
    [sample] = Packer(session, Written(CHAIN, {})).samples(SampleOptions(), LatestVersions())
    assert written(sample) == "abC"


def test_staleness_counts_from_the_turns_own_model():
    models = ["slow", "fast", "unlisted"]
    packer = packer_of(["aB", "cD", "eF"], {str(at): {"model": name} for at, name in enumerate(models)})
    for fleet_version, fresh in ((9, ["slow"]), (1, ["slow", "unlisted"])):
        latest = LatestVersions(fleet_version, {"slow": 1, "fast": 5})
        assert [each.model for each in packer.samples(SampleOptions(max_staleness=1), latest)] == fresh


def test_the_path_that_ends_the_rollout_comes_before_a_longer_one():
    texts = [*CHAIN, "axY", "zZ"]
    facts = {"2": {"parent_id": "1"}, "3": {"opening": 1}}  # the harness trimmed turn 1; then a subagent ran
    assert [*map(written, pack(texts, facts, max_paths=1))] == ["axY"]


@pytest.mark.parametrize("outside", [{"kind": "aside"}, {"in_policy": False}])
def test_a_judge_changes_no_label_of_the_rollout(outside):
    facts = {
        "0": outside | {"opening": 1, "with_tools": True, "agent": "main"},
        "2": outside | {"opening": 2, "summary_id": "1"},  # it quotes the answer
    }
    roles = roles_of(Written(["xY", "aB", "zbC"], facts).turns)
    assert [(role.label == "main", role.agent == "main") for role in roles.values()] == [
        (False, False),
        (True, True),
        (False, False),
    ]


def test_the_policy_is_main_in_a_conversation_that_another_model_opened():
    [sample] = pack(CHAIN, {"0": {"in_policy": False}, "1": {"in_policy": True}})
    assert (written(sample), sample.label, sample.in_policy) == ("abcdE", "main", True)


def test_an_aside_supersedes_no_turn():
    assert [*map(written, pack(["aB", "aC", "acdE"], {name: {"kind": "aside"} for name in "12"}))] == ["aB"]
