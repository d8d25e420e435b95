"""A gateway run as a child of this process, on a free loopback port."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx

from gateway.runtime.errors import UsageError

START_TIMEOUT_S = 60.0
_LISTENING = re.compile(r"listening on (http://[^\s,]+:(\d+)\S*), ")
_HARNESS_URLS = re.compile(r"only model routes on (\S+), ")


class LocalGateway:
    def __init__(
        self, folder: Path, workers: Sequence[str], *flags: str, env: Mapping[str, str] | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.db = folder / "pane.db"
        self.log_path = folder / "pane.log"
        self.port = 0
        self._flags = [*(f"--worker={url}" for url in workers), *flags]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("PANE_")}
        self._env.update(env or {})

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self) -> Self:
        """Returns once the gateway answers. After `stop`, starts again on the same port and database."""
        command = [sys.executable, "-P", "-m", "gateway", "serve", f"--port={self.port}", f"--db={self.db}"]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen([*command, *self._flags], stderr=log, env=self._env)
        try:
            self._wait_until_it_answers()
        except BaseException:  # includes Ctrl-C, since the caller cannot stop a gateway it never got
            self.stop()
            raise
        return self

    def _wait_until_it_answers(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not (listening := _LISTENING.search(self.log_path.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise UsageError(f"the gateway did not start:\n{self.log_path.read_text()}")
            time.sleep(0.01)
        self.port, self.shard_urls = int(listening[2]), listening[1].split(",")
        harness = _HARNESS_URLS.search(self.log_path.read_text())
        self.harness_urls = harness[1].split(",") if harness else []
        try:
            httpx.get(f"{self.url}/health", timeout=START_TIMEOUT_S, trust_env=False, verify=False)
        except httpx.HTTPError as error:
            raise UsageError(f"the gateway does not answer:\n{self.log_path.read_text()}") from error

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
