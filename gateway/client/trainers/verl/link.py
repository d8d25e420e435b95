"""What the trainer shares with the agent loops, which run in other Ray actors."""

import atexit
import os
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray.util.queue import Queue

from gateway.client.blocking import Client
from gateway.client.starting import start
from gateway.client.trainers.common import mean_figures

# The gate stays closed while colocated engines sleep, which is for a whole training step.
LONGEST_STEP_S = 3600.0


@dataclass(frozen=True)
class Link:
    """It travels on verl's LLM client. In verl's config, the key would be printed and sent to the loggers."""

    url: str
    admin_key: str = field(repr=False)
    front_url: str
    figures: Any  # a Ray queue, with one entry for each rollout that has ended

    @classmethod
    def find_or_start(cls, settings: dict[str, Any]) -> Self:
        """The gateway at PANE_URL, or else a new one that every node can reach."""
        figures = Queue(actor_options={"num_cpus": 0})
        if url := os.environ.get("PANE_URL", "").strip():
            if settings:
                raise ValueError(f"PANE_URL names a running gateway, so pane.{min(settings)} cannot be set.")
            return cls(
                url, os.environ.get("PANE_ADMIN_KEY", ""), os.environ.get("PANE_FRONT_URL", ""), figures
            )
        defaults = {
            "host": ray.util.get_node_ip_address(),
            "admin_key": secrets.token_urlsafe(32),
            "api_key": secrets.token_urlsafe(32),
            "hold_timeout_s": LONGEST_STEP_S,
            "pause_alarm_s": LONGEST_STEP_S,
        }
        unset = {
            name: value for name, value in defaults.items() if not os.environ.get(f"PANE_{name.upper()}")
        }
        gateway = start(**unset | settings)
        atexit.register(gateway.stop)
        return cls(gateway.url, gateway.admin_key or "", "", figures)

    def client(self) -> Client:
        return Client(self.url, self.admin_key, front_url=self.front_url)

    def take_figures(self) -> dict[str, float]:
        """Means over the rollouts that have ended since the last call."""
        return mean_figures(self.figures.get_nowait_batch(self.figures.qsize()))
