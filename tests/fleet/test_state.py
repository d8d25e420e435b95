"""The table of a worker's states, with no process."""

import itertools
from typing import get_args

import msgspec
import pytest

from gateway.fleet.state import TRANSITIONS, Admission, Event, ExactTokens, SavedState, State, WorkerState


def after(*names):
    state = WorkerState()
    for name in names:
        if name in ("turn", "rollout"):
            state.begin_pause(name)
        else:
            state.apply(Event[name], "a cause" if name == "DOUBT" or "FAILED" in name else None)
    return state


@pytest.mark.parametrize(
    ("events", "in_service"),
    [
        ("", False),
        ("CHECK_PASSED", True),
        ("CHECK_PASSED CHECK_FAILED", False),
        ("CHECK_PASSED DRAIN", False),
        ("CHECK_PASSED DRAIN DRAIN RESTORE", True),
        ("CHECK_PASSED DOUBT", False),
        ("CHECK_PASSED DOUBT CHECK_FAILED CHECK_PASSED RESTORE RESUME", False),
        ("CHECK_PASSED DOUBT VERSION_STATED", False),  # its fingerprint comes first
        ("CHECK_PASSED DOUBT VERSION_STATED PROOF_PASSED", True),
        ("CHECK_PASSED VERSION_STATED PROOF_FAILED", False),
        ("CHECK_PASSED turn FREEZE", True),  # its requests wait for the resume
        ("CHECK_PASSED turn FREEZE RESUME", False),  # its engine did not resume with the others
        ("CHECK_PASSED turn FREEZE RESUME THAW", True),
        ("CHECK_PASSED TURNS_FAILED CHECK_PASSED", False),
        ("CHECK_PASSED TURNS_FAILED TAKEN_BACK", True),
        ("CHECK_PASSED FELL_ASLEEP", False),
        ("CHECK_PASSED FELL_ASLEEP WOKE", True),
    ],
)
def test_which_workers_are_in_service(events, in_service):
    assert after(*events.split()).in_service is in_service


@pytest.mark.parametrize(
    ("events", "admission"),
    [
        ("rollout", Admission.WINDING_DOWN),
        ("rollout turn", Admission.CLOSING),
        ("turn SEAL rollout", Admission.CLOSED),  # the trainer may be loading weights already
        ("rollout RESUME", Admission.OPEN),
    ],
)
def test_only_a_resume_reopens_the_gate(events, admission):
    state = after(*events.split())
    assert (state.admission, state.pause is None) == (admission, admission is Admission.OPEN)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("SELF_TEST_PASSED", ExactTokens.PROVED),
        ("SELF_TEST_FAILED BRIDGE_BUILT", ExactTokens.PROVED),
        ("SELF_TEST_PASSED SELF_TEST_FAILED", ExactTokens.UNPROVED),
        ("SELF_TEST_FAILED SELF_TEST_PASSED", ExactTokens.PROVED),
    ],
)
def test_trust_in_bridges(events, expected):
    state = after(*events.split())
    assert (state.exact_tokens, state.exact_tokens_fault is None) == (
        expected,
        expected is ExactTokens.PROVED,
    )


def test_every_event_is_in_the_table_and_every_state_can_be_reached_and_left():
    assert set(TRANSITIONS) == set(Event)
    moves = [(before, to) for row in TRANSITIONS.values() for before, to in row.items() if before is not to]
    assert all(type(before) is type(to) for before, to in moves)
    every = {state for kind in get_args(State) for state in kind}
    assert {before for before, _ in moves} == {to for _, to in moves} == every


def test_a_restart_keeps_what_the_trainer_ordered():
    for events in itertools.permutations(
        ["turn", "rollout", "FREEZE", "FREEZE_OBEYED", "DRAIN", "DOUBT", "RESUME"], 3
    ):
        state = after(*events, "SEAL")
        again = WorkerState.restored(msgspec.json.decode(msgspec.json.encode(state.saved()), type=SavedState))
        for name in ("admission", "pause", "scheduler", "duty", "weights", "doubt"):
            assert getattr(again, name) == getattr(state, name), events
