"""Whatever is replayed, cut or deleted, a token is trained at most once, as the engine sampled it."""

import random
from collections import Counter

import pytest

from gateway.simulator.signals import routed_experts
from tests.support.cluster import logprobs_under
from tests.support.gateway import Gateway, eventually
from tests.support.rollouts import Rollout, assert_scores_again, context_of, screenshot

pytestmark = pytest.mark.slow  # seeded sweeps through a gateway

STEPS = 12
SIGNALS = "routed_experts sampling_mask_ids sampling_mask_offsets top_token_ids top_logprobs logprobs".split()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("replays"), [], "--cut-turns=continue", "--audit-rate=1") as gateway:
        yield gateway


def replay(gateway, source, name, **order):
    gateway.post("/sessions", session_id=name, replay={"session_id": source, **order})
    return Rollout(gateway, name)


class Run:
    """Each live turn has a text of its own, so a turn's tokens name the one time that they were sampled."""

    def __init__(self, cluster, seed):
        self.cluster, self.gateway, self.random = cluster, cluster.gateway, random.Random(seed)
        self.sim = cluster.add("a", scale_out=True)
        self.version, self.count = 0, 0
        self.prompts = {}  # what the harness said in each living session, turn by turn
        self.trained = Counter()

    def say(self, rollout, prompt):
        """False if the request was refused."""
        self.count += 1
        text = f"Reply number {self.count} is that the file has a fault in it."
        hold, cut_at = f"cut-{self.count}", self.random.choice([None, None, 2, 5])
        self.sim.script(text=text, match=prompt, **({"hold": hold, "hold_at": cut_at} if cut_at else {}))
        history = [*rollout.history, {"role": "user", "content": prompt}]
        answer = self.cluster.pool.submit(rollout.send, history)
        eventually(lambda: answer.done() or self.sim.state()["held"])
        if not answer.done():
            self.gateway.get("/health")
            assert self.cluster.pause("rewind")["cut"] == 1
            eventually(lambda: not self.sim.state()["held"])
            self.sim.script(text=text, match=prompt)
            self.version += 1
            self.cluster.load_and_resume(self.version)
        reply = answer.result(30)
        if self.sim.state()["scripts"]:  # the engine was not called, so its script is used up here
            self.sim.release(hold)
            self.use_up_script(prompt)
        if reply.status_code != 200:
            assert reply.json()["error"]["code"] == "replay_diverged"
            return False
        rollout.history = [*history, reply.json()["choices"][0]["message"]]
        self.prompts[rollout.session_id].append(prompt)
        return True

    def use_up_script(self, prompt):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2}
        self.gateway.http.post(f"{self.sim.url}/v1/chat/completions", json=body).raise_for_status()

    def step(self, name):
        choose, prompts = self.random.choice, []
        if self.prompts:
            source = choose(list(self.prompts))
            prompts = [each + choose(["", "", "", " Now."]) for each in self.prompts[source]]
            order = {
                "session_id": source,
                "train": choose([False, True]),
                "on_divergence": choose(["live", "follow", "refuse"]),
                "turns": self.random.randint(min(1, len(prompts)), len(prompts)),
            }
            created = self.gateway.http.post("/sessions", json={"session_id": name, "replay": order})
            if created.status_code == 409:
                return
            created.raise_for_status()
            if self.random.random() < 0.3:
                self.train_and_delete(source)
        rollout, self.prompts[name] = Rollout(self.gateway, name), []
        for prompt in [*prompts[:3], f"Go on, {name}."]:
            if not self.say(rollout, prompt):
                break
        if not self.prompts[name]:
            self.train_and_delete(name)

    def train_and_delete(self, name):
        sampled = {
            (*choice["prompt_token_ids"], *choice["token_ids"][: at + 1])
            for call in self.sim.requests()
            for choice in call["choices"]
            for at in range(len(choice["token_ids"]))
        }
        for sample in self.gateway.samples(name):
            ids = sample["token_ids"]
            for start, end, _ in sample["turn_spans"]:
                assert all(sample["loss_mask"][start:end])
                versions, logprobs = sample["weight_versions"][start:end], sample["logprobs"][start:end]
                assert logprobs == logprobs_under(versions, ids[:start], ids[start:end])
                assert all(tuple(ids[: at + 1]) in sampled for at in range(start, end))
                self.trained[tuple(ids[start:end])] += 1
            assert sum(sample["loss_mask"]) == sum(end - start for start, end, _ in sample["turn_spans"])
        self.gateway.http.delete(f"/sessions/{name}").raise_for_status()
        del self.prompts[name]


@pytest.mark.parametrize("seed", range(3))
def test_each_token_is_trained_at_most_once_as_it_was_sampled(cluster, seed):
    run = Run(cluster, seed)
    for step in range(STEPS):
        run.step(f"run-{seed}-{step}")
    for name in list(run.prompts):
        run.train_and_delete(name)
    assert set(run.trained.values()) == {1}
    assert run.version > 0


@pytest.mark.parametrize("train", [False, True])
def test_signals_and_images_outlive_the_source(cluster, session_id, train):
    gateway, shots = cluster.gateway, [screenshot(seed) for seed in range(3)]
    cluster.add("a", scale_out=True, vision=True, expert_layers=3, sampling_masks=True, noncanonical=0.3)
    record = ["routed_experts=2", "sampling_mask", "top_logprobs=3"]
    gateway.post("/sessions", session_id=session_id, record=record, sampling_params={"top_k": 6})
    source = Rollout(gateway, session_id)
    for shot in shots[:2]:
        source.say(shot)
    [recorded], fork = source.samples(), replay(gateway, session_id, f"{session_id}-fork", train=train)
    gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
    for shot in shots:
        fork.say(shot)
    assert [(trace["problems"], trace["prefix_break"]) for trace in fork.traces()] == [([], None)] * 3
    [sample] = fork.samples()
    assert sample.routed_experts.tolist() == routed_experts("v0", context_of(sample)[:-1], 3, 2).tolist()
    assert [gateway.http.get(f"/media/{each['sha256']}").content for each in sample.media] == shots
    assert len(sample.top_token_ids) == len(sample.sampling_mask_offsets) - 1 == sample.loss_mask.sum()
    for name in SIGNALS * train:
        before = getattr(recorded, name).tolist()
        assert getattr(sample, name).tolist()[: len(before)] == before


def test_forks_prefer_the_worker_of_their_source(cluster, session_id):
    for name in "ab":
        cluster.add(name)
    for source in (f"{session_id}-{at}" for at in range(2)):
        worker = cluster.turn(source)["worker_id"]
        for name in (f"{source}-{at}" for at in range(3)):
            replay(cluster.gateway, source, name)
            assert cluster.turn(name)["replay_of"]
            assert cluster.turn(name, "Something else")["worker_id"] == worker


def causes(rollout):
    return [[problem.partition(":")[0] for problem in trace["problems"]] for trace in rollout.traces()]


def test_a_resume_does_not_hide_an_unannounced_change(cluster, session_id):
    cluster.add("a").configure(weights="v9", weight_version="step-9")
    Rollout(cluster.gateway, session_id).say("One.")
    resumed = replay(cluster.gateway, session_id, f"{session_id}-resumed", train=True)
    resumed.say("One.")
    assert causes(resumed) == [["mixed_versions"]]


@pytest.mark.parametrize("replayed_before", [1, 2])
def test_a_late_verdict_reaches_the_session_that_resumed_the_turn(cluster, session_id, replayed_before):
    sim, source, prompts = cluster.add("a"), Rollout(cluster.gateway, session_id), ["One.", "Two."]
    source.say(prompts[0])
    sim.script(hold="turn", hold_at=1)
    said = cluster.pool.submit(source.say, prompts[1])
    sim.wait(hold="turn")
    sim.configure(prefill_s_per_token=60)  # for the audit, which the pause then holds up
    sim.release("turn")
    said.result(30)
    cluster.pause()
    eventually(lambda: causes(source) == [[], ["audit_pending"]])
    resumed = replay(cluster.gateway, session_id, f"{session_id}-resumed", train=True)
    for prompt in prompts[:replayed_before]:
        resumed.say(prompt)
    sim.configure(prefill_s_per_token=0)
    cluster.resume(0)
    eventually(lambda: causes(source) == [[], []])
    for prompt in prompts[replayed_before:]:
        resumed.say(prompt)
    eventually(lambda: causes(resumed) == [[], []])


def cut_once(cluster, sim, rollout, *parts, before_cut=lambda: None):
    sim.script(text="I see a red page with one line.", hold="cut", hold_at=3)
    said = cluster.pool.submit(rollout.say, *parts)
    sim.wait(hold="cut")
    before_cut()
    cluster.gateway.get("/health")
    sim.script(text="I see a red page with one line.")
    cluster.pause("rewind")
    cluster.resume(0)
    said.result(30)
    return [note.partition(":")[0] for note in rollout.traces()[-1]["notes"]]


def test_a_continued_turn_keeps_its_images(cluster, session_id):
    sim, rollout = cluster.add("a", scale_out=True, vision=True), Rollout(cluster.gateway, session_id)
    assert "continued" in cut_once(cluster, sim, rollout, screenshot(1))
    rollout.say(screenshot(2))
    [sample] = rollout.samples()
    assert_scores_again(sample)


def test_a_continued_turn_keeps_its_masks(cluster, session_id):
    sim, rollout = cluster.add("a", scale_out=True, sampling_masks=True), Rollout(cluster.gateway, session_id)
    record = ["sampling_mask", "top_logprobs=3"]
    cluster.gateway.post("/sessions", session_id=session_id, record=record, sampling_params={"top_k": 6})
    assert "continued" in cut_once(cluster, sim, rollout, "Look.")
    [sample] = rollout.samples()
    first, second = (body["tapped"]["choices"][0] for body in rollout.bodies(sim))
    masks = first["masks"][:3] + second["masks"]
    assert sorted(sample.sampling_mask_ids) == sorted(token for mask in masks for token, _ in mask)
    assert sample.logprobs[sample.loss_mask == 1].tolist() == [mask[0][1] for mask in masks]
    assert len(sample.top_token_ids) == len(masks)


def test_a_worker_in_doubt_gives_up_its_tokens(cluster, session_id):
    sim, rollout = cluster.add("a", scale_out=True), Rollout(cluster.gateway, session_id)

    def change_unannounced():
        sim.configure(weight_version="step-9")
        eventually(lambda: cluster.worker("a")["unannounced"])

    notes = cut_once(cluster, sim, rollout, "Look.", before_cut=change_unannounced)
    assert "redone" in notes and "continued" not in notes
