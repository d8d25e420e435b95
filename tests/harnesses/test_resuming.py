"""A harness that is killed in mid-task is resumed in a clean folder."""

import os
import signal
from contextlib import contextmanager, suppress

import pytest

from tests.harnesses.rollout import SHELLS, TIMEOUT_S, call
from tests.support.gateway import eventually


@contextmanager
def killed_afterwards(rollout, harness, flags, folder):
    rollout.folder = folder  # which gets a new home and a new working folder
    process = rollout.start(harness, "Write the files.", flags)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(rollout.output_path.read_text())


def files_in(folder):
    return {path.name: path.read_text() for path in (folder / "work").iterdir()}


def engine_turns(sim):
    return sum(request["max_tokens"] != 1 for request in sim.requests())


@pytest.mark.parametrize("harness", SHELLS)
def test_a_killed_harness_is_resumed_without_sampling_a_turn_again(rollout, harness, session_id, tmp_path):
    gateway, sim, shell = rollout.gateway, rollout.sim, SHELLS[harness]
    first, second, resumed = tmp_path / "first", tmp_path / "second", f"{session_id}-resumed"
    sim.script(text="<think>Start small.</think>" + shell("echo one > a.txt; pwd"))  # its output will differ
    sim.script(text=shell("echo two >> a.txt"))
    sim.script(text=shell("cp a.txt b.txt; date +%N"))
    sim.script(text="Let me think about this for a good while.", hold="kill", hold_at=4)
    with killed_afterwards(rollout, harness, f"--session {session_id}", first):
        eventually(lambda: sim.state()["held"].get("kill"), TIMEOUT_S)
    eventually(lambda: len(gateway.traces(session_id)) == 4)
    [recorded], before = gateway.samples(session_id), engine_turns(sim)

    sim.script(text=shell("cat a.txt b.txt > c.txt"))
    submit = shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    sim.script(text="All done." + submit * (harness == "mini-swe-agent"))
    with killed_afterwards(rollout, harness, f"--session {resumed} --resume {session_id}", second) as process:
        assert process.wait(TIMEOUT_S) == 0

    assert files_in(first) == {"a.txt": "one\ntwo\n", "b.txt": "one\ntwo\n"}
    assert files_in(second) == files_in(first) | {"c.txt": "one\ntwo\n" * 2}
    assert engine_turns(sim) - before == 2
    assert "3 of 3 turns resumed" in rollout.output_path.read_text()
    assert gateway.samples(session_id) == []
    [sample] = gateway.samples(resumed)
    assert len(sample["trace_ids"]) == 5
    for column in ("token_ids", "loss_mask", "logprobs"):
        assert sample[column][: len(recorded[column])] == recorded[column]
    last = sim.requests()[-1]["choices"][0]
    assert sample["token_ids"] == last["prompt_token_ids"] + last["token_ids"]


def test_claude_code_is_resumed_inside_a_subagent(rollout, session_id, tmp_path):
    gateway, sim, shell = rollout.gateway, rollout.sim, SHELLS["Claude Code"]
    second, resumed = tmp_path / "second", f"{session_id}-resumed"
    task = {"description": "Write", "prompt": "Write both files.", "run_in_background": False}
    sim.script(text=call("Agent", subagent_type="general-purpose", **task))
    sim.script(text=shell("echo one > a.txt; pwd") + shell("echo two > b.txt"))
    sim.script(text="Let me think about this for a good while.", hold="kill", hold_at=4)
    with killed_afterwards(rollout, "Claude Code", f"--session {session_id}", tmp_path / "first"):
        eventually(lambda: sim.state()["held"].get("kill"), TIMEOUT_S)
    eventually(lambda: len(gateway.traces(session_id)) == 3)
    before = engine_turns(sim)

    sim.script(text="Both are written.")
    sim.script(text="All done.")
    flags = f"--session {resumed} --resume {session_id}"
    with killed_afterwards(rollout, "Claude Code", flags, second) as process:
        assert process.wait(TIMEOUT_S) == 0

    assert files_in(second) == {"a.txt": "one\n", "b.txt": "two\n"}
    assert engine_turns(sim) - before == 2
    samples = gateway.samples(resumed)
    assert sorted((each["label"], len(each["trace_ids"])) for each in samples) == [
        ("main", 2),
        ("subagent", 2),
    ]
