"""Replays recorded exchanges with experts, masks and images against the simulator."""

import base64
import io
import json
import math
from pathlib import Path

import httpx
import numpy as np
import pytest

from gateway.simulator import Options, running
from tests.simulator.test_simulator_wire import documents, form

FIXTURES = Path(__file__).parents[1] / "fixtures" / "signals"
MOE = Options(model="moe", expert_layers=2, sampling_masks=True, scale_out=True)


def replay(name, options):
    """The simulator's documents, and the engine's."""
    recorded = json.loads((FIXTURES / f"{name}.json").read_text())
    request = recorded["request"]
    if "token_ids" in request:  # they come from a larger vocabulary
        request["token_ids"] = [id_ % 128 for id_ in request["token_ids"]]
    with running(options) as sim:
        response = httpx.post(sim.url + recorded["path"], json=request)
    assert response.status_code == recorded["status"]
    return documents(response.text), documents(recorded["reply"]), request


def experts_in(reply):
    return np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"])))


@pytest.mark.parametrize("name", ["chat-greedy", "chat-no-top-k"])
def test_a_server_with_masks_fails_a_call_that_has_none(name):
    ours, theirs, _ = replay(f"vllm-moe-{name}", MOE)
    assert ours == theirs


@pytest.mark.parametrize("name", ["chat", "chat-prompt-start"])
def test_the_chat_route_gives_the_rows_from_the_start_asked_for(name):
    [ours], [theirs], request = replay(f"vllm-moe-{name}", MOE)
    assert list(ours["choices"][0]) == list(theirs["choices"][0])
    for reply in (ours, theirs):
        rows = reply["usage"]["total_tokens"] - 1 - request.get("routed_experts_prompt_start", 0)
        assert (experts_in(reply).shape, experts_in(reply).dtype) == ((rows, 2, 2), np.uint8)


def test_a_chat_stream_has_no_experts():
    for events in replay("vllm-moe-chat-stream", MOE)[:2]:
        assert "routed_experts" not in json.dumps(events)


def test_the_token_route_streams_masks_and_ends_with_the_experts():
    ours, theirs, _ = replay("vllm-moe-generate-stream", MOE)
    assert list(map(form, ours)) == list(map(form, theirs))
    assert experts_in(ours[-1]).shape == experts_in(theirs[-1]).shape


def test_an_image_is_a_run_of_one_id_between_markers():
    [ours], [theirs], _ = replay("vllm-vision-chat", Options(model="vlm", vision=True))
    assert list(ours["choices"][0]) == list(theirs["choices"][0])
    for ids in (ours["prompt_token_ids"], theirs["prompt_token_ids"]):
        places = np.flatnonzero(np.array(ids) == max(ids, key=ids.count))
        assert set(np.diff(places)) == {1}


def test_sglang_gives_masked_logprobs_beside_the_plain_ones():
    for [reply] in replay("sglang-sampling-mask", Options(engine="sglang", model="smol"))[:2]:
        meta = reply["choices"][0]["meta_info"]
        columns = ("output_token_logprobs", "output_token_sampling_mask", "output_token_sampling_logprobs")
        for (plain, token, _), mask, masked in zip(*map(meta.get, columns), strict=True):
            assert (token in mask, len(mask)) == (True, 3)
            assert math.exp(plain) < math.exp(masked) <= 1
