"""What a shard and its front tell each other."""

import time
from typing import Annotated, Any, TypeVar

import msgspec

from gateway.engines.protocol import WorkerReport
from gateway.fleet.state import Pause, SavedState, WorkerState
from gateway.fleet.worker import Cut, Worker, WorkerSpec
from gateway.http.json import encode
from gateway.http.pool import Pool, UpstreamError
from gateway.http.refusal import Refusal

T = TypeVar("T")

VIEW_PATH = "/admin/front/view"
NEWS_PATH = "/admin/front/news"
CATCH_UP_PATH = "/admin/shard/catch_up"
PAUSE_PATH = "/admin/shard/pause"
DRAIN_PATH = "/admin/shard/drain"


class Load(msgspec.Struct, kw_only=True):
    shard_id: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    url: str | None  # None if it listens on all addresses, so that the front takes the caller's
    port: int
    fleet_id: str | None  # names the front that it last followed
    weight_version: int
    wanted_tokens: int  # the KV cache that its open sessions and its waiting requests need
    turns: dict[str, int]  # running, by the id of each worker that it uses
    only: list[str] | None = None  # the workers to be viewed, if not all


class News(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What a shard has seen of the workers, by their ids."""

    to_poll: list[str] = []
    failed: list[str] = []
    unannounced: dict[str, str] = {}  # found while the front was away
    suspected: dict[str, str] = {}  # of an outage or a restart, and why
    policies: list[str] = []


class ModelView(msgspec.Struct):
    saved: SavedState
    sealed: bool
    proof_due: bool

    @classmethod
    def of(cls, state: WorkerState) -> "ModelView":
        saved = state.saved()
        saved.fingerprints = ()
        return cls(saved, state.sealed, state.proof_due)


class WorkerView(msgspec.Struct, kw_only=True):
    spec: WorkerSpec
    epoch: int
    report: WorkerReport
    logprobs_mode: str | None
    healthy: bool
    fault: str | None
    asleep: bool
    emptied: bool  # its drain is complete
    base: ModelView
    adapters: dict[str, ModelView]
    last_cut: Cut | None
    freeze_failed: bool
    thaw_is_labelled: bool | None

    @classmethod
    def of(cls, worker: Worker) -> "WorkerView":
        state = worker.state
        return cls(
            spec=msgspec.structs.replace(worker.spec, worker_id=worker.id, engine=worker.engine.name),
            epoch=worker.ref.epoch,
            report=worker.report,
            logprobs_mode=worker.probed_logprobs_mode,
            healthy=worker.healthy,
            fault=state.fault,
            asleep=state.asleep,
            emptied=state.emptied,
            base=ModelView.of(state),
            adapters={name: ModelView.of(adapter) for name, adapter in worker.adapters.items()},
            last_cut=worker.last_cut,
            freeze_failed=worker.freeze_failed,
            thaw_is_labelled=worker.thaw_is_labelled,
        )


class Entry(msgspec.Struct, array_like=True):
    """The times are ages, since the two machines' clocks may differ."""

    view: msgspec.Raw  # a WorkerView, which a shard reads only if it has changed
    polled_s: float
    reported_s: float
    confirmed_s: float

    @classmethod
    def of(cls, worker: Worker) -> "Entry":
        now = time.monotonic()
        times = (worker.polled_at, worker.reported_at, worker.confirmed_at)
        return cls(
            msgspec.Raw(msgspec.json.encode(WorkerView.of(worker))), *(min(now - at, 1e9) for at in times)
        )


class FleetView(msgspec.Struct, kw_only=True):
    fleet_id: str
    joined_at: float  # if this changes, the front had given the shard up, and has not waited for it
    weight_version: int
    model_versions: dict[str, int]
    session_policies: list[str]
    pause: Pause | None
    kv_share: float
    workers: dict[str, Entry]


async def call(pool: Pool, path: str, body: object, reply: type[T]) -> T:
    """Raises the other side's Refusal, or UpstreamError if no usable answer came."""
    response = await pool.request(b"POST", path.encode(), [], [encode(body)])
    try:
        content = await response.read_all()
    finally:
        response.close()
    try:
        if response.status == 200:
            return msgspec.json.decode(content, type=reply)
        error: dict[str, Any] = msgspec.json.decode(content)["error"]
        raise Refusal(response.status, error["code"], error["message"])
    except (ValueError, LookupError, TypeError) as cause:
        raise UpstreamError(f"it does not answer as Pane does ({response.status}: {cause})") from cause
