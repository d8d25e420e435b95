"""Questions put to a worker after a turn is recorded: was its bridge right, and why did its prefix break?"""

import asyncio
import contextlib
import copy
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from gateway.engines.client import EngineError, GateClosed
from gateway.exact import bridge
from gateway.exact.self_test import Failure
from gateway.exact.turn_boundary import Declined
from gateway.http.body import as_strict_json
from gateway.ipc.calls import DoubtVersions, Record, SentPrompt
from gateway.recorder.images import ImageStore
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.tree_cache import TreeCache
from gateway.recorder.versions import mixed_versions
from gateway.recorder.workers import KnownWorker, Workers
from gateway.sessions.tree import Node
from storage import writing
from storage.codec import to_json
from storage.rows import Turn
from storage.vocabulary import AUDIT_HELD_UP, INHERITED_AUDIT_FAILURE, Note, Problem
from storage.writer import Writer

log = logging.getLogger(__name__)

READ_WAIT_S = 10.0  # how long after its start a follow-up may hold up a read
MAX_RUNNING = 256
GATE_RETRY_S = 0.5
GATE_WAIT_S = 600.0  # how long an audit waits for its worker to be resumed or restored


class Followups:
    def __init__(
        self,
        trees: TreeCache,
        writer: Writer,
        workers: Workers,
        images: ImageStore,
        metrics: RecorderMetrics,
        on_amended: Callable[[Turn], Awaitable[None]],
    ) -> None:
        self._on_amended = on_amended
        self._images = images
        self._trees = trees
        self._writer = writer
        self._workers = workers
        self._metrics = metrics
        # Each one's session, and until when a read of that session waits for it.
        self._running: dict[asyncio.Task[None], tuple[str, float]] = {}
        self._held_up: set[asyncio.Task[None]] = set()  # audits that wait for their worker's gate

    def start(self, record: Record, nodes: list[Node]) -> None:
        if record.attempt is None:
            return
        worker, sent, first = (
            self._workers.get(record.attempt.worker),
            record.attempt.sent_prompt,
            nodes[0].turn,
        )
        if sent and first.prompt_tokens and not first.bridged:
            self._workers.report_failed_bridge(
                worker.ref,
                sent,
                Failure("the engine did not use the prompt ids that it was sent", of_echo=True),
            )
        elif sent and sent.audit_tail and first.bridged:
            self._spawn(record.session_id, self._audit(worker, record, sent))
        elif sent and sent.audit_tail:
            # The turn failed, so the next one is audited.
            worker.proofs(sent.base_model).audit_due_at.pop(sent.shape, None)
        for node in nodes:
            if node.turn.prefix_break and not self._spawn(record.session_id, self._explain(worker, node)):
                self._metrics.count_break(node.turn.prefix_break.kind)

    async def wait(self, session_id: str | None) -> None:
        """Lets a read see the outcome, unless the worker is slow to give it."""
        now = time.monotonic()
        mine = {
            task: end
            for task, (owner, end) in self._running.items()
            if session_id in (None, owner) and end > now
        }
        if mine:
            await asyncio.wait(mine, timeout=max(mine.values()) - now)

    async def doubt_versions(self, session_id: str, exchange_ids: set[str], call: DoubtVersions) -> None:
        def doubt(turn: Turn) -> bool:
            is_spared = (turn.labelled and call.unless_labelled) or Problem.MIXED_VERSIONS.among(
                turn.problems
            )
            if turn.exchange_id not in exchange_ids or is_spared:
                return False
            if turn.trainable:
                self._metrics.count_untrainable(Problem.MIXED_VERSIONS)
            turn.problems.append(mixed_versions(turn, f"unknown, as {call.cause}"))
            return True

        await self._amend(session_id, doubt)

    def _spawn(self, session_id: str, work: Coroutine[Any, Any, None]) -> bool:
        if len(self._running) >= MAX_RUNNING:
            work.close()
            return False
        task = asyncio.create_task(work)
        self._running[task] = (session_id, time.monotonic() + READ_WAIT_S)
        task.add_done_callback(self._running.pop)
        return True

    async def _audit(self, worker: KnownWorker, record: Record, sent: SentPrompt) -> None:
        try:
            await self._audit_now(worker, record, sent)
        except GateClosed:
            # A trainer reads its samples during the pause. It must neither wait for the resume nor train on these.
            await self._amend_from(record, lambda turn: turn.problems.append(AUDIT_HELD_UP))
            if len(self._held_up) < MAX_RUNNING:
                task = asyncio.create_task(self._audit_when_open(worker, record, sent))
                self._held_up.add(task)
                task.add_done_callback(self._held_up.discard)
            else:
                log.info(
                    "the audit of exchange %s is dropped, since too many are waiting", record.exchange_id
                )

    async def _audit_when_open(self, worker: KnownWorker, record: Record, sent: SentPrompt) -> None:
        for _ in range(int(GATE_WAIT_S / GATE_RETRY_S)):
            await asyncio.sleep(GATE_RETRY_S)
            if await self._workers.is_open(worker.ref):
                with contextlib.suppress(GateClosed):
                    await self._audit_now(worker, record, sent)
                    await self._amend_from(record, _release)
                    return
        log.info("the audit of exchange %s is dropped, since its worker stayed closed", record.exchange_id)

    async def _audit_now(self, worker: KnownWorker, record: Record, sent: SentPrompt) -> None:
        parent = (await self._trees.tree(record.session_id)).nodes.get(sent.parent_id)
        if parent is None:  # the session has been deleted
            worker.proofs(sent.base_model).audit_due_at.pop(sent.shape, None)
            return
        try:
            keys = _keys_of(await self._images.put_back(record.images, record.body))
            fault = await bridge.audit(
                worker.proofs(sent.base_model),
                keys | record.overrides,
                sent.position,
                parent.calls,
                sent.audit_tail,
            )
        except GateClosed:
            raise
        except (EngineError, Declined):
            log.info("the audit of exchange %s got no usable answer", record.exchange_id)
            return
        if fault is None:
            worker.proofs(sent.base_model).audit_due_at[sent.shape] = math.inf
            await self._amend(record.session_id, lambda turn: _note_audit(turn, record.exchange_id))
        else:
            self._workers.report_failed_bridge(
                worker.ref, sent, Failure(f"an audit failed: {fault}", of_echo=False)
            )
            await self._amend_from(record, functools.partial(self._taint, record, fault))

    def _taint(self, record: Record, fault: str, turn: Turn) -> None:
        own = turn.exchange_id == record.exchange_id
        if not set(turn.problems) - {AUDIT_HELD_UP}:
            self._metrics.count_untrainable(Problem.AUDIT_FAILED)
        turn.problems.append(Problem.AUDIT_FAILED.because(fault) if own else INHERITED_AUDIT_FAILURE)

    async def _amend_from(self, record: Record, change: Callable[[Turn], None]) -> None:
        """Changes the turns of this exchange, and every turn that descends from them."""
        reached: set[str | None] = set()

        def change_if_reached(turn: Turn) -> bool:
            if turn.exchange_id == record.exchange_id or not reached.isdisjoint(
                (turn.parent_id, turn.extends_id)
            ):
                reached.add(turn.trace_id)
                change(turn)
            return turn.trace_id in reached

        await self._amend(record.session_id, change_if_reached)

    async def _explain(self, worker: KnownWorker, node: Node) -> None:
        broken = copy.copy(node.turn.prefix_break)
        assert broken is not None
        try:
            broken.expected = await worker.engine.renderer(None).detokenize(broken.expected_ids)
            broken.found = await worker.engine.renderer(None).detokenize(broken.found_ids)
        except EngineError:
            self._metrics.count_break(broken.kind)
            return
        if broken.kind == "unexplained":
            # A window may end inside a character.
            shorter, longer = sorted(
                (broken.expected.rstrip("\ufffd"), broken.found.rstrip("\ufffd")), key=len
            )
            if broken.position == node.turn.prompt_tokens:  # it ends inside the turn before, as a prefill may
                broken.kind = "harness_edit"
            elif longer.startswith(shorter):
                broken.kind = "tokenization"
            elif node.echoes_differ or Note.ECHO_ALTERED.among(node.turn.notes):
                broken.kind = "harness_edit"
            else:
                broken.kind = "template"
        self._metrics.count_break(broken.kind)

        def explain(turn: Turn) -> bool:
            if turn.trace_id == node.turn.trace_id:
                turn.prefix_break = broken
            return turn.prefix_break is broken

        await self._amend(node.turn.session_id, explain)

    async def _amend(self, session_id: str, change: Callable[[Turn], bool]) -> None:
        """Offers every turn of the session to `change`, in order, and stores those that it changed."""
        tree = await self._trees.tree(session_id)
        changed = [node.turn for node in tree.nodes.values() if change(node.turn)]
        for turn in changed:
            store = functools.partial(writing.update_facts, trace_id=turn.trace_id, facts=to_json(turn))
            self._trees.changed(session_id, self._writer.submit(store))
        for turn in changed:
            await self._on_amended(turn)


def _keys_of(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except ValueError:
        return msgspec.json.decode(as_strict_json(body), type=dict[str, msgspec.Raw])


def _note_audit(turn: Turn, exchange_id: str) -> bool:
    if turn.exchange_id == exchange_id:
        turn.notes.append(Note.AUDITED)
    return turn.exchange_id == exchange_id


def _release(turn: Turn) -> None:
    """A turn has the problem once for each held-up audit that it rests on."""
    if AUDIT_HELD_UP in turn.problems:
        turn.problems.remove(AUDIT_HELD_UP)
