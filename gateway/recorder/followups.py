"""Questions put to a worker after a turn is recorded: was its bridge right, and why did its prefix break?"""

import asyncio
import copy
import functools
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from gateway.engines.client import EngineError
from gateway.engines.vllm import rendering
from gateway.exact import bridge
from gateway.exact.self_test import TemplateProofs
from gateway.exact.turn_boundary import Declined
from gateway.http.body import as_strict_json
from gateway.ipc.calls import Record, SentPrompt
from gateway.recorder.metrics import RecorderMetrics
from gateway.recorder.tree_cache import TreeCache
from gateway.sessions.tree import Node
from storage import writing
from storage.codec import to_json
from storage.rows import Turn
from storage.vocabulary import INHERITED_AUDIT_FAILURE, Note, Problem
from storage.writer import Writer

log = logging.getLogger(__name__)

READ_WAIT_S = 10.0  # how long after its start a follow-up may hold up a read
MAX_RUNNING = 256


class Followups:
    def __init__(self, forest: TreeCache, writer: Writer, metrics: RecorderMetrics) -> None:
        self._metrics = metrics
        self._forest = forest
        self._writer = writer
        self._running: dict[asyncio.Task[None], tuple[str, float]] = {}

    def start(self, template: TemplateProofs, record: Record, body: bytes, nodes: list[Node]) -> None:
        sent = record.sent_prompt
        if sent and nodes[0].turn.prompt_tokens and not nodes[0].turn.bridged:
            _stop(template, "the engine did not use the prompt ids that it was sent")
        elif sent and sent.audit_tail and nodes[0].turn.bridged:
            self._spawn(record.session_id, self._audit(template, record, body, sent))
        elif sent and sent.audit_tail:
            template.audit_due_at.pop(sent.shape, None)  # the turn failed, so the next one is audited
        for node in nodes:
            if node.turn.prefix_break and not self._spawn(record.session_id, self._explain(template, node)):
                self._metrics.count_break(node.turn.prefix_break.kind)

    async def wait(self, session_id: str | None) -> None:
        """Lets a read see the outcome, unless the worker is slow to give it."""
        mine = {task: end for task, (owner, end) in self._running.items() if session_id in (None, owner)}
        if mine:
            await asyncio.wait(mine, timeout=max(0, max(mine.values()) - time.monotonic()))

    def _spawn(self, session_id: str, work: Coroutine[Any, Any, None]) -> bool:
        if len(self._running) >= MAX_RUNNING:
            work.close()
            return False
        task = asyncio.create_task(work)
        self._running[task] = (session_id, time.monotonic() + READ_WAIT_S)
        task.add_done_callback(self._running.pop)
        return True

    async def _audit(self, template: TemplateProofs, record: Record, body: bytes, sent: SentPrompt) -> None:
        parent = self._forest.tree(record.session_id).nodes.get(sent.parent_id)
        try:
            keys: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        except ValueError:
            keys = msgspec.json.decode(as_strict_json(body), type=dict[str, msgspec.Raw])
        try:
            calls = parent.calls if parent else []
            fault = await bridge.audit(
                template, keys | record.overrides, sent.position, calls, sent.audit_tail
            )
        except (EngineError, Declined):
            log.info("the audit of exchange %s got no usable answer", record.exchange_id)
            return
        if fault is None or parent is None:
            template.audit_due_at[sent.shape] = math.inf if parent else 0
            self._amend(record.session_id, lambda turn: _note_audit(turn, record.exchange_id))
            return
        _stop(template, f"an audit failed: {fault}")
        tainted: set[str | None] = set()

        def taint(turn: Turn) -> bool:
            if turn.exchange_id == record.exchange_id:
                turn.problems.append(Problem.AUDIT_FAILED.because(fault))
            elif turn.parent_id in tainted or turn.extends_id in tainted:
                turn.problems.append(INHERITED_AUDIT_FAILURE)
            else:
                return False
            tainted.add(turn.trace_id)
            if len(turn.problems) == 1:
                self._metrics.count_untrainable(Problem.AUDIT_FAILED)
            return True

        self._amend(record.session_id, taint)

    async def _explain(self, template: TemplateProofs, node: Node) -> None:
        broken = copy.copy(node.turn.prefix_break)
        assert broken is not None
        try:
            broken.expected = await rendering.detokenize(template.engine, broken.expected_ids)
            broken.found = await rendering.detokenize(template.engine, broken.found_ids)
        except EngineError:
            self._metrics.count_break(broken.kind)
            return
        if broken.kind == "unexplained":
            # A window may end inside a character.
            shorter, longer = sorted(
                (broken.expected.rstrip("\ufffd"), broken.found.rstrip("\ufffd")), key=len
            )
            if longer.startswith(shorter):
                broken.kind = "tokenization"
            else:
                broken.kind = "harness_edit" if Note.ECHO_ALTERED.among(node.turn.notes) else "template"
        self._metrics.count_break(broken.kind)

        def explain(turn: Turn) -> bool:
            if turn.trace_id == node.turn.trace_id:
                turn.prefix_break = broken
            return turn.prefix_break is broken

        self._amend(node.turn.session_id, explain)

    def _amend(self, session_id: str, change: Callable[[Turn], bool]) -> None:
        """Offers every turn of the session to `change`, in order, and stores those that it changed."""
        for node in self._forest.tree(session_id).nodes.values():
            if change(node.turn):
                store = functools.partial(
                    writing.update_facts, trace_id=node.turn.trace_id, facts=to_json(node.turn)
                )
                self._forest.changed(session_id, self._writer.submit(store))


def _note_audit(turn: Turn, exchange_id: str) -> bool:
    if turn.exchange_id == exchange_id:
        turn.notes.append(Note.AUDITED)
    return turn.exchange_id == exchange_id


def _stop(template: TemplateProofs, cause: str) -> None:
    if template.stopped is None:
        log.error("no more exact tokens for worker %s: %s", template.engine.url, cause)
    template.stopped = cause
