"""KV-aware placement, judged by what the workers received and by who is kept waiting."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from gateway.simulator import Options, running
from tests.support.gateway import Gateway, eventually

KV_TOKENS = 4096


class Rig:
    """A gateway, and three simulators of which the last has three times the cache."""

    def __init__(self, gateway, sims, pool):
        self.gateway, self.sims, self.pool = gateway, sims, pool

    def use(self, *numbers):
        for number in numbers:
            self.gateway.post("/admin/workers", url=self.sims[number].url, worker_id=f"gpu{number}")

    def column(self, name):
        return [worker[name] for worker in self.gateway.get("/admin/workers")]

    def turn(self, name, share=0.01, headers=None, **body):
        """Sends a prompt that fills this share of a small cache, and returns its worker's number."""
        marker = uuid.uuid4().hex
        unit = " the"  # four bytes, so the gateway's first guess at the size is about right
        per_unit = len(self.sims[0].tokenizer.encode(unit * 100)) / 100
        messages = [{"role": "user", "content": unit * int(share * KV_TOKENS / per_unit)}]
        headers = {"X-Request-Id": marker} | (headers or {})
        self.gateway.chat(name, messages, headers, max_tokens=2, **body).raise_for_status()
        (number,) = (
            number
            for number, sim in enumerate(self.sims)
            for call in sim.requests()
            if call["headers"].get("x-request-id") == marker
        )
        return number

    def occupy(self, name, share, number=0):
        """Starts a turn that runs until `release(name)`, so that neither it nor its worker is idle."""
        self.pool.submit(self.turn, name, share, sim={"hold": name})
        self.sims[number].wait(hold=name)

    def held(self):
        return self.gateway.get("/health")["held_requests"]

    def hold(self, name, share, **options):
        """Starts a turn that the gateway must keep waiting."""
        before = self.held()
        waiting = self.pool.submit(self.turn, name, share, **options)
        eventually(lambda: waiting.done() or self.held() > before)
        assert not waiting.done()
        return waiting

    def back_up(self, number, count, headers=None):
        """Queues requests at a worker behind the gateway's back, after one whose prefill never ends."""
        sim = self.sims[number]
        sim.configure(prefill_s_per_token=600)
        clients = ExitStack()
        for _ in range(count + 1):
            body = {"prompt": "Hello", "stream": True}
            client = clients.enter_context(httpx.Client(trust_env=False, verify=False, headers=headers))
            clients.enter_context(client.stream("POST", f"{sim.url}/v1/completions", json=body))
        sim.wait(waiting=count)
        sim.configure(prefill_s_per_token=0)
        return clients

    def finish(self, name, **outcome):
        self.gateway.post(f"/sessions/{name}/finish", **outcome)


@pytest.fixture(scope="module")
def sims():
    with ExitStack() as stack:
        yield [stack.enter_context(running(Options(kv_blocks=size * KV_TOKENS // 16))) for size in (1, 1, 3)]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    flags = "--health-interval-s=0.05", "--exact-tokens=off"
    with Gateway(tmp_path_factory.mktemp("placement"), [], *flags) as gateway:
        yield gateway


@pytest.fixture
def rig(gateway, sims):
    with ThreadPoolExecutor(8) as pool:
        yield Rig(gateway, sims, pool)
        for sim in sims:
            sim.release()
    gateway.clear()
    for sim in sims:
        sim.reset()


def test_sessions_are_shared_out_by_kv_capacity(rig):
    rig.use(0, 2)
    assert rig.column("kv_capacity_tokens") == [KV_TOKENS, 3 * KV_TOKENS]
    for number in range(8):
        rig.turn(f"s{number}")
    assert rig.column("open_sessions") == [2, 6]


def test_one_long_context_outweighs_several_short_ones(rig):
    rig.use(0, 1)
    assert [rig.turn("long", 0.6), rig.turn("a"), rig.turn("b"), rig.turn("c")] == [0, 1, 1, 1]
    (trace,) = rig.gateway.traces("long")
    assert rig.column("context_tokens")[0] == len(trace["prompt_token_ids"] + trace["completion_token_ids"])


def test_new_sessions_avoid_a_queue_and_old_ones_stay(rig):
    rig.use(0, 1)
    assert rig.turn("old") == 0
    with rig.back_up(0, 8):
        eventually(lambda: rig.column("queued_requests") == [8, 0])
        assert [rig.turn(name) for name in "abc"] == [1, 1, 1]
        old = rig.pool.submit(rig.turn, "old")
        rig.sims[0].wait(waiting=9)
    assert old.result() == 0


def test_a_session_leaves_a_worker_that_is_far_behind(rig):
    rig.use(0, 1)
    assert rig.turn("a") == 0
    with rig.back_up(0, 16):
        eventually(lambda: rig.column("queued_requests") == [16, 0])
        assert rig.turn("a") == 1
    eventually(lambda: rig.column("queued_requests") == [0, 0])
    assert rig.turn("a") == 1


def test_without_metrics_tokens_are_balanced_and_nothing_is_held(rig):
    for sim in rig.sims:
        sim.configure(metrics=False)
    rig.use(0, 1)
    assert rig.column("kv_capacity_tokens") == [None, None]
    assert [rig.turn(name, 0.7) for name in "abcdef"] == [0, 1, 0, 1, 0, 1]
    assert min(rig.column("context_tokens")) > 2 * KV_TOKENS


@pytest.mark.parametrize(("share", "expected"), [(0.01, [0, 1, 0, 1]), (4.5, [0, 0, 0, 1])])
def test_a_group_stays_together_as_far_as_its_prompt_is_worth_it(rig, share, expected):
    for sim in rig.sims:
        sim.configure(metrics=False)  # so that room plays no part
    rig.use(0, 1)
    for name in "abcd":
        rig.gateway.post("/sessions", session_id=name, group="task")
    assert [rig.turn(name, share) for name in "abcd"] == expected


def test_between_equal_workers_a_session_joins_its_group(rig):
    rig.use(0, 1)
    for name in "bc":
        rig.gateway.post("/sessions", session_id=name, group="task")
    assert [rig.turn(name) for name in "abc"] == [0, 1, 1]


def test_sessions_move_to_an_empty_worker_only_once_their_cache_is_lost(rig):
    rig.use(0)
    names = "abcdefgh"
    for name in names:
        rig.turn(name)
    rig.use(1)
    assert {rig.turn(name) for name in names} == {0}
    rig.gateway.post("/admin/pause")
    rig.gateway.post("/admin/resume", weight_version=None, kv="reuse")
    assert {rig.turn(name) for name in names} == {0}
    rig.gateway.post("/admin/pause")
    rig.gateway.post("/admin/resume", weight_version=1)
    assert 1 <= [rig.turn(name) for name in names].count(1) <= 4


def test_held_sessions_enter_oldest_first_as_others_finish(rig):
    rig.use(0)
    rig.occupy("busy", 0.01)
    for name in ("older", "younger"):
        rig.gateway.post("/sessions", session_id=name)
    rig.turn("first", 0.5)
    rig.occupy("first", 0.01)
    younger, older = rig.hold("younger", 0.5), rig.hold("older", 0.5, sim={"hold": "older"})
    small = rig.hold("small", 0.01)  # it would fit, but may not overtake
    rig.finish("first", reward=0.5)
    rig.sims[0].wait(hold="older")
    assert rig.held() == 2
    rig.sims[0].release("older")
    older.result()
    rig.finish("older")
    assert (younger.result(), small.result()) == (0, 0)


def test_finish_frees_the_place_and_keeps_the_reward(rig):
    rig.use(0)
    rig.turn("a", 0.5)
    assert rig.column("open_sessions") == [1]
    rig.finish("a", reward=0.25)
    assert (rig.column("open_sessions"), rig.column("context_tokens")) == ([0], [0])
    assert [sample["reward"] for sample in rig.gateway.samples("a")] == [0.25]


def test_a_silent_session_gives_up_its_room_and_may_come_back(rig):
    rig.use(0)
    rig.occupy("busy", 0.01)
    rig.turn("silent", 0.5)
    assert rig.hold("new", 0.5).result() == 0
    rig.finish("new")
    assert rig.turn("silent", 0.5) == 0


def test_children_of_an_admitted_session_are_never_held(rig):
    rig.use(0)
    rig.turn("parent", 0.5)
    rig.occupy("parent", 0.01)
    stranger = rig.hold("stranger", 0.4)
    rig.turn("parent/child", 0.4)
    rig.turn("parent/child/grandchild", 0.4)
    rig.turn("named", 0.4, {"X-Parent-Session-ID": "parent"})
    rig.turn("named", 0.5)
    rig.turn("parent", 0.4)  # a subagent inside the session
    assert not stranger.done()
    for name in ("parent", "parent/child", "parent/child/grandchild", "named"):
        rig.finish(name)
    assert stranger.result() == 0


def test_an_idle_worker_admits_the_oldest_waiter(rig):
    """As when a session waits for a child that does not name it, and shows signs of life meanwhile."""
    rig.use(0)
    rig.turn("parent", 0.5)
    child = rig.hold("child", 0.5, sim={"hold": "child"})
    later = rig.hold("later", 0.5)
    while not rig.sims[0].state()["held"]:
        assert not child.done()
        rig.gateway.post("/sessions", session_id="parent")
        time.sleep(0.05)
    assert rig.column("context_tokens")[0] > KV_TOKENS  # the parent has not given up its room
    assert not later.done()
    rig.sims[0].release("child")
    for name in ("parent", "child"):
        rig.finish(name)
    assert (child.result(), later.result()) == (0, 0)


def test_the_youngest_steps_aside_when_sessions_outgrow_the_cache(rig):
    rig.use(2)  # three times the size
    for name, share in (("old", 0.3), ("young", 0.3), ("young", 1.5), ("old", 1.7)):
        rig.turn(name, share)
    rig.occupy("old", 0.01, 2)
    young = rig.hold("young", 1.5)
    new = rig.hold("new", 0.01)
    assert rig.turn("old", 1.8) == 2
    assert not young.done()
    rig.finish("old")
    assert (young.result(), new.result()) == (2, 2)


def test_a_request_that_only_lacks_room_is_let_in_at_the_hold_timeout(rig, tmp_path):
    with Gateway(tmp_path, [rig.sims[0].url], "--hold-timeout-s=0.3", "--exact-tokens=off") as gateway:
        own = Rig(gateway, rig.sims, rig.pool)
        own.turn("first", 0.5)
        own.occupy("first", 0.01)
        assert own.hold("second", 0.4).result() == 0
        rig.sims[0].release("first")


def test_ranks_are_workers_with_their_own_capacity_and_queue(rig):
    sim = rig.sims[0]
    sim.configure(ranks=2)
    for url in (f"{sim.url}?rank=0", f"{sim.url}?rank=1"):
        rig.gateway.post("/admin/workers", url=url)
    for name in "abba":
        rig.turn(name)
    turns = [call["headers"] for call in sim.requests() if "x-request-id" in call["headers"]]
    assert [headers["x-data-parallel-rank"] for headers in turns] == list("0110")
    rig.use(0)  # the same server as a whole
    assert rig.column("kv_capacity_tokens") == [KV_TOKENS, KV_TOKENS, 2 * KV_TOKENS]
    with rig.back_up(0, 2, {"X-data-parallel-rank": "1"}):
        eventually(lambda: rig.column("queued_requests") == [0, 2, 2])


def test_requests_go_to_their_model_and_a_judge_does_not_move_the_session(rig):
    rig.sims[1].configure(model="judge")
    rig.use(0, 1)
    assert [rig.turn(name, model="sim") for name in "abc"] == [0, 0, 0]
    assert [rig.turn("a", model="judge"), rig.turn("d", model="judge")] == [1, 1]
    assert rig.column("open_sessions") == [3, 1]
    assert rig.turn("a", model="sim") == 0


def test_a_full_model_does_not_hold_up_another(rig):
    rig.sims[1].configure(model="judge")
    rig.use(0, 1)
    rig.pool.submit(rig.turn, "first", 0.5, model="sim", sim={"hold": "first"})
    rig.sims[0].wait(hold="first")
    second = rig.hold("second", 0.5, model="sim")
    assert rig.turn("third", 0.5, model="judge") == 1
    assert not second.done()
    rig.finish("first")
    rig.sims[0].release("first")
    assert second.result() == 0
