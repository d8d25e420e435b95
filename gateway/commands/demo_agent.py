"""The demo's agent: an ordinary tool loop. All that it knows of Pane is the session's base URL."""

import json
from collections.abc import Iterator
from typing import Any

import httpx

Json = dict[str, Any]

TOOL_RESULTS = {
    "list_files": "search.py page.py test_search.py",
    "run_tests": "1 test failed: the search result is not in the list",
    "read_file": "def search(page, value): return [line for line in page if value in line]",
}
TOOL_ARGUMENTS = {"read_file": {"path": {"type": "string", "enum": ["search.py", "page.py"]}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": TOOL_ARGUMENTS.get(name, {})},
        },
    }
    for name in TOOL_RESULTS
]


def turns(
    http: httpx.Client, session_id: str, model: str, *, task: int, seed: int, stream: bool = False
) -> Iterator[Json]:
    """Yields each request before it is sent, so that the caller may change it or stop there."""
    messages: list[Json] = [{"role": "user", "content": f"Find the error in task {task} and fix the test."}]
    while True:
        request = {"model": model, "messages": messages, "tools": TOOLS, "seed": seed, "stream": stream}
        yield request
        reply = http.post(f"/sessions/{session_id}/v1/chat/completions", json=request)
        if reply.status_code == 400 and reply.json()["error"]["code"] == "budget_exhausted":
            return
        reply.raise_for_status()
        message = _streamed_message(reply.text) if stream else reply.json()["choices"][0]["message"]
        if not message.get("tool_calls"):
            return
        messages.append(message)
        for call in message["tool_calls"]:
            result = TOOL_RESULTS[call["function"]["name"]]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def _streamed_message(events: str) -> Json:
    content = ""
    calls: dict[int, Json] = {}
    for line in events.splitlines():
        if not line.startswith("data: {"):
            continue
        for choice in json.loads(line.removeprefix("data: "))["choices"]:
            content += choice["delta"].get("content") or ""
            for piece in choice["delta"].get("tool_calls") or ():
                blank = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(piece["index"], blank)["function"]
                for key in function:
                    function[key] += piece["function"].get(key) or ""
    return {"role": "assistant", "content": content, "tool_calls": list(calls.values())}
