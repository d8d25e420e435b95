"""A shard's checks. It takes the front's word for the workers, and watches them itself only while the front is away."""

import asyncio
import contextlib
import logging
import time

import msgspec

from gateway.fleet.checks import POLL_TIMEOUT_S, Checks
from gateway.fleet.fleet import Fleet
from gateway.fleet.placement import LEAST_SESSION_TOKENS
from gateway.fleet.proofs import TIMEOUT_S as PROOF_TIMEOUT_S
from gateway.fleet.proofs import Proofs
from gateway.fleet.shards.adoption import adopt
from gateway.fleet.shards.messages import (
    NEWS_PATH,
    VIEW_PATH,
    Entry,
    FleetView,
    Load,
    News,
    WorkerView,
    call,
)
from gateway.fleet.state import Doubts, Event
from gateway.fleet.version_watch import UNEXPLAINED_PAUSE
from gateway.fleet.worker import Worker
from gateway.http.pool import Pool, UpstreamError, bearer
from gateway.http.refusal import Refusal
from gateway.http.url import http_url
from gateway.ipc.caller import Caller
from gateway.runtime.settings import Settings

log = logging.getLogger(__name__)

VIEW_TIMEOUT_S = 4.0
_JOIN_RETRY_S = 0.2
_WORKERS_AT_ONCE = 32  # after reading this many workers' views, the event loop gets a turn


class Follower(Checks):
    def __init__(self, settings: Settings, fleet: Fleet, recorder: Caller, address: tuple[str, int]) -> None:
        # Only the front fingerprints. While it is away, a worker that may have restarted stays in doubt.
        super().__init__(settings, fleet, Proofs(fleet, enabled=False), recorder)
        self.front = Pool(str(settings.join), bearer(settings.admin_key))
        self.fault: str | None = "it has not been asked yet"  # why the front is away
        host, self._port = address
        self._url = settings.shard_url or (None if host in ("0.0.0.0", "::") else http_url(host, self._port))
        self._viewing = asyncio.Lock()
        # Each view as it came, so that an unchanged view is not read again.
        self._seen: dict[Worker, msgspec.Raw] = {}
        self._views: dict[Worker, WorkerView] = {}  # as last adopted
        self._suspects: dict[Worker, str] = {}  # these stay down here until the front has looked at them
        self._reporting: asyncio.Task[None] | None = None
        self._joined_at: float | None = None
        self._shared_policies: set[str] = set()
        fleet.awaits_front, fleet.share_policies = True, self._share_policies

    @property
    def _on_its_own(self) -> bool:
        return self.fault is not None and not self._fleet.awaits_front

    async def start(self) -> None:
        await self.catch_up()

    async def keep_checking(self) -> None:
        while self._fleet.awaits_front:
            await asyncio.sleep(_JOIN_RETRY_S)
            await self.catch_up()
        await super().keep_checking()

    async def _check_due(self) -> None:
        if not await self.catch_up():
            await super()._check_due()
        for worker in self._fleet.workers.values():
            worker.pool.close_idle()

    async def check(self, worker: Worker, *, suspect: bool = False, afresh: bool = False) -> None:
        if not await self._have_front_look(News(failed=[worker.id]), [worker.id]) and self._on_its_own:
            await super().check(worker, suspect=suspect, afresh=afresh)

    async def poll(self, worker: Worker) -> None:
        if not await self._have_front_look(News(to_poll=[worker.id]), [worker.id]) and self._on_its_own:
            await super().poll(worker)

    async def refresh_models(self) -> None:
        if not await self._have_front_look(News(to_poll=list(self._fleet.workers)), None):
            await super().refresh_models()

    async def prove_due(self, *, retry_doubted: bool = False) -> None:
        if self._on_its_own:
            self._let_in_on_trust()
        for worker in self._fleet.workers.values():
            self.self_test_if_due(worker)

    def _let_in_on_trust(self) -> None:
        """Lets in the workers that pass this shard's own checks, unless the front itself had called for a proof."""
        for worker, view in self._views.items():
            if any(model.proof_due for model in (view.base, *view.adapters.values())):
                continue
            for served in worker.served_models():
                state = served.state
                if state.proof_due and worker.healthy and not (state.doubt or worker.state.pause):
                    state.apply(Event.PROOF_PASSED)
                    self._fleet.gate.reconsider()

    async def _share_policies(self) -> None:
        """The very next pause must hold a session's policy too."""
        if self.fault is None:
            await self._tell(News(policies=sorted(self._fleet.saved.session_policies)))

    async def _have_front_look(self, news: News, only: list[str] | None) -> bool:
        return self.fault is None and await self._tell(news) and await self.catch_up(only)

    async def _tell(self, news: News) -> bool:
        """Must not be called under `_viewing`: the front may have every shard take a view before it answers."""
        try:
            await asyncio.wait_for(
                call(self.front, NEWS_PATH, news, object), POLL_TIMEOUT_S + PROOF_TIMEOUT_S
            )
        except (UpstreamError, Refusal, TimeoutError) as error:
            self._note_absence(error)
            return False
        return True

    async def catch_up(self, only: list[str] | None = None) -> bool:
        """Takes a view that is newer than this call. Returns whether the front gave one."""
        async with self._viewing:
            only, asked_at = None if self.fault else only, time.monotonic()
            try:
                view = await asyncio.wait_for(
                    call(self.front, VIEW_PATH, self._load(only), FleetView), VIEW_TIMEOUT_S
                )
            except (UpstreamError, Refusal, TimeoutError) as error:
                self._note_absence(error)
                if isinstance(error, Refusal) and error.code == "version_split":
                    await self._stand_down("the front does not count this shard")
                return False
            if self.fault:
                log.info("following the front at %s", self._settings.join)
                self._seen.clear()  # its own checks may have changed what it had from the front
            self.fault = None
            with contextlib.suppress(Refusal):  # the recorder is far behind, and still gets its calls
                await self._take(view, asked_at, whole=only is None)
        if (self._reporting is None or self._reporting.done()) and (news := self._own_findings()) != News():
            self._reporting = self._spawn(self._report(news))
        return True

    async def _report(self, news: News) -> None:
        if await self._tell(news) and news.suspected:
            async with self._viewing:  # a view that is on its way may be older than the front's look
                for worker in [each for each in self._suspects if each.id in news.suspected]:
                    del self._suspects[worker]
                    self._seen.pop(worker, None)
            await self.catch_up(list(news.suspected))

    async def _stand_down(self, cause: str) -> None:
        """Stops serving, because the front may change the weights, or may have done, without waiting for this shard."""
        if self._fleet.awaits_front:
            return
        self._fleet.awaits_front = True
        self._seen.clear()
        self._views.clear()
        workers = self._fleet.workers_in_use()
        for worker in workers:
            worker.mark_down(cause)
            worker.cut_all(cause)
        for worker in workers:
            await self.versions.doubt_ended_turns(worker, cause)

    def _note_absence(self, error: Exception) -> None:
        fault = str(error) or "it gave no answer in time"
        if self.fault is None or (isinstance(error, Refusal) and fault != self.fault):
            log.warning("cannot follow the front at %s: %s", self._settings.join, fault)
        self.fault = fault

    def _own_findings(self) -> News:
        workers = self._fleet.workers.values()
        return News(
            unannounced={each.id: each.unreported_change for each in workers if each.unreported_change},
            suspected={each.id: cause for each, cause in self._suspects.items()},
            policies=sorted(self._fleet.saved.session_policies - self._shared_policies),
        )

    def _load(self, only: list[str] | None) -> Load:
        fleet, workers = self._fleet, self._fleet.workers.values()
        claimed = sum(each.claimed_tokens for each in workers)
        seated = sum(len(each.seated) for each in workers)
        return Load(
            shard_id=fleet.saved.salt_prefix.replace("pane", "s"),
            url=self._url,
            port=self._port,
            fleet_id=fleet.saved.follows,
            weight_version=fleet.saved.weight_version,
            wanted_tokens=claimed + fleet.gate.held * max(LEAST_SESSION_TOKENS, claimed // (seated or 1)),
            turns={each.id: len(each.slots) for each in workers if each.slots or each.seated},
            only=only,
        )

    async def _take(self, view: FleetView, asked_at: float, *, whole: bool) -> None:
        fleet, saved = self._fleet, self._fleet.saved
        before = msgspec.structs.astuple(saved)
        changed = not saved.session_policies.issuperset(view.session_policies)
        if view.joined_at != self._joined_at:
            await self._stand_down("the front had given this shard up")
            self._joined_at = view.joined_at
        if (view.weight_version, view.model_versions) != (saved.weight_version, saved.model_versions):
            for worker in fleet.workers_in_use():
                if fleet.is_removed(worker):  # no view says what a removed worker holds now
                    worker.cut_all("the weights are being changed")
        for name in fleet.workers.keys() - view.workers.keys() if whole else ():
            await self._drop(name)
        saved.follows, saved.pause = view.fleet_id, view.pause
        saved.weight_version, saved.model_versions = view.weight_version, view.model_versions
        saved.session_policies.update(view.session_policies)
        self._shared_policies = set(view.session_policies)
        fleet.placement.kv_share = view.kv_share
        for count, (name, entry) in enumerate(view.workers.items(), 1):
            changed |= await self._take_worker(name, entry, asked_at)
            if count % _WORKERS_AT_ONCE == 0:
                await asyncio.sleep(0)
        if changed or fleet.awaits_front or before != msgspec.structs.astuple(saved):
            fleet.awaits_front = False
            fleet.models.refresh()
            fleet.gate.reconsider()
            await fleet.store()
        await self.prove_due()

    async def _drop(self, name: str) -> None:
        worker = self._fleet.workers[name]
        self._seen.pop(worker, None)
        self._views.pop(worker, None)
        self._suspects.pop(worker, None)
        await self._fleet.remove(name)

    async def _take_worker(self, name: str, entry: Entry, asked_at: float) -> bool:
        """Returns whether more than the worker's load has changed."""
        worker, changed = self._fleet.workers.get(name), False
        if worker and (cause := self._suspicion_of(worker)):
            self._suspects[worker] = cause
            self._seen.pop(worker, None)
        if worker is None or worker.unreported_change or self._seen.get(worker) != entry.view:
            view = msgspec.json.decode(entry.view, type=WorkerView)
            if worker and worker.spec.url != view.spec.url:  # its id has gone to another server
                await self._drop(name)
                worker = None
            earlier = self._views.get(worker) if worker else None
            if worker is None or earlier is None or earlier.epoch != view.epoch:
                worker = self._fleet.enlist_as_told(view.spec)
                worker.self_test_due = self._settings.exact_tokens != "off"
            self._add_own_findings(worker, view, earlier)
            before = _standing(worker)
            adopt(worker, view)
            self._views[worker], self._seen[worker] = view, entry.view.copy()
            await self._take_doubts(worker, view.base.saved.doubts)
            changed = before != _standing(worker)
        # The view was made after it was asked for, so these times err on the early side.
        worker.polled_at, worker.reported_at = asked_at - entry.polled_s, asked_at - entry.reported_s
        if worker.report.queued:
            worker.queued_at = worker.reported_at
        worker.confirm_until(asked_at - entry.confirmed_s)
        return changed

    def _add_own_findings(self, worker: Worker, view: WorkerView, earlier: WorkerView | None) -> None:
        """Writes into the view what this shard has seen of the worker, until the front has heard of it."""
        saved = view.base.saved
        if worker in self._suspects and view.healthy:
            view.healthy, view.fault = False, self._suspects[worker]
        saw_pause_alone = worker.state.unexplained_pause and earlier and not _knows_of_pause(earlier)
        if saw_pause_alone and not _knows_of_pause(view):
            worker.unreported_change = UNEXPLAINED_PAUSE
        if saved.unannounced or saved.weight_version != worker.state.weight_version:
            worker.unreported_change = None
        saved.unannounced = saved.unannounced or worker.unreported_change

    async def _take_doubts(self, worker: Worker, doubts: Doubts | None) -> None:
        """If the front has put the worker's turns in doubt since the last view, this shard does the same."""
        known, worker.state.doubts = worker.state.doubts, doubts
        if doubts and doubts != known:
            missed_none = doubts.count == (known.count if known else 0) + 1
            excused = doubts.unless_labelled and missed_none
            for slot in () if excused else worker.slots:
                slot.unannounced = doubts.cause
            await self.versions.doubt_ended_turns(worker, doubts.cause, unless_labelled=excused)

    def _suspicion_of(self, worker: Worker) -> str | None:
        """An outage or a restart that this shard has seen. The front may have missed it, or not have looked yet."""
        view = self._views.get(worker)
        if view is None or not view.healthy:
            return None
        if not worker.healthy:
            return worker.state.fault
        models = [
            (worker.state, view.base),
            *((worker.adapters[name], each) for name, each in view.adapters.items()),
        ]
        return next((state.doubt for state, told in models if state.doubt and not told.saved.doubt), None)


def _knows_of_pause(view: WorkerView) -> bool:
    return view.asleep or view.base.saved.unexplained_pause


def _standing(worker: Worker) -> object:
    """All that is stored of the worker, and all that a held request may be waiting for."""
    states = [served.state for served in worker.served_models()]
    return worker.saved(), [(each.health, each.scheduler, each.proof) for each in states]
