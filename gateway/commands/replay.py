"""`pane replay`: whether the workers still give a sample the logprobs that were recorded."""

import argparse
import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.commands.connecting import add_url, connect
from gateway.commands.keys import key_from
from gateway.engines.client import EngineError
from gateway.engines.protocol import Engine
from gateway.engines.registry import engine_at
from gateway.runtime.errors import UsageError
from gateway.runtime.logs import printable
from gateway.training.gaps import Gaps, Limits, Scored, is_renormalised
from gateway.training.sample import Sample, Segment
from storage.rows import Logprobs
from storage.vocabulary import Note

SHOWN_POSITIONS = 5


class _Check(msgspec.Struct):
    cause: str
    limits: Limits


class _Subject(msgspec.Struct):
    sample: dict[str, Any]
    turns: list[dict[str, Any]]
    snapshot_id: str | None = None  # these three of a snapshot alone
    trainer_logprobs: list[float | None] | None = None
    check: _Check | None = None


class _Worker(msgspec.Struct):
    worker_id: str
    url: str
    api_path: str
    healthy: bool
    fault: str | None
    paused: bool
    weight_version: int
    models: list[str]
    engine: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sample", metavar="SAMPLE", help="the id of a snapshot or of a sample")
    parser.add_argument("--times", type=int, default=3, metavar="N", help="runs on each worker (default: 3)")
    for name in Limits.__struct_fields__:
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=float,
            metavar="GAP",
            help=f"default: the failed check's, or {getattr(Limits(), name):g}",
        )
    parser.add_argument("--timeout-s", type=float, default=300.0, help="for one call (default: 300)")
    add_url(parser)


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if a run disagrees, a worker fails, or no worker can be asked."""
    if arguments.times < 1 or not arguments.timeout_s > 0:
        raise UsageError("--times and --timeout-s must be above 0")
    key = key_from("PANE_WORKER_KEY")
    with connect(arguments.url) as gateway:
        subject = gateway.sample(arguments.sample, _Subject)
        workers = gateway.admin("workers", list[_Worker])
    if subject.sample.get("media"):
        raise UsageError("the sample has media, and a worker would score its token ids without them")
    replay = _Replay(subject, _limits_of(arguments, subject), arguments.times, arguments.timeout_s, key)
    replay.introduce()
    outcomes = []
    for worker in workers:
        print(printable(f"{worker.worker_id} at {worker.url}, version {worker.weight_version}"), flush=True)
        if not worker.healthy or worker.paused:  # a paused engine would queue the call without a word
            cause = "it is paused" if worker.healthy else printable(worker.fault or "it is down")
            print(f"  skipped: {cause}")
            continue
        try:
            outcomes.append(asyncio.run(replay.agrees_on(worker)))
        except EngineError as error:
            hint = "; set PANE_WORKER_KEY to its API key" if error.status in (401, 403) else ""
            print(f"  failed: {printable(str(error))}{hint}")
            outcomes.append(False)
    if not outcomes:
        print("No worker could be asked.")
    return 0 if outcomes and all(outcomes) else 1


def _limits_of(arguments: argparse.Namespace, subject: _Subject) -> Limits:
    limits = msgspec.structs.asdict(subject.check.limits if subject.check else Limits())
    given = {name: getattr(arguments, name) for name in limits if getattr(arguments, name) is not None}
    try:
        return msgspec.convert(limits | given, Limits)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad limit: {error}") from error


class _Replay:
    def __init__(self, subject: _Subject, limits: Limits, times: int, timeout_s: float, key: str) -> None:
        self._subject, self._limits, self._times, self._timeout_s = subject, limits, times, timeout_s
        self._key = key
        self._sample = sample = msgspec.convert(
            subject.sample, Sample, dec_hook=lambda _, items: np.array(items)
        )
        self._ids = sample.token_ids
        self._trained = np.flatnonzero(sample.loss_mask)
        self._recorded = sample.logprobs[self._trained]
        self._versions = np.unique(sample.weight_versions[self._trained]).tolist()
        self._version_names = ", ".join(map(str, self._versions))

    def introduce(self) -> None:
        subject = self._subject
        samplers = ", ".join(sorted({turn["worker_id"] or "?" for turn in subject.turns}))
        print(
            f"{self._sample.sample_id}: {len(self._trained)} of {len(self._ids)} tokens trained, "
            f"sampled by {printable(samplers)} at version {self._version_names}"
        )
        if any(Note.TEMPERED.among(turn["notes"]) for turn in subject.turns):
            print(
                "Its logprobs include a temperature and a worker's scores do not, so they may honestly disagree."
            )
        if any(map(is_renormalised, subject.turns)):
            print(
                "Its logprobs are renormalised under sampling masks and a worker's scores are not, "
                "so they may honestly be lower."
            )
        if subject.check:
            print(f"{subject.snapshot_id} was pinned by a check that failed with {subject.check.cause}")

    async def agrees_on(self, worker: _Worker) -> bool:
        if self._versions != [worker.weight_version]:
            print(f"  its version is not the sample's ({self._version_names}), so it may honestly disagree")
        engine = engine_at(worker.url, self._key, api_path=worker.api_path, name=worker.engine)
        model = self._subject.turns[-1]["model"] or next(iter(worker.models), None)
        try:
            runs = np.array([await self._score(engine, model) for _ in range(self._times)])
        finally:
            engine.client.pool.close_idle(0)
        return self._tell(runs)

    async def _score(self, engine: Engine, model: str | None) -> Logprobs:
        scores = np.full(len(self._ids), np.nan)
        for path in _paths(self._sample):
            scored = await engine.scorer.score(model, self._ids[path].tolist(), self._timeout_s)
            scores[path] = np.array(scored, np.float64)
        if len(missing := self._trained[np.isnan(scores[self._trained])]):
            raise EngineError(f"it gave no logprob for position {missing[0]}", 200)
        return scores

    def _disagrees(self, scores: Logprobs) -> bool:
        gaps = Gaps.of([Scored(self._sample, self._subject.turns, scores)])
        return not gaps.agree(np.ones(len(self._trained), np.bool_), self._limits)

    def _tell(self, scores: Logprobs) -> bool:
        runs, failed = scores[:, self._trained], np.array([self._disagrees(run) for run in scores])
        gaps, limits = np.abs(runs - self._recorded), self._limits
        wild, disagreeing = gaps > limits.max_token_gap, int(failed.sum())
        broad = failed & ~wild.any(axis=1)
        print(
            f"  disagrees in {disagreeing} of {len(runs)} runs: mean gap {gaps.mean():.3f}, "
            f"largest {gaps.max():.3f}, largest between runs {np.ptp(runs, axis=0).max():.3f}"
        )
        # If a run fails only by its mean gap, blame every token whose gap is above that limit.
        counts = (wild | (broad[:, None] & (gaps > limits.max_mean_gap))).sum(axis=0)
        places = Counter({at: gaps[:, at].max() for at in np.flatnonzero(counts)})
        for at, _ in places.most_common(SHOWN_POSITIONS):
            position = self._trained[at]
            print(
                f"  position {position} (token {self._ids[position]}) in {counts[at]} of {len(runs)} runs: "
                f"recorded {self._recorded[at]:.3f}, replayed {runs[gaps[:, at].argmax(), at]:.3f}"
            )
        if len(places) > SHOWN_POSITIONS:
            print(f"  and {len(places) - SHOWN_POSITIONS} more positions")
        if self._subject.trainer_logprobs:
            theirs = np.abs(runs - np.array(self._subject.trainer_logprobs, np.float64)[self._trained])
            if len(known := theirs[np.isfinite(theirs)]):
                print(f"  against the trainer: mean gap {known.mean():.3f}, largest {known.max():.3f}")
        return not disagreeing


def _paths(sample: Sample) -> Iterator[NDArray[np.int64]]:
    """The positions from the root to each leaf."""
    segments = sample.segments or [Segment(0, len(sample.token_ids), -1)]
    for index in sorted(set(range(len(segments))) - {segment.parent for segment in segments}):
        pieces = []
        while index >= 0:
            pieces.append(np.arange(segments[index].start, segments[index].end))
            index = segments[index].parent
        yield np.concatenate(pieces[::-1])
