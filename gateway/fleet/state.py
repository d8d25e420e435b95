"""A worker's state. Every way in which it can change stands in `TRANSITIONS`, and `WorkerState.apply` makes it so.

A worker is in one state of each kind at once. For example, it can be up, serving and closed for a pause. An event
that a state does not list leaves that state as it is: a second DRAIN changes nothing.

A LoRA adapter that is synced by itself has a state of its own, which holds on top of its worker's.
"""

import enum
import time
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gateway.fleet.fingerprint import Fingerprint

PauseMode = Literal["turn", "rollout", "rewind", "continue"]


class Liveness(enum.Enum):
    UP = enum.auto()
    DOWN = enum.auto()


class Turns(enum.Enum):
    SOUND = enum.auto()
    SICK = enum.auto()  # it passes its checks, but fails or stalls far more turns than its peers


class Duty(enum.Enum):
    SERVING = enum.auto()
    DRAINING = enum.auto()  # no turn passes, but audits and self-tests may still finish
    DRAINED = enum.auto()


class Admission(enum.Enum):
    OPEN = enum.auto()
    WINDING_DOWN = enum.auto()  # a pause waits for the open sessions to finish, so their requests still pass
    CLOSING = enum.auto()  # no turn passes, but audits and self-tests may still finish
    CLOSED = enum.auto()  # nothing of Pane's runs, so the weights may change


class Scheduler(enum.Enum):
    RUNNING = enum.auto()
    FROZEN = enum.auto()  # Pane has told the engine itself to pause, and has not seen it resume
    SURELY_FROZEN = enum.auto()  # the engine has confirmed that pause, and no restart has been seen since
    ASLEEP = enum.auto()  # somebody else has paused the engine, or put it to sleep


class Weights(enum.Enum):
    TRUSTED = enum.auto()
    DOUBTED = enum.auto()  # they may not be those of the worker's version


class Version(enum.Enum):
    KNOWN = enum.auto()
    UNKNOWN = enum.auto()  # somebody has changed its weights unannounced: it serves, but no turn is trainable


class Proof(enum.Enum):
    DONE = enum.auto()
    DUE = enum.auto()  # its weights are to be fingerprinted before it serves again
    STATED = enum.auto()  # as DUE, but a caller vouches for the version, so only contrary evidence counts


class ExactTokens(enum.Enum):
    UNPROVED = enum.auto()  # its self-test has not passed, though each bridge is still tried
    PROVED = enum.auto()


class Event(enum.Enum):
    CHECK_PASSED = enum.auto()
    CHECK_FAILED = enum.auto()
    DRAIN = enum.auto()
    RESTORE = enum.auto()
    PAUSE = enum.auto()
    PAUSE_AFTER_ROLLOUTS = enum.auto()
    SEAL = enum.auto()
    RESUME = enum.auto()
    FREEZE = enum.auto()
    FREEZE_OBEYED = enum.auto()
    RESTARTED = enum.auto()
    THAW = enum.auto()
    DOUBT = enum.auto()
    VERSION_STATED = enum.auto()
    WEIGHTS_MAY_HAVE_CHANGED = enum.auto()
    PROOF_PASSED = enum.auto()
    PROOF_FAILED = enum.auto()
    SELF_TEST_PASSED = enum.auto()
    SELF_TEST_FAILED = enum.auto()
    BRIDGE_BUILT = enum.auto()
    TURNS_FAILED = enum.auto()
    TAKEN_BACK = enum.auto()
    FELL_ASLEEP = enum.auto()
    WOKE = enum.auto()
    CHANGED_UNANNOUNCED = enum.auto()
    VERSION_ANNOUNCED = enum.auto()


State = Liveness | Turns | Duty | Admission | Scheduler | Weights | Version | Proof | ExactTokens

TRANSITIONS: dict[Event, dict[State, State]] = {
    Event.CHECK_PASSED: {Liveness.DOWN: Liveness.UP},
    Event.CHECK_FAILED: {Liveness.UP: Liveness.DOWN, Liveness.DOWN: Liveness.DOWN},
    Event.DRAIN: {Duty.SERVING: Duty.DRAINING},
    Event.RESTORE: {Duty.DRAINING: Duty.SERVING, Duty.DRAINED: Duty.SERVING},
    Event.PAUSE: {Admission.OPEN: Admission.CLOSING, Admission.WINDING_DOWN: Admission.CLOSING},
    Event.PAUSE_AFTER_ROLLOUTS: {Admission.OPEN: Admission.WINDING_DOWN},
    Event.SEAL: {Admission.CLOSING: Admission.CLOSED, Duty.DRAINING: Duty.DRAINED},
    Event.RESUME: dict.fromkeys(
        (Admission.WINDING_DOWN, Admission.CLOSING, Admission.CLOSED), Admission.OPEN
    ),
    Event.FREEZE: {Scheduler.RUNNING: Scheduler.FROZEN, Scheduler.ASLEEP: Scheduler.FROZEN},
    Event.FREEZE_OBEYED: {Scheduler.FROZEN: Scheduler.SURELY_FROZEN},
    Event.RESTARTED: {Scheduler.SURELY_FROZEN: Scheduler.FROZEN},
    Event.THAW: {Scheduler.FROZEN: Scheduler.RUNNING, Scheduler.SURELY_FROZEN: Scheduler.RUNNING},
    Event.DOUBT: {Weights.TRUSTED: Weights.DOUBTED, Proof.STATED: Proof.DUE},
    Event.VERSION_STATED: {
        Weights.DOUBTED: Weights.TRUSTED,
        Proof.DONE: Proof.STATED,
        Proof.DUE: Proof.STATED,
    },
    Event.WEIGHTS_MAY_HAVE_CHANGED: {Proof.DONE: Proof.DUE},
    Event.PROOF_PASSED: {Proof.DUE: Proof.DONE, Proof.STATED: Proof.DONE, Weights.DOUBTED: Weights.TRUSTED},
    Event.PROOF_FAILED: {Proof.DUE: Proof.DONE, Proof.STATED: Proof.DONE, Weights.TRUSTED: Weights.DOUBTED},
    Event.SELF_TEST_PASSED: {ExactTokens.UNPROVED: ExactTokens.PROVED},
    Event.SELF_TEST_FAILED: {
        ExactTokens.UNPROVED: ExactTokens.UNPROVED,
        ExactTokens.PROVED: ExactTokens.UNPROVED,
    },
    Event.BRIDGE_BUILT: {ExactTokens.UNPROVED: ExactTokens.PROVED},
    Event.TURNS_FAILED: {Turns.SOUND: Turns.SICK},
    Event.TAKEN_BACK: {Turns.SICK: Turns.SOUND},
    Event.FELL_ASLEEP: {Scheduler.RUNNING: Scheduler.ASLEEP},
    Event.WOKE: {Scheduler.ASLEEP: Scheduler.RUNNING},
    Event.CHANGED_UNANNOUNCED: {Version.KNOWN: Version.UNKNOWN},
    Event.VERSION_ANNOUNCED: {Version.UNKNOWN: Version.KNOWN},
}

_FIELD_OF_KIND: dict[type, str] = {
    Liveness: "health",
    Turns: "turns",
    Duty: "duty",
    Admission: "admission",
    Scheduler: "scheduler",
    Weights: "weights",
    Version: "version",
    Proof: "proof",
    ExactTokens: "exact_tokens",
}
NOT_TESTED = "not tested"


class Pause(msgspec.Struct):
    mode: PauseMode
    since: float
    winding_down: bool = False  # set only in the store; for a live worker, see `admission`
    of_model: bool = False  # the caller named the model, so a resume of the others leaves it alone


class Doubts(msgspec.Struct, frozen=True):
    """How often a worker's ended turns were put in doubt, and why the last time. Shards do the same to theirs."""

    count: int
    cause: str
    unless_labelled: bool


class SavedState(msgspec.Struct, kw_only=True):
    """What outlives a restart of the gateway. The field names are part of the stored format."""

    weight_version: int = 0
    salt: str | None = None
    pause: Pause | None = None
    frozen: bool = False
    surely_frozen: bool = False
    drained: bool = False
    doubt: str | None = None
    started_at: float | None = None
    label: str = ""
    label_is_known: bool = False
    unannounced: str | None = None
    unexplained_pause: bool = False
    doubts: Doubts | None = None
    fingerprints: tuple[Fingerprint, ...] = ()
    adapters: dict[str, "SavedState"] = {}
    # What it served, so that no other model answers in its place while it is down.
    models: dict[str, int | None] = {}
    parents: dict[str, str] = {}
    aliases: dict[str, str] = {}


@dataclass(slots=True)
class WorkerState:
    health: Liveness = Liveness.DOWN
    turns: Turns = Turns.SOUND
    duty: Duty = Duty.SERVING
    admission: Admission = Admission.OPEN
    scheduler: Scheduler = Scheduler.RUNNING
    weights: Weights = Weights.TRUSTED
    version: Version = Version.KNOWN
    proof: Proof = Proof.DONE
    exact_tokens: ExactTokens = ExactTokens.UNPROVED
    # For each kind of state, the cause given with the event that led there.
    causes: dict[type, str | None] = field(default_factory=lambda: {ExactTokens: NOT_TESTED})

    pause: Pause | None = None  # set while admission is not OPEN
    weight_version: int = 0
    salt: str | None = None  # added to each request's cache salt, so that older weights' cache is not hit
    started_at: float | None = None  # of the engine's process
    label: str = ""  # the engine's own name for its weights; a restart empties it
    label_is_known: bool = False  # whether the engine has ever said, so that another label is a change
    # Somebody else has paused the engine, and no version has been announced since.
    unexplained_pause: bool = False
    fingerprints: tuple[Fingerprint, ...] = ()  # those that it served with: its first, and its latest few
    last_refused: Fingerprint | None = None
    doubts: Doubts | None = None

    def apply(self, event: Event, cause: str | None = None) -> bool:
        """Whether the event applied to the state that the worker was in."""
        moves = [
            after
            for before, after in TRANSITIONS[event].items()
            if getattr(self, _FIELD_OF_KIND[type(before)]) is before
        ]
        for after in moves:
            setattr(self, _FIELD_OF_KIND[type(after)], after)
            self.causes[type(after)] = cause
        if self.admission is Admission.OPEN:
            self.pause = None
        return bool(moves)

    def begin_pause(self, mode: PauseMode, *, of_model: bool = False) -> None:
        """A second pause changes the mode of the first, and keeps its age."""
        self.apply(Event.PAUSE_AFTER_ROLLOUTS if mode == "rollout" else Event.PAUSE)
        self.pause = self.pause or Pause(mode, time.time(), of_model=of_model)
        self.pause.mode = mode

    @property
    def in_service(self) -> bool:
        """Whether the worker takes requests, once any pause is over."""
        return (
            self.health is Liveness.UP
            and self.turns is Turns.SOUND
            and self.duty is Duty.SERVING
            and self.weights is Weights.TRUSTED
            and (self.pause is not None or (self.scheduler is Scheduler.RUNNING and self.proof is Proof.DONE))
        )

    @property
    def proof_due(self) -> bool:
        return self.proof is not Proof.DONE

    @property
    def version_was_stated(self) -> bool:
        return self.proof is Proof.STATED

    @property
    def drained(self) -> bool:
        return self.duty is not Duty.SERVING

    @property
    def emptied(self) -> bool:
        return self.duty is Duty.DRAINED

    @property
    def frozen(self) -> bool:
        return self.scheduler in (Scheduler.FROZEN, Scheduler.SURELY_FROZEN)

    @property
    def surely_frozen(self) -> bool:
        return self.scheduler is Scheduler.SURELY_FROZEN

    @property
    def paused_by_name(self) -> bool:
        return self.pause is not None and self.pause.of_model

    @property
    def sealed(self) -> bool:
        """Whether a pause is complete. Until then turns still run, so the weights must not change."""
        return self.admission is Admission.CLOSED

    @property
    def winding_down(self) -> bool:
        return self.admission is Admission.WINDING_DOWN

    @property
    def fault(self) -> str | None:
        return self.causes.get(Liveness)

    @property
    def sickness(self) -> str | None:
        return self.causes.get(Turns)

    @property
    def asleep(self) -> bool:
        return self.scheduler is Scheduler.ASLEEP

    @property
    def why_out(self) -> str | None:
        return (
            self.fault
            or self.doubt
            or self.sickness
            or ("its engine is paused or asleep" if self.asleep else None)
            or ("its engine has not resumed after a pause" if self.frozen and not self.pause else None)
        )

    @property
    def doubt(self) -> str | None:
        return self.causes.get(Weights)

    @property
    def unannounced(self) -> str | None:
        return self.causes.get(Version)

    @property
    def exact_tokens_fault(self) -> str | None:
        return self.causes.get(ExactTokens)

    def saved(self) -> SavedState:
        return SavedState(
            weight_version=self.weight_version,
            salt=self.salt,
            pause=self.pause and msgspec.structs.replace(self.pause, winding_down=self.winding_down),
            frozen=self.frozen,
            surely_frozen=self.surely_frozen,
            drained=self.drained,
            doubt=self.doubt,
            started_at=self.started_at,
            label=self.label,
            label_is_known=self.label_is_known,
            unannounced=self.unannounced,
            unexplained_pause=self.unexplained_pause,
            doubts=self.doubts,
            fingerprints=self.fingerprints,
        )

    @classmethod
    def restored(cls, saved: SavedState) -> "WorkerState":
        state = cls(weight_version=saved.weight_version, salt=saved.salt, started_at=saved.started_at)
        state.label, state.fingerprints, state.doubts = saved.label, saved.fingerprints, saved.doubts
        state.label_is_known, state.unexplained_pause = saved.label_is_known, saved.unexplained_pause
        if saved.unannounced:
            state.apply(Event.CHANGED_UNANNOUNCED, saved.unannounced)
        if saved.pause:
            state.apply(Event.PAUSE_AFTER_ROLLOUTS if saved.pause.winding_down else Event.PAUSE)
            state.pause = msgspec.structs.replace(saved.pause, winding_down=False)
        if saved.frozen:
            state.apply(Event.FREEZE)
        if saved.surely_frozen:
            state.apply(Event.FREEZE_OBEYED)
        if saved.drained:
            state.apply(Event.DRAIN)
        state.apply(Event.SEAL)
        if saved.doubt:
            state.apply(Event.DOUBT, saved.doubt)
        return state
