"""`pane demo`, run as a user runs it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.gateway import eventually

pytestmark = pytest.mark.slow  # a whole demo


@contextlib.contextmanager
def demo(folder, *flags):
    """Runs it in a process group of its own, and checks that it leaves no process and no file behind."""
    process = subprocess.Popen(
        [sys.executable, "-m", "gateway", "demo", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(folder)},
        start_new_session=True,
    )
    with process:
        try:
            yield process
            process.wait(60)
            eventually(lambda: not running_in_group(process.pid))
            assert process.stderr.read() == ""
            assert list(folder.iterdir()) == []
        finally:
            if running_in_group(process.pid):
                os.killpg(process.pid, signal.SIGKILL)


def running_in_group(group):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def report_of(process):
    report = ""
    for line in process.stdout:
        report += line
        if line.lstrip().startswith("-d "):
            return report
    pytest.fail(f"the demo ended early:\n{report}{process.stderr.read()}")


def figure(report, label, exact_tokens="on"):
    row = re.search(rf"^  {label} +(?P<off>[\d,.]+)%? +(?P<on>[\d,.]+)%?$", report, re.MULTILINE)
    return float(row[exact_tokens].replace(",", ""))


def test_the_demo_prints_a_packed_result_and_ends(tmp_path):
    with demo(tmp_path) as process:
        report = report_of(process)
    assert process.returncode == 0
    assert figure(report, "turns") == figure(report, "trainable turns") == 96
    assert re.search(r"^  exact tokens +off +on$", report, re.MULTILINE)
    assert (figure(report, "prefix breaks"), figure(report, "samples")) == (0, 8)
    assert figure(report, "samples", "off") == 8 + figure(report, "prefix breaks", "off") > 8
    assert figure(report, "packed tokens", "off") > 2 * figure(report, "packed tokens")
    assert figure(report, "prefix cache hits", "off") < figure(report, "prefix cache hits")
    assert figure(report, "trained tokens") < figure(report, "packed tokens")
    assert figure(report, "packed tokens") < figure(report, "tokens, turn by turn")
    assert re.findall(r"^  \d+-\d+ +([01])  ", report, re.MULTILINE) == ["0", "1", "0", "1"]


def check_the_training_run(http):
    def found(query):
        return http.get(f"/sessions?{query}").raise_for_status().json()

    steps = http.get("/stats?by=weight_version&has=reward").json()["rows"]
    assert [row["key"] for row in steps] == [0, 1, 2, 3, 4]
    assert steps[0]["mean_reward"] < steps[2]["mean_reward"] < steps[4]["mean_reward"]
    assert max(steps, key=lambda row: row["logprob_gap"])["key"] == 2
    assert sum(row["equal_reward_groups"] for row in steps) > 0
    for query, incident in {
        "has=breaks": "edits_history",
        "has=untrainable": "biases_logits",
        "note=steered": "sets_a_penalty",
        "state=cancelled": "is_cancelled",
        "state=budget_exhausted": "runs_out_of_budget",
    }.items():
        assert found(query) == found(f"metadata.incident={incident}") != []
    assert [session["replay"]["replayed"] for session in found("has=replay")] == [1]


def test_a_kept_gateway_bears_out_the_report_and_answers_its_commands(tmp_path):
    with demo(tmp_path, "--keep") as process:
        report = report_of(process)
        with httpx.Client(base_url=re.search(r"http://[\d.:]+", report)[0], trust_env=False) as http:
            sessions = http.get("/sessions?search=demo-").json()
            check_the_training_run(http)
            samples = [
                sample
                for session in sessions
                for sample in http.get(f"/sessions/{session['session_id']}/samples").json()
            ]
        assert [session["trace_count"] for session in sessions] == [12] * 8
        assert len({session["worker_id"] for session in sessions}) == 2
        assert figure(report, "prefix breaks") == sum(session["prefix_breaks"] for session in sessions)
        assert figure(report, "packed tokens") == sum(len(sample["token_ids"]) for sample in samples)
        assert figure(report, "trained tokens") == sum(sum(sample["loss_mask"]) for sample in samples)

        commands = re.findall(r"^  (curl .*)", report.replace("\\\n", ""), re.MULTILINE)
        assert commands
        for command in commands if shutil.which("curl") else ():  # the suite needs only Python and make
            printed = subprocess.check_output(f"{command} --silent --fail --noproxy '*'", shell=True)
            assert json.loads(printed), command
        process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize(("send", "signum"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_while_the_gateway_starts_leaves_nothing_behind(tmp_path, send, signum):
    with demo(tmp_path) as process:
        eventually(psutil.Process(process.pid).children)
        send(process.pid, signum)
    assert process.returncode == 128 + signum
