"""Other trainers' formats and importance weights, on samples small enough to work out."""

import dataclasses

import numpy as np
import pytest

from gateway.client import Sample, Segment, converters, importance_weights


def sample_of(mask, session_id="rollout", **changes):
    mask = np.array(mask, np.uint8)
    sample = Sample(
        sample_id="sample",
        session_id=session_id,
        group=None,
        label="main",
        trace_ids=[],
        reward=1.0,
        turn_rewards=[],
        may_lack_turns=False,
        token_ids=np.arange(10, 10 + len(mask), dtype=np.int32),
        loss_mask=mask,
        logprobs=-np.arange(len(mask), dtype=float) * mask,
        weight_versions=mask.astype(int) - 1,
        loss_weights=mask.astype(float),
        turn_spans=[],
        position_ids=None,
        segments=None,
    )
    return dataclasses.replace(sample, **changes)


TWO_TURNS = sample_of([0, 0, 1, 1, 0, 1])
WEIGHTED = dataclasses.replace(TWO_TURNS, loss_weights=np.array([0, 0, 1, 1, 0, 0.5]))
TREE = sample_of([0, 0, 1, 1, 1], segments=[Segment(0, 2, -1), Segment(2, 4, 0), Segment(4, 5, 0)])
UNWEIGHTED = [converters.to_verl, converters.to_slime, lambda sample: converters.to_trl([sample])]


def test_verl():
    assert converters.to_verl(TWO_TURNS) == {
        "metrics": {},
        "prompt_ids": [10, 11],
        "response_ids": [12, 13, 14, 15],
        "response_mask": [1, 1, 0, 1],
        "response_logprobs": [-2, -3, 0, -5],
    }


def test_slime():
    assert converters.to_slime(TWO_TURNS) == {
        "rollout_id": converters.to_slime(sample_of([0, 1]))["rollout_id"],  # of the same session
        "tokens": [10, 11, 12, 13, 14, 15],
        "response_length": 4,
        "loss_mask": [1, 1, 0, 1],
        "rollout_log_probs": [-2, -3, 0, -5],
    }


def test_trl():
    assert converters.to_trl(iter([TWO_TURNS, sample_of([0, 1])])) == {
        "prompt_ids": [[10, 11], [10]],
        "completion_ids": [[12, 13, 14, 15], [11]],
        "logprobs": [[-2, -3, 0, -5], [-1]],
        "env_mask": [[1, 1, 0, 1], [1]],
    }


def test_tinker_is_shifted_by_one_and_keeps_the_weights():
    assert converters.to_tinker(WEIGHTED, 2.0) == {
        "model_input": [10, 11, 12, 13, 14],
        "loss_fn_inputs": {
            "target_tokens": [11, 12, 13, 14, 15],
            "logprobs": [0, -2, -3, 0, -5],
            "advantages": [0, 2, 2, 0, 1],
        },
    }
    assert converters.to_tinker(WEIGHTED, np.arange(6))["loss_fn_inputs"]["advantages"] == [0, 2, 3, 0, 2.5]
    for advantage in (np.nan, [1.0] * 5):
        with pytest.raises(ValueError, match="advantage"):
            converters.to_tinker(WEIGHTED, advantage)


@pytest.mark.parametrize("convert", [*UNWEIGHTED, lambda sample: converters.to_tinker(sample, 1.0)])
def test_a_tree_or_a_sample_without_a_prompt_is_refused(convert):
    with pytest.raises(ValueError, match="cannot hold a tree"):
        convert(TREE)
    with pytest.raises(ValueError, match="needs a prompt"):
        convert(sample_of([1, 1]))


@pytest.mark.parametrize("convert", UNWEIGHTED)
def test_weights_are_not_dropped(convert):
    with pytest.raises(ValueError, match="no place for loss weights"):
        convert(WEIGHTED)


def test_a_branch_sees_its_ancestors_and_not_its_sibling():
    assert TREE.attention_mask().tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 1, 1, 1, 0],
        [1, 1, 0, 0, 1],
    ]
    assert TREE.logit_positions().tolist() == [-1, 0, 1, 2, 1]
    assert (TWO_TURNS.attention_mask() == np.tri(6)).all()
    assert TWO_TURNS.logit_positions().tolist() == [-1, 0, 1, 2, 3, 4]


def weights_for(*rollouts, **limits):
    """Each rollout is a session id and the ratios of one sample's trained tokens."""
    samples = [sample_of([0] + [1] * len(ratios), session_id) for session_id, ratios in rollouts]
    logprobs = [
        s.logprobs + np.log([np.nan, *ratios]) for s, (_, ratios) in zip(samples, rollouts, strict=True)
    ]
    return np.concatenate(importance_weights(samples, logprobs, **limits))


def test_importance_weights_are_plain_ratios_within_the_limits():
    assert weights_for(("a", [1, 1.5, 0.5])) == pytest.approx([0, 1, 1.5, 0.5])


def test_a_token_is_capped():
    assert weights_for(("a", [8, 1 / 8])) == pytest.approx([0, 2, 1 / 8])


def test_a_rollout_is_clipped_over_all_its_samples_and_apart_from_others():
    weights = weights_for(("a", [8]), ("b", [0.1, 0.1]), ("a", [2]), rollout_clip=(0.5, 2), token_cap=10)
    assert weights == pytest.approx([0, 4, 0, 0.5, 0.5, 0, 1])


def test_importance_weights_refuse_bad_input():
    with pytest.raises(ValueError, match="position 2 of sample sample is nan"):
        weights_for(("a", [1, np.nan]))
    with pytest.raises(ValueError, match="rollout_clip"):
        weights_for(("a", [1]), rollout_clip=(2, 1))
    with pytest.raises(ValueError, match="1 samples, but 0"):
        importance_weights([TWO_TURNS], [])


SAMPLED = dataclasses.replace(
    TWO_TURNS,
    sampling_mask_ids=np.array([12, 1, 13, 15, 2]),
    sampling_mask_offsets=np.array([0, 2, 3, 5]),
    top_token_ids=np.array([[12], [13], [2]]),
    top_logprobs=np.array([[-1.0], [0.0], [-0.5]]),
)
ROUTED = dataclasses.replace(TWO_TURNS, routed_experts=np.ones((5, 2, 2), np.int16))


def with_media(mime):
    return dataclasses.replace(TWO_TURNS, media=[{"sha256": "0", "mime": mime, "offset": 0, "length": 1}])


def test_signals_go_under_each_trainers_names():
    slime, trl = converters.to_slime(SAMPLED), converters.to_trl([SAMPLED, TWO_TURNS])
    assert slime["rollout_top_p_token_ids"] == [12, 1, 13, 15, 2]
    assert slime["rollout_top_p_token_offsets"] == [0, 2, 3, 3, 5]
    assert slime["rollout_topk_token_ids"] == [[12], [13], [0], [2]]
    assert slime["rollout_topk_log_probs"] == [[-1], [0], [0], [-0.5]]
    assert trl["output_sampling_mask"] == [[[12, 1], [13], [], [15, 2]], None]
    assert trl["output_sampler_logprobs"] == [[{12: -1}, {13: 0}, {}, {2: -0.5}], None]
    assert converters.to_verl(SAMPLED)["extra_fields"]["sampling_mask_offsets"] == [0, 2, 3, 5]
    assert converters.to_verl(ROUTED)["routed_experts"] is ROUTED.routed_experts
    assert converters.to_slime(ROUTED)["rollout_routed_experts"] is ROUTED.routed_experts
    assert converters.to_verl(with_media("image/png"), ["image"])["multi_modal_data"] == {"images": ["image"]}


@pytest.mark.parametrize(
    ("convert", "sample", "message"),
    [
        (converters.to_verl, with_media("image/png"), "1 images, but 0"),
        (lambda sample: converters.to_verl(sample, ["sound"]), with_media("audio/*"), "holds audio"),
        (converters.to_slime, with_media("image/png"), "holds image"),
        (lambda sample: converters.to_trl([sample]), with_media("image/png"), "holds image"),
        (lambda sample: converters.to_tinker(sample, 1), with_media("video/mp4"), "holds video"),
        (lambda sample: converters.to_trl([sample]), ROUTED, "no place for routed_experts"),
        (lambda sample: converters.to_tinker(sample, 1), SAMPLED, "no place for sampling_mask_ids"),
    ],
)
def test_media_and_signals_without_a_place_are_refused(convert, sample, message):
    with pytest.raises(ValueError, match=message):
        convert(sample)


def test_the_sampling_mask_cuts_a_copy_of_the_logits():
    logits = np.arange(48.0).reshape(3, 16)
    masked = SAMPLED.apply_sampling_mask(logits)
    assert masked[masked > -np.inf].tolist() == [1, 12, 29, 34, 47] and np.isfinite(logits).all()
    with pytest.raises(ValueError, match="3 trained tokens"):
        SAMPLED.apply_sampling_mask(np.zeros((6, 16)))
