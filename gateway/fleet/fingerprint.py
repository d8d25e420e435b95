"""Judging a worker's weights by its fingerprint: the logprobs that it gives one fixed text. Nothing here does I/O.

Three workers are resumed at version 2, and each letter is a fingerprint:

              version 1   now
    worker a      X        Y     it has moved, so there were new weights to load
    worker b      Z        W     other hardware gives other numbers, but it has moved too
    worker c      X        X     it has not: it missed the load

Had none moved, the step may have been empty, and all three would serve. Hardware adds noise between workers, so a
worker is compared with its own past wherever that can be done, and with its peers only by wide margins.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

# Each is a mean absolute difference of logprobs. docs/performance.md has the measurements behind them.
SAME = 1e-5  # an idle worker repeats itself exactly
MOVED = 1e-3  # an update that changes a fingerprint at all changes it by more
NOISE = 0.1  # what a restart, or a batch shared with other requests, may change by itself
FAR = 0.5  # more than hardware or quantization explains
NEARER = 3  # a fingerprint resembles one of two others if it is this many times closer to it
MAX_PEERS = 16  # of different hardware or histories; further ones would tell nothing new

UNCHANGED = "it still holds the weights of version {}, while its peers have moved on"


class Fingerprint(msgspec.Struct, frozen=True, array_like=True):
    version: int  # the version that the worker was said to hold
    logprobs: bytes  # as float32
    noise: float = 0.0  # between two scorings in a row
    alone: bool = True  # whether Pane had nothing else running on the worker

    def distance(self, other: "Fingerprint") -> float:
        mine, theirs = array("f", self.logprobs), array("f", other.logprobs)
        if len(mine) != len(theirs):  # another tokenizer
            return float("inf")
        return sum(abs(one - another) for one, another in zip(mine, theirs, strict=True)) / len(mine)

    def same_as(self, other: "Fingerprint") -> bool:
        return self.distance(other) <= SAME

    def moved_from(self, other: "Fingerprint") -> bool:
        """Whether noise cannot explain the difference, between two fingerprints of one process."""
        least = MOVED if self.alone and other.alone else NOISE
        return self.distance(other) > max(least, 4 * self.noise, 4 * other.noise)


class Witness(NamedTuple):
    """What is known of one worker's model."""

    now: Fingerprint
    # The fingerprints that it served with: its first, then its latest few.
    earlier: tuple[Fingerprint, ...] = ()
    same_process: bool = False  # whether it is known not to have restarted since the last of those
    doubted: bool = False  # it needs evidence to serve; others serve unless there is evidence against them
    stated: bool = False  # a caller has named this worker and its version
    loaded: bool = False  # the trainer says that it has just loaded weights
    last_refused: Fingerprint | None = None  # the fingerprint with which this process last failed its proof

    @property
    def has_moved(self) -> bool:
        return bool(self.earlier) and self.now.moved_from(self.earlier[-1])

    @property
    def is_said_to_have_moved(self) -> bool:
        if not self.earlier:
            return False
        return self.loaded or (self.stated and self.now.version != self.earlier[-1].version)


def faults_of(candidates: Collection[Witness], serving: Collection[Witness]) -> dict[Witness, str]:
    """Which candidates may not serve, and why. `serving` are their peers that already serve at that version.

    Workers on the same hardware give equal witnesses, so a large fleet costs little more than a small one.
    """
    counts, peers = Counter(candidates), list(dict.fromkeys(serving))[:MAX_PEERS]
    in_doubt = {each for each in counts if each.doubted or _restarted_unseen(each)}
    moved = [each for each in counts if each.has_moved and each not in in_doubt][:MAX_PEERS]
    faults = {
        each: fault for each in counts if (fault := _is_behind(each, peers + moved) or _has_drifted(each))
    }
    sound = peers + [each for each in counts if each not in faults and each not in in_doubt][:MAX_PEERS]
    for each in in_doubt - faults.keys():
        if not _is_proved(each, sound):
            faults[each] = "nothing shows that it holds this version"
    rest = Counter({each: count for each, count in counts.items() if each not in faults})
    return faults | dict.fromkeys(_outliers(rest, peers), "its logprobs are far from those of its peers")


def _restarted_unseen(worker: Witness) -> bool:
    """A restart that neither a metric nor a label has shown: the worker is back at its first weights."""
    if worker.same_process or worker.stated or not worker.now.version:
        return False
    return worker.has_moved and worker.now.same_as(worker.earlier[0])


def _is_behind(worker: Witness, peers: Sequence[Witness]) -> str | None:
    if any(worker.now.same_as(peer.now) for peer in peers):
        return None
    for peer in peers:
        for old in reversed(peer.earlier):
            if not peer.now.moved_from(old):
                continue
            unchanged = any(own.version == old.version and worker.now.same_as(own) for own in worker.earlier)
            if unchanged or NEARER * worker.now.distance(old) < worker.now.distance(peer.now):
                return UNCHANGED.format(old.version)
    return None


def _has_drifted(worker: Witness) -> str | None:
    """Nobody has announced new weights, so it should show those that it last served with."""
    if worker.loaded or worker.stated or worker.doubted or not (worker.now.version and worker.has_moved):
        return None
    last = worker.earlier[-1]
    if last.version != worker.now.version or (worker.same_process and worker.now.distance(last) <= NOISE):
        return None
    return f"its weights are not those that it held at version {last.version}"


def _is_proved(worker: Witness, peers: Sequence[Witness]) -> bool:
    now = worker.now
    if any(now.same_as(peer.now) for peer in peers):
        return True
    if any(now.same_as(own) for own in worker.earlier if own.version == now.version):
        return True
    for peer in peers:
        left_behind = [old for old in peer.earlier if peer.now.moved_from(old)]
        if left_behind and all(NEARER * now.distance(peer.now) < now.distance(old) for old in left_behind):
            return True
    if not worker.loaded:
        return False
    if worker.last_refused:
        return now.moved_from(worker.last_refused)
    # A trainer may change weights by restarting all its engines on a new checkpoint. `resume` warns of that.
    return not peers and bool(worker.earlier) and not _is_back_at_old_weights(worker)


def _is_back_at_old_weights(worker: Witness) -> bool:
    now, first, last = worker.now, worker.earlier[0], worker.earlier[-1]
    resembles_first = NEARER * now.distance(first) < now.distance(last)
    return resembles_first or any(now.distance(own) <= MOVED for own in worker.earlier)


def _outliers(candidates: Counter[Witness], serving: Sequence[Witness]) -> list[Witness]:
    """The candidates that are far from every reference.

    The references are the peers that already serve. If none does, they are the candidates that are near a
    majority. If there is no majority, they are the candidates that stayed near their own last fingerprint.
    """

    def near(one: Witness, other: Witness) -> bool:
        return one.now.distance(other.now) <= FAR

    if not serving:
        voters = candidates.most_common(MAX_PEERS)
        total = sum(count for _, count in voters)
        serving = [
            each for each, _ in voters if 2 * sum(n for other, n in voters if near(each, other)) > total
        ]
        steady = [each for each, _ in voters if each.earlier and each.now.distance(each.earlier[-1]) <= FAR]
        serving = serving or [each for each in steady if all(near(each, other) for other in steady)]
    return [each for each in candidates if not any(near(each, peer) for peer in serving)]
