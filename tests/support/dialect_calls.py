"""A first turn in each of the three dialects, streamed or not."""

from typing import NamedTuple

import pytest


class DialectCall(NamedTuple):
    route: str
    stream: bool

    def __str__(self):
        return self.route.split("/")[0] + "-stream" * self.stream

    def send(self, gateway, session_id, text="Hello", headers=None, **keys):
        """Returns once the whole reply has come."""
        if self.route == "responses":
            ask = {"input": text}
        else:
            ask = {"messages": [{"role": "user", "content": text}], "max_tokens": 200}
        body = ask | {"stream": self.stream} | keys
        path = f"/sessions/{session_id}/v1/{self.route}"
        return gateway.http.post(path, json=body, headers=headers).raise_for_status()


CALLS = [
    DialectCall(route, stream)
    for route in ("chat/completions", "messages", "responses")
    for stream in (False, True)
]
in_each_dialect = pytest.mark.parametrize("call", CALLS, ids=str)
