"""`pane status`, `pane show` and the page's files."""

import pytest

from gateway.commands.cli import main
from tests.sessions.test_lineage import Harness, calling, user

HOSTILE = "\x1b[2J\nturn 9 (forged)"


@pytest.fixture(scope="module")
def gateway(own_gateway):
    return own_gateway


@pytest.fixture(scope="module")
def rollout(gateway, sim):
    harness = Harness(gateway, sim)
    gateway.post("/sessions", session_id=harness.session_id, group=HOSTILE)
    edited = harness.ask(harness.ask([user(HOSTILE)], calling()).then("x" * 500), "Done.").then()
    edited[2]["content"] = "Another result"
    harness.ask(edited, script={"fault": "no_logprobs"})
    gateway.post(f"/sessions/{harness.session_id}/finish", reward=0.75)
    return harness


def printed(capsys, gateway, *arguments, status=0):
    assert main([*arguments, "--url", gateway.url]) == status
    out, err = capsys.readouterr()
    assert "\x1b" not in out
    assert "\nturn 9" not in out
    return out + err


def test_status(capsys, gateway, sim, rollout):
    gateway.post("/admin/pause")
    text = printed(capsys, gateway, "status")
    gateway.post("/admin/resume", weight_version=None)
    for expected in (
        "paused for",
        "3 complete",
        "1 harness_edit",
        "1 logprobs_missing",
        "relay under",
        sim.url,
    ):
        assert expected in text
    assert text.splitlines()[-1].split()[-2:] == ["1", "0.75"]
    assert "no sessions" in printed(capsys, gateway, "status", "--search", "absent")


def test_show(capsys, gateway, rollout):
    text = printed(capsys, gateway, "show", rollout.session_id)
    for expected in (
        "0.75",
        "assistant calls look",
        "Where is it?",
        "100 more characters",
        "harness_edit break",
    ):
        assert expected in text
    assert "No session has the id" in printed(capsys, gateway, "show", "absent", status=2)


@pytest.mark.parametrize(("path", "kind"), [("/ui", "text/html"), ("/ui/main.js", "text/javascript")])
def test_the_page_is_served(gateway, path, kind):
    assert gateway.http.get(path).raise_for_status().headers["content-type"].startswith(kind)
