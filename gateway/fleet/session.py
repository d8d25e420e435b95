"""A session, as routing sees it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.engines.repeats import Seen
from gateway.ipc.calls import SessionFacts

if TYPE_CHECKING:
    from gateway.fleet.worker import Worker


@dataclass(eq=False, slots=True)
class LiveSession:
    facts: SessionFacts
    seat: Worker | None = None  # the worker on which it counts as open
    claim: int = 0  # the tokens of that worker's KV cache that are counted as its own
    # The cache salt of this session's last turn. If the worker's salt differs now, its cached prefix is gone.
    salt: str | None = None
    own_salt: str | None = None  # the salt that the harness itself sent
    seen: Seen | None = None  # where the messages lay in its last long request
    # The SHA-256 of each image that the recorder has been given, by a quick digest of the image's base64.
    image_names: dict[int, str] = field(default_factory=dict)
    parent: LiveSession | None = None
    # The worker that answers its calls to each model that its own worker does not serve.
    side_workers: dict[str | None, str] = field(default_factory=dict)
    models: set[str | None] = field(default_factory=set)  # the models that it has called
    stepped_aside: bool = False  # it gave its claim up to older sessions, and waits for room
    closed: bool = False  # finished, deleted or forgotten, though a request may still be running
    full: bool = False  # it takes max_session_bytes in the store
    open_requests: int = 0
    active_requests: int = 0  # of those, the ones past the gate
    last_seen: float = field(default_factory=time.monotonic)
    quiet_since: float | None = None  # the end of its last turn

    @property
    def id(self) -> str:
        return self.facts.session_id

    @property
    def born(self) -> float:
        """Its place in line. A child stands with its parent, which may be waiting for it."""
        return (self.parent or self).facts.created_at

    def sit_on(self, worker: Worker | None) -> None:
        self.set_claim(0)
        if self.seat is not None:
            self.seat.seated.remove(self)
        self.seat = worker
        if worker is not None:
            worker.seated.add(self)
            self.facts.worker_id = worker.id

    def set_claim(self, tokens: int) -> None:
        if self.seat is not None:
            self.seat.claimed_tokens += tokens - self.claim
            self.claim = tokens
