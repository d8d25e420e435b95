"""Exact tokens over images. The simulator's logprobs depend on the pixels, so scoring again proves the ranges."""

import hashlib
import itertools

import pytest

from tests.support.dialect_calls import in_each_dialect
from tests.support.rollouts import LOOK, Rollout, assert_scores_again, screenshot

CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
SHOTS = [screenshot(seed) for seed in range(4)]


@pytest.fixture(scope="module")
def gateway(plain_gateway):
    """With no worker but each test's own."""
    yield plain_gateway
    plain_gateway.clear()


def serve(cluster, **options):
    return cluster.add("w", **{"vision": True, "scale_out": True, "noncanonical": 0.3} | options)


def paths(rollout, sim):
    return [body["tapped"]["path"] for body in rollout.bodies(sim)]


def media_of(rollout):
    return [sample["media"] for sample in rollout.gateway.samples(rollout.session_id)]


def hashes(images):
    return [hashlib.sha256(image).hexdigest() for image in images]


def assert_one_sample(rollout, images):
    assert rollout.breaks() == 0
    [sample], [media] = rollout.samples(), media_of(rollout)
    assert len(sample.trace_ids) == len(rollout.traces())
    assert [(each["sha256"], each["mime"]) for each in media] == [
        (sha, "image/png") for sha in hashes(images)
    ]
    assert_scores_again(sample)


@in_each_dialect
def test_a_screenshot_in_each_turn_gives_one_sample(cluster, session_id, call):
    serve(cluster)
    rollout = Rollout(cluster.gateway, session_id, *call)
    rollout.say(SHOTS[0], "Look.")
    rollout.say("Compare.", SHOTS[1], SHOTS[2])
    rollout.say("Think.")
    rollout.say(SHOTS[0])
    assert_one_sample(rollout, [*SHOTS[:3], SHOTS[0]])
    assert cluster.gateway.http.get(f"/media/{hashes(SHOTS)[1]}").content == SHOTS[1]


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
def test_so_does_a_screenshot_in_each_tool_result(cluster, session_id, route):
    serve(cluster).script(text=LOOK, times=3)
    rollout = Rollout(cluster.gateway, session_id, route, tools=True)
    rollout.say("Begin.")
    for shot in SHOTS[:3]:
        rollout.answer_call("The screen.", shot)
    assert_one_sample(rollout, SHOTS[:3])


def test_choices_and_forks_each_keep_their_own_images(cluster, session_id):
    serve(cluster)
    rollout = Rollout(cluster.gateway, session_id)
    rollout.say(SHOTS[0], n=2)
    for shot in SHOTS[1:3]:
        rollout.fork().say(shot)
    listed = sorted([each["sha256"] for each in media] for media in media_of(rollout))
    assert listed == sorted(map(hashes, [SHOTS[:1], SHOTS[:2], [SHOTS[0], SHOTS[2]]]))
    for sample in (*rollout.samples(), *rollout.samples(layout="turns")):
        assert_scores_again(sample)


def test_another_image_of_the_same_length_is_another_context(cluster, session_id):
    serve(cluster, noncanonical=0)
    shots = map(screenshot, itertools.count(100))
    twin = next(shot for shot in shots if hashes([shot])[0][0] == hashes(SHOTS)[0][0])
    rollout = Rollout(cluster.gateway, session_id)
    rollout.say(SHOTS[0])
    rollout.history[0]["content"] = [rollout.part(twin)]
    rollout.say("Go on.")
    first, second = rollout.traces()
    assert second["prompt_token_ids"][: len(first["prompt_token_ids"])] == first["prompt_token_ids"]
    samples = rollout.samples()
    assert len(samples) == 2
    for sample in samples:
        assert_scores_again(sample)


def test_a_harness_may_drop_its_old_screenshots(cluster, session_id):
    serve(cluster)
    rollout = Rollout(cluster.gateway, session_id)
    rollout.say(SHOTS[0])
    rollout.say(SHOTS[1])
    rollout.history[0]["content"] = "An old screenshot."
    rollout.say(SHOTS[2])
    rollout.say(SHOTS[3])
    assert [[each["sha256"] for each in media] for media in media_of(rollout)] == [
        hashes(SHOTS[:2]),
        hashes(SHOTS[1:]),
    ]
    for sample in rollout.samples():
        assert_scores_again(sample)


def test_a_wrong_expansion_falls_back_to_the_chat_route(cluster, session_id):
    sim, rollout = serve(cluster), Rollout(cluster.gateway, session_id)
    rollout.say(SHOTS[0])
    sim.configure(surplus_image_tokens=1)
    rollout.say(SHOTS[1])
    assert paths(rollout, sim) == [GENERATE, GENERATE, CHAT]
    trace, [sampled] = rollout.traces()[1], rollout.bodies(sim)[-1]["tapped"]["choices"]
    assert (trace["bridged"], trace["trainable"]) == (False, True)
    assert (trace["prompt_token_ids"], trace["logprobs"]) == (
        sampled["prompt_token_ids"],
        sampled["logprobs"],
    )
    assert media_of(rollout)[-1][-1]["offset"] is None


def test_bridges_come_back_after_a_turn_by_the_chat_route(cluster, session_id):
    sim, rollout = serve(cluster, noncanonical=0), Rollout(cluster.gateway, session_id)
    for shot, surplus in zip(SHOTS, (0, 1, 0, 0), strict=True):
        sim.configure(surplus_image_tokens=surplus)
        rollout.say(shot)
    assert [trace["bridged"] for trace in rollout.traces()] == [False, False, False, True]
    assert_one_sample(rollout, SHOTS)


def test_a_sampled_image_token_does_not_take_an_images_place(cluster, session_id):
    sim, rollout = serve(cluster), Rollout(cluster.gateway, session_id)
    sim.script(text="I see <|image|> here.")
    rollout.say(SHOTS[0])
    rollout.say(SHOTS[1])
    trace, [sampled] = rollout.traces()[1], rollout.bodies(sim)[-1]["tapped"]["choices"]
    assert paths(rollout, sim)[-1] == CHAT
    assert (trace["bridged"], trace["prompt_token_ids"]) == (False, sampled["prompt_token_ids"])


@pytest.mark.parametrize(
    "options", [{"scale_out": False}, {"surplus_image_tokens": 1}, {"engine": "sglang"}], ids=str
)
def test_without_a_sound_token_route_the_model_still_sees_every_image(cluster, session_id, options):
    sim, rollout = serve(cluster, noncanonical=0, **options), Rollout(cluster.gateway, session_id)
    for shot in SHOTS[:2]:
        rollout.say(shot)
    assert paths(rollout, sim) == [CHAT, CHAT]
    assert not any(body["tapped"]["pretokenized"] for body in rollout.bodies(sim))
    [media] = media_of(rollout)
    assert [(each["sha256"], each["offset"]) for each in media] == [(sha, None) for sha in hashes(SHOTS[:2])]


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}, "image"),
        ({"type": "input_audio", "input_audio": {"data": "UklGRgAAAABXQVZF", "format": "wav"}}, "audio"),
        ({"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}}, "audio"),
        ({"type": "video_url", "video_url": {"url": "https://example.invalid/a.mp4"}}, "video"),
    ],
)
def test_media_whose_bytes_are_not_kept_never_pass_as_text(cluster, session_id, part, kind):
    serve(cluster, noncanonical=0)
    rollout = Rollout(cluster.gateway, session_id)
    rollout.say("Begin.")
    rollout.say("Take this.", part)
    rollout.say("Go on.")
    [sample], [[media]] = rollout.samples(), media_of(rollout)
    assert (media["sha256"], media["mime"].partition("/")[0]) == (None, kind)
    assert "media_not_stored" in sample.notes
    [kept] = rollout.samples(exclude_notes="media_not_stored")
    assert len(kept.trace_ids) == 1
