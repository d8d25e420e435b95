"""The api process's way into the database."""

import base64
import json
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal

import msgspec
from starlette.requests import Request

from gateway.api.views import sample_turn_views
from gateway.http.refusal import Refusal
from gateway.training.packing import Packer
from gateway.training.sample import Sample
from gateway.training.selection import LatestVersions
from storage import media, reading, summaries
from storage.history import History
from storage.retention import find_tombstone
from storage.rows import StoredSession
from storage.schema import open_for_reading

SUMMARIES_WAIT_S = 3.0


class Store(threading.local):
    """Each thread gets a read-only connection of its own. Queries block, so never use it on the event loop."""

    def __init__(self, path: Path) -> None:
        self.db: Connection = open_for_reading(path)

    def session(self, session_id: str) -> StoredSession:
        session = reading.find_session(self.db, session_id)
        if session is None:
            self.refuse_if_removed("session", session_id)
            raise Refusal(404, "session_not_found", f"No session has the id {session_id!r}.")
        return session

    def refuse_if_removed(self, kind: Literal["session", "trace"], name: str) -> None:
        if tombstone := find_tombstone(self.db, kind, name):
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(tombstone.removed_at))
            message = f"The {kind} {name!r} was removed by retention ({tombstone.rule}) at {when}."
            raise Refusal(410, "removed_by_retention", message)

    def packer(self, session_id: str, *, with_signals: bool = True) -> Packer:
        # In one transaction, or a session deleted between the reads would seem to have no turns.
        with reading.transaction(self.db):
            session, history = self.session(session_id), History.read(self.db, session_id, with_text=False)
            if with_signals:
                history.read_signals(self.db)
        return Packer(session, history, with_signals=with_signals)

    def samples_by_id(
        self, session_id: str, sample_ids: Iterable[str], *, with_signals: bool = False
    ) -> Iterator[tuple[Sample, list[dict[str, Any]]]]:
        """Each sample, with the turns that it trains."""
        packer = self.packer(session_id, with_signals=with_signals)
        turns = sample_turn_views(packer.turns)
        for sample_id in sample_ids:
            try:
                sample = packer.sample(sample_id)
            except LookupError:
                message = f"The session {session_id!r} has no sample with the id {sample_id!r}."
                raise Refusal(404, "sample_not_found", message) from None
            yield sample, [turns[trace_id] for trace_id in sample.trace_ids]

    def image_as_base64(self, session_id: str, sha256: str) -> bytes | None:
        """None unless this session holds the image: a harness may write the hash of another session's image."""
        data = media.find(self.db, sha256) if media.is_held(self.db, session_id, sha256) else None
        return None if data is None else base64.b64encode(data)

    def saved_fleet(self) -> dict[str, Any]:
        saved: dict[str, Any] = json.loads(reading.load_state(self.db, "fleet") or "{}")
        return saved

    def latest_versions(self) -> LatestVersions:
        return msgspec.convert(self.saved_fleet(), LatestVersions)

    def wait_for_summaries(self) -> None:
        """An answer that rests on summaries would be wrong while sessions of schema version 1 lack theirs."""
        deadline = time.monotonic() + SUMMARIES_WAIT_S
        while last := reading.load_state(self.db, summaries.LAST_UNSUMMARISED):
            if time.monotonic() > deadline:
                message = (
                    f"Sessions of an earlier release are being summarised, up to {last} more. Ask again soon."
                )
                raise Refusal(503, "unavailable", message)
            time.sleep(0.05)


def store_of(request: Request) -> Store:
    store: Store = request.app.state.store
    return store
