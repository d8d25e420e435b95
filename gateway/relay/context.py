"""What lives as long as the relay does."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import Request

from gateway.fleet.checks import Checks
from gateway.fleet.fleet import Fleet
from gateway.fleet.proofs import Proofs
from gateway.fleet.shards.follower import Follower
from gateway.fleet.shards.roster import Roster
from gateway.fleet.shards.sync import FrontSync, ShardSync
from gateway.fleet.sync import WeightSync
from gateway.http.pool import Pool
from gateway.ipc.caller import Caller
from gateway.ipc.calls import Flush, Goodbye, Hello
from gateway.ipc.known_ids import KnownIds
from gateway.relay.access import Access
from gateway.relay.backpressure import Backpressure
from gateway.relay.metrics import RelayMetrics
from gateway.relay.recorder_calls import answer_recorder
from gateway.relay.sessions import Sessions
from gateway.runtime.child import report_load
from gateway.runtime.launch import Launch
from gateway.runtime.settings import Settings


@dataclass(slots=True)
class Relay:
    settings: Settings
    recorder: Caller
    api: Pool
    fleet: Fleet
    checks: Checks
    sync: WeightSync
    roster: Roster | None  # of a front
    sessions: Sessions
    backpressure: Backpressure
    access: Access
    metrics: RelayMetrics
    harness_port: int | None  # where the listener with only the model routes is, if there is one
    unknown_models: dict[str, asyncio.Task[None]] = field(
        default_factory=dict
    )  # each with the poll that it caused

    async def flush(self, session_id: str | None = None) -> None:
        """Returns once every turn that a harness has seen end is in the store."""
        await self.sessions.wait_for_records(None if session_id is None else {session_id})
        await self.recorder.ask(Flush(session_id))

    async def confirm_versions(self, session_ids: set[str] | None) -> None:
        await self.sessions.wait_for_records(session_ids)
        await self.checks.versions.confirm(session_ids, self.checks.poll)


def relay_of(request: Request) -> Relay:
    relay: Relay = request.app.state.relay
    return relay


def _watchers(
    launch: Launch, fleet: Fleet, recorder: Caller, roster: Roster | None
) -> tuple[Checks, WeightSync]:
    settings = launch.settings
    proofs = Proofs(fleet, enabled=settings.fingerprint == "on")
    if settings.join:
        with socket.socket(fileno=os.dup(launch.listener_fd)) as listener:
            follower = Follower(settings, fleet, recorder, listener.getsockname()[:2])
        return follower, ShardSync(fleet, follower, proofs)
    checks = Checks(settings, fleet, proofs, recorder)
    return checks, FrontSync(fleet, checks, proofs, roster) if roster else WeightSync(fleet, checks, proofs)


@contextlib.asynccontextmanager
async def running_relay(launch: Launch) -> AsyncIterator[Relay]:
    settings = launch.settings
    recorder = Caller(
        launch.socket_path("recorder"),
        settings.overload_wait_s,
        2 * settings.max_backlog_bytes + settings.max_buffered_bytes,
    )
    tasks = [asyncio.create_task(recorder.stay_connected())]
    welcome = await recorder.ask(Hello(os.urandom(8).hex()))
    fleet = Fleet(settings, recorder, welcome.fleet)
    sessions = Sessions(
        recorder, KnownIds(welcome.known_ids), fleet, settings.session_idle_s, settings.overload_wait_s
    )
    tasks.append(asyncio.create_task(answer_recorder(fleet, sessions, launch.socket_path("relay"))))
    roster = Roster(settings, fleet) if settings.role == "front" else None
    checks, sync = _watchers(launch, fleet, recorder, roster)
    sessions.restore(welcome.open_sessions)
    await fleet.store()
    await checks.start()
    if roster:  # not earlier, since the shards could not yet ask for the view
        fleet.share = roster.share
    tasks += map(asyncio.create_task, (checks.keep_checking(), sessions.keep_forgetting_idle()))
    backpressure = Backpressure(settings, recorder)
    tasks.append(asyncio.create_task(backpressure.keep_watching_set_asides()))
    relay = Relay(
        settings=settings,
        recorder=recorder,
        api=Pool("http://pane", unix_path=launch.socket_path("api")),
        fleet=fleet,
        checks=checks,
        sync=sync,
        roster=roster,
        sessions=sessions,
        backpressure=backpressure,
        access=Access(settings),
        metrics=RelayMetrics(settings, fleet, recorder, backpressure, launch.board()),
        harness_port=settings.harness_port,
    )
    report_load(
        lambda: {
            "in_flight": fleet.in_flight,
            "held": fleet.gate.held + backpressure.waiting,
            "open_sessions": len(sessions),
            "backlog_bytes": recorder.backlog_bytes,
        }
    )
    try:
        yield relay
        if not recorder.lost:
            await recorder.ask(Goodbye())
        await relay.flush()
    finally:
        for task in tasks:
            task.cancel()
