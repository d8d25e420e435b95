"""Which workers their fingerprints keep out of service, with no process."""

from array import array
from random import Random

import pytest

from gateway.fleet.fingerprint import Fingerprint, Witness, faults_of


def vector(seed, scale):
    random = Random(seed)
    return [random.choice((-scale, scale)) for _ in range(48)]


def print_of(version, steps=None, *, hardware="", step=0.03, other=None, alone=True):
    """After so many steps of training. In bfloat16 each change of weights also draws the rounding noise anew."""
    steps = version if steps is None else steps
    parts = [vector("base", 3), *(vector(number, step) for number in range(steps))]
    parts.append(
        vector(f"{hardware} {steps}", {"": 0.01, "other": 0.03, "int4": 0.25, "float32": 0}[hardware])
    )
    parts += [vector(other, 2)] if other else []
    return Fingerprint(version, array("f", map(sum, zip(*parts, strict=True))).tobytes(), alone=alone)


def worker(steps, version=2, *, doubted=False, same_process=True, loaded=True, past=None, **kind):
    """It served versions 0 and 1, and now shows the weights of `steps`."""
    earlier = {key: value for key, value in kind.items() if key not in ("other", "alone")}
    past = tuple(print_of(number, **earlier) for number in ((0, 1) if past is None else past))
    return Witness(print_of(version, steps, **kind), past, same_process, doubted, loaded=loaded)


def left_out(*workers, serving=()):
    faults = faults_of(workers, serving)
    return [place for place, each in enumerate(workers) if each in faults]


@pytest.mark.parametrize("step", [0.0002, 0.03, 1.0])
@pytest.mark.parametrize("hardware", ["", "other", "int4", "float32"])
def test_good_workers_serve_and_one_that_missed_the_load_does_not(hardware, step):
    good, peer, stale = (
        worker(2, step=step),
        worker(2, hardware=hardware, step=step),
        worker(1, hardware=hardware, step=step),
    )
    assert left_out(good, peer) == []
    assert left_out(good, stale) == [1]
    assert left_out(stale, stale, good) == [0, 1]
    assert left_out(stale, serving=[good]) == [0]


@pytest.mark.parametrize("hardware", ["", "other", "int4"])
def test_an_empty_step_takes_nobody_out(hardware):
    assert left_out(worker(1), worker(1, hardware=hardware)) == []


def test_a_peer_that_only_seems_to_move_since_it_was_busy_accuses_nobody():
    noisy = worker(1)._replace(now=print_of(2, 1, hardware="other", alone=False))
    assert left_out(worker(1), noisy) == []


def test_weights_may_return_to_earlier_ones():
    assert left_out(worker(0), worker(0)) == []
    assert left_out(worker(0), worker(1)) == [1]


def test_a_restart_that_nothing_else_shows_does_not_pass_for_a_load():
    assert left_out(worker(1), worker(0, same_process=False)) == [1]
    assert left_out(worker(0, same_process=False)) == [0]


@pytest.mark.parametrize(
    ("candidate", "out"),
    [
        (worker(2, doubted=True), False),
        (worker(0, doubted=True), True),
        (worker(0, past=()), True),  # it is new, and has the checkpoint that its peer began with
        (worker(2, past=(), hardware="other"), False),
        (worker(2, past=(), hardware="int4", doubted=True), True),  # too near both old and new to tell
        (worker(2, past=(), other="checkpoint"), True),
    ],
)
def test_a_worker_that_joins_is_held_against_those_that_serve(candidate, out):
    assert left_out(candidate, serving=[worker(2)]) == [0] * out


def test_a_doubted_worker_without_peers_needs_evidence_of_its_own():
    doubted = worker(2, doubted=True, same_process=False)
    assert left_out(doubted._replace(loaded=False)) == [0]
    assert left_out(worker(0, doubted=True, same_process=False)) == [0]
    assert left_out(doubted._replace(last_refused=doubted.now)) == [0]
    assert left_out(doubted._replace(last_refused=print_of(1, 0))) == []  # loaded since it came back
    assert (
        left_out(worker(1, 1, doubted=True, loaded=False)) == []
    )  # it came back with the weights that it had


def test_weights_that_change_unannounced_are_doubted():
    assert left_out(worker(1, 1, loaded=False)) == []
    assert left_out(worker(2, 1, loaded=False, step=0.3)) == [0]


def test_the_outlier_is_told_by_the_majority_or_by_its_own_past():
    good, corrupt = worker(2), worker(2, other="noise")
    assert left_out(good, corrupt, good) == [1]
    assert left_out(corrupt, good) == [0]
    assert left_out(worker(2, past=()), worker(2, past=(), other="noise")) == [0, 1]


def test_engines_may_all_restart_on_a_new_checkpoint_but_not_one_beside_sound_peers():
    restarted = worker(2, doubted=True, same_process=False)
    assert left_out(restarted, restarted) == []
    unknown = worker(2, hardware="int4", doubted=True)._replace(earlier=restarted.earlier)
    assert left_out(worker(2), unknown) == [1]
