"""`pane doctor` on real engines."""

import pytest

from tests.commands.test_doctor import GENERATING, doctor, findings

LOGPROBS = {"vllm": "--logprobs-mode raw_logprobs", "sglang": "after temperature"}


@pytest.mark.both_engines
def test_an_engine_with_every_flag_lacks_nothing(real_engine):
    done = doctor(real_engine.url)
    found = findings(done, "yes")
    assert list(found) == [*GENERATING, "pause", "cache reset", "logprobs mode"], done.stdout
    assert LOGPROBS[real_engine.name] in found["logprobs mode"]
    assert done.returncode == 0
