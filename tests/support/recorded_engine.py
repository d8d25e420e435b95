"""A server that answers as a real vLLM once did. A request that is not in the recording gets a 404."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# The keys that decide an answer. Others may change without a new recording.
_DECISIVE = """messages tools prompt tokens token_ids kv_transfer_params add_generation_prompt stream sampling_params
generate_response logprobs top_logprobs return_tokens_as_token_ids routed_experts_prompt_start top_k top_p
temperature""".split()
_LARGE = ("/metrics", "/server_info")


def _decisive(request):
    kept = {name: request[name] for name in _DECISIVE if request.get(name) is not None}
    return kept | {name: _decisive(kept[name]) for name in kept.keys() & {"sampling_params"}}


def _key(path, request):
    return json.dumps([path, _decisive(request)], sort_keys=True)


def recording_of(exchanges):
    """From a tap's exchanges, the first answer to each request."""
    first = {}
    for each in exchanges:
        if each.status and each.path not in _LARGE:
            request = _decisive(each.request)
            entry = {
                "path": each.path,
                "request": request,
                "status": each.status,
                "reply": each.reply.decode(),
            }
            first.setdefault(_key(each.path, request), entry)
    return list(first.values())


@contextmanager
def replaying(recording):
    """Yields the server's URL."""
    answers = {_key(each["path"], each["request"]): each for each in recording}

    class Answer(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            request = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or b"{}")
            missing = {"status": 404, "reply": json.dumps({"error": {"message": f"not recorded: {request}"}})}
            found = answers.get(_key(self.path, request), missing)
            body = found["reply"].encode()
            self.send_response_only(found["status"])
            self.send_header(
                "content-type", "text/event-stream" if body.startswith(b"data:") else "application/json"
            )
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
