"""The recorder's services, and which of them answers each call."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator
from functools import partial

from gateway.exact import prompts
from gateway.ipc import bodies, calls
from gateway.ipc.caller import Caller
from gateway.ipc.messages import Handler
from gateway.ipc.relay_calls import SessionFull
from gateway.ipc.suspects import Suspects
from gateway.recorder.followups import Followups
from gateway.recorder.forking import begin_replay
from gateway.recorder.images import ImageStore
from gateway.recorder.inbox import Inbox
from gateway.recorder.locator import Locator
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.reading import read_in_session, read_request
from gateway.recorder.recording import Recording
from gateway.recorder.replaying import Replaying
from gateway.recorder.retention import Retention
from gateway.recorder.sessions import SessionService
from gateway.recorder.store import StoreService
from gateway.recorder.summarising import keep_summaries
from gateway.recorder.token_count import count_tokens
from gateway.recorder.tree_cache import TreeCache
from gateway.recorder.workers import Workers
from gateway.runtime.launch import Launch
from storage.async_reading import AsyncReader
from storage.writer import Writer


@contextlib.asynccontextmanager
async def running_services(
    launch: Launch, reader: AsyncReader, writer: Writer, suspects: Suspects
) -> AsyncIterator[list[Handler]]:
    settings = launch.settings
    relay = Caller(launch.socket_path("relay"), math.inf, settings.max_buffered_bytes)
    workers = Workers(relay, settings.worker_key)
    trees = TreeCache(reader, settings.tree_cache_bytes)
    metrics = RecorderMetrics(lambda: trees.size_bytes)
    writer.on_checkpoint = metrics.checkpoints.observe
    trees.on_reload = metrics.tree_reloads.inc
    locator = Locator(reader, trees)

    def on_growth(session_id: str, stored_bytes: int) -> None:
        if stored_bytes >= settings.max_session_bytes:
            relay.tell(SessionFull(session_id))

    images = ImageStore(reader, writer, trees, on_growth)
    replaying = Replaying(reader, writer, trees)
    followups = Followups(trees, writer, workers, images, metrics, replaying.pass_on)
    recording = Recording(trees, writer, workers, locator, followups, metrics, suspects, on_growth)
    inbox = Inbox(recording.record, writer.hurry)
    retention = Retention(settings, reader, writer, trees, inbox, metrics)
    sessions = SessionService(reader, writer, trees, inbox, followups, retention)
    store = StoreService(reader, writer, inbox)

    async def replay(call: calls.AskReplay) -> calls.Replayed:
        await sessions.catch_up(call.record.session_id)
        return await replaying.answer(call)

    def record(call: calls.Record) -> "asyncio.Future[None]":
        retention.spare(call.session_id)
        return inbox.add(call)

    def keep_image(call: calls.KeepImage) -> "asyncio.Future[None]":
        retention.spare(call.session_id)
        return images.keep(call)

    async def prepare(call: calls.Prepare) -> calls.Prepared:
        await sessions.catch_up(call.session_id)
        tree, request, conversation = await read_in_session(trees, call.session_id, call.body, call.overrides)
        return await prompts.prepare(
            call,
            settings,
            workers.get(call.worker).proofs(call.base_model),
            tree,
            request,
            conversation,
            partial(images.put_back, call.images),
        )

    async def doubt_versions(call: calls.DoubtVersions) -> None:
        exchange_ids = {exchange_id for _, exchange_id in call.exchanges}
        for session_id in {session_id for session_id, _ in call.exchanges}:
            await sessions.catch_up(session_id)
            await followups.doubt_versions(session_id, exchange_ids, call)
        await writer.flush()

    async def locate(call: calls.Locate) -> str | None:
        await inbox.empty_all()
        return await locator.locate((await read_request("", call.body, call.overrides))[1])

    async def scrape(call: calls.Scrape) -> calls.Scraped:
        await inbox.empty_all()
        return calls.Scraped(await metrics.text())

    background = (
        relay.stay_connected(),
        trees.learn_stored_ids(),
        retention.run(),
        keep_summaries(reader, writer),
    )
    tasks = [asyncio.create_task(work) for work in background]
    yield [
        calls.ReadBody.answered_by(lambda call: bodies.read_body(call, bodies.limits_of(settings))),
        calls.CountTokens.answered_by(lambda call: count_tokens(call, workers.get(call.worker).engine)),
        calls.Locate.answered_by(locate),
        calls.KeepImage.answered_by(keep_image),
        calls.Prepare.answered_by(prepare),
        calls.Record.answered_by(record),
        calls.SelfTest.answered_by(workers.self_test),
        calls.PollWorker.answered_by(workers.poll),
        calls.DoubtVersions.answered_by(doubt_versions),
        calls.FindSession.answered_by(sessions.find),
        calls.SaveSession.answered_by(sessions.save),
        calls.BeginReplay.answered_by(functools.partial(begin_replay, reader, writer, trees, sessions)),
        calls.AskReplay.answered_by(replay),
        calls.SaveBudget.answered_by(sessions.save_budget),
        calls.PlaceSession.answered_by(sessions.place),
        calls.ReleaseSession.answered_by(sessions.release),
        calls.FinishSession.answered_by(sessions.finish),
        calls.DeleteSessions.answered_by(sessions.delete),
        calls.LastTokens.answered_by(sessions.last_tokens),
        calls.Flush.answered_by(sessions.flush),
        calls.Hello.answered_by(store.welcome),
        calls.Goodbye.answered_by(store.goodbye),
        calls.SaveFleet.answered_by(store.save_fleet),
        calls.MarkHandedOut.answered_by(store.mark_handed_out),
        calls.SaveGap.answered_by(store.save_gap),
        calls.PinSnapshot.answered_by(store.pin_snapshot),
        calls.DeleteSnapshot.answered_by(store.delete_snapshot),
        calls.Reclaim.answered_by(store.reclaim),
        calls.SetAsideFault.answered_by(recording.fault),
        calls.Scrape.answered_by(scrape),
    ]
    for task in tasks:
        task.cancel()
    await inbox.empty_all()
