"""Today's client against the real gateway of the release."""

import numpy as np
import pytest

from gateway.client import AsyncClient, Client, PaneError
from tests.released import release

KEY = "an-admin-key-for-the-released-gateway"
HELLO = [{"role": "user", "content": "Hello"}]
COLUMNS = {
    "token_ids": np.int32,
    "loss_mask": np.uint8,
    "logprobs": np.float64,
    "weight_versions": np.int64,
    "loss_weights": np.float64,
}


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    if not release.is_in_history():
        pytest.skip(f"this checkout lacks the released commit {release.COMMIT}; fetch the whole history")
    tree = release.extract(tmp_path_factory.mktemp("release"))
    with release.gateway_from(tree, tree / "run", sim.url, PANE_ADMIN_KEY=KEY) as started:
        yield started


@pytest.fixture
def client(gateway):
    with Client(gateway.url, KEY) as client:
        yield client


def roll_out(client, gateway, **options):
    with client.session(**options) as session:
        key = {"authorization": f"Bearer {session.api_key}"}
        gateway.http.post(
            f"{session.base_url}/chat/completions", json={"messages": HELLO}, headers=key
        ).raise_for_status()
        session.finish(0.5)
    return session.id


def test_a_session_is_opened_finished_and_deleted(client, gateway):
    session_id = roll_out(client, gateway, group="g", metadata={"task": 7}, sampling_params={"top_p": 1.0})
    stored = gateway.get(f"/sessions/{session_id}")
    assert (stored["group"], stored["metadata"], stored["reward"]) == ("g", {"task": 7}, 0.5)
    assert client.delete(session_id) == 1
    with pytest.raises(PaneError) as refused:
        client.samples(session_id)
    assert (refused.value.status, refused.value.code) == (404, "session_not_found")


@pytest.mark.parametrize("layout", ["packed", "turns", "tree"])
@pytest.mark.parametrize("sessions", [1, 2], ids=["one session as JSON", "two as Arrow"])
def test_samples_arrive_whole(client, gateway, sessions, layout):
    ids = [roll_out(client, gateway) for _ in range(sessions)]
    samples = client.samples(ids, layout=layout)
    assert [(sample.session_id, sample.reward) for sample in samples] == [(each, 0.5) for each in ids]
    assert (samples.left_out, samples.empty_sessions) == ({}, [])
    for sample in samples:
        (sent,) = gateway.samples(sample.session_id, layout=layout)
        for name, dtype in COLUMNS.items():
            assert (getattr(sample, name).tolist(), getattr(sample, name).dtype) == (sent[name], dtype)


def test_the_feed_goes_on_from_a_cursor(client, gateway):
    first = roll_out(client, gateway)
    *_, last = client.finished(wait_s=0)
    assert (last.session_id, last.reward, last.trace_count) == (first, 0.5, 1)
    pair = [roll_out(client, gateway, group="pair") for _ in range(2)]
    (group,) = client.finished_groups(2, after=last.cursor, wait_s=0)
    assert [rollout.session_id for rollout in group] == pair


def test_a_weight_sync_pauses_and_resumes(client, gateway):
    version = client.weight_version() + 1
    with client.weight_sync(version) as paused:
        assert (len(paused.workers), gateway.get("/health")["paused"]) == (1, True)
    assert client.weight_version() == version
    (sample,) = client.samples(roll_out(client, gateway))
    assert set(sample.weight_versions[sample.loss_mask == 1]) == {version}


def test_the_logprob_check_tells_right_from_wrong(client, gateway):
    (sample,) = client.samples(roll_out(client, gateway))
    assert client.logprob_check([sample], [sample.logprobs]).ok
    wrong = client.logprob_check([sample], [sample.logprobs - 3])
    assert (wrong.ok, wrong.mean_gap) == (False, pytest.approx(3))


async def test_the_async_client_runs_a_rollout(gateway):
    async with AsyncClient(gateway.url, KEY) as client:
        async with client.session() as session:
            gateway.chat(session.id, HELLO, {"authorization": f"Bearer {session.api_key}"}).raise_for_status()
            await session.finish(1.0)
        assert [sample.reward for sample in await client.samples(session.id)] == [1.0]
