"""Telling Pane of verl's sleep and weight sync, which are Ray calls that it cannot see."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gateway.client.blocking import Client
from gateway.client.weights import Mode


class AnnouncedSync:
    """Wraps a `CheckpointEngineManager`. The gate is closed from the first call that stops the engines to the last:

    sync             sleep_replicas, update_weights
    colocate_async   abort_replicas, sleep_replicas, update_weights, resume_generation_replicas
    separate_async   update_weights

    If one of them raises, the gate stays closed, since nobody knows what the engines hold.
    """

    def __init__(self, manager: Any, client: Client, mode: Mode, step: Callable[[], int]) -> None:
        self._manager = manager
        self._client = client
        self._mode = mode
        self._step = step
        self._pause: ExitStack | None = None
        self._is_asleep = self._is_aborted = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def abort_replicas(self, **options: Any) -> None:
        self._close_gate()
        self._is_aborted = True
        self._manager.abort_replicas(**options)

    def sleep_replicas(self) -> None:
        self._close_gate()
        self._is_asleep = True
        self._manager.sleep_replicas()

    def update_weights(self, global_steps: int | None = None) -> Any:
        """This also wakes the engines."""
        self._close_gate()
        metrics = self._manager.update_weights(global_steps)
        self._is_asleep = False
        self._open_gate()
        return metrics

    def resume_generation_replicas(self) -> None:
        self._manager.resume_generation_replicas()
        self._is_aborted = False
        self._open_gate()

    def _close_gate(self) -> None:
        if self._pause is None:
            pause = ExitStack()
            # verl numbers the weights that a step makes by that step.
            pause.enter_context(self._client.weight_sync(self._step(), mode=self._mode))
            self._pause = pause

    def _open_gate(self) -> None:
        """Only once the engines run, since Pane has them score their fingerprints first."""
        if self._pause is not None and not (self._is_asleep or self._is_aborted):
            pause, self._pause = self._pause, None
            pause.close()
