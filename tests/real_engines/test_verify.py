"""`pane verify` on real engines."""

import pytest

from tests.commands.test_verify import verify


@pytest.mark.both_engines
def test_a_real_worker_is_found_exact_and_timed(real_engine):
    done = verify(real_engine.url)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      4 of 4 later turns ran on exact tokens" in done.stdout
    assert "ok      the worker scored the samples again" in done.stdout
    assert done.stdout.count("% of the prompt cached") == 2
