"""A Ray actor that runs rollouts, and repeats what an outage breaks, as a harness and a trainer would."""

import time
import uuid

import httpx
import ray

from gateway.client import PaneError
from gateway.client.ray import find

TURNS = 3
PATIENCE_S = 60


def persistently(call):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return call()
        except (PaneError, httpx.TransportError, httpx.HTTPStatusError) as error:
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
            if (status or getattr(error, "status", None)) not in (None, 503) or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


@ray.remote(num_cpus=0, max_concurrency=8)
class Rollouts:
    def __init__(self):
        self.client = find().client()
        self.http = httpx.Client(trust_env=False, timeout=PATIENCE_S)
        self.stopping = False
        self.answered = []

    def run_groups(self, prefix, size, count=10_000):
        """Returns the session ids of each group."""
        groups = {}
        while len(groups) < count and not self.stopping:
            group = f"{prefix}-{len(groups)}"
            groups[group] = [persistently(lambda group=group: self.rollout(group)) for _ in range(size)]
        return groups

    def rollout(self, group):
        with self.client.session(group=group) as session:
            messages = []
            for _ in range(TURNS):
                messages.append({"role": "user", "content": f"Go on with {uuid.uuid4()}."})
                reply = persistently(lambda: self.turn(session, messages))
                messages.append({"role": "assistant", "content": reply})
                shard = session.base_url.partition("/sessions/")[0]
                self.answered.append((session.id, messages[-2]["content"], reply, shard, time.monotonic()))
                time.sleep(0.05)  # its tool runs
            persistently(lambda: session.finish(1.0))
        return session.id

    def turn(self, session, messages):
        reply = self.http.post(
            f"{session.base_url}/chat/completions",
            json={"model": "sim", "messages": messages},
            headers={"authorization": f"Bearer {session.api_key}"},
        )
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    def turns(self):
        return self.answered.copy()  # other threads append while Ray serializes

    def stop(self):
        self.stopping = True
