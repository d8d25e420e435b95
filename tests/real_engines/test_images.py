"""Rollouts with a new image in each turn, on SmolVLM in real vLLM, against transformers."""

import base64
import struct
import zlib

import pytest

from gateway.client import Client
from tests.real_engines import vllm
from tests.support.gateway import Gateway

SERVED = "vision"
COLOURS = {"red": b"\xff\0\0", "blue": b"\0\0\xff", "green": b"\0\xa0\0"}
QUESTION = {"type": "text", "text": "What colour is this image?"}
REQUEST = {"model": vllm.MODEL, "max_tokens": 6, "temperature": 1}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
LOOK = {"name": "look", "strict": True, "input_schema": NO_ARGUMENTS}
IMAGE_TOKENS = 67  # 64 placeholders and 3 markers
# Both sides compute in float32. The default limits allow for bfloat16, and a wrong image can stay within them.
LIMITS = {"max_mean_gap": 0.001, "max_token_gap": 0.01}


def square(pixel, side=32):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), (b"\0" + pixel * side) * side
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def in_base64(image):
    return base64.b64encode(image).decode()


IMAGES = [square(pixel) for pixel in COLOURS.values()]


def by_chat(gateway, session_id):
    """The second turn is streamed."""
    create, messages = gateway.openai(session_id).chat.completions.create, []
    for turn, image in enumerate(IMAGES):
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(image)}"}}
        messages.append({"role": "user", "content": [part, QUESTION]})
        reply = create(messages=messages, stream=turn == 1, **REQUEST)
        if turn == 1:
            text = "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        else:
            text = reply.choices[0].message.content
        messages.append({"role": "assistant", "content": text})


def image_block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)},
    }


def by_messages(gateway, session_id):
    messages = []
    for image in IMAGES:
        messages.append({"role": "user", "content": [image_block(image), QUESTION]})
        reply = gateway.post(f"/sessions/{session_id}/v1/messages", messages=messages, **REQUEST)
        messages.append({"role": "assistant", "content": reply["content"]})


def by_tool_results(gateway, session_id):
    """Messages again, with the later images in tool results. This model calls a tool only when it is made to."""
    path = f"/sessions/{session_id}/v1/messages"
    messages = [{"role": "user", "content": [image_block(IMAGES[0]), QUESTION]}]
    forced = {"tool_choice": {"type": "tool", "name": "look"}, "max_tokens": 60, "temperature": 0}
    for image in IMAGES[1:]:
        content = gateway.post(path, messages=messages, tools=[LOOK], **REQUEST | forced)["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [image_block(image)]}
        messages += [
            {"role": "assistant", "content": content},
            {"role": "user", "content": [result, QUESTION]},
        ]
    gateway.post(path, messages=messages, tools=[LOOK], **REQUEST)


HARNESSES = {"chat": by_chat, "messages": by_messages, "tool-results": by_tool_results}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, own_vllm_url):
    with Gateway(tmp_path_factory.mktemp("gateway"), [own_vllm_url], "--bridge-timeout-s=300") as gateway:
        gateway.http.timeout = 300
        for name, roll_out in HARNESSES.items():
            roll_out(gateway, name)
        yield gateway


@pytest.fixture(scope="module")
def client(gateway):
    with Client(gateway.url) as client:
        yield client


@pytest.fixture(scope="module")
def recomputed(client):
    """Transformers' logprobs for each rollout, and for the first with its images in the wrong order."""
    given = {}
    for name in HARNESSES:
        [sample] = client.samples(name)
        images = list(map(in_base64, client.media(sample)))
        given[name] = {
            "token_ids": sample.token_ids.tolist(),
            "images": images,
            "processing": vllm.IMAGE_PROCESSING,
        }
    given["reversed"] = given["chat"] | {"images": given["chat"]["images"][::-1]}
    return dict(zip(given, vllm.by_transformers(vllm.VISION, list(given.values())), strict=True))


@pytest.mark.parametrize("name", HARNESSES)
def test_a_rollout_is_one_sample_with_all_its_images(gateway, client, name):
    turns = [(trace["problems"], trace["prefix_break"], trace["bridged"]) for trace in gateway.traces(name)]
    assert turns == [([], None, False), ([], None, True), ([], None, True)]
    [sample] = client.samples(name)
    assert len(sample.trace_ids) == len(IMAGES)
    assert client.media(sample) == IMAGES
    [listed] = gateway.samples(name)
    ranges = [listed["token_ids"][each["offset"] :][: each["length"]] for each in listed["media"]]
    assert ranges == [ranges[0]] * len(IMAGES)
    assert len(ranges[0]) == IMAGE_TOKENS


@pytest.mark.parametrize("name", ["chat", "messages"])
def test_transformers_passes_the_logprob_check(client, recomputed, capsys, name):
    check = client.logprob_check(client.samples(name), [recomputed[name]], **LIMITS)
    with capsys.disabled():
        print(f"\n{name}: mean gap {check.mean_gap:.1e}, largest gap {check.max_gap:.1e}")
    assert check.ok, check.detail


def test_after_tool_results_only_the_forced_calls_differ_from_transformers(client, recomputed):
    [sample], logprobs = client.samples("tool-results"), recomputed["tool-results"]
    assert client.logprob_check([sample], [logprobs]).cause == "constrained"
    start, end, _ = sample.turn_spans[-1]
    assert logprobs[start:end] == pytest.approx(sample.logprobs[start:end], abs=0.01)


def test_the_check_fails_with_the_images_in_the_wrong_order(client, recomputed):
    assert not client.logprob_check(client.samples("chat"), [recomputed["reversed"]], **LIMITS).ok
