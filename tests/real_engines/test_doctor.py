"""`pane doctor` on real vLLM."""

from tests.commands.test_doctor import GENERATING, doctor, findings


def test_vllm_with_every_flag_lacks_nothing(vllm_url):
    done = doctor(vllm_url)
    found = findings(done, "yes")
    assert list(found) == [*GENERATING, "pause", "cache reset", "logprobs mode"], done.stdout
    assert "--logprobs-mode raw_logprobs" in found["logprobs mode"]
    assert done.returncode == 0
