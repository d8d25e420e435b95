"""A harness that keeps its history in any dialect, and what the simulator must have sampled for its samples."""

import base64
import copy
import json
import random

import numpy as np

from gateway.client import Client
from gateway.simulator.images import Image, with_pixels
from gateway.simulator.policy import Scorer
from tests.support.calls import documents_in

LOOK = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
_SCHEMA = {"type": "object", "properties": {}}
_TOOLS = {
    "chat/completions": {"type": "function", "function": {"name": "look", "parameters": _SCHEMA}},
    "messages": {"name": "look", "input_schema": _SCHEMA},
    "responses": {"type": "function", "name": "look", "parameters": _SCHEMA},
}


def screenshot(seed):
    return b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(3000)


class Rollout:
    def __init__(self, gateway, session_id, route="chat/completions", stream=False, *, tools=False):
        self.gateway, self.session_id, self.route, self.stream = gateway, session_id, route, stream
        self.keys = {"tools": [_TOOLS[route]]} if tools else {}
        self.history = []

    def fork(self):
        other = copy.copy(self)
        other.history = copy.deepcopy(self.history)
        return other

    def part(self, given):
        """Of text, of an image's bytes, or as it is."""
        if isinstance(given, dict):
            return given
        if isinstance(given, str):
            return {"type": "input_text" if self.route == "responses" else "text", "text": given}
        data = base64.b64encode(given).decode()
        if self.route == "messages":
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        url = f"data:image/png;base64,{data}"
        if self.route == "responses":
            return {"type": "input_image", "image_url": url}
        return {"type": "image_url", "image_url": {"url": url}}

    def say(self, *parts, **keys):
        return self._turn({"role": "user", "content": [*map(self.part, parts)]}, keys)

    def answer_call(self, *parts, **keys):
        last, content = self.history[-1], [*map(self.part, parts)]
        if self.route == "responses":
            result = {"type": "function_call_output", "call_id": last["call_id"], "output": content}
        elif self.route == "messages":
            block = {"type": "tool_result", "tool_use_id": last["content"][-1]["id"], "content": content}
            result = {"role": "user", "content": [block]}
        else:
            result = {"role": "tool", "tool_call_id": last["tool_calls"][0]["id"], "content": content}
        return self._turn(result, keys)

    def send(self, history, **keys):
        ask = {"input": history} if self.route == "responses" else {"messages": history, "max_tokens": 200}
        return self.gateway.http.post(
            f"/sessions/{self.session_id}/v1/{self.route}",
            json=ask | {"stream": self.stream} | self.keys | keys,
            headers={"x-request-id": self.session_id},
        )

    def _turn(self, message, keys):
        """Returns the reply's documents. Of a stream, only the text is kept in the history."""
        response = self.send([*self.history, message], **keys)
        assert response.status_code == 200, response.text
        lines = [line for line in response.content.splitlines() if line.startswith((b"data:", b"{"))]
        documents = [each for each in documents_in(b"\n".join(lines)) if each != "[DONE]"]
        self.history += [message, *self._said(documents)]
        return documents

    def _said(self, documents):
        last = documents[-1]
        if self.route == "responses":
            return last.get("response", last)["output"]
        if not self.stream:
            is_chat = "choices" in last
            return [
                last["choices"][0]["message"]
                if is_chat
                else {"role": "assistant", "content": last["content"]}
            ]
        deltas = [each.get("delta") or {} for each in documents]
        deltas += [
            part["delta"] for each in documents for part in each.get("choices", ()) if not part["index"]
        ]
        return [
            {"role": "assistant", "content": "".join(d.get("text") or d.get("content") or "" for d in deltas)}
        ]

    def traces(self):
        return self.gateway.traces(self.session_id)

    def breaks(self):
        return sum(trace["prefix_break"] is not None for trace in self.traces())

    def samples(self, **options):
        with Client(self.gateway.url) as client:
            return client.samples(self.session_id, **options)

    def bodies(self, sim):
        """Of its calls that ran the model."""
        calls = [call for call in sim.requests() if call["headers"].get("x-request-id") == self.session_id]
        return [json.loads(base64.b64decode(call["body_base64"])) | {"tapped": call} for call in calls]


def context_of(sample):
    """As a trainer would rebuild it, from the sample alone."""
    images = [Image(each["sha256"], each["offset"], each["length"]) for each in sample.media]
    return with_pixels(sample.token_ids.tolist(), images)


def assert_scores_again(sample, weights="v0"):
    scorer, trained = Scorer([]), sample.loss_mask.astype(bool)
    scored = np.array([scorer.score(token, weights) for token in context_of(sample)])
    assert trained.any()
    assert sample.logprobs[trained].tolist() == scored[trained].tolist()
