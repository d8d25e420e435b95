"""What every plug-in needs: a gateway that knows the trainer's engines, and the trainer's sampling as pins."""

import atexit
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from gateway.client.blocking import Client
from gateway.client.errors import PaneError
from gateway.client.starting import start


def find_or_start(**settings: Any) -> Client:
    """The gateway at PANE_URL, or else a new one with these settings, which lives as long as this process."""
    if os.environ.get("PANE_URL", "").strip():
        return Client()
    gateway = start(**settings)
    atexit.register(gateway.stop)
    return gateway.client()


def register(client: Client, urls: Iterable[str], weight_version: int | None = None) -> None:
    """Adds the engines that the gateway lacks. With `weight_version`, the caller vouches for what those hold."""
    known = {root_of(worker["url"]) for worker in client.workers()}
    for url in dict.fromkeys(map(root_of, urls)):
        if url in known:
            continue
        worker = client.add_worker(url, weight_version=weight_version)
        if not worker["healthy"]:
            client.remove_worker(worker["worker_id"])
            raise PaneError(f"Pane cannot use the engine at {url}: {worker['fault']}", "no_healthy_worker")


def pins_for(
    temperature: float = 1.0,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
) -> dict[str, Any]:
    """All are pinned, since an engine fills in what a request leaves out from the model's generation_config.json.

    Any other value would sample from another distribution than the one that the trainer scores.
    """
    return {
        "temperature": temperature,
        "top_p": 1.0 if top_p is None else top_p,
        "top_k": top_k if top_k and top_k > 0 else -1,  # both engines take -1 for no limit
        "min_p": min_p or 0.0,
        "repetition_penalty": repetition_penalty or 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }


def mean_figures(of_each_rollout: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each figure, over the rollouts that have it."""
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for figures in of_each_rollout:
        for name, value in figures.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def root_of(url: str) -> str:
    """An engine's address in the one form that can be compared: "host:8000/v1/" gives "http://host:8000"."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
