"""The set of workers, and what must be remembered of them."""

import os
import time
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec

from gateway.fleet.gate import Gate
from gateway.fleet.models import Models
from gateway.fleet.own_calls import run_probe
from gateway.fleet.placement import Placement
from gateway.fleet.served_model import ServedModel
from gateway.fleet.state import Event, Pause, SavedState
from gateway.fleet.worker import Worker, WorkerSpec
from gateway.http.refusal import Refusal
from gateway.ipc.caller import Caller
from gateway.ipc.calls import SaveFleet
from gateway.runtime.settings import Settings

MAX_REMOVED = 64


class _Saved(msgspec.Struct):
    added_workers: dict[str, WorkerSpec] = {}  # those added at run time; the settings give the others
    states: dict[str, SavedState] = {}
    removed: dict[str, SavedState] = {}  # by URL, in case they are added again
    weight_version: int = 0  # the latest that any worker was given
    model_versions: dict[str, int] = {}  # the same for each model that is synced by itself
    session_policies: set[str] = set()
    pause: Pause | None = None  # of the whole fleet, which a worker joins when it is added
    left_frozen: set[str] = set()  # servers that were removed while paused, to be thawed if they return
    shards: dict[str, str] = {}  # of a front: their URLs, by id
    joined_at: dict[str, float] = {}  # of a front: when each shard joined
    follows: str | None = None  # of a shard: its front's `salt_prefix`
    rebuilds: int = 0  # how many cache salts have been given out
    # Random, because another gateway may have used the same counts on these workers, under other weights.
    salt_prefix: str = msgspec.field(default_factory=lambda: f"pane-{os.urandom(4).hex()}")


class Fleet:
    def __init__(self, settings: Settings, recorder: Caller, saved: str | None) -> None:
        self._settings = settings
        self._recorder = recorder
        self.saved = msgspec.json.decode(saved or "{}", type=_Saved)
        self.workers: dict[str, Worker] = {}
        self.models = Models(self.workers, settings.policy, self.saved.session_policies)
        self.awaits_front = False  # a shard holds its requests until it knows what it has missed
        # A front's way to tell its shards of a change, and a shard's way to tell its front of a session's policy.
        self.share: Callable[[], Awaitable[None]] | None = None
        self.share_policies: Callable[[], Awaitable[None]] | None = None
        if not settings.join:  # a former shard that has run alone must join its front as a stranger
            self.saved.follows = None
        self.placement = Placement(
            self.workers, settings.kv_share, lambda: self.saved.pause is not None or self.awaits_front
        )
        self.gate = Gate(self.placement, recorder, settings.hold_timeout_s)
        self._leaving: list[Worker] = []
        # The audit of a removed worker's last turn comes a moment after that turn has ended.
        self._removed: deque[Worker] = deque(maxlen=MAX_REMOVED)
        for spec in (*(WorkerSpec(url=url) for url in settings.workers), *self.saved.added_workers.values()):
            self._recall(self._enlist(spec))

    @property
    def in_flight(self) -> int:
        return sum(len(worker.slots) for worker in self.workers_in_use())

    @property
    def paused_s(self) -> float:
        """The age of the oldest pause."""
        pauses = [served.state.pause for served in self.served_models()] + [self.saved.pause]
        return max((time.time() - pause.since for pause in pauses if pause), default=0.0)

    def served_models(self) -> list[ServedModel]:
        return [served for worker in self.workers.values() for served in worker.served_models()]

    def workers_in_use(self) -> list[Worker]:
        """The workers, and the removed ones on which turns or probes are still running."""
        self._leaving = [worker for worker in self._leaving if worker.slots or worker.probes]
        return [*self.workers.values(), *self._leaving]

    def is_removed(self, worker: Worker) -> bool:
        return self.workers.get(worker.id) is not worker

    def find(self, worker_id: str) -> Worker:
        if worker_id not in self.workers:
            raise Refusal(404, "worker_not_found", f"No worker has the id {worker_id!r}.")
        return self.workers[worker_id]

    def find_even_if_removed(self, worker_id: str) -> Worker | None:
        return self.workers.get(worker_id) or next(
            (each for each in self._removed if each.id == worker_id), None
        )

    def new_salt(self) -> str:
        """Call `save` before a request uses the salt. Otherwise a restart could give it out again."""
        self.saved.rebuilds += 1
        return f"{self.saved.salt_prefix}-{self.saved.rebuilds}"

    def latest_version(self, model: str | None) -> int:
        return self.saved.model_versions.get(self.models.first_name(model or ""), self.saved.weight_version)

    def note_latest(self, changed: list[ServedModel], version: int, model: str | None) -> None:
        """Remembers `version` as the latest of the `changed` models. `model` is the one that the caller named."""
        versions = self.saved.model_versions
        if not self.models.is_adapter(model):
            for worker in self.workers.values() if model else ():  # from now on each base model counts apart
                if name := worker.base_model(None):
                    versions.setdefault(name, worker.state.weight_version)
            self.saved.weight_version = version
        versions.update(
            {str(each.name): version for each in changed if each.adapter or each.name in versions}
        )

    def state_version(self, served: ServedModel, version: int) -> None:
        """A caller has named a worker and its version. That clears any doubt, unless the fingerprint says otherwise."""
        served.set_version(version)
        served.state.apply(Event.VERSION_STATED)
        versions = self.saved.model_versions
        if served.adapter or served.name in versions:
            versions[str(served.name)] = max(versions.get(str(served.name), 0), version)
        if not served.adapter:
            self.saved.weight_version = max(self.saved.weight_version, version)

    async def declare_policy(self, names: list[str]) -> None:
        """A session's policy is paused with the gateway's, so the name must outlive a restart."""
        if not self.saved.session_policies.issuperset(names):
            self.saved.session_policies.update(names)
            for served in self.models.synced(None, self.workers.values()) if self.saved.pause else ():
                if not served.state.pause and served.name in {self.models.first_name(name) for name in names}:
                    served.state.begin_pause("turn")
            await self.save()
            if self.share_policies:
                await self.share_policies()

    def learn_models(self, worker: Worker) -> None:
        """The worker has said which models it serves, for the first time or with a change."""
        self.models.refresh()
        for name in worker.report.parents.keys() - worker.adapters.keys():
            peers = [each.adapters[name] for each in self.workers.values() if name in each.adapters]
            if version := self.saved.model_versions.get(name):
                adapter = worker.track_adapter(name)
                adapter.doubt(f"it was not loaded here when it got version {version}")
                adapter.state.apply(Event.WEIGHTS_MAY_HAVE_CHANGED)
            if peers and all(peer.pause for peer in peers):
                worker.track_adapter(name).state.begin_pause("turn")
        if worker.is_new and worker.spec.weight_version is None:
            self._give_first_version(worker)
        worker.is_new = False

    def _give_first_version(self, worker: Worker) -> None:
        if ServedModel(worker) in self.models.synced(None, [worker]):
            worker.state.weight_version = self.latest_version(worker.base_model(None))
            return
        # Its base model is not trained, so the fleet's version and pause do not apply to it.
        worker.state.weight_version = 0
        worker.state.apply(Event.VERSION_STATED)
        if not worker.adapters:
            worker.state.apply(Event.RESUME)

    async def add(self, spec: WorkerSpec) -> Worker:
        try:
            worker = self._enlist(spec)
        except ValueError as error:
            raise Refusal(400, "bad_worker", f"Cannot add the worker: {error}.") from error
        self.saved.added_workers[worker.id] = msgspec.structs.replace(spec, worker_id=worker.id)
        self._recall(worker)
        if spec.weight_version is not None:
            if worker.state.doubt or worker.state.weight_version != spec.weight_version:
                worker.state.salt = self.new_salt()
            worker.forget_process()
            self.state_version(ServedModel(worker), spec.weight_version)
        await self.save()
        return worker

    async def remove(self, worker_id: str) -> Worker:
        """Running requests finish there, unless they are frozen; the worker's sessions move with their next request."""
        worker = self.workers.pop(self.find(worker_id).id)
        self._leaving.append(worker)
        self._removed.appendleft(worker)
        self.unseat_all(worker)
        worker.pool.close_idle(0)
        worker.engine.client.pool.close_idle(0)
        self.saved.added_workers.pop(worker_id, None)
        self.saved.states.pop(worker_id, None)
        self.saved.removed[worker.full_url] = worker.saved()
        if len(self.saved.removed) > MAX_REMOVED:
            del self.saved.removed[next(iter(self.saved.removed))]
        self.models.refresh()
        if worker.state.frozen:  # its turns cannot go on, since Pane will not learn which weights it loads
            worker.cut_all(f"worker {worker.id} was removed")
            self.saved.left_frozen.add(worker.url)
        await self.save()
        return worker

    def unseat_all(self, worker: Worker) -> None:
        for session in list(worker.seated):
            session.sit_on(None)
        self.gate.reconsider()

    def enlist_as_told(self, spec: WorkerSpec) -> Worker:
        """For a shard, whose front has already judged the worker."""
        worker = self._enlist(spec)
        worker.is_new, self.saved.added_workers[worker.id] = False, spec
        return worker

    async def save(self) -> None:
        """Returns once the state is on disk, and every shard that can be reached has it."""
        await self.store()
        if self.share:
            await self.share()

    async def store(self) -> None:
        self.saved.states.update((worker.id, worker.saved()) for worker in self.workers.values())
        await self._recorder.ask(SaveFleet(msgspec.json.encode(self.saved).decode()))

    def _recall(self, worker: Worker) -> None:
        """Recalls a worker that was removed earlier. If it may have missed a version since, it is in doubt."""
        if not (former := self.saved.removed.pop(worker.full_url, None)):
            return
        worker.state.fingerprints = former.fingerprints
        if not self.saved.weight_version:
            return
        if former.doubt or former.weight_version != self.saved.weight_version:
            ServedModel(worker).doubt(f"it left at version {former.weight_version}")
        else:
            worker.state.started_at, worker.state.label = former.started_at, former.label

    def _enlist(self, spec: WorkerSpec) -> Worker:
        """Adding a worker twice changes its description and keeps its sessions."""
        # On a copy: a default saved with the worker would outlive a change of the setting.
        spec = msgspec.structs.replace(spec, logprobs_mode=spec.logprobs_mode or self._settings.logprobs_mode)
        new = Worker(spec, self._settings.worker_key, run_probe)
        for known in self.workers.values():
            if known.full_url == new.full_url and spec.worker_id in (None, "", known.id):
                known.set_spec(msgspec.structs.replace(spec, worker_id=known.id))
                self.models.refresh()
                return known
            if known.id == new.id:
                raise ValueError(f"the id {new.id!r} already belongs to {known.full_url}")
        saved = self.saved
        if new.id in saved.states:
            new.restore(saved.states[new.id])
        else:
            new.is_new, new.state.weight_version = True, saved.weight_version
            # It may hold a cache from before it left.
            new.state.salt = self.new_salt() if saved.rebuilds else None
            if saved.pause:
                new.state.apply(Event.PAUSE)
                new.state.pause = Pause(saved.pause.mode, saved.pause.since)
        if new.url in saved.left_frozen:
            saved.left_frozen.remove(new.url)
            new.state.apply(Event.FREEZE)
        self.workers[new.id] = new
        self.models.refresh()
        return new
