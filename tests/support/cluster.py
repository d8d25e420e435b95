"""A shared gateway with simulated workers of one test's own. The weights of version N are named "vN"."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httptools

from gateway.simulator import Options, Simulator
from gateway.simulator.policy import Scorer
from tests.support.calls import CHAT, Answer, tapped
from tests.support.gateway import eventually


class Cluster:
    def __init__(self, gateway):
        self.gateway = gateway
        self.sims = {}  # by worker id
        self.ended = []
        self.pool = ThreadPoolExecutor(32)

    def add(self, worker_id, version=0, **options):
        sim = self.sims[worker_id] = Simulator(Options(weights=f"v{version}", **options))
        self.gateway.post("/admin/workers", url=sim.url, worker_id=worker_id, weight_version=version)
        eventually(lambda: self.worker(worker_id)["exact_tokens"])  # its self-test is then out of the way
        return sim

    def replace(self, worker_id, **options):
        """A new process at the address of a killed one, with the weights that it began with."""
        old = self.sims[worker_id]
        old.close()
        self.ended.append(old)
        sim = self.sims[worker_id] = Simulator(Options(**vars(old.options) | {"port": old.port} | options))
        return sim

    def worker(self, worker_id):
        return next(w for w in self.gateway.get("/admin/workers") if w["worker_id"] == worker_id)

    def load(self, version, workers=None):
        for worker_id in workers or self.sims:
            self.sims[worker_id].configure(weights=f"v{version}")

    def pause(self, mode="turn", **keys):
        return self.gateway.post("/admin/pause", mode=mode, **keys)

    def resume(self, version, **keys):
        return self.gateway.post("/admin/resume", weight_version=version, **keys)

    def load_and_resume(self, version, **keys):
        self.load(version, keys.get("workers"))
        return self.resume(version, **keys)

    def swap(self, version, **keys):
        self.pause(workers=keys.get("workers"))
        return self.load_and_resume(version, **keys)

    def drain(self, worker_id, **keys):
        return self.gateway.post(f"/admin/workers/{worker_id}/drain", **keys)

    def restore(self, worker_id, **keys):
        return self.gateway.post(f"/admin/workers/{worker_id}/restore", **keys)

    def start(self, session_id, form=CHAT, text="Hello", **keys):
        """The future answer."""
        return self.pool.submit(form.send, self.gateway, session_id, form.body(text, **keys))

    def start_running(self, sim, session_id, form=CHAT):
        """Returns once the turn has two tokens. It goes on at `sim.release(session_id)`; a redo does not stop."""
        sim.script(hold=session_id, hold_at=2)
        answer = self.start(session_id, form)
        sim.wait(hold=session_id)
        return answer

    def start_held(self, session_id, form=CHAT):
        """Returns once the request waits at the gate."""
        before = self.gateway.get("/health")["held_requests"]
        answer = self.start(session_id, form)
        self.wait_until_held(before + 1)
        return answer

    def wait_until_held(self, count):
        eventually(lambda: self.gateway.get("/health")["held_requests"] == count)

    def turn(self, session_id=None, text="Hello", **keys):
        """Takes a turn that must succeed, and returns its trace."""
        session_id = session_id or f"session-{uuid.uuid4().hex}"
        return self.trace_of(session_id, self.start(session_id, text=text, **keys))

    def trace_of(self, session_id, future):
        """The session's last trace, once the harness has had a faultless answer."""
        answer = future.result(30)
        assert (answer.status, answer.broken) == (200, False), answer.content
        assert b'"error"' not in answer.content
        return self.gateway.traces(session_id)[-1]

    def calls(self, session_id):
        return [call for sim in (*self.ended, *self.sims.values()) for call in tapped(sim, session_id)]


@contextmanager
def cluster_on(gateway):
    cluster = Cluster(gateway)
    try:
        yield cluster
    finally:
        for worker_id in cluster.sims:
            gateway.http.delete(f"/admin/workers/{worker_id}")
        list(cluster.pool.map(Simulator.close, cluster.sims.values()))
        cluster.resume(0)
        cluster.pool.shutdown()


def counts(report):
    """How many turns a pause or a drain let finish, cut and froze."""
    return report["finished"], report["cut"], report["frozen"]


def logprobs_under(versions, prompt_ids, completion_ids):
    scorer = Scorer(prompt_ids)
    return [scorer.score(id_, f"v{version}") for id_, version in zip(completion_ids, versions, strict=True)]


def assert_sampled_by(trace, version):
    """The trace says so, and scoring it again agrees."""
    assert (trace["trainable"], trace["problems"], trace["weight_version"]) == (True, [], version)
    ids = trace["completion_token_ids"]
    assert trace["logprobs"] == logprobs_under([version] * len(ids), trace["prompt_token_ids"], ids)


async def light_post(gateway, path, body):
    """A client that is cheap enough to run a thousand of. Cancelling it hangs up."""
    content, chunks, complete = json.dumps(body).encode(), [], []

    class Events:
        on_body = chunks.append

        def on_message_complete(self):
            complete.append(True)

    parser = httptools.HttpResponseParser(Events())
    url = gateway.http.base_url
    reader, writer = await asyncio.open_connection(url.host, url.port)
    try:
        head = f"POST {path} HTTP/1.1\r\nhost: {url.host}:{url.port}\r\ncontent-type: application/json\r\n"
        writer.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
        while not complete and (data := await reader.read(1 << 16)):
            parser.feed_data(data)
    finally:
        writer.close()
    return Answer(parser.get_status_code(), {}, b"".join(chunks), not complete)
