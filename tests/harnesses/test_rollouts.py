"""Each harness uses its tools over several turns and a change of weights, and leaves one sample."""

import pytest

from tests.harnesses.rollout import SHELLS


@pytest.mark.parametrize("harness", SHELLS)
def test_a_rollout_across_a_weight_swap_is_one_sample(rollout, harness):
    shell, script = SHELLS[harness], rollout.sim.script
    script(text="<think>Start small.</think>\n\n Let me look. \n" + shell("echo café-$((6 * 7))"))
    script(text=shell("echo left-$((1 + 1))") + "\n" + shell("echo right-$((1 + 2))"), hold="swap")
    script(text="<think>\nNow one that fails.\n</think>\n\n" + shell("cd . && ls missing"))
    submit = shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script(text="All done." + submit * (harness == "mini-swe-agent"))

    rollout.run(harness, "Look around.")

    assert [trace["weight_version"] for trace in rollout.traces] == [0, 0, 1, 1]
    assert rollout.break_kinds() == [None] * 4
    assert rollout.paths() == [("main", 4)]
    [sample] = rollout.samples
    for result in ("café-42", "left-2", "right-3", "No such file"):
        assert result in rollout.text_of(sample).replace("\\u00e9", "é")
    rollout.assert_samples_hold_what_was_sampled()


@pytest.mark.parametrize("harness", SHELLS)
def test_a_worker_that_repeats_its_call_ids_loses_no_result(rollout, harness):
    shell, script = SHELLS[harness], rollout.sim.script
    script(text=shell("echo first-$((6 * 7))"), fault="repeat_call_ids", hold="swap")
    script(text=shell("echo left-$((1 + 1))") + shell("echo right-$((1 + 2))"), fault="repeat_call_ids")
    script(text=shell("echo last-$((6 * 7))"), fault="repeat_call_ids")
    submit = shell("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script(text="All done." + submit * (harness == "mini-swe-agent"))

    rollout.run(harness, "Look around.")

    assert rollout.break_kinds() == [None] * 4
    [sample] = rollout.samples
    for result in ("first-42", "left-2", "right-3", "last-42"):
        assert result in rollout.text_of(sample)
    rollout.assert_samples_hold_what_was_sampled()
