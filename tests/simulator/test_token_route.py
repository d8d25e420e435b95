"""Render, generate and derender, and continuing a turn from its first ids."""

import httpx
import pytest

from gateway.simulator import Options, running

OPTIONS = Options(scale_out=True, thinking=True, noncanonical=0.3)
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}},
}
ASK = {
    "messages": [{"role": "user", "content": "Hello"}],
    "tools": [TOOL],
    "logprobs": True,
    "top_logprobs": 3,
}


@pytest.fixture(scope="module")
def posts():
    """To each of two simulators."""
    with running(OPTIONS) as first, running(OPTIONS) as second, httpx.Client() as client:
        yield [
            lambda path, body, sim=sim: client.post(sim.url + path, json=body).raise_for_status().json()
            for sim in (first, second)
        ]


def test_the_three_steps_give_what_the_chat_route_gives(posts):
    post = posts[0]
    [chat] = post("/v1/chat/completions", ASK | {"return_token_ids": True})["choices"]
    generated = post("/inference/v1/generate", post("/v1/chat/completions/render", ASK))
    body = {"model": "sim", "generate_response": generated, "chat_request": ASK}
    [parsed] = post("/v1/chat/completions/derender", body)["choices"]
    for choice in (chat, parsed):
        del choice["message"]["tool_calls"][0]["id"]
    assert all(parsed[key] == chat[key] for key in ("message", "token_ids", "logprobs"))


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0},
        {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}},
        {"sim": {"text": "the the the first page"}},
    ],
)
def test_a_turn_goes_on_from_its_first_ids_on_another_simulator(posts, keys):
    first, second = posts
    ask = ASK | keys | {"return_token_ids": True}
    whole = first("/v1/chat/completions", ask)
    ids, rendered = whole["choices"][0]["token_ids"], second("/v1/chat/completions/render", ask)
    for cut in (0, 1, 2, len(ids) // 2, len(ids) - 1):
        prompt = whole["prompt_token_ids"] + ids[:cut]
        by_chat = second("/v1/chat/completions", ask | {"kv_transfer_params": {"prompt_token_ids": prompt}})
        by_tokens = second("/inference/v1/generate", rendered | {"token_ids": prompt})
        assert by_chat["choices"][0]["token_ids"] == by_tokens["choices"][0]["token_ids"] == ids[cut:]
