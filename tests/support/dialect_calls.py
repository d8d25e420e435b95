"""A model call in each of the three dialects, streamed or not."""

from typing import NamedTuple

import pytest


class DialectCall(NamedTuple):
    route: str
    stream: bool

    def __str__(self):
        return self.route.split("/")[0] + "-stream" * self.stream

    def send(self, gateway, session_id, text="Hello", headers=None, **keys):
        """Returns once the whole reply has come. `text` may be a list, of the user's and the model's by turns."""
        texts = [text] if isinstance(text, str) else text
        messages = [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(texts)]
        ask = {"input": messages} if self.route == "responses" else {"messages": messages, "max_tokens": 200}
        body = ask | {"stream": self.stream} | keys
        path = f"/sessions/{session_id}/v1/{self.route}"
        return gateway.http.post(path, json=body, headers=headers).raise_for_status()


CALLS = [
    DialectCall(route, stream)
    for route in ("chat/completions", "messages", "responses")
    for stream in (False, True)
]
in_each_dialect = pytest.mark.parametrize("call", CALLS, ids=str)
