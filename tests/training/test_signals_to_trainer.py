"""Signals and images on their way from a simulated engine to the trainer, through a real gateway."""

import asyncio
import base64
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

from gateway.client import AsyncClient, Client, PaneError
from gateway.client.sample import sample_from
from gateway.columns import COLUMNS
from gateway.commands.cli import main
from gateway.simulator import Options, running
from gateway.simulator.signals import routed_experts
from storage import backup, codec, integrity, schema

RECORD = ["routed_experts", "sampling_mask", "top_logprobs=2"]
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def sim():
    with running(Options(expert_layers=3, sampling_masks=True, vision=True, scale_out=True)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def client(gateway):
    with Client(gateway.url) as client:
        yield client


def talk(gateway, session_id, content, messages=()):
    messages = [*messages, {"role": "user", "content": content}]
    reply = gateway.chat(session_id, messages, max_tokens=40, top_k=4)
    assert reply.status_code == 200, reply.text
    return [*messages, reply.json()["choices"][0]["message"]]


@pytest.fixture(scope="module")
def forked(gateway, client):
    with client.session("forked", record=RECORD):
        trunk = talk(gateway, "forked", "Begin")
        talk(gateway, "forked", "Left", trunk)
        talk(gateway, "forked", "Right", trunk)
    talk(gateway, "plain", "Begin")
    return client.samples("forked")


def by_json(gateway, session_id, **options):
    return [*map(sample_from, gateway.http.get(f"/sessions/{session_id}/samples", params=options).json())]


def columns(sample):
    arrays = {name: getattr(sample, name) for name in COLUMNS}
    return {name: array if array is None else (array.dtype, array.tolist()) for name, array in arrays.items()}


@pytest.mark.parametrize("layout", ["packed", "turns", "tree"])
def test_json_arrow_and_parquet_carry_the_same_signals(gateway, client, forked, layout, tmp_path):
    as_json = by_json(gateway, "forked", layout=layout) + by_json(gateway, "plain", layout=layout)
    file, chosen = tmp_path / "samples.parquet", ["--session=forked", "--session=plain"]
    assert main(["export", str(file), "--url", gateway.url, "--layout", layout, *chosen]) == 0
    for other in (
        client.samples(["forked", "plain"], layout=layout),
        map(sample_from, pq.read_table(file).to_pylist()),
    ):
        assert [*map(columns, other)] == [*map(columns, as_json)]
    *samples, plain = as_json
    assert plain.routed_experts is plain.top_logprobs is plain.sampling_mask_ids is None and plain.media == []
    for sample in samples:
        trained = sample.token_ids[sample.loss_mask == 1]
        assert sample.routed_experts.shape == (len(sample.token_ids) - 1, 3, 2)
        assert sample.top_logprobs.shape == (len(trained), 2)
        masks = np.split(sample.sampling_mask_ids, sample.sampling_mask_offsets[1:-1])
        assert all(token in mask for token, mask in zip(trained, masks, strict=True))


def test_packed_experts_are_those_of_the_whole_sequence(forked):
    assert [len(sample.trace_ids) for sample in forked] == [2, 1]
    for sample in forked:
        assert np.array_equal(
            sample.routed_experts, routed_experts("base", sample.token_ids[:-1].tolist(), 3, 2)
        )


def test_the_check_and_replay_know_of_renormalised_logprobs(gateway, client, forked, capsys):
    sample, random = forked[0], np.random.default_rng(0)
    assert client.logprob_check([sample], [sample.logprobs]).ok
    unmasked = sample.logprobs + np.log(random.uniform(0.4, 1, len(sample.logprobs)))
    assert client.logprob_check([sample], [unmasked]).cause == "sampling_mask"
    other = sample.logprobs + random.normal(0, 0.6, len(sample.logprobs))
    assert client.logprob_check([sample], [other]).cause not in (None, "sampling_mask")
    for sample_id in (sample.sample_id, forked[1].sample_id):  # from a snapshot, and from the session
        main(["replay", sample_id, "--url", gateway.url, "--times=1"])
        printed = capsys.readouterr().out
        assert "renormalised" in printed and "runs: mean gap" in printed


def test_the_client_gives_a_samples_images_and_replay_refuses_it(gateway, client, session_id, capsys):
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    content = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]
    talk(gateway, session_id, content, talk(gateway, session_id, content))
    [sample], [by_arrow] = by_json(gateway, session_id), client.samples(session_id)
    assert sample.media == by_arrow.media and client.media(sample) == [PNG, PNG]
    assert sample.media[0]["offset"] < sample.turn_spans[0][0] < sample.media[1]["offset"]
    assert main(["replay", sample.sample_id, "--url", gateway.url]) == 2
    assert "has media" in capsys.readouterr().err

    async def fetch():
        async with AsyncClient(gateway.url) as other:
            return await other.media(sample)

    assert asyncio.run(fetch()) == [PNG, PNG]
    for lacking in (None, "0" * 64):
        sample.media[1]["sha256"] = lacking
        with pytest.raises(PaneError) as raised:
            client.media(sample)
        assert raised.value.code == "media_not_found"


@pytest.mark.parametrize(
    ("array", "named"),
    [("routed_experts", "routed experts"), ("mask_ids", "sampling masks"), ("top_logprobs", "top logprobs")],
)
def test_the_database_check_finds_a_signal_that_is_a_row_short(gateway, forked, tmp_path, array, named):
    with closing(schema.open_for_reading(gateway.db)) as live:
        backup.back_up(live, tmp_path / "copy.db")
    with closing(sqlite3.connect(tmp_path / "copy.db", isolation_level=None)) as db:
        assert list(integrity.problems(db)) == []
        seq, blob = db.execute("SELECT seq, signals FROM turns WHERE signals IS NOT NULL").fetchone()
        signals = codec.decode_signals(blob)
        setattr(signals, array, getattr(signals, array)[1:])
        db.execute("UPDATE turns SET signals = ? WHERE seq = ?", (codec.encode_signals(signals), seq))
        [problem] = integrity.problems(db)
    assert f"has {named} that do not line up" in problem
