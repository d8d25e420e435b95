"""Subagents and compactions, as labelled trees."""

import pytest

from tests.harnesses.rollout import SHELLS, call

SUMMARY = """<analysis>
I looked.
</analysis>

<summary>
1. Task:
   Look around.

2. Next step:
   Say that all is done.
</summary>"""


@pytest.mark.parametrize("heading", ["Claude Code", "Claude Code without `pane run`", "opencode"])
def test_a_subagent_is_a_labelled_path_and_a_sample_of_its_own(rollout, heading):
    script = rollout.sim.script
    task = {"description": "Count", "prompt": "Count the files."}
    if heading == "opencode":
        shell, delegation = SHELLS["opencode"], call("task", subagent_type="general", **task)
    else:
        shell = SHELLS["Claude Code"]
        delegation = call("Agent", subagent_type="general-purpose", run_in_background=False, **task)
    script(text="I will hand this on." + delegation)
    script(text=shell("echo inner-$((6 * 7))"), hold="swap")
    script(text="The folder holds no files at all.")
    script(text=shell("echo outer-$((6 * 7))"))
    script(text="All done.")

    rollout.run(heading, "Look around.")

    assert rollout.paths() == [("main", 3), ("subagent", 2)]
    nodes = rollout.tree["nodes"]
    assert [node["label"] for node in nodes] == ["main", "subagent", "subagent", "main", "main"]
    assert [node["labelled_by"] for node in nodes[1:3]] == ["harness_header"] * 2
    assert [trace["weight_version"] for trace in rollout.traces] == [0, 0, 1, 1, 1]
    assert rollout.break_kinds() == [None] * 5
    texts = {len(sample["trace_ids"]): rollout.text_of(sample) for sample in rollout.samples}
    assert len(rollout.samples) == 2
    assert "inner-42" in texts[2]
    assert "holds no files" in texts[3] and "outer-42" in texts[3]
    rollout.assert_samples_hold_what_was_sampled()


def test_a_compaction_by_claude_code_is_a_summary_between_two_main_paths(rollout):
    shell, script = SHELLS["Claude Code"], rollout.sim.script
    script(text=SUMMARY, match="<summary>")  # which only the request for one holds
    script(text=shell("echo before-$((6 * 7))"), hold="swap")
    for _ in range(3):  # the context passes 100,000 of its 131,072 tokens with the third
        script(text="Let me think. " + "look " * 19_000 + shell("echo long"))
    script(text=shell("echo after-$((6 * 7))"))
    script(text="All done.")

    rollout.run("Claude Code", "Look around.")

    labels = [node["label"] for node in rollout.tree["nodes"]]
    assert labels == ["main"] * 4 + ["summary"] + ["main"] * 2
    assert {node["agent"] for node in rollout.tree["nodes"]} == {"main"}
    assert rollout.break_kinds() == [None] * 5 + ["compaction", None]
    assert rollout.paths() == [
        ("main", 4),
        ("main", 2),
        ("summary", 4),
    ]  # it keeps the last turn unsummarised
    assert sorted(len(sample["trace_ids"]) for sample in rollout.samples) == [1, 2, 4]
    rollout.assert_samples_hold_what_was_sampled()


def test_a_compaction_by_codex_is_labelled_by_its_headers(rollout):
    shell, script = SHELLS["Codex"], rollout.sim.script
    script(text=shell("echo before"), hold="swap")
    script(text="Let me think. " + "look " * 91_000 + shell("echo long"))  # past 90% of the context
    script(text="I have looked around, and have yet to say that all is done.")
    script(text=shell("echo after"))
    script(text="All done.")

    rollout.run("Codex", "Look around.")

    nodes = rollout.tree["nodes"]
    assert [node["label"] for node in nodes] == ["main", "main", "summary", "main", "main"]
    assert {node["labelled_by"] for node in nodes} == {"harness_header"}
    assert not rollout.traces[2]["tools"]  # so the summary's prompt extends no earlier one
    assert rollout.break_kinds() == [None, None, "tools_changed", "compaction", None]
    assert rollout.paths() == [("main", 2), ("main", 2), ("summary", 1)]
    rollout.assert_samples_hold_what_was_sampled()
