"""Keeping a gateway in step with the engines behind slime's router.

slime labels the weights with a number at every sync, so Pane takes its versions from the replies and is told nothing.
The exception is `--offload-rollout`. slime then resumes an engine before giving its KV cache back, and a probe in that
gap would run on freed memory. So Pane is paused from the end of one round to the start of the next.
"""

import functools
import math
import threading
import time
import warnings
from argparse import Namespace
from typing import Any

import httpx

from gateway.client.blocking import Client
from gateway.client.errors import PaneError, PaneWarning
from gateway.client.trainers.common import find_or_start, register

_LIST_FRESH_S = 10.0
_TIMEOUT_S = 60.0


class Engines:
    def __init__(self, router_url: str) -> None:
        self._router_url = router_url
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._urls: list[str] = []
        self._listed_at = -math.inf
        self._may_be_paused = True  # an earlier run may have ended between two rounds

    def ready(self, args: Namespace) -> Client:
        """A gateway that serves from the router's engines, among them any that slime has restarted."""
        with self._lock:
            if self._client is None:
                self._client = find_or_start(weight_versions="engine")
            resumes = args.offload_rollout and self._may_be_paused
            if resumes or time.monotonic() > self._listed_at + _LIST_FRESH_S:
                urls = self._listed()
                if resumes:
                    self._client.resume(_version_of(urls))
                    self._may_be_paused = False
                self._register(self._client, urls)
            return self._client

    def pause(self) -> None:
        with self._lock:
            if self._client is not None:
                self._may_be_paused = True
                self._client.pause()

    def _listed(self) -> list[str]:
        workers = _get(f"{self._router_url}/workers")["workers"]
        if not workers:
            raise PaneError(f"slime's router at {self._router_url} lists no engine.", "no_healthy_worker")
        if any(
            str(worker.get("worker_type")).lower().startswith(("prefill", "decode")) for worker in workers
        ):
            raise ValueError(
                "Pane calls each engine itself, so it cannot use separate prefill and decode engines."
            )
        return [worker["url"] for worker in workers]

    def _register(self, client: Client, urls: list[str]) -> None:
        """Once the run has engines, one that is down is no reason to end it."""
        is_first = not self._urls
        for url in urls:
            try:
                register(client, [url])
            except PaneError as error:
                if is_first:
                    raise
                warnings.warn(str(error), PaneWarning, stacklevel=1)
        self._urls, self._listed_at = urls, time.monotonic()


_engines_behind = functools.cache(Engines)
_engines_lock = threading.Lock()


def engines_of(args: Namespace) -> Engines:
    """All generate functions and hooks of a run share one gateway."""
    with _engines_lock:
        return _engines_behind(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")


def _version_of(urls: list[str]) -> int:
    labels = {str(_get(f"{url}/model_info")["weight_version"]) for url in urls}
    if len(labels) > 1 or not min(labels).isdecimal():
        raise PaneError(
            f"slime's engines should name one weight version, not {sorted(labels)}.", "mixed_versions"
        )
    return int(labels.pop())


def _get(url: str) -> Any:
    return httpx.get(url, timeout=_TIMEOUT_S, trust_env=False, verify=False).raise_for_status().json()
