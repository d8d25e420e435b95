"""Where settings come from, and what `pane serve` says when it cannot start."""

import os
import subprocess
import sys

import pytest

from tests.support.gateway import Gateway

HELLO = [{"role": "user", "content": "Hello"}]


def complaints(folder, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PANE_")}
    done = subprocess.run(
        [sys.executable, "-m", "gateway", *arguments],
        cwd=folder,
        env=inherited | {"PANE_PORT": "0"} | variables,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr


def refusal(*arguments, **variables):
    return complaints(*arguments, **variables).splitlines()[-1]


def test_flags_beat_variables_which_beat_the_file(sim, tmp_path):
    config = tmp_path / "pane.toml"
    config.write_text('max-body-bytes = 5000\nlogprobs_mode = "raw_logits"\nmodel = "file"\nworkers = []\n')
    variables = {"PANE_LOGPROBS_MODE": "raw_logprobs", "PANE_MODEL": "variable", "PANE_WORKER": sim.url}
    with Gateway(tmp_path, [], f"--config={config}", "--model=sim", env=variables) as gateway:
        gateway.chat("a", HELLO).raise_for_status()
        [trace] = gateway.traces("a")
        assert (trace["model"], trace["sampling"]["logprobs_mode"]) == ("sim", "raw_logprobs")
        assert gateway.chat("a", HELLO * 200).status_code == 413
    assert gateway.process.returncode == 0


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--colour", "--colour"),
        ("--port=70000", "bad value for --port"),
        ("--worker=gpu:8000", "http://host:port"),
        ("--logprobs-mode=raw", "bad value for --logprobs-mode"),
        ("--config=missing.toml", "missing.toml"),
        ("--db=missing/pane.db", "missing/pane.db"),
        ("--db=:memory:", "WAL"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flag, cause):
    assert cause in refusal(tmp_path, "serve", flag)


def test_a_misspelt_variable_is_warned_of_without_its_value(tmp_path):
    others = dict.fromkeys(["PANE_URL", "PANE_SESSION_ID", "PANE_SERVICE_HOST", "PANE_PORT_80_TCP_PORT"], "1")
    variables = others | {"PANE_0_PORT": "tcp://service:8090", "PANE_ADMINKEY": "SECRET"}
    said = complaints(tmp_path, "serve", "--db=missing/pane.db", **variables)
    [warning] = [line for line in said.splitlines() if "WARNING" in line]
    assert "PANE_ADMINKEY" in warning and "PANE_ADMIN_KEY?" in warning and "SECRET" not in said


def test_a_bad_variable_is_named(tmp_path):
    assert "PANE_HEALTH_INTERVAL_S" in refusal(tmp_path, "serve", PANE_HEALTH_INTERVAL_S="inf")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("port = \n", "line 1"), ("prot = 1", "did you mean port?"), ('port = "high"', "port in pane.toml")],
)
def test_a_bad_config_file_is_explained(tmp_path, text, cause):
    (tmp_path / "pane.toml").write_text(text)
    assert cause in refusal(tmp_path, "serve", "--config=pane.toml")


def test_a_second_gateway_cannot_take_the_port_or_the_database(gateway, tmp_path):
    gateway.chat("a", HELLO).raise_for_status()
    message = refusal(tmp_path, "serve", f"--port={gateway.port}")
    assert f"{gateway.port}: the port is already in use" in message
    assert not list(tmp_path.iterdir())
    assert "in use by another gateway" in refusal(tmp_path, "serve", f"--db={gateway.db}")
    gateway.chat("a", HELLO).raise_for_status()
    assert len(gateway.traces("a")) == 2
