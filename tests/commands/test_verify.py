"""`pane verify` against simulated workers."""

import re
import subprocess
import sys

import pytest

from gateway.commands.cli import main
from gateway.engines.vllm import scoring
from gateway.simulator import Options, running

pytestmark = pytest.mark.slow  # each run starts a gateway


def verify(url):
    command = [sys.executable, "-m", "gateway", "verify", "--worker", url, "--rollouts=2", "--turns=3"]
    return subprocess.run([*command, "--context-tokens=500"], capture_output=True, text=True)


def test_a_sound_worker_passes_and_its_turns_are_timed(sim):
    done = verify(sim.url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      4 of 4 later turns ran on exact tokens" in done.stdout
    assert "ok      2 rollouts packed into 2 samples" in done.stdout
    assert re.search(r"ok +4 of 4 later turns at [\d,]+ tokens are exact", done.stdout)
    assert done.stdout.count("% of the prompt cached") == 2
    assert len(re.findall(r"(directly|through Pane) +[\d.]+ ms", done.stdout)) == 2


def test_a_worker_that_ignores_prompt_ids_fails_with_the_cause():
    with running(Options(accept_prompt_token_ids=False)) as old:
        done = verify(old.url)
    assert done.returncode == 1
    assert "FAILED  0 of 4 later turns ran on exact tokens" in done.stdout
    assert "4 turns: not_bridged" in done.stdout


def test_a_worker_whose_key_is_missing_fails_with_the_remedy():
    with running(Options(api_key="secret")) as locked:
        done = verify(locked.url)
    assert done.returncode == 1
    assert "set PANE_WORKER_KEY" in done.stdout


def test_a_worker_that_cannot_score_a_token_fails_with_the_position(sim, monkeypatch, capsys):
    async def score(self, model, ids, timeout_s):
        return [None] * len(ids)

    monkeypatch.setattr(scoring.VllmScorer, "score", score)
    assert main(["verify", "--worker", sim.url, "--rollouts=1", "--turns=2", "--context-tokens=50"]) == 1
    assert "FAILED  the worker scored the samples again: The logprob at position" in capsys.readouterr().out
