"""The process behind `gateway.client.start`. Its settings come on standard input, and it answers on its output."""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import threading
import time
from typing import Any

import msgspec

from gateway.runtime.errors import UsageError
from gateway.runtime.logs import configure_logging
from gateway.runtime.settings import Settings, check_names, load_settings
from gateway.runtime.shards import check_shard_count, supervise_shards
from gateway.runtime.supervisor import supervise, url_of

_PARENT_POLL_S = 0.1


def _settings_from(given: dict[str, Any], folder: str) -> Settings:
    flags = argparse.Namespace(config=given.pop("config", None), **given)
    check_names(given, "start()")
    settings = load_settings(flags, os.environ, defaults={"port": 0, "db": f"{folder}/pane.db"})
    if settings.shards > 1 and settings.front_port is None:  # the port that was asked for is the one address
        return msgspec.structs.replace(settings, front_port=settings.port, port=0)
    return settings


def _stop_with(parent_pid: int) -> None:
    """A pipe would not do, since the parent's forks, such as a trainer's data loaders, would hold it open."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


def main(parent_pid: int) -> int:
    given, answers = json.loads(sys.stdin.readline()), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that no child holds the pipe open

    def answer(**fields: object) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError), answers:
            print(json.dumps(fields), file=answers)

    def report_in(listening: Settings) -> None:
        answer(url=url_of(listening), admin_key=listening.admin_key, shards=settings.shards)

    threading.Thread(target=_stop_with, args=(parent_pid,), daemon=True).start()
    try:
        with tempfile.TemporaryDirectory(prefix="pane-") as folder:
            settings = _settings_from(given, folder)
            configure_logging("supervisor", settings)
            check_shard_count(settings)
            if settings.shards > 1:
                supervise_shards(settings, report_in)
            else:
                supervise(settings, on_listening=report_in)
    except UsageError as error:
        answer(error=str(error))
        print(f"pane: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
