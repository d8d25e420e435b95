"""Rollouts under swaps, skipped loads, drains, deaths, removals and disconnects.

Every trainable token is scored again under its version.
"""

import asyncio
import json
import time
from collections import Counter
from random import Random

import pytest

from tests.support.calls import CHAT
from tests.support.cluster import cluster_on, light_post, logprobs_under
from tests.support.gateway import Gateway, eventually
from tests.support.metrics import Scrape

pytestmark = pytest.mark.slow  # seeded sweeps through a gateway

MODES = ["turn", "rollout", "rewind", "continue"]
# So scoring again also finds a stale hit. Counting hits would not do: an attempt that was cut may still reach a
# slow engine after the swap, under its old salt, but nobody reads its tokens.
SPOILED_BY_STALE_CACHE = {"stale_cache_spoils": True}


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    def gateway(stream):
        flags = ("--stream", stream, "--stream-keepalive-s", "0.1", "--health-interval-s", "0.1")
        return Gateway(tmp_path_factory.mktemp(stream), [], *flags)

    with gateway("live") as live, gateway("whole") as whole:
        yield {"live": live, "whole": whole}


class Harness:
    def __init__(self, gateway):
        self.gateway = gateway
        self.sent = Counter()  # by session, without those that it gave up on
        self.answered = 0
        self.errors = []

    async def rollout(self, session_id, turns, stream, patience_s=None):
        messages = []
        for _ in range(turns):
            messages.append({"role": "user", "content": "Go on with the work, one step at a time."})
            body = {"messages": messages, "stream": stream}
            try:
                answer = await asyncio.wait_for(
                    light_post(self.gateway, CHAT.path(session_id), body), patience_s
                )
            except TimeoutError:
                break
            self.sent[session_id] += 1
            if answer.status != 200 or answer.broken or b'"error"' in answer.content:
                self.errors.append((stream, answer.content))
                break
            self.answered += 1
            messages.append({"role": "assistant", "content": content_of(answer.content, stream)})
        await light_post(self.gateway, f"/sessions/{session_id}/finish", {})


def content_of(content, stream):
    if not stream:
        return json.loads(content)["choices"][0]["message"]["content"]
    assert content.endswith(b"data: [DONE]\n\n")
    events = [json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


def versions_of(trace):
    spans = [(span["version"], span["end"] - span["start"]) for span in trace["version_spans"]]
    spans = spans or [(trace["weight_version"], len(trace["completion_token_ids"]))]
    return [version for version, length in spans for _ in range(length)]


def checked_traces(cluster, harness, session_ids):
    """Nothing is left running, nothing is missing, and no token has a wrong version."""
    gateway = cluster.gateway
    eventually(lambda: not any(worker["active_requests"] for worker in gateway.get("/admin/workers")))
    cluster.wait_until_held(0)
    assert Scrape(gateway)("pane_requests_in_flight") == 0
    for sim in cluster.sims.values():
        sim.wait(running=0, waiting=0)
    traces = gateway.post("/traces/query", session_ids=session_ids)
    assert Counter(trace["session_id"] for trace in traces) >= harness.sent
    for trace in traces:
        if trace["trainable"]:
            ids = trace["prompt_token_ids"], trace["completion_token_ids"]
            assert trace["logprobs"] == logprobs_under(versions_of(trace), *ids), trace
        elif trace["status"] == "complete":
            assert [problem.split(":")[0] for problem in trace["problems"]] == ["mixed_versions"]
    assert sum(trace["status"] == "complete" for trace in traces) >= harness.answered
    return traces


def upset(cluster, random):
    """What a trainer and bad luck do to three workers, of which one is always left."""
    steps = [
        *MODES,
        *MODES,
        "drain",
        "drain",
        "death",
        "death",
        "skip",
        "skip",
        "unloaded restart",
        "removal",
    ]
    random.shuffle(steps)
    for version, step in enumerate(steps, 1):
        time.sleep(random.uniform(0, 0.08))
        one, other = random.sample(sorted(cluster.sims), 2)
        timeout_s = random.choice([0, 0.02, 0.1])
        death = None
        if step == "death" or random.random() < 0.2:
            sim, delay_s = cluster.sims[other], random.uniform(0, 0.05)
            death = cluster.pool.submit(lambda sim, delay_s: (time.sleep(delay_s), sim.kill()), sim, delay_s)
        if step == "drain":
            cluster.drain(one, timeout_s=timeout_s, warm=random.random() < 0.5)
            cluster.load(version, [one])
            cluster.restore(one, weight_version=version)
        elif step in ("skip", "unloaded restart", "removal"):
            if death:
                death.result()
                revive(cluster, other, version - 1)
                death = None
            leave_behind(cluster, random, step, one, version)
        elif step in MODES:
            workers = random.choice([None, None, [one]])
            cluster.pause(step, timeout_s=timeout_s, workers=workers)
            cluster.load(version, workers)
            time.sleep(random.uniform(0, 0.02))  # whatever still runs now gets the wrong weights
            cluster.resume(version, workers=workers)
        if death:
            death.result()
            revive(cluster, other, version)


def leave_behind(cluster, random, how, worker_id, version):
    """The others get this version. One worker comes to hold older weights, and nobody tells Pane."""
    gateway, others = cluster.gateway, sorted(set(cluster.sims) - {worker_id})
    if how == "removal":
        gateway.http.delete(f"/admin/workers/{worker_id}").raise_for_status()
    cluster.pause(random.choice(MODES), timeout_s=0.05)
    cluster.load(version, None if how == "unloaded restart" else others)
    cluster.resume(version)
    if how == "removal":
        gateway.post("/admin/workers", url=cluster.sims[worker_id].url, worker_id=worker_id)
    elif how == "unloaded restart":
        cluster.sims[worker_id].kill()
        eventually(lambda: not cluster.worker(worker_id)["healthy"])
        cluster.replace(worker_id)
        eventually(lambda: cluster.worker(worker_id)["healthy"])
    time.sleep(0.1)  # for turns to reach it, if they can
    assert not cluster.worker(worker_id)["in_service"]
    cluster.load(version, [worker_id])
    eventually(lambda: cluster.worker(worker_id)["in_service"])


def revive(cluster, worker_id, version):
    eventually(lambda: not cluster.worker(worker_id)["healthy"])
    cluster.replace(worker_id)
    eventually(lambda: cluster.worker(worker_id)["healthy"])
    cluster.drain(worker_id, timeout_s=0)
    cluster.load(version, [worker_id])
    cluster.restore(worker_id, weight_version=version)


@pytest.mark.parametrize("stream, seed", [("live", 1), ("whole", 2)])
async def test_no_turn_has_a_wrong_version_no_slot_leaks_and_no_request_hangs(
    gateways, session_id, stream, seed
):
    with cluster_on(gateways[stream]) as cluster:
        options = {"token_delay_s": 0.004, "reply_words": 6, **SPOILED_BY_STALE_CACHE}
        cluster.add("spans", return_weight_versions=True, **options)
        cluster.add("no-metric", start_time_metric=False, **options)
        cluster.add("no-dev-mode", dev_mode=False, start_time_metric=seed == 1, **options)
        harness, session_ids = Harness(cluster.gateway), []
        trainer = asyncio.create_task(asyncio.to_thread(upset, cluster, Random(seed)))

        async def keep_rolling_out(random):
            while not trainer.done():
                session_ids.append(f"{session_id}-{len(session_ids)}")
                patience_s = random.uniform(0, 0.1) if random.random() < 0.25 else None
                await harness.rollout(
                    session_ids[-1], random.randint(1, 3), random.random() < 0.5, patience_s
                )

        async with asyncio.timeout(60):
            await asyncio.gather(trainer, *(keep_rolling_out(Random(f"{seed} {n}")) for n in range(12)))
        traces = checked_traces(cluster, harness, session_ids)
        assert all(
            streamed and stream == "live" and b"turn_lost" in error for streamed, error in harness.errors
        )
        assert len({trace["weight_version"] for trace in traces if trace["trainable"]}) > 4
        assert any(trace["status"] == "client_gone" for trace in traces)
        assert any(note.startswith("redone") for trace in traces for note in trace["notes"])
        assert sum(worker["open_sessions"] for worker in cluster.gateway.get("/admin/workers")) == 0


async def test_a_thousand_rollouts_see_no_error_across_twenty_swaps_and_a_death(gateways, session_id):
    with cluster_on(gateways["whole"]) as cluster:
        for worker_id in "abc":
            options = {"token_delay_s": 0.005, "reply_words": 2, "tap": False, **SPOILED_BY_STALE_CACHE}
            cluster.add(worker_id, return_weight_versions=True, **options)
        harness, session_ids = Harness(cluster.gateway), [f"{session_id}-{n}" for n in range(1000)]
        # Each swap lets more rollouts begin and holds one, so that it meets running turns however fast the machine is.
        begun, reports = [], []
        for version in range(1, 21):
            hold = f"{session_id}-swap-{version}"
            cluster.sims["a"].script(hold=hold, hold_at=1)
            for number, name in enumerate(session_ids[version - 1 :: 20]):
                begun.append(asyncio.create_task(harness.rollout(name, 2, stream=number % 2 == 0)))
            target = harness.answered + 10
            while harness.answered < target and not harness.errors:
                await asyncio.sleep(0.002)
            await asyncio.to_thread(cluster.sims["a"].wait, hold)
            if version == 10:
                cluster.sims["c"].kill()
            reports.append(await asyncio.to_thread(cluster.pause, MODES[version % 4], timeout_s=0.2))
            await asyncio.to_thread(cluster.load_and_resume, version)
            cluster.sims["a"].release(hold)
        await asyncio.gather(*begun)
        assert (harness.errors, harness.answered) == ([], 2000)
        traces = checked_traces(cluster, harness, session_ids)
        assert len(traces) == 2000
        assert all(sum(report[outcome] for report in reports) for outcome in ("finished", "cut", "frozen"))
        assert not cluster.worker("c")["healthy"]
