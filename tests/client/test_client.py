"""The Python client against a real gateway. Most tests run once blocking and once async."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from gateway.client import (
    AsyncClient,
    AsyncSession,
    Client,
    PaneError,
    PaneWarning,
    Sample,
    Session,
    importance_weights,
)
from gateway.simulator import Options, running
from tests.support.gateway import Gateway, eventually

KEY = "an-admin-key-for-the-client-tests"
ASK = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    with Gateway(
        tmp_path_factory.mktemp("gateway"), [sim.url], "--health-interval-s=0.1", env={"PANE_ADMIN_KEY": KEY}
    ) as started:
        yield started


class Awaited:
    """Drives the async client, or what it returns, from blocking code."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return (lambda *args, **keys: self._settled(member(*args, **keys))) if callable(member) else member

    def _settled(self, value):
        if inspect.isawaitable(value):
            value = self._loop.run_until_complete(value)
        if inspect.isasyncgen(value) or isinstance(
            value, AsyncSession | contextlib.AbstractAsyncContextManager
        ):
            return Awaited(value, self._loop)
        return value

    def __enter__(self):
        return self._settled(self._target.__aenter__())

    def __exit__(self, *exception):
        return self._settled(self._target.__aexit__(*exception))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._settled(anext(self._target))
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["blocking", "async"])
def connect(request, gateway):
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def connect(key=KEY, **options):
            if request.param == "blocking":
                return stack.enter_context(Client(gateway.url, key, **options))
            return stack.enter_context(Awaited(AsyncClient(gateway.url, key, **options), runner.get_loop()))

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def start(gateway):
    """The feed's cursor before the test."""
    return gateway.get("/finished", limit=10_000)["cursor"]


def talk(session, messages=(ASK,), **body):
    reply = httpx.post(
        f"{session.base_url}/chat/completions",
        json={"messages": messages, **body},
        headers={"authorization": f"Bearer {session.api_key}"},
        trust_env=False,
        verify=False,
    )
    return [*messages, reply.raise_for_status().json()["choices"][0]["message"]]


def forked_rollout(client, name=None):
    with client.session(name, group="forked") as session:
        opening = talk(session)
        talk(session, [*opening, {"role": "user", "content": "Left"}])
        talk(session, [*opening, {"role": "user", "content": "Right"}])
        talk(session, [*opening, {"role": "user", "content": "Lost"}], sim={"fault": "no_logprobs"})
        session.finish(0.5)
    return session.id


def finish_in(client, group, reward=1.0):
    with client.session(group=group) as session:
        session.finish(reward)
    return session.id


def plain(samples):
    def value(field):
        return (field.dtype, field.tolist()) if isinstance(field, np.ndarray) else field

    return [
        [value(getattr(sample, field.name)) for field in dataclasses.fields(Sample)] for sample in samples
    ]


@pytest.mark.parametrize("name", ["task/7:a b", "what?x=1#y", "100%", "a%2Fb+é", "a//b/finish"])
def test_a_rollout_goes_from_harness_to_sample_whatever_its_id(client, gateway, start, name):
    name = f"{uuid.uuid4().hex}{name}"
    with client.session(name, group=7, metadata={"task": np.int64(7)}) as session:
        talk(session)
        [sample] = client.samples(name)
        session.finish(np.float32(0.5), turn_rewards={sample.trace_ids[0]: 2}, metadata={"won": True})

    [rollout] = client.finished(after=start, wait_s=0)
    assert (rollout.session_id, rollout.group, rollout.reward) == (name, "7", 0.5)
    assert rollout.metadata == {"task": 7, "won": True}
    [sample] = client.samples(name)
    assert (sample.session_id, sample.reward, sample.turn_rewards) == (name, 0.5, [2.0])
    trace = gateway.get(f"/traces/{sample.trace_ids[0]}")
    assert sample.token_ids.tolist() == trace["prompt_token_ids"] + trace["completion_token_ids"]
    assert sample.logprobs[sample.loss_mask == 1].tolist() == trace["logprobs"]
    assert client.logprob_check([sample], [sample.logprobs]).ok
    assert client.delete(name) == 1
    with pytest.raises(PaneError) as raised:
        client.samples(name)
    assert (raised.value.status, raised.value.code) == (404, "session_not_found")


@pytest.mark.filterwarnings("error::gateway.client.PaneWarning")
def test_a_session_left_unfinished_frees_its_place_and_keeps_its_later_reward(client, gateway, start):
    def seated():
        return gateway.get("/admin/workers")[0]["open_sessions"]

    before = seated()
    with pytest.raises(ZeroDivisionError), client.session() as crashed:
        talk(crashed)
        raise ZeroDivisionError
    with client.session() as judged_later:
        talk(judged_later)
        assert seated() == before + 1
    assert seated() == before
    assert list(client.finished(after=start, wait_s=0)) == []

    judged_later.finish(reward=1)
    client.finish(crashed.id, -1)
    fed = [(rollout.session_id, rollout.reward) for rollout in client.finished(after=start, wait_s=0)]
    assert fed == [(judged_later.id, 1.0), (crashed.id, -1.0)]


def test_a_reward_that_is_not_finite_is_refused(client, start):
    with client.session() as session:
        with pytest.raises(ValueError, match=r"reward of session .* is nan"):
            session.finish(float("nan"))
        with pytest.raises(ValueError, match="reward of turn 'a' is inf"):
            session.finish(1, turn_rewards={"a": np.inf})
        assert list(client.finished(after=start, wait_s=0)) == []
        session.finish(0)


@pytest.mark.no_front("it does arithmetic on a cursor, and a front's is text")
def test_every_cursor_resumes_without_a_gap(client, start):
    one, other = uuid.uuid4().hex, uuid.uuid4().hex
    ids = [finish_in(client, group) for group in (one, other, other, one, "never whole " + one)]

    def ids_after(cursor):
        return [rollout.session_id for rollout in client.finished(after=cursor, wait_s=0)]

    assert ids_after(start) == ids
    for count, rollout in enumerate(client.finished(after=start, wait_s=0), 1):
        assert ids_after(rollout.cursor) == ids[count:]

    first, second = client.finished_groups(2, after=start, wait_s=0)
    by_group = [ids[1], ids[2], ids[0], ids[3]]
    assert [rollout.session_id for rollout in first + second] == by_group
    feeds = [client.finished_groups(2, after=rollout.cursor, wait_s=0) for rollout in first + second]
    resumed = [[rollout.session_id for group in feed for rollout in group] for feed in feeds]
    assert resumed == [by_group, by_group[2:], by_group[2:], []]
    with pytest.raises(PaneError, match="not from this database"):
        ids_after(start + 1000)


def test_the_feed_outlives_a_restart_but_not_a_long_outage(gateway, start, caplog):
    async def first_async():
        async with AsyncClient(gateway.url, KEY) as client:
            return await anext(client.finished(after=before.cursor, wait_s=30, retry_s=30))

    with Client(gateway.url, KEY) as client, ThreadPoolExecutor() as pool:
        finish_in(client, None)
        feed = client.finished(after=start, wait_s=30, retry_s=30)
        before = next(feed)
        gateway.stop()
        try:
            waiting = [pool.submit(next, feed), pool.submit(asyncio.run, first_async())]
            eventually(lambda: caplog.text.count("the feed is interrupted") == 2)
            with pytest.raises(PaneError) as raised:
                list(client.finished(after=start, wait_s=0, retry_s=0.1))
            assert raised.value.code == "unreachable"
        finally:
            gateway.start()
        after = finish_in(client, None)
        assert [each.result().session_id for each in waiting] == [after, after]


@pytest.mark.parametrize("layout", ["packed", "tree"])
def test_arrow_and_json_give_the_same_samples(client, monkeypatch, layout):
    with client.session() as empty:
        empty.finish()
    ids = [forked_rollout(client), empty.id, forked_rollout(client)]
    options = {"layout": layout, "weights": "branch_share", "max_tokens": None, "include_mixed": True}
    paths, send = [], httpx.Request.__init__
    monkeypatch.setattr(httpx.Request, "__init__", lambda *a, **k: (paths.append(a[2]), send(*a, **k))[1])

    by_arrow = client.samples(ids, **options)
    assert len(paths) == 2  # the stream, and the reward of the empty session
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    by_json = client.samples(iter(ids), **options)
    assert len(paths) == 2 + 4

    assert len(by_json) == (2 if layout == "tree" else 4)
    assert plain(by_arrow) == plain(by_json)
    assert by_arrow.left_out == by_json.left_out == {"untrainable": 2}


def test_a_single_session_comes_as_arrow_too(client, monkeypatch):
    session_id = forked_rollout(client)
    urls, send = [], httpx.Request.__init__
    monkeypatch.setattr(httpx.Request, "__init__", lambda *a, **k: (urls.append(a[2]), send(*a, **k))[1])
    assert len(client.samples(session_id, min_version=np.int64(0))) == 2
    assert [httpx.URL(url).path for url in urls] == ["/samples"]


def test_a_gateway_without_pyarrow_is_asked_for_json(sim, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('not installed')")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with Gateway(tmp_path, [sim.url], env=env) as bare, Client(bare.url, "") as client:
        ids = [forked_rollout(client), forked_rollout(client)]
        assert bare.http.post("/samples", json={"session_ids": ids}).status_code == 501
        assert plain(client.samples(ids)) == plain(client.samples(ids[0]) + client.samples(ids[1]))


def test_each_path_can_be_read_back_from_a_tree(client):
    session_id = forked_rollout(client)
    [tree] = client.samples(session_id, layout="tree")
    mask, before = tree.attention_mask(), tree.logit_positions()
    seen = [tree.token_ids[mask[end - 1]].tolist() for _, end, _ in tree.turn_spans]
    assert sorted(seen) == sorted(
        turn.token_ids.tolist() for turn in client.samples(session_id, layout="turns")
    )
    assert (mask.sum(axis=1) == tree.position_ids + 1).all()
    assert before[0] == -1 and (before != np.arange(len(before)) - 1).any()
    assert ((mask ^ np.eye(len(mask), dtype=bool))[1:] == mask[before[1:]]).all()


def test_one_bad_session_fails_the_check_of_a_batch(client):
    good, bad = forked_rollout(client), forked_rollout(client)
    samples = client.samples([good, bad])
    honest = [np.where(sample.loss_mask, sample.logprobs, np.nan) for sample in samples]
    assert client.logprob_check(samples, honest, weight_version=client.weight_version())

    drifted = [
        values - 0.4 * (sample.session_id == bad) for sample, values in zip(samples, honest, strict=True)
    ]
    check = client.logprob_check(samples, drifted)
    assert not check and check.cause == check.sessions[bad]["cause"] and check.sessions[good]["ok"]
    assert (check.mean_gap, check.max_gap) == pytest.approx((0.2, 0.4), abs=0.02)
    assert check.worst[0]["sample_id"] in {sample.sample_id for sample in samples[2:]}
    assert client.logprob_check(samples, drifted, max_mean_gap=0.5).ok

    honest[1][-1] = np.nan
    with pytest.raises(
        ValueError, match=f"position {len(honest[1]) - 1} of sample {samples[1].sample_id} is nan"
    ):
        client.logprob_check(samples, honest)
    honest[1][-1] = np.finfo(np.float32).min
    with pytest.raises(ValueError, match="none that is finite"):
        importance_weights(samples, honest)
    with pytest.raises(ValueError, match="prompt included"):
        client.logprob_check(samples[:1], [honest[0][1:]])


def test_only_an_update_that_succeeds_claims_its_version(client, gateway):
    old = client.weight_version()

    def state():
        return bool(gateway.http.get("/health").json()["paused"]), client.weight_version()

    with pytest.raises(ValueError, match="kv"), client.weight_sync(old + 1, kv="rebiuld"):
        pytest.fail("the weights were changed")
    assert state() == (False, old)
    with pytest.raises(OSError, match="stays paused"), client.weight_sync(old + 1):
        raise OSError("the checkpoint is missing")
    assert state() == (True, old)
    client.resume(None)
    assert state() == (False, old)
    with client.weight_sync(np.int64(old + 1)):
        assert state() == (True, old)
    assert state() == (False, old + 1)


def test_a_pause_may_take_longer_than_the_clients_timeout(connect, sim):
    client, hold = connect(), uuid.uuid4().hex
    with client.session() as session, ThreadPoolExecutor() as pool:
        sim.script(hold=hold)
        turn = pool.submit(talk, session)
        sim.wait(hold=hold)
        version = client.weight_version() + 1
        with connect(timeout_s=0.6).weight_sync(version, timeout_s=0.7) as paused:
            assert paused.cut == 1
        turn.result()
        session.finish()


def test_a_worker_that_missed_the_update_is_warned_of(client, gateway):
    with running(Options()) as doomed:
        worker_id = gateway.post("/admin/workers", url=doomed.url)["worker_id"]
        try:
            doomed.kill()
            eventually(lambda: gateway.http.get("/health/workers").json()["healthy"] == 1)
            with (
                pytest.warns(PaneWarning, match="it was down"),
                client.weight_sync(client.weight_version() + 1),
            ):
                pass
        finally:
            gateway.http.delete(f"/admin/workers/{worker_id}").raise_for_status()


def test_mistakes_name_their_cause(connect, gateway, monkeypatch):
    with pytest.raises(PaneError, match="PANE_ADMIN_KEY"):
        connect("wrong").weight_version()
    monkeypatch.setenv("PANE_ADMIN_KEY", KEY)
    with pytest.raises(TypeError, match="no option layuot"):
        connect(None).samples("any", layuot="tree")
    with pytest.raises(PaneError, match="session_not_found"):
        connect(None).samples(["no", "such"])


@pytest.mark.parametrize(("blocking", "mirror"), [(Client, AsyncClient), (Session, AsyncSession)])
def test_both_clients_take_the_same_arguments(blocking, mirror):
    def methods(kind):
        return {name: inspect.signature(f).parameters for name, f in vars(kind).items() if name[0] != "_"}

    assert methods(blocking) == methods(mirror) != {}


def test_importing_the_client_loads_neither_the_server_nor_pyarrow():
    code = "import sys, gateway.client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gateway.client" in loaded
    assert not loaded & {"pyarrow", "storage", "starlette", "gateway.training", "gateway.runtime"}


def test_old_sessions_are_excused_by_current_ones_and_a_bad_turn_is_not_diluted(tmp_path, sim):
    with Gateway(tmp_path, [sim.url]) as gateway, Client(gateway.url) as client:
        messages = [{"role": "user", "content": "Hi"}]
        gateway.chat("old", messages, sim={"text": "word " * 60})
        client.resume(1)
        for words in (900, 40):
            reply = gateway.chat("new", messages, sim={"text": "word " * words}).json()["choices"][0][
                "message"
            ]
            messages = [*messages, reply, messages[0]]
        gateway.post("/sessions", session_id="none")
        old, new = samples = client.samples(["old", "none", "new"])
        assert samples.empty_sessions == ["none"]
        drifted = old.logprobs - 0.4
        assert client.logprob_check([old], [drifted], weight_version=1).cause == "all_stale"
        assert client.logprob_check(samples, [drifted, new.logprobs], weight_version=1).ok
        start, end, _ = new.turn_spans[1]
        wrong = new.logprobs.copy()
        wrong[start:end] -= 1
        check = client.logprob_check([new], [wrong], weight_version=1)
        assert (check.mean_gap < 0.1, check.ok) == (True, False)


def test_short_sessions_are_judged_together(gateway, client, session_id):
    names = [f"{session_id}-{number}" for number in range(12)]
    version = client.weight_version() + 1
    for name in names:
        with client.session(name) as session:
            key = {"authorization": f"Bearer {session.api_key}"}
            gateway.chat(name, [{"role": "user", "content": "Hi"}], key, max_tokens=4)
        if name == names[0]:  # which is then stale
            client.resume(version)
    samples = client.samples(names)
    off = [sample.logprobs - 0.2 for sample in samples]
    assert client.logprob_check(samples[:1], off[:1]).ok
    assert not client.logprob_check(samples, off).ok
    assert not client.logprob_check(samples, off, weight_version=version).ok
