"""Which worker `Placement.choose` picks, for each state of a session and of two workers named a and b."""

import time

import pytest

from gateway.fleet.own_calls import run_probe
from gateway.fleet.placement import Hold, Need, Placement
from gateway.fleet.session import LiveSession
from gateway.fleet.state import Event, Pause, SavedState, WorkerState
from gateway.fleet.worker import Worker, WorkerSpec
from gateway.http.refusal import Refusal
from gateway.ipc.calls import SessionFacts

K = 1000
PAUSED = {"pause": Pause("turn", 0.0)}
WINDING_DOWN = {"pause": Pause("rollout", 0.0, winding_down=True)}
DOWN = {"healthy": False}
FULL = {"claims": [79 * K]}
BUSY = {"claims": [K] * 8}


def make_worker(
    name, *, model="policy", weight=1, healthy=True, pause=None, salt=None, cache=100 * K, queued=0, idle_s=0
):
    worker = Worker(
        WorkerSpec(url=f"http://{name}.invalid", worker_id=name, model_name=model, weight=weight),
        None,
        run_probe,
    )
    worker.state = WorkerState.restored(SavedState(pause=pause, salt=salt))
    if healthy:
        worker.state.apply(Event.CHECK_PASSED)
    worker.report.kv_tokens, worker.report.queued = cache, queued
    worker.idle_since = time.monotonic() - idle_s if idle_s else float("inf")
    return worker


def make_session(seat=None, tokens=0, born=0.0, **facts):
    session = LiveSession(SessionFacts("s", context_tokens=tokens, created_at=born, **facts))
    if seat:
        session.sit_on(seat)
        session.set_claim(tokens)
    return session


def make_fleet(**described):
    """Each worker's `claims` are the tokens of the sessions that are open on it, all in its `group`."""
    workers = {}
    for name, description in described.items():
        state = dict(description)
        claims, group = state.pop("claims", ()), state.pop("group", None)
        workers[name] = make_worker(name, **state)
        for tokens in claims:
            make_session(workers[name], tokens, group=group)
    return workers


def choose(workers, session, model="policy", tokens=5 * K, first_in_line=True, overdue=False):
    placement = Placement(workers, kv_share=1.0, all_paused=lambda: False)
    chosen = placement.choose(session, Need(model, tokens), first_in_line=first_in_line, overdue=overdue)
    return chosen if isinstance(chosen, Hold) else chosen.id


# Worker a, worker b and the request, then the outcome. The session is in group g.
NEW_SESSIONS = {
    "takes the less loaded": ({"claims": [70 * K]}, {"claims": [50 * K]}, {}, "b"),
    "waits if it fits nowhere": ({"claims": [70 * K]}, {"claims": [50 * K]}, {"tokens": 40 * K}, Hold.FULL),
    "may fill 80% exactly": (FULL, {"claims": [75 * K]}, {}, "b"),
    "an empty worker takes any size": (FULL, {}, {"tokens": 500 * K}, "b"),
    "an unknown cache has no limit": (FULL, FULL | {"cache": None}, {}, "b"),
    "load is a share of the cache": ({"claims": [20 * K]}, {"claims": [30 * K], "cache": 400 * K}, {}, "b"),
    "weight divides the load": ({"claims": [20 * K]}, {"claims": [30 * K], "weight": 4}, {}, "b"),
    "the engine's queue is load": ({"queued": 3}, {}, {}, "b"),
    "does not jump the line": ({}, {}, {"first_in_line": False}, Hold.FULL),
    "passes when overdue": (FULL, {"claims": [78 * K]}, {"first_in_line": False, "overdue": True}, "b"),
    "an idle worker takes it though full": (FULL, FULL | {"idle_s": 60}, {}, "b"),
    "avoids a worker that is down": (DOWN, BUSY, {}, "b"),
    "avoids a pause": (PAUSED, BUSY, {}, "b"),
    "waits if all are pausing": (PAUSED, WINDING_DOWN, {}, Hold.CLOSED),
    "goes where its model is": ({"model": "judge"}, BUSY, {}, "b"),
    "an unknown model goes anywhere": (BUSY, {}, {"model": "other"}, "b"),
    "a long prompt joins its group": ({}, {"claims": [K], "group": "g"}, {"tokens": 9 * K}, "b"),
    "a short prompt does not": ({}, {"claims": [K], "group": "g"}, {"tokens": 8 * K}, "a"),
    "nor does it queue for its group": (
        {},
        {"claims": [K], "group": "g", "queued": 1},
        {"tokens": 40 * K},
        "a",
    ),
}


@pytest.mark.parametrize(("a", "b", "asked", "outcome"), NEW_SESSIONS.values(), ids=NEW_SESSIONS)
def test_a_new_session(a, b, asked, outcome):
    assert choose(make_fleet(a=a, b=b), make_session(group="g"), **asked) == outcome


# The session is open on a with 30k tokens, and is younger than the others there.
OPEN_SESSIONS = {
    "stays on a busier worker": (BUSY, {}, {}, "a"),
    "does not wait in line": ({}, {}, {"first_in_line": False}, "a"),
    "may fill the whole cache": ({"claims": [70 * K]}, {}, {}, "a"),
    "steps aside to a worker with room": ({"claims": [71 * K]}, {}, {}, "b"),
    "steps aside and waits": ({"claims": [71 * K]}, FULL, {}, Hold.FULL),
    "waits out a pause at home": (PAUSED, {}, {}, Hold.CLOSED),
    "passes a pause that winds down": (WINDING_DOWN, {}, {}, "a"),
    "does not leave a pause that winds down": (WINDING_DOWN | FULL, {}, {}, Hold.FULL),
    "leaves a worker that is down": (DOWN, BUSY, {}, "b"),
    "may finish on a worker that winds down": (DOWN, WINDING_DOWN, {}, "b"),
    "sits out a short queue": ({"queued": 15}, {}, {}, "a"),
    "leaves a long queue": ({"queued": 16}, {}, {}, "b"),
    "moves once its cache is lost": (BUSY | {"salt": "new"}, {}, {}, "b"),
    "does not move for a small gain": ({"claims": [K] * 3, "salt": "new"}, {}, {}, "a"),
    "sends a judge's call elsewhere": ({}, FULL | {"model": "judge"}, {"model": "judge"}, "b"),
    "waits for a paused judge": ({}, PAUSED | {"model": "judge"}, {"model": "judge"}, Hold.CLOSED),
}


@pytest.mark.parametrize(("a", "b", "asked", "outcome"), OPEN_SESSIONS.values(), ids=OPEN_SESSIONS)
def test_an_open_session(a, b, asked, outcome):
    workers = make_fleet(a=a, b=b)
    assert choose(workers, make_session(workers["a"], 30 * K, born=1.0), **asked) == outcome


@pytest.mark.parametrize(("a", "outcome"), [(BUSY, "a"), (FULL, "b"), (PAUSED, "b"), (WINDING_DOWN, "b")])
def test_a_session_that_reopens_prefers_its_last_worker(a, outcome):
    assert choose(make_fleet(a=a, b={}), make_session(worker_id="a")) == outcome


@pytest.mark.parametrize(("born", "outcome", "claim"), [(-1.0, "a", 30 * K), (1.0, Hold.FULL, 0)])
def test_in_an_overfull_cache_only_the_younger_session_gives_up_its_claim(born, outcome, claim):
    workers = make_fleet(a=FULL)
    session = make_session(workers["a"], 30 * K, born)
    assert (choose(workers, session), session.claim, session.stepped_aside) == (outcome, claim, not claim)


@pytest.mark.parametrize("a", [FULL, FULL | WINDING_DOWN])
def test_the_subagent_of_an_open_session_is_never_held_for_room(a):
    workers, child = make_fleet(a=a), make_session()
    child.parent = make_session(workers["a"], K)
    assert choose(workers, child, first_in_line=False) == "a"


def test_a_request_is_refused_if_every_worker_is_down():
    with pytest.raises(Refusal) as refused:
        choose(make_fleet(a=DOWN, b=DOWN), make_session())
    assert (refused.value.status, refused.value.code) == (503, "no_healthy_worker")
