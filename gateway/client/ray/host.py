"""The actor that runs the front or one shard, as a child process."""

import json
import logging
import os
import random
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from gateway.client.errors import PaneError
from gateway.client.starting import Gateway, start

log = logging.getLogger(__name__)

_PORTS = range(20_000, 32_000)  # above those of Ray's workers, and below those of outgoing connections
_PORT_TRIES = 100
_RETRY_S = 0.5


class Host:
    """Ray restarts it with the same settings, and it comes back at the same URL, which running harnesses hold."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._stopping = False
        self._gateway: Gateway | None = None
        self._failure: PaneError | None = None
        while self._gateway is None:
            try:
                self._gateway = self._start(settings)
            except (PaneError, OSError) as error:
                if not ray.get_runtime_context().was_current_actor_reconstructed:
                    self._failure = PaneError(f"On {ray.util.get_node_ip_address()}: {error}", "not_started")
                    return
                # Ray never restarts an actor whose constructor has raised. Most often the killed actor's gateway is
                # still finishing its turns, and holds the store.
                log.warning("%s; trying again", error)
                time.sleep(_RETRY_S)
        threading.Thread(target=self._end_with, args=(self._gateway,), daemon=True).start()

    def _start(self, given: dict[str, Any]) -> Gateway:
        node_address = ray.util.get_node_ip_address()
        settings = {"host": node_address} | given
        Path(settings["db"]).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings |= _lasting_ports(settings)
        host = node_address if settings["host"] in ("", "0.0.0.0", "::") else settings["host"]
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{settings['port']}"
        return start(**settings, shard_url=self._url if settings.get("join") else None)

    def _end_with(self, gateway: Gateway) -> None:
        gateway.wait()
        if not self._stopping:
            os._exit(1)  # so that Ray starts both anew

    def url(self) -> str:
        if self._failure:
            raise self._failure
        return self._url

    def stop(self) -> None:
        self._stopping = True
        if self._gateway:
            self._gateway.stop()


def _lasting_ports(settings: dict[str, Any]) -> dict[str, int]:
    """A port for each that is 0. They are noted beside the store, for the next start."""
    note = Path(f"{settings['db']}.ports")
    ports: dict[str, int] = json.loads(note.read_text()) if note.exists() else {}
    open_names = [name for name in ("port", "harness_port") if settings.get(name) == 0]
    if unnoted := [name for name in open_names if name not in ports]:
        ports |= {name: _free_port(settings["host"]) for name in unnoted}
        draft = note.with_suffix(".draft")
        draft.write_text(json.dumps(ports))
        draft.replace(note)
    return {name: ports[name] for name in open_names}


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in random.sample(_PORTS, _PORT_TRIES):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    raise PaneError(f"No port from {_PORTS.start} to {_PORTS.stop} could be opened at {host!r}.")
