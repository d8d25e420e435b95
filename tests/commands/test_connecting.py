"""What a command says when its call to the gateway fails."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateway.commands.cli import main

SESSIONS = (
    b'[{"session_id":"a","group":null,"metadata":{},"reward":null,"finished_at":null,"may_lack_turns":false}]'
)


@pytest.fixture(scope="module")
def server():
    """Lists one session, and gives every other request the status and body in `server.answer`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, body = (200, SESSIONS) if self.path == "/sessions" else server.answer
            self.send_response_only(status)
            self.send_header("x-pane-left-out", "{}")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("command", "answer", "message"),
    [
        ("stalls", (401, b""), "the gateway at URL refused the request; set PANE_ADMIN_KEY to its admin key"),
        ("report --limit=3", (502, b"no\x1b"), r"URL answered /report?limit=3 with 502: no\x1b"),
        ("status", (503, b"[]"), "URL did not answer /health as Pane does: Expected `object`, got `array`"),
        ("export a.jsonl", (404, b"gone"), "nothing was written: URL answered 404: gone"),
        ("export a.parquet", (404, b"gone"), "nothing was written: URL answered 404: gone"),
        (
            "export a.parquet",
            (200, b"\xff\xff"),
            "nothing was written: the answer of URL broke off (the Arrow stream was cut short); "
            "was a session deleted?",
        ),
    ],
)
def test_a_bad_answer_is_explained(server, capsys, tmp_path, monkeypatch, command, answer, message):
    monkeypatch.chdir(tmp_path)
    server.answer, url = answer, f"http://127.0.0.1:{server.server_port}"
    assert main([*command.split(), "--url", url]) == 2
    assert capsys.readouterr().err == f"pane: {message.replace('URL', url)}\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("first,second", "this command talks to one shard"),
        ("no-scheme", "cannot reach a gateway at no-scheme: "),
        ("http://127.0.0.1:port", "cannot reach a gateway at http://127.0.0.1:port: Invalid port"),
    ],
)
def test_a_bad_url_is_explained(capsys, url, message):
    assert main(["status", "--url", url]) == 2
    assert capsys.readouterr().err.startswith(f"pane: {message}")
