"""An agent loop on the openai SDK."""

import json
import math
import uuid

from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.real_engines.browse_tool import FORCED_CALLS, TOOLS
from tests.real_engines.tap import USER_HEADER
from tests.real_engines.vllm import MODEL


def chat(gateway, session_id, stream, **request):
    """One call's choices, assembled by the SDK if they were streamed."""
    reply = gateway.openai(session_id).chat.completions.create(
        model=MODEL, user=session_id, stream=stream, extra_headers={USER_HEADER: session_id}, **request
    )
    if not stream:
        return reply.choices
    state = ChatCompletionStreamState()
    # The SDK needs the choices to begin in order, and SGLang's need not.
    for chunk in sorted(reply, key=lambda chunk: chunk.choices[0].index if chunk.choices else math.inf):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices


def call_tools(gateway, session_id, stream, turns, engine="vllm"):
    """Runs tool turns, and returns the conversation up to the last tool result.

    It sends no seed: vLLM on the CPU dies when it splits the prefill of a seeded request, as a full batch does.
    """
    messages = [{"role": "user", "content": "Explore the site."}]
    salt = uuid.uuid4().hex  # no cache hit comes from another rollout or an earlier run
    for _ in range(turns):
        [choice] = chat(
            gateway,
            session_id,
            stream,
            messages=messages,
            tools=TOOLS,
            max_tokens=120,
            extra_body=FORCED_CALLS[engine] | {"cache_salt": salt},
        )
        assert choice.finish_reason == "tool_calls"
        [call] = choice.message.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        page = json.loads(call.function.arguments)["url"]
        messages += [
            {
                "role": "assistant",
                "content": choice.message.content,
                "tool_calls": [{"id": call.id, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": call.id, "content": f"The page {page} is empty."},
        ]
    return messages
