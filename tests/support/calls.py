"""One model call in each of its forms: chat or completions, streamed or not."""

import base64
import json
from dataclasses import dataclass

import httpx
import pytest


@dataclass(frozen=True)
class Form:
    route: str
    stream: bool

    def __str__(self):
        return self.route.split("/")[0] + ("-stream" if self.stream else "")

    @property
    def chat(self):
        return self.route == "chat/completions"

    def body(self, text="Hello", **keys):
        ask = {"messages": [{"role": "user", "content": text}]} if self.chat else {"prompt": text}
        return ask | {"stream": self.stream, "max_tokens": 200} | keys

    def path(self, session_id):
        return f"/sessions/{session_id}/v1/{self.route}"

    def send(self, gateway, session_id, body, headers=None):
        """Through the gateway, marked with the session id unless `headers` has a marker."""
        headers = {"x-request-id": session_id} | (headers or {})
        return _post(gateway.http, self.path(session_id), body, headers)

    def send_directly(self, gateway, sim, body):
        return _post(gateway.http, f"{sim.url}/v1/{self.route}", body, {})


FORMS = [Form(route, stream) for route in ("chat/completions", "completions") for stream in (False, True)]
CHAT, CHAT_STREAM, COMPLETIONS, COMPLETIONS_STREAM = FORMS


def each_form(forms=FORMS):
    return pytest.mark.parametrize("form", forms, ids=str)


@dataclass
class Answer:
    status: int
    headers: httpx.Headers
    content: bytes
    broken: bool  # the connection ended before the body did

    @property
    def documents(self):
        return documents_in(self.content)

    @property
    def error(self):
        return self.documents[-1]["error"]


def documents_in(content):
    """The events of a stream, or the one document of a body."""
    if not content.startswith(b"data:"):
        return [json.loads(content)]
    payloads = [line.removeprefix(b"data:").strip() for line in content.splitlines() if line]
    return ["[DONE]" if payload == b"[DONE]" else json.loads(payload) for payload in payloads]


def _post(http, url, body, headers):
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"content-type": "application/json"} | headers
    chunks, broken = [], False
    with http.stream("POST", url, content=content, headers=headers) as response:
        try:
            for chunk in response.iter_raw():
                chunks.append(chunk)
        except httpx.RemoteProtocolError:
            broken = True
    return Answer(response.status_code, response.headers, b"".join(chunks), broken)


def tapped(sim, marker):
    """The simulator's calls that carried this X-Request-Id, each with its raw `body`."""
    calls = [call for call in sim.requests() if call["headers"].get("x-request-id") == marker]
    return [call | {"body": base64.b64decode(call["body_base64"])} for call in calls]


def assert_recorded_exactly(gateway, sim, session_id):
    """The session holds one trainable trace per choice that the simulator sampled. Returns the traces."""
    traces = gateway.traces(session_id)
    choices = tapped(sim, session_id)[-1]["choices"]
    assert len(traces) == len(choices) > 0
    for trace, choice in zip(traces, choices, strict=True):
        assert (trace["trainable"], trace["problems"]) == (True, [])
        assert trace["prompt_token_ids"] == choice["prompt_token_ids"]
        assert trace["completion_token_ids"] == choice["token_ids"]
        assert trace["logprobs"] == choice["logprobs"]
    return traces
