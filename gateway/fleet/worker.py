"""One inference server, or one of its data-parallel ranks, as the relay knows it."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

import msgspec
import xxhash

from gateway.engines.address import rank_of, split_worker_url
from gateway.engines.protocol import WorkerReport
from gateway.engines.registry import engine_at, headers_for, recognised
from gateway.fleet.served_model import ServedModel
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Probe, Slot
from gateway.fleet.state import Event, Liveness, PauseMode, SavedState, WorkerState
from gateway.http.bounds import Natural
from gateway.http.pool import Pool
from gateway.ipc.calls import WorkerRef
from gateway.runtime.settings import LogprobsMode

log = logging.getLogger(__name__)

RunProbe = Callable[["Worker", str, bytes, float], Awaitable[bytes]]


class EndedTurn(NamedTuple):
    at: float
    session_id: str
    exchange_id: str


class Cut(NamedTuple):
    at: float
    reason: str


class WorkerSpec(msgspec.Struct, kw_only=True):
    """What is said of a worker when it is added. It is stored, so it tolerates unknown fields."""

    url: str
    worker_id: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    api_path: Annotated[str, msgspec.Meta(pattern=r"^(/[!-~]*)?\Z")] | None = None
    engine: str | None = None  # a name in the registry of engines
    model_name: str | None = None
    weight: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1
    logprobs_mode: LogprobsMode | None = None
    weight_version: Natural | None = None


class ListedAdapter(msgspec.Struct):
    weight_version: int
    paused: bool
    fault: str | None


class ListedWorker(WorkerSpec, kw_only=True, forbid_unknown_fields=True):
    """A worker as the routes show it. It can be posted back, and then only its spec counts."""

    healthy: bool = False
    in_service: bool = False
    fault: str | None = None
    unannounced: str | None = None  # why its turns are untrainable until it is given a version
    paused: bool = False
    pause_mode: PauseMode | None = None
    drained: bool = False
    exact_tokens: bool = False
    exact_tokens_fault: str | None = None
    models: list[str] = []
    adapters: dict[str, ListedAdapter] = {}  # those that are synced by themselves
    max_model_len: int | None = None
    active_requests: int = 0
    queued_requests: int = 0
    open_sessions: int = 0
    context_tokens: int = 0
    kv_capacity_tokens: int | None = None

    def spec(self) -> WorkerSpec:
        return WorkerSpec(**{name: getattr(self, name) for name in WorkerSpec.__struct_fields__})


class Worker:
    def __init__(self, spec: WorkerSpec, key: str | None, run_probe: RunProbe) -> None:
        self.url, _ = split_worker_url(spec.url)
        self.rank = rank_of(spec.url)
        self.full_url = self.url if self.rank is None else f"{self.url}?rank={self.rank}"
        # Derived from the address, so that stored sessions find their worker after a restart.
        self.id = spec.worker_id or "w-" + xxhash.xxh3_64_hexdigest(self.full_url.encode())[:10]
        self.state = WorkerState()
        self.adapters: dict[str, WorkerState] = {}
        self.report = WorkerReport()
        self.same_process: bool | None = None  # whether the last two polls met one process; None if unknown
        self.label_is_new = False  # whether somebody else has set the engine's label since its last version
        self.is_new = False  # the store has never seen it, and it has not yet said which models it serves
        self.proving = False  # a resume is fingerprinting it, so its own calls pass the pause
        self.missed_checks = 0
        self.dropped_at = -math.inf  # when it last closed a connection early
        self.returning = asyncio.Lock()  # held while a check takes it back after an outage
        self.judging = asyncio.Lock()  # held while a poll decides whether its weights have changed
        self.self_test_due = False
        self.bridge_failed = False  # if its self-test fails as well, that is repeated until it passes
        self.checked_at = self.polled_at = self.reported_at = -math.inf
        self.worked_at = self.queued_at = -math.inf  # when a poll last showed new tokens, and a queue
        self.unconfirmed: list[EndedTurn] = []  # the turns that have ended since its label was last seen
        self.limit_must_fit = False  # its engine refuses a `max_tokens` that does not fit beside the prompt
        self.slots: set[Slot] = set()
        self.probes: set[Probe] = set()
        self.idle_since = 0.0
        # What a front keeps for its shards' turns, which it never sees.
        self.turns_on_shards: int | None = None  # None if no shard has a session here
        self.confirmed_at = -math.inf  # turns that ended before this had the version that they were given
        self.last_cut: Cut | None = None
        self.freeze_failed = False  # so its turns may be running, whatever its state says
        self.thaw_is_labelled: bool | None = None  # None unless its frozen turns are being let go
        # On a shard: a change of weights that the shard has seen, and its front has not.
        self.unreported_change: str | None = None
        self.seated: set[LiveSession] = set()
        self.claimed_tokens = 0
        self._key, self._run_probe = key, run_probe
        self._engine_name: str | None = None  # as the server has said
        self.set_spec(spec)
        # For the harnesses' requests.
        self.pool = Pool(self.url, headers_for(self.full_url, key, self.engine.name))

    def set_spec(self, spec: WorkerSpec) -> None:
        """Raises ValueError if it names no engine."""
        gate = functools.partial(self._run_probe, self)
        name = spec.engine or self._engine_name
        self.engine = engine_at(self.full_url, self._key, api_path=spec.api_path, name=name, gate=gate)
        self.spec = spec
        self.api_path = self.engine.client.api_path
        self.begin_epoch()

    async def recognise(self) -> None:
        """Asks the server which engine it is, unless its spec says."""
        if self.spec.engine is None and (engine := await recognised(self.engine)).name != self.engine.name:
            self.engine, self._engine_name = engine, engine.name
            self.begin_epoch()

    def begin_epoch(self) -> None:
        """Makes Pane forget what it has learnt about this worker."""
        self.probed_logprobs_mode: str | None = None
        self.ref = WorkerRef(self.id, self.full_url, self.api_path, self.engine.name, time.monotonic_ns())

    @property
    def logprobs_mode(self) -> str | None:
        return self.probed_logprobs_mode or self.spec.logprobs_mode

    @property
    def healthy(self) -> bool:
        return self.state.health is Liveness.UP

    @property
    def in_service(self) -> bool:
        return self.state.in_service

    @property
    def has_turns(self) -> bool:
        return bool(self.slots or self.turns_on_shards)

    @property
    def served_model(self) -> str | None:
        return self.spec.model_name or next(iter(self.report.models), None)

    def serves(self, model: str | None) -> bool:
        if model is None:
            return False
        # An adapter may be unloaded while it is paused, and its requests must wait for it.
        return (
            model == self.spec.model_name
            or model in self.report.models
            or (model in self.adapters and self.adapters[model].pause is not None)
        )

    def context_length(self, model: str | None) -> int | None:
        lengths = self.report.models
        return lengths.get(model or "") or lengths.get(self.served_model or "")

    def base_model(self, model: str | None) -> str | None:
        """The name of the base model that answers for `model`, as the engine knows it."""
        report = self.report
        if model in report.models:
            return report.parents.get(model) or report.aliases.get(model, model)
        return next(iter(report.models), None)

    def served_models(self) -> list[ServedModel]:
        """The base model, and each adapter that has a state of its own."""
        return [ServedModel(self, adapter) for adapter in (None, *self.adapters)]

    def track_adapter(self, name: str) -> ServedModel:
        """Gives an adapter a state of its own. Until then it has the base model's version."""
        if name not in self.adapters:
            self.adapters[name] = WorkerState(Liveness.UP, weight_version=self.state.weight_version)
        return ServedModel(self, name)

    def state_for(self, model: str | None) -> WorkerState:
        """The state that governs a request for `model`: the worker's, or the adapter's if that is stricter."""
        if not self.adapters or (adapter := self.adapters.get(model or "")) is None:
            return self.state
        return max(self.state, adapter, key=lambda state: (not state.in_service, state.admission.value))

    def forget_process(self) -> None:
        """A caller vouches for whichever process is there now, so a restart before this moment raises no doubt."""
        self.state.started_at, self.state.label, self.same_process = None, "", None
        self.state.label_is_known, self.report.tokens_computed = False, None

    def saved(self) -> SavedState:
        saved, report = self.state.saved(), self.report
        saved.adapters = {name: state.saved() for name, state in self.adapters.items()}
        saved.models, saved.parents, saved.aliases = report.models, report.parents, report.aliases
        return saved

    def restore(self, saved: SavedState) -> None:
        self.state = WorkerState.restored(saved)
        self.report = WorkerReport(models=saved.models, parents=saved.parents, aliases=saved.aliases)
        self.adapters = {name: WorkerState.restored(state) for name, state in saved.adapters.items()}
        for state in self.adapters.values():
            state.apply(Event.CHECK_PASSED)

    def confirm_until(self, looked_at: float) -> None:
        self.confirmed_at = max(self.confirmed_at, looked_at)
        self.unconfirmed = [turn for turn in self.unconfirmed if turn.at > looked_at]

    def cut_all(self, reason: str) -> None:
        self.last_cut = Cut(time.time(), reason)
        for slot in self.slots:
            slot.cut(reason)

    def mark_up(self) -> None:
        self.missed_checks = 0
        if self.state.apply(Event.CHECK_PASSED):
            log.info("worker %s at %s is up", self.id, self.url)

    def mark_down(self, cause: str) -> None:
        if self.state.fault is None:
            log.warning("worker %s at %s is down: %s", self.id, self.url, cause)
        self.state.apply(Event.CHECK_FAILED, cause)
        for slot in self.slots:
            if not slot.sent:  # it could reach the next process at this address, which has other weights
                slot.cut(f"worker {self.id} is down")

    def describe(self) -> ListedWorker:
        return msgspec.structs.replace(
            ListedWorker(**msgspec.structs.asdict(self.spec)),
            worker_id=self.id,
            url=self.full_url,
            api_path=self.api_path,
            engine=self.engine.name,
            healthy=self.healthy,
            in_service=self.in_service,
            fault=self.state.why_out,
            unannounced=next(filter(None, (each.state.unannounced for each in self.served_models())), None),
            paused=self.state.pause is not None,
            pause_mode=self.state.pause and self.state.pause.mode,
            drained=self.state.drained,
            weight_version=self.state.weight_version,
            exact_tokens=self.state.exact_tokens_fault is None,
            exact_tokens_fault=self.state.exact_tokens_fault,
            models=list(self.report.models),
            adapters={
                name: ListedAdapter(state.weight_version, state.pause is not None, state.doubt)
                for name, state in self.adapters.items()
            },
            max_model_len=min(filter(None, self.report.models.values()), default=None),
            active_requests=len(self.slots),
            queued_requests=self.report.queued,
            open_sessions=len(self.seated),
            context_tokens=self.claimed_tokens,
            kv_capacity_tokens=self.report.kv_tokens,
        )
