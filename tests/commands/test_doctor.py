"""`pane doctor`, run as a user runs it, on workers that lack things."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import httpx
import pytest

from gateway.commands.cli import main
from gateway.simulator import Options, running

GENERATING = ["token ids", "logprobs", "streamed tool-call ids", "cached-token usage", "exact tokens"]
COUNTING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ loop.index }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def doctor(url, key=""):
    command = [sys.executable, "-m", "gateway", "doctor", "--worker", url]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PANE_WORKER_KEY": key})


def doctor_in_process(url):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(["doctor", "--worker", url])
    return subprocess.CompletedProcess(url, status, out.getvalue(), err.getvalue())


def findings(done, verdict):
    """The checks with that verdict, each with the text of its line and its fix."""
    assert done.stderr == ""
    return dict(re.findall(rf"^  (\S.*?)  +{verdict}  +(.*(?:\n +fix:.*)?)", done.stdout, re.MULTILINE))


@pytest.fixture
def worker(sim):
    yield sim
    sim.reset()


def test_a_worker_in_use_passes_and_keeps_its_requests_and_its_cache(worker):
    request = {"messages": [{"role": "user", "content": "Read the page. " * 40}], "max_tokens": 8}
    with httpx.Client(base_url=worker.url, trust_env=False) as http:
        http.post("/v1/chat/completions", json=request).raise_for_status()
        worker.script(hold="rollout", hold_at=1)
        with http.stream("POST", "/v1/chat/completions", json=request | {"stream": True}) as rollout:
            worker.wait(hold="rollout")
            done = doctor(f"{worker.url}/v1")
            worker.release("rollout")
            assert b'"finish_reason":"length"' in rollout.read()
        again = http.post("/v1/chat/completions", json=request).json()
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert list(findings(done, "yes")) == [*GENERATING, "pause", "cache reset"]
    assert list(findings(done, "unknown")) == ["logprobs mode"]
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("options", "lacks"),
    [
        ({"dev_mode": False}, dict.fromkeys(["pause", "cache reset"], "VLLM_SERVER_DEV_MODE=1")),
        ({"accept_prompt_token_ids": False}, {"exact tokens": "ignores kv_transfer_params"}),
        ({"chat_template": COUNTING_TEMPLATE}, {"exact tokens": "--chat-template"}),
        ({"block_size": 100_000}, {"cached-token usage": "--enable-prefix-caching"}),
    ],
    ids=["dev mode", "prompt ids", "template", "cache"],
)
def test_a_lack_is_named_with_its_fix(options, lacks):
    with running(Options(**options)) as worker:
        done = doctor_in_process(worker.url)
    found = findings(done, "no")
    assert (done.returncode, list(found)) == (1, list(lacks))
    assert all(words in found[name] and "fix:" in found[name] for name, words in lacks.items())


@pytest.mark.parametrize(
    ("script", "lacks"),
    [
        ({"fault": "no_ids"}, ["token ids", "streamed tool-call ids"]),
        ({"fault": "no_logprobs"}, ["logprobs", "streamed tool-call ids"]),
        ({"fault": "floored_logprob"}, ["logprobs", "streamed tool-call ids"]),
        ({"fault": "drop_ids", "match": "weather"}, ["streamed tool-call ids"]),
        ({"fault": "error", "status": 400, "match": "weather"}, ["streamed tool-call ids"]),
    ],
    ids=["ids", "logprobs", "floored logprob", "parser drops ids", "no parser"],
)
def test_replies_that_lack_tokens_are_found_out(worker, script, lacks):
    worker.script(**script, times=9)
    done = doctor_in_process(worker.url)
    assert (done.returncode, list(findings(done, "no"))) == (1, lacks)


def test_a_paused_worker_stays_paused_and_is_sent_no_work(worker):
    httpx.post(f"{worker.url}/pause", trust_env=False).raise_for_status()
    done = doctor_in_process(worker.url)
    assert [name for name, text in findings(done, "unknown").items() if "paused" in text] == GENERATING
    assert (done.returncode, worker.requests()) == (1, [])
    assert worker.state()["paused"]


def test_the_key_is_sent_and_asked_for(worker):
    worker.configure(api_key="secret")
    assert doctor(worker.url, key="secret").returncode == 0
    refused = doctor(worker.url, key="mistaken")
    assert refused.returncode == 2
    assert "set PANE_WORKER_KEY" in refused.stderr
    assert "mistaken" not in refused.stderr


def test_a_bad_url_or_a_stopped_worker_gets_a_clear_error():
    with running(Options()) as worker:
        worker.kill()
        stopped, malformed = doctor(worker.url), doctor("gpu-1")
    assert stopped.returncode == malformed.returncode == 2
    assert stopped.stderr.startswith(f"pane: cannot examine the worker {worker.url}")
    assert malformed.stderr.startswith("pane: bad value for --worker")
