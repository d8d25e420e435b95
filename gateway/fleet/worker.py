"""One vLLM server, or one of its data-parallel ranks, as the relay knows it."""

import logging
from typing import Annotated, Literal

import msgspec
import xxhash

from gateway.engines.address import rank_headers, rank_of, split_worker_url
from gateway.engines.client import Engine
from gateway.engines.vllm.report import WorkerReport
from gateway.fleet.session import LiveSession
from gateway.fleet.slot import Slot
from gateway.http.bounds import Natural
from gateway.http.pool import Pool, bearer
from gateway.ipc.calls import WorkerAddress
from gateway.runtime.settings import LogprobsMode

log = logging.getLogger(__name__)

PauseMode = Literal["turn", "rollout", "rewind", "continue"]


class WorkerSpec(msgspec.Struct, kw_only=True):
    """What is said of a worker when it is added. It is stored, so it tolerates unknown fields."""

    url: str
    worker_id: Annotated[str, msgspec.Meta(max_length=200)] | None = None
    api_path: Annotated[str, msgspec.Meta(pattern=r"^(/[!-~]*)?\Z")] | None = None
    model_name: str | None = None
    weight: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1
    logprobs_mode: LogprobsMode | None = None
    weight_version: Natural | None = None


class ListedWorker(WorkerSpec, kw_only=True, forbid_unknown_fields=True):
    """A worker as the routes show it. It can be posted back, and then only its spec counts."""

    healthy: bool = False
    in_service: bool = False
    fault: str | None = None
    paused: bool = False
    pause_mode: PauseMode | None = None
    drained: bool = False
    exact_tokens: bool = False
    exact_tokens_fault: str | None = None
    models: list[str] = []
    max_model_len: int | None = None
    active_requests: int = 0
    queued_requests: int = 0
    open_sessions: int = 0
    context_tokens: int = 0
    kv_capacity_tokens: int | None = None

    def spec(self) -> WorkerSpec:
        return WorkerSpec(**{name: getattr(self, name) for name in WorkerSpec.__struct_fields__})


class Pause(msgspec.Struct):
    mode: PauseMode
    since: float
    winding_down: bool = False  # open sessions still pass


class WorkerState(msgspec.Struct, kw_only=True):
    """What must outlive a restart of the gateway."""

    weight_version: int = 0
    salt: str | None = None
    pause: Pause | None = None
    frozen: bool = False  # the engine itself may be paused
    drained: bool = False
    doubt: str | None = None  # why its weights may not be those of its version
    started_at: float | None = None


class Worker:
    def __init__(self, spec: WorkerSpec, key: str | None) -> None:
        self.spec = spec
        self.state = WorkerState()
        self.report = WorkerReport()
        self.url, api_path = split_worker_url(spec.url)
        self.rank = rank_of(spec.url)
        self.api_path = api_path if spec.api_path is None else spec.api_path.rstrip("/")
        self.full_url = self.url if self.rank is None else f"{self.url}?rank={self.rank}"
        # Derived from the address, so that stored sessions find their worker after a restart.
        self.id = spec.worker_id or "w-" + xxhash.xxh3_64_hexdigest(self.full_url.encode())[:10]
        headers = bearer(key) + rank_headers(spec.url)
        self.pool = Pool(self.url, headers)
        self.engine = Engine(self.url, self.api_path, headers)
        self.address = WorkerAddress(self.url, self.api_path)
        self.exact_tokens_fault: str | None = "not tested"
        self.healthy = False
        self.fault: str | None = None
        self.missed_checks = 0
        self.fingerprint = b""
        self.slots: set[Slot] = set()
        self.idle_since = 0.0
        self.seated: set[LiveSession] = set()
        self.claimed_tokens = 0

    @property
    def in_service(self) -> bool:
        """Whether it takes requests, once any pause is over."""
        state = self.state
        return self.healthy and not (state.drained or state.doubt or (state.frozen and not state.pause))

    @property
    def served_model(self) -> str | None:
        return self.spec.model_name or next(iter(self.report.models), None)

    def serves(self, model: str | None) -> bool:
        return model is not None and (model == self.spec.model_name or model in self.report.models)

    def set_version(self, version: int) -> None:
        self.state.weight_version, self.state.doubt = version, None
        for slot in self.slots:
            if version != slot.weight_version:
                slot.later_version = version

    def doubt_weights(self, cause: str) -> None:
        self.cut_all(f"the weights of worker {self.id} are in doubt")
        if not (self.state.doubt or self.state.drained):
            self.state.doubt = f"{cause}; restore it with the weight_version that it holds"
            log.error("worker %s gets no requests: %s", self.id, self.state.doubt)

    def cut_all(self, reason: str) -> None:
        for slot in self.slots:
            slot.cut(reason)

    def mark_up(self) -> None:
        if not self.healthy:
            log.info("worker %s at %s is up", self.id, self.url)
        self.healthy, self.fault, self.missed_checks = True, None, 0

    def mark_down(self, cause: str) -> None:
        if self.fault is None:
            log.warning("worker %s at %s is down: %s", self.id, self.url, cause)
        self.healthy, self.fault = False, cause
        for slot in self.slots:
            if not slot.sent:  # it could reach the next process at this address, which has other weights
                slot.cut(f"worker {self.id} is down")

    def describe(self) -> ListedWorker:
        return msgspec.structs.replace(
            ListedWorker(**msgspec.structs.asdict(self.spec)),
            worker_id=self.id,
            url=self.full_url,
            api_path=self.api_path,
            healthy=self.healthy,
            in_service=self.in_service,
            fault=self.fault or self.state.doubt,
            paused=self.state.pause is not None,
            pause_mode=self.state.pause and self.state.pause.mode,
            drained=self.state.drained,
            weight_version=self.state.weight_version,
            exact_tokens=self.exact_tokens_fault is None,
            exact_tokens_fault=self.exact_tokens_fault,
            models=list(self.report.models),
            max_model_len=min(filter(None, self.report.models.values()), default=None),
            active_requests=len(self.slots),
            queued_requests=self.report.queued,
            open_sessions=len(self.seated),
            context_tokens=self.claimed_tokens,
            kv_capacity_tokens=self.report.kv_tokens,
        )
