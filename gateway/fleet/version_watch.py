"""Noticing a change of weights that Pane was not told about.

Trainers pause, put to sleep and reload their engines directly. Two signs of that reach Pane: the engine's label for its
weights changes, or the engine is paused though Pane did not order it. After such a pause the fingerprint decides.

    looks at the label    "3"          "3"          "4"
    turns that end          a  b          c  d           e
                          confirmed    in doubt     untrainable until the trainer announces a version

A read of samples or traces first looks at the labels again, and so does a pause before it lets the trainer load.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from gateway.engines.reply import version_in
from gateway.fleet.fleet import Fleet
from gateway.fleet.own_calls import takes_probes
from gateway.fleet.proofs import Proofs
from gateway.fleet.served_model import ServedModel
from gateway.fleet.state import Doubts, Event
from gateway.fleet.worker import Worker
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import DoubtVersions

log = logging.getLogger(__name__)

MAX_LABEL_CHARS = 64
UNEXPLAINED_PAUSE = "somebody else paused its engine, and nothing shows that its weights stayed the same"


class VersionWatch:
    def __init__(self, fleet: Fleet, proofs: Proofs, recorder: Caller, *, from_labels: bool) -> None:
        self._fleet = fleet
        self._proofs = proofs
        self._recorder = recorder
        self._from_labels = from_labels

    async def note_label(self, worker: Worker, before: str | None) -> bool:
        """Acts on a change of the label from `before`. Returns whether the worker has a new version to be proved."""
        state = worker.state
        # During a complete pause, a new label is the trainer's load, and the resume gives its version.
        if not state.label or state.label == before or state.sealed:
            return False
        version = version_in(state.label)
        if version == state.weight_version and not (self._from_labels and state.unannounced):
            # A trainer's labels may run one behind its versions, so the same number can stand for new weights.
            is_explained = self._from_labels or before is None or state.proof_due or not takes_probes(worker)
            if is_explained or await self._proofs.is_unchanged(ServedModel(worker)):
                return False
        cause = f"its engine's label changed to {state.label[:MAX_LABEL_CHARS]!r}"
        if self._from_labels and version is not None:
            state.salt = self._fleet.new_salt()
            self._fleet.state_version(ServedModel(worker), version)
            await self._note_doubt(worker, cause, unless_labelled=True)
            return True
        if before is not None or self._from_labels:
            # If the new label is the worker's own version, a reply's label cannot tell old weights from new.
            await self._flag([ServedModel(worker)], cause, unless_labelled=version != state.weight_version)
        return False

    def note_pause(self, worker: Worker, looked_at: float) -> None:
        """Somebody else has paused the engine. The turns that ended before that are not in doubt."""
        self.confirm_until(worker, looked_at)
        worker.state.unexplained_pause |= not (worker.state.sealed or worker.state.proof_due)

    async def judge_pause(self, worker: Worker) -> None:
        """The engine runs again after somebody else paused it. Its fingerprint shows whether the weights changed."""
        if worker.state.unexplained_pause and not worker.state.sealed:
            watched = [ServedModel(worker), *self._fleet.models.adapters_on(worker)]
            changed = [each for each in watched if not await self._proofs.is_unchanged(each)]
            # Meanwhile a version may have been announced, or the engine may have been paused again.
            if worker.state.unexplained_pause and not (changed and await worker.engine.weights.is_paused()):
                worker.state.unexplained_pause = False
                if changed:
                    await self._flag(changed, UNEXPLAINED_PAUSE, unless_labelled=False)

    def confirm_until(self, worker: Worker, looked_at: float) -> None:
        if not worker.state.unexplained_pause:
            worker.confirm_until(looked_at)

    async def confirm(self, session_ids: set[str] | None, poll: Callable[[Worker], Awaitable[None]]) -> None:
        """Settles the ended turns of these sessions, or of all, as far as their workers answer."""
        await asyncio.gather(
            *(
                self.look_at(worker, poll)
                for worker in self._fleet.workers.values()
                if any(session_ids is None or turn.session_id in session_ids for turn in worker.unconfirmed)
            )
        )

    async def look_at(self, worker: Worker, poll: Callable[[Worker], Awaitable[None]]) -> None:
        """Reads the label alone, and polls only if there is something to judge."""
        if not worker.healthy:
            return
        looked_at, state = time.monotonic(), worker.state
        label = await worker.engine.weights.version_label() if state.label_is_known else None
        if state.unexplained_pause or label not in (None, state.label):
            await poll(worker)
        elif label is not None:
            self.confirm_until(worker, looked_at)

    async def _flag(self, changed: list[ServedModel], cause: str, *, unless_labelled: bool) -> None:
        worker = changed[0].worker
        worker.state.salt = self._fleet.new_salt()
        for served in changed:
            if served.state.apply(Event.CHANGED_UNANNOUNCED, cause):
                log.error("the turns of %s are untrainable until it is given a version: %s", served, cause)
            for slot in served.slots:
                slot.unannounced = cause
        if self._fleet.saved.follows:
            worker.unreported_change = cause
        await self._note_doubt(worker, cause, unless_labelled=unless_labelled)

    async def take_finding(self, worker: Worker, cause: str) -> None:
        """A shard saw the weights change while its front was away."""
        if not worker.state.unannounced:
            await self._flag([ServedModel(worker)], cause, unless_labelled=False)

    async def _note_doubt(self, worker: Worker, cause: str, *, unless_labelled: bool) -> None:
        earlier = worker.state.doubts
        worker.state.doubts = Doubts(earlier.count + 1 if earlier else 1, cause, unless_labelled)
        await self.doubt_ended_turns(worker, cause, unless_labelled=unless_labelled)

    async def doubt_ended_turns(self, worker: Worker, cause: str, *, unless_labelled: bool = False) -> None:
        exchanges = [(turn.session_id, turn.exchange_id) for turn in worker.unconfirmed]
        worker.unconfirmed = []
        with contextlib.suppress(Refusal):  # the recorder is far behind, and still gets both calls
            await asyncio.gather(
                self._recorder.ask(DoubtVersions(exchanges, cause, unless_labelled)), self._fleet.save()
            )
