"""Resuming and forking from the client."""

import asyncio

import pytest

from gateway.client import AsyncClient, Client, PaneError
from tests.support.agent import Agent


@pytest.mark.no_front("it gives the client a list of shards")
def test_a_replay_is_opened_on_the_shard_of_its_source(gateway, own_gateway, session_id):
    urls = [gateway.url, own_gateway.url]
    Agent(gateway, session_id).run("one", "two")
    second = gateway.traces(session_id)[1]["trace_id"]

    async def resume():
        async with AsyncClient(urls) as client, client.session(resume=session_id, at=second) as session:
            return session.id

    def order_of(replaying):
        replay = gateway.get(f"/sessions/{replaying}")["replay"]
        return replay["turns"], replay["train"], replay["on_divergence"]

    with Client(urls) as client:
        for number in range(8):
            with client.session(f"{session_id}-{number}", fork=session_id, at=1) as fork:
                assert fork.base_url.startswith(gateway.url + "/")
                assert order_of(fork.id) == (1, False, "follow")
        with client.session(replay={"session_id": session_id}) as plain:
            assert order_of(plain.id) == (2, False, "live")
    assert order_of(asyncio.run(resume())) == (2, True, "follow")


@pytest.mark.parametrize("keys", [{"at": 1}, {"replay": {"turns": 1}}, {"resume": "a", "fork": "b"}], ids=str)
def test_a_replay_needs_one_source(gateway, keys):
    with (
        Client(gateway.url) as client,
        pytest.raises(ValueError, match="resume or fork"),
        client.session(**keys),
    ):
        pass


@pytest.mark.no_front("it gives the client a list of shards")
def test_a_front_must_put_a_replay_beside_its_source(gateway, own_gateway, session_id):
    """Each shard stands in for a front that sends everything to it."""
    urls = [gateway.url, own_gateway.url]
    Agent(gateway, session_id).run("one")
    with Client(urls, front_url=gateway.url) as client, client.session(fork=session_id) as fork:
        assert gateway.get(f"/sessions/{fork.id}")["replay"]["turns"] == 1
    refused = pytest.raises(PaneError, match="its source's shard")
    with Client(urls, front_url=own_gateway.url) as client, refused, client.session(fork=session_id):
        pass
    assert own_gateway.get("/sessions") == []
