"""The recorder's services, and which of them answers each call."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from gateway.exact import prompts
from gateway.ipc import calls
from gateway.ipc.caller import Caller
from gateway.ipc.messages import Handler
from gateway.recorder import bodies
from gateway.recorder.followups import Followups
from gateway.recorder.inbox import Inbox
from gateway.recorder.locator import Locator
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.recording import Recording
from gateway.recorder.retention import Retention
from gateway.recorder.sessions import SessionService
from gateway.recorder.store import StoreService
from gateway.recorder.tree_cache import TreeCache
from gateway.recorder.workers import Workers
from gateway.runtime.launch import Launch
from gateway.sessions.rereading import read_conversation
from storage.async_reading import AsyncReader
from storage.writer import Writer


@contextlib.asynccontextmanager
async def running_services(
    launch: Launch, reader: AsyncReader, writer: Writer
) -> AsyncIterator[list[Handler]]:
    settings = launch.settings
    relay = Caller(launch.socket_path("relay"), math.inf, settings.max_buffered_bytes)
    workers = Workers(relay, settings.worker_key)
    trees = TreeCache(reader, settings.tree_cache_bytes)
    metrics = RecorderMetrics(lambda: trees.size_bytes)
    writer.on_checkpoint = metrics.checkpoints.observe
    followups = Followups(trees, writer, workers, metrics)
    locator = Locator(reader, trees)
    recording = Recording(trees, writer, workers, locator, followups, metrics)
    inbox = Inbox(recording.record, writer.hurry)
    retention = Retention(settings, reader, writer, trees, inbox, metrics)
    sessions = SessionService(reader, writer, trees, inbox, followups, retention)
    store = StoreService(reader, writer, inbox)

    def record(call: calls.Record) -> "asyncio.Future[None]":
        retention.spare(call.session_id)
        return inbox.add(call)

    async def prepare(call: calls.Prepare) -> calls.Prepared:
        await sessions.catch_up(call.session_id)
        tree = await trees.tree(call.session_id)
        request, conversation, tree.last_read = read_conversation(call.body, call.overrides, tree.last_read)
        return await prompts.prepare(
            call, settings, workers.get(call.worker).proofs(call.base_model), tree, request, conversation
        )

    async def locate(call: calls.Locate) -> str | None:
        await inbox.empty_all()
        return await locator.locate(read_conversation(call.body, call.overrides)[1])

    async def scrape(call: calls.Scrape) -> calls.Scraped:
        await inbox.empty_all()
        return calls.Scraped(await metrics.text())

    background = (relay.stay_connected(), trees.learn_stored_ids(), retention.run())
    tasks = [asyncio.create_task(work) for work in background]
    yield [
        calls.ReadBody.answered_by(lambda call: bodies.read_body(call, settings.max_body_bytes)),
        calls.CountTokens.answered_by(
            lambda call: bodies.count_tokens(call, workers.get(call.worker).engine)
        ),
        calls.Locate.answered_by(locate),
        calls.Prepare.answered_by(prepare),
        calls.Record.answered_by(record),
        calls.SelfTest.answered_by(workers.self_test),
        calls.PollWorker.answered_by(workers.poll),
        calls.FindSession.answered_by(sessions.find),
        calls.SaveSession.answered_by(sessions.save),
        calls.PlaceSession.answered_by(sessions.place),
        calls.ReleaseSession.answered_by(sessions.release),
        calls.FinishSession.answered_by(sessions.finish),
        calls.DeleteSessions.answered_by(sessions.delete),
        calls.LastTokens.answered_by(sessions.last_tokens),
        calls.Flush.answered_by(sessions.flush),
        calls.Hello.answered_by(store.welcome),
        calls.Goodbye.answered_by(store.goodbye),
        calls.SaveFleet.answered_by(store.save_fleet),
        calls.PinSnapshot.answered_by(store.pin_snapshot),
        calls.DeleteSnapshot.answered_by(store.delete_snapshot),
        calls.Reclaim.answered_by(store.reclaim),
        calls.SetAsideFault.answered_by(recording.fault),
        calls.Scrape.answered_by(scrape),
    ]
    for task in tasks:
        task.cancel()
    await inbox.empty_all()
