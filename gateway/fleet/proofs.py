"""Taking workers' fingerprints before they serve again, and acting on what those show."""

import asyncio
import contextlib
import logging
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gateway.engines.client import EngineError, GateClosed, NotANumber
from gateway.fleet.fingerprint import MOVED, Fingerprint, Witness, faults_of
from gateway.fleet.fleet import Fleet
from gateway.fleet.own_calls import takes_probes
from gateway.fleet.served_model import ServedModel
from gateway.fleet.state import Event
from gateway.fleet.worker import Worker

log = logging.getLogger(__name__)

# Stored fingerprints are of this text, so it never changes. Prose, code and numbers each use other weights.
TEXT = "The ferry left at 7:45, so we fixed the parser: `def odd(s): return s[1::2]`. Is 391 = 17 * 23? Oui, bien sûr."
TIMEOUT_S = 10.0
LATEST_KEPT = 3


class Claim(NamedTuple):
    """The claim that a served model holds this version."""

    served: ServedModel
    version: int
    loaded: bool = False  # the trainer says that it has just loaded that version
    version_before: int | None = None  # to go back to if the claim is false


@dataclass(slots=True)
class Findings:
    unproved: dict[ServedModel, str] = field(default_factory=dict)  # why each serves on trust
    changed: dict[str, bool] = field(default_factory=dict)  # by loaded model; True unless shown otherwise

    @property
    def unchanged(self) -> bool:
        return bool(self.changed) and not any(self.changed.values())

    def warnings(self) -> list[str]:
        warnings = [
            f"the weights of {served} are taken on trust: {why}" for served, why in self.unproved.items()
        ]
        if self.unchanged:
            causes = "the step was empty, nothing was loaded, or it trained an adapter that is not named as the policy"
            warnings.append(f"no worker shows new weights for {', '.join(self.changed)}: {causes}")
        return warnings


class Proofs:
    def __init__(self, fleet: Fleet, *, enabled: bool) -> None:
        self._fleet = fleet
        self._enabled = enabled
        self._proving_due = asyncio.Lock()
        self._retrying = asyncio.Lock()  # a lock of its own, so that a slow doubted worker holds up no other

    @property
    def busy(self) -> bool:
        return self._proving_due.locked() or self._retrying.locked()

    async def prove_due(self) -> None:
        """For workers that were added, restored or have returned. A paused one is left to its resume."""
        async with self._proving_due:
            await self._prove_open([each for each in self._fleet.served_models() if each.state.proof_due])

    async def retry_doubted(self, *, loaded: bool = False) -> None:
        """Doubted workers may have been given the right weights since. `loaded`: the trainer says that they have."""
        async with self._retrying:
            doubted = [each for each in self._fleet.served_models() if each.state.doubt and self._enabled]
            await self._prove_open(doubted, loaded=loaded)

    async def _prove_open(self, chosen: list[ServedModel], *, loaded: bool = False) -> None:
        latest = self._fleet.latest_version
        if claims := [
            Claim(served, latest(served.name) if served.state.doubt else served.state.weight_version, loaded)
            for served in chosen
            if _can_be_scored(served)
        ]:
            await self.prove(claims)
            self._fleet.gate.reconsider()

    async def prove(self, claims: list[Claim]) -> Findings:
        """Each claimant ends up serving at its version, or in doubt. One whose gate closes meanwhile stays due."""
        before = [_standing(claim.served) for claim in claims]
        await asyncio.gather(*map(_learn_logprobs_mode, {claim.served.worker for claim in claims}))
        taken = await asyncio.gather(*map(self._fingerprint, claims))
        findings = Findings()
        groups: defaultdict[tuple[str | None, int], dict[Claim, Witness]] = defaultdict(dict)
        passed: list[Claim] = []
        for claim, standing, outcome in zip(claims, before, taken, strict=True):
            served = claim.served
            if isinstance(outcome, GateClosed) or standing != _standing(served):
                continue
            if isinstance(outcome, Fingerprint):
                groups[served.name, claim.version][claim] = _witness(claim, outcome)
            elif isinstance(outcome, NotANumber):
                _refuse(claim, "its logprobs are NaN")
            elif served.state.doubt:
                _refuse(claim, served.state.doubt)
            else:
                passed.append(claim)
                if outcome is not None:
                    findings.unproved[served] = str(outcome)
        for (model, version), witnesses in groups.items():
            passed += self._judge(witnesses, self._serving(model, version, witnesses), findings)
        for warning in findings.warnings():
            log.warning("%s", warning)
        await self._accept(passed)
        return findings

    async def is_unchanged(self, served: ServedModel) -> bool:
        """Whether it is proved to hold the weights that it last served with."""
        now = await self._fingerprint(Claim(served, served.state.weight_version))
        earlier = served.state.fingerprints[-1:]
        return isinstance(now, Fingerprint) and any(now.distance(each) <= MOVED for each in earlier)

    def _judge(
        self, witnesses: dict[Claim, Witness], serving: list[Witness], findings: Findings
    ) -> list[Claim]:
        faults = faults_of(list(witnesses.values()), serving)
        passed = {claim: witness for claim, witness in witnesses.items() if witness not in faults}
        comparable = [witness for witness in passed.values() if witness.is_said_to_have_moved]
        unchanged = bool(comparable) and all(each.now.same_as(each.earlier[-1]) for each in comparable)
        if comparable or any(witness.loaded for witness in passed.values()):
            findings.changed[str(next(iter(passed)).served.name)] = not unchanged
        if not serving and all(
            each.doubted and each.loaded and not each.last_refused for each in passed.values()
        ):
            why = "it has restarted, and no peer shows what it should hold"
            findings.unproved |= {claim.served: why for claim in passed}
        for claim, witness in witnesses.items():
            state = claim.served.state
            if claim not in passed:
                _refuse(claim, faults[witness])
                if claim.loaded or not state.last_refused:
                    state.last_refused = witness.now
            elif state.pause or not unchanged:  # without a pause, the load may be still to come
                older = [
                    each for each in state.fingerprints if claim.version and each.version != claim.version
                ]
                state.fingerprints = (*older[:1], *older[1:][-LATEST_KEPT:], witness.now)
        return list(passed)

    async def _accept(self, claims: list[Claim]) -> None:
        """The new version and salt are in the store, and the label on the engine, before a request relies on them."""
        for served, version, *_ in claims:
            if served.state.doubt:  # its cache may be of any weights
                served.state.salt, served.state.last_refused = self._fleet.new_salt(), None
                served.set_version(version)
        before = [_standing(claim.served) for claim in claims]
        labelled = {claim.served.worker for claim in claims if claim.version}
        await asyncio.gather(*map(_label, labelled))
        await self._fleet.save()
        for claim, standing in zip(claims, before, strict=True):
            if standing == _standing(claim.served):
                if claim.served.state.doubt:
                    log.info("%s has shown the weights of version %d", claim.served, claim.version)
                claim.served.state.apply(Event.PROOF_PASSED)

    def _serving(self, model: str | None, version: int, witnesses: dict[Claim, Witness]) -> list[Witness]:
        """The peers that already serve at this version, to compare the claimants with.

        If a claimant shows new weights, a peer that showed none may have missed the load, and is proved again.
        """
        claimants, measures = {claim.served for claim in witnesses}, []
        moved = version and any(each.is_said_to_have_moved and each.has_moved for each in witnesses.values())
        for served in self._fleet.served_models():
            state, prints = served.state, served.state.fingerprints
            is_peer = served not in claimants and served.name == model and state.weight_version == version
            if not (is_peer and prints and served.worker.healthy) or state.doubt or state.proof_due:
                continue
            peer = Witness(prints[-1], prints[:-1])
            if moved and (peer.now.version != version or any(map(peer.now.same_as, peer.earlier[-1:]))):
                state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
            elif peer.now.version == version:
                measures.append(peer)
        return measures

    async def _fingerprint(self, claim: Claim) -> Fingerprint | EngineError | None:
        """Scores the text twice, which shows the worker's noise."""
        if not self._enabled:
            return None
        worker, model = claim.served.worker, claim.served.name
        engine, alone = worker.engine, _is_idle(worker)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                if await engine.weights.is_paused():  # it would queue the call without a word
                    raise EngineError("its engine is paused")
                ids = await engine.renderer(worker.base_model(model)).tokenize(TEXT)
                runs = [(await engine.scorer.score(model, ids, TIMEOUT_S))[1:] for _ in range(2)]
        except TimeoutError:
            return EngineError(f"it gave no score in {TIMEOUT_S:g} s")
        except EngineError as error:
            return error
        if None in runs[0] + runs[1]:
            return NotANumber("it gave a null logprob")
        first, second = (
            Fingerprint(claim.version, array("f", [logprob or 0.0 for logprob in run]).tobytes())
            for run in runs
        )
        return msgspec.structs.replace(first, noise=first.distance(second), alone=alone and _is_idle(worker))


async def _learn_logprobs_mode(worker: Worker) -> None:
    engine = worker.engine
    if engine.scorer.probes_logprobs_mode and worker.probed_logprobs_mode is None:
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(TIMEOUT_S):
                if not await engine.weights.is_paused():
                    worker.probed_logprobs_mode = await engine.scorer.logprobs_mode()


def _is_idle(worker: Worker) -> bool:
    return not (worker.has_turns or worker.probes)


def _can_be_scored(served: ServedModel) -> bool:
    worker = served.worker
    closed = served.state.pause or worker.state.pause or worker.state.drained or not takes_probes(worker)
    answers = worker.healthy and not (worker.state.sickness or worker.state.asleep)
    return answers and not closed and (not served.adapter or worker.serves(served.adapter))


def _standing(served: ServedModel) -> tuple[object, ...]:
    """What a proof depends on. If it changes while the proof is under way, the result is out of date."""
    state = served.worker.adapters.get(served.adapter) if served.adapter else served.state
    return (served.worker.ref, state and (state.weight_version, state.doubt, state.pause, state.salt))


def _witness(claim: Claim, now: Fingerprint) -> Witness:
    state = claim.served.state
    return Witness(
        now,
        state.fingerprints if claim.version else (),
        same_process=claim.served.worker.same_process is True,
        doubted=bool(state.doubt),
        stated=state.version_was_stated,
        loaded=claim.loaded,
        last_refused=state.last_refused,
    )


def _refuse(claim: Claim, cause: str) -> None:
    claim.served.doubt(cause, Event.PROOF_FAILED)
    if claim.version_before is not None:
        claim.served.state.weight_version = claim.version_before


async def _label(worker: Worker) -> None:
    """Sets the engine's label unless the trainer has. A restart empties the label, and so shows without metrics."""
    label = str(worker.state.weight_version)
    wanted = worker.report.label is not None and not worker.label_is_new and worker.state.label != label
    if wanted and await worker.engine.weights.set_version_label(label):
        worker.state.label = label
    worker.label_is_new = False
