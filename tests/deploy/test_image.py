"""The Dockerfile's steps, carried out in a folder that stands for the image's root. No image is built."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pyarrow.parquet
import pytest

from tests.deploy.manifests import pane_containers
from tests.deploy.tools import BIN, ROOT, clean_environment, run
from tests.support.gateway import eventually

KEY = "an-admin-key"


class Image:
    def __init__(self, root):
        self.root, self.env, self.said = root, {}, {}
        self.is_root = os.getuid() == 0
        context = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
        text = re.sub(r"(?<=[ =])/(src|opt|data)\b", rf"{root}/\1", text)
        if not self.is_root:
            text = text.replace("-o 10001 -g 10001", "")
        for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
            self.said[instruction] = rest
            match instruction:
                case "FROM":  # a copy, since the image's user may have no way into the checkout
                    version = re.fullmatch(r"python:([\d.]+)-slim", rest)[1]
                    run("cp", "-a", (BIN / f"python{version}").resolve().parents[1], root / "base")
                    self.env["PATH"] = f"{root}/base/bin:/usr/bin:/bin"
                case "WORKDIR":
                    Path(rest).mkdir(exist_ok=True)
                case "COPY":
                    assert set(rest.split()[:-1]) <= set(context), ".dockerignore leaves it out"
                    *sources, target = rest.split()
                    run("cp", "-r", *sources, Path(self.said["WORKDIR"], target), cwd=ROOT)
                case "RUN":
                    run(
                        "sh",
                        "-c",
                        rest,
                        cwd=self.said["WORKDIR"],
                        env=clean_environment() | self.env,
                        umask=0o022,
                    )
                case "ENV":
                    self.env |= (pair.split("=") for pair in rest.replace("$PATH", self.env["PATH"]).split())
                case _:
                    assert instruction in {"USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"}
        self.command = json.loads(self.said["ENTRYPOINT"]) + json.loads(self.said["CMD"])
        self.health_check = json.loads(self.said["HEALTHCHECK"].partition("CMD")[2])

    def start(self, command, env, **options):
        """As the image's user, with no capabilities and only the image's variables."""
        user, group = self.said["USER"].split(":")
        if self.is_root:
            drop = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
            command = ["setpriv", *drop, *command]
        return subprocess.Popen(command, env=self.env | env, cwd=self.said["WORKDIR"], text=True, **options)


@pytest.fixture(scope="module")
def image():
    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are closed to other users
        os.chmod(root, 0o755)
        yield Image(Path(root))


@pytest.fixture(scope="module")
def container(image, sim, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("image") / "log"
    injector = image.root / "injector"
    injector.mkdir()
    shutil.copy(ROOT / "tests/support/stall_injector.py", injector / "sitecustomize.py")
    env = {
        "PANE_ADMIN_KEY": KEY,
        "PANE_HOST": "127.0.0.1",
        "PANE_PORT": "0",
        "PANE_WORKERS": sim.url,
        "PANE_MAX_BACKLOG_S": "0.3",
        "PANE_STALL_COOLDOWN_S": "0",
        "PYTHONPATH": str(injector),
        "STALL_ORDER": str(image.root / "order"),
    }
    with log_path.open("w") as log, image.start(image.command, env, stderr=log) as process:
        try:
            url, port = eventually(
                lambda: re.search(r"listening on (http://[\d.]+:(\d+))", log_path.read_text())
            ).groups()
            headers = {"authorization": f"Bearer {KEY}"}
            with httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False) as http:
                eventually(lambda: http.get("/health").is_success)
                children = psutil.Process(process.pid).children
                yield SimpleNamespace(
                    http=http,
                    child=lambda name: next(c for c in children() if f"gateway.{name}" in c.cmdline()),
                    passes=lambda command: image.start(command, env | {"PANE_PORT": port}).wait(30) == 0,
                )
        finally:
            process.terminate()
    assert process.returncode == 0, log_path.read_text()


def key_of(container, session_id):
    return container.http.post("/sessions", json={"session_id": session_id}).json()["api_key"]


def ask(container, key):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    headers = {"authorization": f"Bearer {key}"}
    container.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()


def test_it_refuses_to_start_without_an_admin_key(image):
    process = image.start(image.command, {}, stderr=subprocess.PIPE)
    try:
        assert "PANE_ADMIN_KEY" in process.communicate(timeout=30)[1]
    finally:
        process.kill()
    assert process.returncode == 2


def test_its_pins_are_those_that_the_tests_run_with():
    def pins(path):
        return set(re.findall(r"\S+==\S+", (ROOT / path).read_text()))

    assert pins("requirements/gateway.txt") < pins("deploy/requirements.txt") <= pins("requirements/dev.txt")


def test_it_records_and_exports_without_root(image, container, session_id):
    ask(container, key_of(container, session_id))
    assert container.child("relay").uids().effective != 0
    export = [
        "pane",
        "export",
        "samples.parquet",
        "--session",
        session_id,
        "--url",
        str(container.http.base_url),
    ]
    assert container.passes(export)
    assert pyarrow.parquet.read_table(image.root / "data/samples.parquet").num_rows == 1


def test_py_spy_reads_a_stall_without_root(image, container):
    def guilty():
        stalls = container.http.get("/admin/stalls").json()
        return [stall for stall in stalls if "guilty_sleep" in json.dumps(stall["stacks"])]

    order = image.root / "order"
    order.write_text("guilty_sleep")
    container.child("recorder").send_signal(signal.SIGUSR1)
    try:
        [stall] = eventually(guilty)
    finally:
        order.unlink()
    assert stall["stacks_from"] == "py-spy", stall["stacks_note"]


def test_a_stuck_store_fails_the_health_check_but_no_probe_that_restarts(image, container, session_id):
    probes = [each["livenessProbe"]["exec"]["command"] for each in pane_containers()]
    key = key_of(container, session_id)
    eventually(lambda: container.passes(image.health_check))
    recorder = container.child("recorder")
    recorder.suspend()
    try:
        ask(container, key)
        eventually(lambda: container.http.get("/health").status_code == 503)
        assert not container.passes(image.health_check)
        assert [container.passes(probe) for probe in probes] == [True, True, True]
    finally:
        recorder.resume()
    eventually(lambda: container.passes(image.health_check))
