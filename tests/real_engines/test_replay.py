"""`pane replay` on real engines."""

import subprocess
import sys

import pytest

from tests.real_engines.harness import call_tools

pytestmark = pytest.mark.both_engines


def replay(gateway, session_id):
    [sample] = gateway.samples(session_id)
    command = [
        sys.executable,
        "-m",
        "gateway",
        "replay",
        sample["sample_id"],
        "--times=2",
        "--url",
        gateway.url,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_honest_sample_agrees_when_scored_again(gateway, session_id):
    gateway.chat(
        session_id, [{"role": "user", "content": "Tell a story."}], max_tokens=40, temperature=1
    ).raise_for_status()
    replayed = replay(gateway, session_id)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_logprobs_under_a_grammar_are_not_the_models_own_and_the_trace_says_so(
    gateway, real_engine, session_id
):
    call_tools(gateway, session_id, stream=False, turns=1, engine=real_engine.name)
    assert "disagrees in 2 of 2 runs" in replay(gateway, session_id).stdout
    assert any(note.startswith("constrained") for note in gateway.traces(session_id)[0]["notes"])
