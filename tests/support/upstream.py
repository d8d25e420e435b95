"""A worker on a raw socket, for replies that no well-behaved server would send.

    marker = upstream.script(STREAM_HEAD, chunk(b"data: ...\\n\\n"), RESET)
    gateway.chat(session_id, messages, headers=marker)

Only /health and marked requests are answered; anything else gets 404.
"""

import contextlib
import socket
import socketserver
import struct
import threading
import uuid
from dataclasses import dataclass

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
RESET, CLOSE = "reset", "close"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole(body, status=200, headers=b"content-type: application/json\r\n"):
    return b"HTTP/1.1 %d X\r\n%scontent-length: %d\r\n\r\n%s" % (status, headers, len(body), body)


@dataclass
class Seen:
    target: str
    headers: dict
    body: bytes
    reused: bool  # whether its connection had served a request before


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        reused = False
        with contextlib.suppress(ConnectionError):
            while (request := self._read(reused)) and self._play(self.server.steps_for(request)):
                reused = True

    def _read(self, reused):
        if not (first := self.rfile.readline()):
            return None
        headers = {}
        while line := self.rfile.readline().strip():
            name, _, value = line.decode("latin-1").partition(":")
            headers[name.lower()] = value.strip()
        body = self.rfile.read(int(headers.get("content-length", 0)))
        return Seen(first.split()[1].decode(), headers, body, reused)

    def _play(self, steps):
        for step in steps:
            if isinstance(step, bytes):
                self.request.sendall(step)
            elif isinstance(step, threading.Event):
                step.wait(30)
            else:
                if step == RESET:
                    self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return False
        return True


class Upstream(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.unmarked = []
        self._scripts = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script(self, *steps, first=None):
        """Returns the headers that mark a request. The first attempt gets the steps in `first`, if given.

        A step is bytes to send, a threading.Event to wait for, RESET or CLOSE.
        """
        marker = uuid.uuid4().hex
        self._scripts[marker] = (first or steps, steps, [])
        return {"x-request-id": marker}

    def seen(self, marker):
        return self._scripts[marker["x-request-id"]][2]

    def steps_for(self, request):
        if request.target == "/health":
            return [whole(b"")]
        if (script := self._scripts.get(request.headers.get("x-request-id"))) is None:
            self.unmarked.append(request)
            return [whole(b'{"detail":"Not Found"}', 404)]
        first, later, seen = script
        seen.append(request)
        return first if len(seen) == 1 else later

    def shutdown_request(self, request):
        request.close()  # the default sends a FIN first, which would hide a reset
