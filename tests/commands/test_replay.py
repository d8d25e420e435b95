"""`pane replay`, against a real gateway and simulated workers."""

import pytest

from gateway.commands.cli import main
from gateway.simulator import Options, running
from tests.support.gateway import Gateway


@pytest.fixture(scope="module")
def sim():
    with running(Options(api_key="secret", ranks=2)) as simulator:
        yield simulator


@pytest.fixture(scope="module")
def gateway(sim, tmp_path_factory):
    folder, workers = tmp_path_factory.mktemp("gateway"), [f"{sim.url}?rank=1"]
    with Gateway(folder, workers, env={"PANE_WORKER_KEY": "secret"}) as started:
        yield started


@pytest.fixture
def replay(gateway, capsys, monkeypatch):
    monkeypatch.setenv("PANE_WORKER_KEY", "secret")

    def run(*arguments):
        status = main(["replay", *arguments, "--url", gateway.url])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def tree(gateway, session_id):
    trunk = [{"role": "user", "content": "Begin"}]
    trunk.append(gateway.chat(session_id, trunk).json()["choices"][0]["message"])
    for text in ("Left", "Right"):
        gateway.chat(session_id, [*trunk, {"role": "user", "content": text}]).raise_for_status()
    return gateway.samples(session_id, layout="tree")[0]


def test_each_path_of_a_live_tree_is_scored_afresh_on_the_workers_rank(sim, replay, tree):
    before = len(sim.requests())
    status, output = replay(tree["sample_id"], "--times", "2")
    assert (status, "disagrees in 0 of 2 runs: mean gap 0.000" in output) == (0, True), output
    calls = sim.requests()[before:]
    assert len({call["cache_salt"] for call in calls}) == len(calls) == 4
    assert {str(call["data_parallel_rank"]) for call in calls} == {"1"}


def test_a_snapshot_of_a_deleted_session_shows_which_worker_disagrees_and_where(
    gateway, replay, tree, session_id
):
    given = {"sample_id": tree["sample_id"], "logprobs": [value - 0.5 for value in tree["logprobs"]]}
    [snapshot_id] = gateway.post(f"/sessions/{session_id}/logprob_check", samples=[given])["snapshots"]
    gateway.http.delete(f"/sessions/{session_id}").raise_for_status()
    with running(Options(weights="newer")) as other:
        gateway.post("/admin/workers", url=other.url, worker_id="odd", weight_version=7)
        status, output = replay(snapshot_id)
        assert replay(tree["sample_id"]) == (status, output)
        gateway.http.delete("/admin/workers/odd").raise_for_status()
    good, odd = output.split("odd at")
    assert status == 1
    assert "disagrees in 0 of 3 runs" in good
    assert "against the trainer: mean gap 0.500" in good
    assert "not the sample's" not in good
    assert "not the sample's (0)" in odd
    assert "disagrees in 3 of 3 runs" in odd
    position = int(odd.split("position ")[1].split()[0])
    assert (
        f"(token {tree['token_ids'][position]}) in 3 of 3 runs: recorded {tree['logprobs'][position]:.3f}"
        in odd
    )


def test_a_short_sample_has_the_allowance_that_the_check_gives_it(gateway, replay, session_id):
    gateway.chat(session_id, [{"role": "user", "content": "Begin"}], max_tokens=2).raise_for_status()
    [sample] = gateway.samples(session_id)
    with running(Options(weights="newer")) as other:
        gateway.post("/admin/workers", url=other.url, worker_id="odd")
        arguments = (sample["sample_id"], "--times=1", "--max-token-gap=99")
        gap = float(replay(*arguments)[1].split("mean gap ")[-1].split(",")[0])
        statuses = [replay(*arguments, f"--max-mean-gap={gap / share}")[0] for share in (3, 5)]
        gateway.http.delete("/admin/workers/odd").raise_for_status()
    assert statuses == [0, 1]  # two tokens may have four times the limit


def test_what_cannot_be_replayed_is_never_a_success(gateway, replay, tree, monkeypatch):
    def outcome(words, *arguments):
        status, output = replay(*arguments)
        assert words in output
        return status

    assert outcome("No sample or snapshot", "nothing") == 2
    assert outcome("--times", tree["sample_id"], "--times", "0") == 2
    assert outcome("max_mean_gap", tree["sample_id"], "--max-mean-gap", "-1") == 2
    monkeypatch.delenv("PANE_WORKER_KEY")
    assert outcome("set PANE_WORKER_KEY", tree["sample_id"]) == 1
    gateway.post("/admin/pause")
    assert outcome("skipped: it is paused", tree["sample_id"]) == 1
    gateway.post("/admin/resume", weight_version=None)
