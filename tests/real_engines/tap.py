"""An HTTP tap that stands between the gateway and an engine and keeps what passed.

It shares no code with the gateway, so it can judge what the gateway stored.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

HOP_HEADERS = {"connection", "content-length", "host", "transfer-encoding"}
USER_HEADER = "x-tap-user"  # names the caller on vLLM's token route, whose requests have no `user`
TOKEN_ROUTE = "/inference/v1/generate"


def reply_objects(reply: bytes) -> list[dict[str, Any]]:
    """The JSON events of a stream, or a plain reply as a list of one."""
    if not reply.startswith(b"data: "):
        return [json.loads(reply)]
    return [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]


@dataclass
class Tokens:
    prompt_token_ids: list[int] = field(default_factory=list)
    completion_token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass
class Exchange:
    path: str
    user: str | None
    request: dict[str, Any]
    reply: bytearray = field(default_factory=bytearray)
    status: int | None = None

    def tokens(self) -> list[Tokens]:
        """What the engine sent for each choice, in the order of the choices."""
        choices: dict[int, Tokens] = defaultdict(Tokens)
        for part in reply_objects(bytes(self.reply)):
            for choice in part["choices"]:
                tokens = choices[choice["index"]]
                if prompt := choice.get("prompt_token_ids") or part.get("prompt_token_ids"):
                    tokens.prompt_token_ids = prompt
                tokens.completion_token_ids += choice.get("token_ids") or []
                logprobs = choice.get("logprobs") or {}
                tokens.logprobs += [entry["logprob"] for entry in logprobs.get("content") or []]
                tokens.logprobs += logprobs.get("token_logprobs") or []
            extension = part.get("sglext") or {}
            for index, ids in enumerate(extension.get("output_ids") or []):
                choices[index].prompt_token_ids = extension["input_ids"]
                choices[index].completion_token_ids = ids
        if self.path == TOKEN_ROUTE:
            for tokens in choices.values():
                tokens.prompt_token_ids = tokens.prompt_token_ids or self.request["token_ids"]
        if self.request.get("echo") and "prompt" in self.request:
            # An echoed prompt's logprobs come first. SGLang leaves them out for `logprobs: 0`.
            for tokens in choices.values():
                if len(tokens.logprobs) > len(tokens.completion_token_ids):
                    del tokens.logprobs[: len(tokens.prompt_token_ids)]
        return [choices[index] for index in sorted(choices)]


@dataclass
class Tap:
    url: str
    exchanges: list[Exchange]

    def exchanges_of(self, user: str) -> list[Exchange]:
        """The harness's generating calls under this name, oldest first.

        The gateway's audits repeat such a call for one token, and are left out.
        """
        return [
            exchange
            for exchange in self.exchanges
            if exchange.user == user
            and exchange.path.endswith(("/completions", TOKEN_ROUTE))
            and exchange.request.get("max_tokens") != 1
        ]


@contextmanager
def tapping(upstream_url: str) -> Iterator[Tap]:
    exchanges: list[Exchange] = []

    class Forward(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = json.loads(body or b"{}")
            exchange = Exchange(
                urlsplit(self.path).path, request.get("user") or self.headers[USER_HEADER], request
            )
            exchanges.append(exchange)
            upstream = HTTPConnection(urlsplit(upstream_url).netloc)
            try:
                headers = {k: v for k, v in self.headers.items() if k.lower() not in HOP_HEADERS}
                upstream.request(self.command, self.path, body or None, headers)
                response = upstream.getresponse()
                exchange.status = response.status
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                while data := response.read1():
                    exchange.reply += data
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if response.chunked else data)
                if response.chunked:
                    self.wfile.write(b"0\r\n\r\n")
            finally:
                upstream.close()

        do_GET = do_POST = forward

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Tap(f"http://127.0.0.1:{server.server_port}", exchanges)
        finally:
            server.shutdown()
