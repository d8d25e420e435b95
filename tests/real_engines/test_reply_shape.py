"""A harness sees through the gateway what it would see from vLLM itself."""

import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import httpx
import pytest

from tests.real_engines.browse_tool import FORCED_CALL, TOOLS
from tests.real_engines.tap import reply_objects
from tests.real_engines.vllm import MODEL

# Without a stop at the end-of-turn token, every reply ends with the same kind of event.
SHORT = {"max_tokens": 4, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Name a colour."}], **SHORT}
TEXT = {"prompt": ["The capital of France is", "One, two,"], **SHORT}
TOOL_CALL = {"messages": CHAT["messages"], "tools": TOOLS, "max_tokens": 120, **FORCED_CALL}
USAGE = {"stream_options": {"include_usage": True}}

PLAIN = {
    "chat": CHAT,
    "chat-two-choices": CHAT | {"n": 2, "temperature": 0.1},
    "chat-own-logprobs": CHAT | {"logprobs": True, "top_logprobs": 2},
    "chat-own-ids": CHAT | {"return_token_ids": True},
    "chat-hidden-reasoning": CHAT | {"include_reasoning": False},
    "chat-tool-call": TOOL_CALL,
    "text": TEXT,
    "text-own-ids": TEXT | {"return_token_ids": True},
    "text-echo": TEXT | {"echo": True},
    "text-unknown-model": TEXT | {"model": "absent"},
}
REQUESTS = {
    **PLAIN,
    **{f"{name}-streamed": request | {"stream": True} for name, request in PLAIN.items()},
    "chat-streamed-with-usage": CHAT | {"stream": True} | USAGE,
    "text-streamed-with-usage": TEXT | {"stream": True} | USAGE,
}


def shape(value, path=""):
    """Each field's path and type, without the values and the lengths of lists."""
    # With include_reasoning off, vLLM writes a null reasoning into content deltas, which no client can tell from none.
    if value and isinstance(value, dict):
        return {
            line
            for key, item in value.items()
            if (key, item) != ("reasoning", None)
            for line in shape(item, f"{path}.{key}")
        }
    if value and isinstance(value, list):
        return {line for item in value for line in shape(item, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def outline(response):
    """The fields of each choice's kinds of event, in order. vLLM interleaves choices as they come."""
    events = defaultdict(list)
    for event in reply_objects(response.content):
        events[tuple(choice["index"] for choice in event.get("choices", []))].append(shape(event))
    return {
        f"status {response.status_code}",
        f"content type {response.headers['content-type']}",
        f"ends with [DONE]: {response.text.rstrip().endswith('[DONE]')}",
        *(
            f"choices {list(choices)}, kind {number}, {line}"
            for choices, shapes in events.items()
            for number, (kind, _) in enumerate(groupby(shapes))
            for line in kind
        ),
    }


@pytest.fixture(scope="module")
def replies(gateway, vllm_url):
    """For each request, the reply through the gateway and the reply straight from vLLM."""

    def post(base_url, request):
        route = "chat/completions" if "messages" in request else "completions"
        body = {"model": MODEL, "temperature": 0, "seed": 1, "cache_salt": uuid.uuid4().hex} | request
        return httpx.post(f"{base_url}/v1/{route}", json=body, timeout=300, trust_env=False)

    post(gateway.url, CHAT)  # the gateway learns the worker's fingerprint from its replies
    with ThreadPoolExecutor(8) as pool:
        running = {
            name: [pool.submit(post, url, request) for url in (f"{gateway.url}/sessions/{name}", vllm_url)]
            for name, request in REQUESTS.items()
        }
        return {name: [future.result() for future in pair] for name, pair in running.items()}


@pytest.mark.parametrize("name", REQUESTS)
def test_reply_has_the_shape_of_a_direct_one(replies, name):
    relayed, direct = replies[name]
    assert direct.status_code == (404 if "unknown-model" in name else 200)
    added, lost = outline(relayed) - outline(direct), outline(direct) - outline(relayed)
    assert not (added or lost), f"the gateway added {sorted(added)} and lost {sorted(lost)}"
