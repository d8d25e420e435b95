"""Starting a gateway from Python."""

import json
import os
import select
import subprocess
import sys
import time
from typing import Any, Self

import httpx

from gateway.client.blocking import Client
from gateway.client.errors import PaneError

START_TIMEOUT_S = 120.0
_POLL_S = 0.05


class Gateway:
    """A gateway that runs as a child of this process, and stops with it. `start` makes one."""

    def __init__(self, process: "subprocess.Popen[bytes]", url: str, admin_key: str | None) -> None:
        self.url = url
        self.admin_key = admin_key
        self.pid = process.pid
        self._process = process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def client(self) -> Client:
        return Client(self.url, self.admin_key or "", front_url="")

    def wait(self) -> int:
        """Blocks until the gateway has ended, and returns its exit status."""
        return self._process.wait()

    def stop(self) -> None:
        """Lets running turns finish, and returns once they are stored."""
        self._process.terminate()
        if status := self.wait():
            raise PaneError(
                f"The gateway ended with status {status}; the last turns may be missing.", "stopped"
            )


def start(**settings: Any) -> Gateway:
    """Takes every setting by its name, and returns once the gateway serves. `PANE_*` variables fill in the rest.

    By default it takes a free port, and records into a temporary folder that goes when it stops: give `db` to keep
    the rollouts. With `shards=N`, `url` is that of their front.
    """
    order = json.dumps(settings, default=os.fspath).encode() + b"\n"
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "gateway.runtime.embedded", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C reaches the trainer first, which may still want its samples
    )
    try:
        return _once_serving(process, order, time.monotonic() + START_TIMEOUT_S)
    except BaseException:
        process.terminate()
        process.wait()
        raise


def _once_serving(process: "subprocess.Popen[bytes]", order: bytes, deadline: float) -> Gateway:
    assert process.stdin is not None and process.stdout is not None
    with process.stdin:
        process.stdin.write(order)
    with process.stdout:
        has_answer = select.select([process.stdout], [], [], START_TIMEOUT_S)[0]
        answer = json.loads((has_answer and process.stdout.readline()) or "{}")
    cause = answer.get("error", "its errors are logged above")
    headers = {"authorization": f"Bearer {answer['admin_key']}"} if answer.get("admin_key") else {}
    with httpx.Client(headers=headers, trust_env=False, verify=False, timeout=START_TIMEOUT_S) as http:
        while "url" in answer and process.poll() is None and time.monotonic() < deadline:
            try:
                shards = http.get(f"{answer['url']}/admin/shards").raise_for_status().json()
                if answer["shards"] == 1 or sum(shard["up"] for shard in shards) >= answer["shards"]:
                    return Gateway(process, answer["url"], answer["admin_key"])
                cause = "not all of its shards have joined"
            except httpx.HTTPError as error:
                cause = f"it does not answer ({error!r}); its errors are logged above"
            time.sleep(_POLL_S)
    raise PaneError(f"The gateway did not start: {cause}", "not_started")
