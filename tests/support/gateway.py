"""A real gateway for a test to talk to."""

import re
import time

import httpx
import psutil

from gateway.runtime.local import LocalGateway
from tests.support.memory import peak_mib

FRONT_FLAGS = ("--shards=3", "--front-port=0")


class _ToShard(httpx.HTTPTransport):
    """Follows a front's 307. httpx would drop the key on the way, which a harness sends straight to its shard."""

    def handle_request(self, request):
        response = super().handle_request(request)
        if response.status_code != 307:
            return response
        response.close()
        request.url = httpx.URL(response.headers["location"])
        request.headers["host"] = request.url.netloc.decode()
        return super().handle_request(request)


class Gateway(LocalGateway):
    """`with Gateway(tmp_path, [worker_url], *flags) as gateway:`. If it has a front, `url` is the front's."""

    max_mib = 1000  # for each of its processes, whatever the test does to it
    default_flags = ()  # `pytest --front` puts FRONT_FLAGS here

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if self.default_flags and not any(
            each.startswith(("--shards", "--role", "--join")) for each in self._flags
        ):
            self._flags += [*self.default_flags, f"--db={self.db}"]
            self.db = self.db.with_stem("pane-0")  # what a test stores beforehand goes to the first shard
        # Parallel tests delay each other's loops, and py-spy would add to the load and hold its target still.
        if "STALL_ORDER" not in self._env:
            self._env.setdefault("PANE_STALL_THRESHOLD_S", "5")

    def start(self):
        super().start()
        if front := re.search(r"the front of all shards is at http://\S+:(\d+)", self.log_path.read_text()):
            self._flags += [f"--port={self.port}", f"--front-port={front[1]}"]  # for a restart
            self.port = int(front[1])
        transport = _ToShard(verify=False)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, transport=transport)
        if key := self._env.get("PANE_ADMIN_KEY"):
            self.http.headers["authorization"] = f"Bearer {key}"
        if front:
            eventually(lambda: len(self.get("/admin/shards")) == len(self.shard_urls))
        return self

    def stop(self):
        if hasattr(self, "http"):
            self.http.close()
        peak = peak_mib(self) if self.process.poll() is None else 0
        super().stop()
        assert peak < self.max_mib, f"one of the gateway's processes grew to {peak} MiB"

    def restart(self):
        self.stop()
        self.start()

    def clear(self):
        """Removes every worker and session, and ends any pause at version 0."""
        for worker in self.get("/admin/workers"):
            self.http.delete(f"/admin/workers/{worker['worker_id']}").raise_for_status()
        self.post("/admin/resume", weight_version=0)
        while sessions := self.get("/sessions", limit=1000):
            self.post("/sessions/batch_delete", session_ids=[session["session_id"] for session in sessions])

    def openai(self, session_id, **options):
        import openai

        options = {"api_key": "unused", "max_retries": 0} | options
        return openai.OpenAI(base_url=f"{self.url}/sessions/{session_id}/v1", **options)

    def chat(self, session_id, messages, headers=None, **body):
        path = f"/sessions/{session_id}/v1/chat/completions"
        return self.http.post(path, json={"messages": messages, **body}, headers=headers)

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def traces(self, session_id):
        return self.get(f"/sessions/{session_id}/traces")

    def samples(self, session_id, **options):
        return self.get(f"/sessions/{session_id}/samples", **options)

    def child(self, name):
        """The live "relay", "recorder" or "api" process."""

        def find():
            for child in psutil.Process(self.process.pid).children():
                try:
                    if f"gateway.{name}" in child.cmdline():
                        return child
                except psutil.Error:
                    pass
            return None

        return eventually(find)


def eventually(condition, timeout_s=20):
    """Polls until `condition()` is true, and returns it."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
