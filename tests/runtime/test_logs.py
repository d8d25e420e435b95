"""Logs: one line an event, no prompts or keys, and never in the relay's way."""

import json
import subprocess
import sys

import pytest

from tests.sessions.test_lineage import user
from tests.support.gateway import Gateway

pytestmark = pytest.mark.slow  # each test starts a gateway

PRELUDE = """
import logging
from gateway.runtime.settings import Settings
from gateway.runtime.logs import configure_logging
configure_logging("test", Settings())
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_lines_are_whole_and_hold_no_prompt_or_key(tmp_path, sim, log_format):
    with Gateway(tmp_path, [sim.url], "--log-format", log_format, "--log-level", "debug") as gateway:
        for script in ({}, {"fault": "error"}, {"fault": "early_end"}, {"fault": "reset_after_events"}):
            gateway.chat("s", [user("SECRET")], {"authorization": "Bearer SECRET"}, sim=script)
        gateway.http.post("/sessions/s/v1/chat/completions", content=b'{"messages": "SECRET')
        gateway.post("/admin/workers", url=f"{sim.url}/absent", worker_id="a\nFORGED \x1b[2J")
    text = gateway.log_path.read_text()
    assert "SECRET" not in text
    assert "\x1b" not in text
    [forged] = [line for line in text.splitlines() if "FORGED" in line]
    assert "WARNING" in forged
    if log_format == "json":
        assert {tuple(json.loads(line)) for line in text.splitlines()} == {
            ("time", "level", "process", "message")
        }


def test_an_exception_is_logged_without_its_words():
    program = PRELUDE + "def guilty(): raise ValueError('SEC' + 'RET')\nguilty()"
    [line] = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stderr.splitlines()
    assert "ValueError" in line
    assert "guilty" in line
    assert "SECRET" not in line


def test_a_pipe_that_nobody_reads_blocks_nothing_and_the_loss_is_told():
    program = PRELUDE + (
        "for _ in range(20000): logging.info('x' * 100)\n"
        "print('done', flush=True); input(); logging.getLogger().handlers[0].flush(); logging.info('last')"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as process:
        assert process.stdout.readline() == "done\n"
        assert "log lines were dropped" in process.communicate("\n")[1]
