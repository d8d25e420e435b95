"""Rollouts on a mixture of experts, and the checks of their samples against transformers' figures.

They run on real vLLM, and again on a recording of it.
"""

import numpy as np

from gateway.client import Client

TURNS, TOKENS_EACH, TOP = 3, 3, 5
SAMPLING = {"temperature": 0.8, "top_k": 8, "top_p": 0.7}  # which often leaves fewer than TOP
FLAGS = ("--logprobs-mode=processed_logprobs", "--audit-rate=0", "--bridge-timeout-s=300")
# Masks take vLLM's token route. Without them a turn goes by the chat route.
RECORDED = {
    "with-masks": ["routed_experts", "sampling_mask", f"top_logprobs={TOP}"],
    "without-masks": ["routed_experts", f"top_logprobs={TOP}"],
}
# The first fills a block of the prefix cache, so that later turns have positions which are not computed again.
QUESTIONS = ("Go on: " + " ".join(map(str, range(40))), "And then?", "Why?")
TOLERANCE = 1e-3


def roll_out(gateway, name):
    """Returns the rollout's only sample. The second turn is streamed."""
    gateway.post("/sessions", session_id=name, record=RECORDED[name], sampling_params=SAMPLING)
    create, messages = gateway.openai(name).chat.completions.create, []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": f"{question} ({name})"})
        reply = create(model="smol", messages=messages, max_tokens=TOKENS_EACH, stream=turn == 1)
        if turn == 1:
            text = "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        else:
            text = reply.choices[0].message.content
            assert not getattr(reply.choices[0], "routed_experts", None)
            assert reply.choices[0].logprobs is None
        messages.append({"role": "assistant", "content": text})
    traces = gateway.traces(name)
    flaws = [(trace["problems"], trace["prefix_break"]) for trace in traces]
    assert flaws == [([], None)] * TURNS, flaws
    assert traces[-1]["cached_tokens"] > 0
    with Client(gateway.url) as client:
        [sample] = client.samples(name)
    assert sample.loss_mask.sum() == TURNS * TOKENS_EACH
    return sample


def check_experts(sample, figures):
    assert sample.token_ids.tolist() == figures["token_ids"]
    assert len(np.unique(np.sort(figures["experts"]), axis=0)) > 5  # or any alignment would pass
    assert np.sort(sample.routed_experts).tolist() == np.sort(figures["experts"]).tolist()


def check_masks(sample, figures):
    """A trainer that keeps only the mask's logits gets the recorded logprob."""
    trained = np.flatnonzero(sample.loss_mask)
    masks = np.split(sample.sampling_mask_ids, sample.sampling_mask_offsets[1:-1])
    for at, mask, ids, logits in zip(trained, masks, figures["top_ids"], figures["top_logits"], strict=True):
        logit_of = dict(zip(ids, np.divide(logits, SAMPLING["temperature"]), strict=True))
        logprob = logit_of[sample.token_ids[at]] - np.logaddexp.reduce([logit_of[token] for token in mask])
        assert abs(logprob - sample.logprobs[at]) < TOLERANCE


def check_top_logprobs(sample, figures):
    rows = zip(
        sample.top_token_ids, sample.top_logprobs, figures["top_ids"], figures["top_logits"], strict=True
    )
    for ids, logprobs, true_ids, logits in rows:
        expected = _after_sampling(logits)[:TOP]
        assert ids[: len(expected)].tolist() == true_ids[: len(expected)]
        np.testing.assert_allclose(logprobs[: len(expected)], expected, atol=TOLERANCE)
        assert not np.exp(logprobs[len(expected) :]).any()


def _after_sampling(logits):
    """The logprobs of the tokens that top_k and top_p keep, likeliest first."""
    scaled = np.divide(logits[: SAMPLING["top_k"]], SAMPLING["temperature"])
    shares = np.exp(scaled - np.logaddexp.reduce(scaled))
    kept = scaled[shares.cumsum() - shares < SAMPLING["top_p"]]
    return kept - np.logaddexp.reduce(kept)
