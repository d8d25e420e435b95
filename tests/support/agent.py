"""A tool-using harness on the real SDKs, in each dialect. Its tool answers with whatever the test gives."""

import json
from typing import NamedTuple

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "look", "parameters": PARAMETERS}


class Said(NamedTuple):
    text: str
    calls: list  # each one's name and arguments


class Way(NamedTuple):
    dialect: str
    stream: bool

    def __str__(self):
        return self.dialect + "-stream" * self.stream


WAYS = [Way(dialect, stream) for dialect in ("chat", "messages", "responses") for stream in (False, True)]
in_each_way = pytest.mark.parametrize("way", WAYS, ids=str)


class Agent:
    def __init__(self, gateway, session_id, way=WAYS[0], system="You are an agent.", task="Fix it.", **keys):
        self.gateway, self.session_id, self.way, self.system, self.keys = (
            gateway,
            session_id,
            way,
            system,
            keys,
        )
        self.history = [{"role": "user", "content": task}]

    def turn(self, result="Fine."):
        """Asks the model, and answers each of its calls with `result`."""
        return getattr(self, f"_{self.way.dialect}")(result)

    def run(self, *results):
        return [self.turn(result) for result in results]

    def _chat(self, result):
        messages = [{"role": "system", "content": self.system}, *self.history]
        tools = [{"type": "function", "function": FUNCTION}]
        reply = self.gateway.openai(self.session_id).chat.completions.create(
            model="sim", messages=messages, tools=tools, stream=self.way.stream, extra_body=self.keys
        )
        if self.way.stream:
            state = ChatCompletionStreamState()
            for chunk in reply:
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        message = reply.choices[0].message
        calls = [
            {
                "id": each.id,
                "type": "function",
                "function": {"name": each.function.name, "arguments": each.function.arguments},
            }
            for each in message.tool_calls or ()
        ]
        self.history.append(
            {"role": "assistant", "content": message.content} | ({"tool_calls": calls} if calls else {})
        )
        self.history += [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
        return Said(
            message.content or "",
            [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls],
        )

    def _messages(self, result):
        url = f"{self.gateway.url}/sessions/{self.session_id}"
        messages = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
        tools = [{"name": "look", "input_schema": PARAMETERS}]
        ask = {
            "model": "sim",
            "max_tokens": 500,
            "system": self.system,
            "messages": self.history,
            "tools": tools,
        }
        if self.way.stream:
            with messages.stream(**ask) as stream:
                blocks = stream.get_final_message().content
        else:
            blocks = messages.create(**ask).content
        calls = [block for block in blocks if block.type == "tool_use"]
        self.history.append(
            {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in blocks]}
        )
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
        self.history += [{"role": "user", "content": results}] * bool(results)
        return Said(
            "".join(block.text for block in blocks if block.type == "text"),
            [(call.name, call.input) for call in calls],
        )

    def _responses(self, result):
        reply = self.gateway.openai(self.session_id).responses.create(
            model="sim",
            instructions=self.system,
            input=self.history,
            tools=[{"type": "function", **FUNCTION}],
            stream=self.way.stream,
        )
        if self.way.stream:
            reply = list(reply)[-1].response
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        self.history += [
            {"type": "function_call_output", "call_id": call.call_id, "output": result} for call in calls
        ]
        return Said(reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls])
