"""Answering a request from the session's script, and recording that as a turn of its own."""

import asyncio
import copy
import time
from sqlite3 import Connection
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import numpy as np

from gateway.engines.prompt_ids import PromptIds
from gateway.engines.reply import Choice
from gateway.engines.request import Request
from gateway.http.refusal import Refusal
from gateway.ipc import calls
from gateway.recorder.reading import read_in_session
from gateway.recorder.tree_cache import TreeCache, rebuild
from gateway.recorder.turns import add_copy
from gateway.sessions import id_text
from gateway.sessions.conversation import Conversation, conversation_of
from gateway.sessions.script import Counterpart, Mismatch, Script
from gateway.sessions.tree import Node, Tree
from storage import scripts, writing
from storage.async_reading import AsyncReader
from storage.codec import decode_signals, encode_signals, to_json
from storage.rows import Difference, Replay, Turn
from storage.vocabulary import FOLLOWED
from storage.writer import Writer

MAX_DIFFERENCES = 100
# What a turn's tokens say of it, wherever it stands. Its other facts come from the request that it answers now.
_KEPT_FACTS = """choice route model served_model status problems notes http_status finish_reason stop_reason worker_id
    weight_version final_version version_spans labelled sampling bridged with_tools in_policy forced signals
    experts_shape""".split()


class Replaying:
    def __init__(self, reader: AsyncReader, writer: Writer, trees: TreeCache) -> None:
        self._reader = reader
        self._writer = writer
        self._trees = trees
        self._scripts: WeakKeyDictionary[Tree, Script] = WeakKeyDictionary()  # each lasts as long as its tree
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def answer(self, call: calls.AskReplay) -> calls.Replayed:
        lock = self._locks.setdefault(call.record.session_id, asyncio.Lock())
        async with lock:
            while (answer := await self._try_to_answer(call)) is None:
                pass
            return answer

    async def pass_on(self, source: Turn) -> None:
        """A turn may be found faulty after it was resumed. The session that now trains it must know."""
        if not (source.resumed and (session_id := source.trained_in)):
            return
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            tree = await self._trees.tree(session_id)
            copies = [node.turn for node in tree.nodes.values() if node.turn.replay_of == source.trace_id]
            script, problems = self._scripts.get(tree), list(source.problems)
            waiting = script.recorded.nodes.get(source.trace_id) if script else None
            for turn in [*copies, waiting.turn] if waiting else copies:
                turn.problems = list(problems)
            facts = [(turn.trace_id, to_json(turn)) for turn in copies]

            def store(db: Connection) -> None:
                scripts.set_problems(db, session_id, source.trace_id, problems)
                for trace_id, changed in facts:
                    writing.update_facts(db, trace_id, changed)

            committed = self._writer.submit(store, hurry=True)
            self._trees.changed(session_id, committed)
            await committed
        for turn in copies:
            await self.pass_on(turn)

    async def _try_to_answer(self, call: calls.AskReplay) -> calls.Replayed | None:
        """None if the session's tree was evicted meanwhile."""
        record, session_id = call.record, call.record.session_id
        session = await self._reader.find_session(session_id)
        if session is None or session.replay is None:
            return calls.Replayed(is_over=True)
        tree, request, conversation = await read_in_session(
            self._trees, session_id, call.body, record.overrides
        )
        if f"{record.exchange_id}-0" in tree.nodes:  # the call is a repeat, after a restart
            history = await self._reader.history(session_id)
            turns = [turn for turn in history.turns.values() if turn.exchange_id == record.exchange_id]
            return calls.Replayed(_reply(record, [(turn, history.text(turn).response) for turn in turns]))
        if not session.replaying:
            return calls.Replayed(is_over=True)
        replay, script = session.replay, await self._script_of(session_id, tree)
        found = script.counterpart(tree, request, conversation, record.choices)
        if found is None:
            return calls.Replayed()
        if not (found.is_equal or (found.can_follow and replay.on_divergence == "follow")):
            return await self._diverge(session_id, replay, found)
        signals = [await self._signals_of(session_id, script, node) for node in found.choices]
        if await self._trees.tree(session_id) is not tree:
            return None
        if found.mismatch:
            _report(replay, found, found.mismatch, "followed")
        await self._record(record, replay, tree, script, found, request, conversation, signals)
        choices = [(node.turn, script.history.text(node.turn).response) for node in found.choices]
        return calls.Replayed(_reply(record, choices), replay.live)

    async def _script_of(self, session_id: str, tree: Tree) -> Script:
        if tree not in self._scripts:
            history, replayable = await self._reader.script(session_id)
            script = self._scripts[tree] = Script(history, await rebuild(history), replayable, tree)
            tree.size_bytes += 3 * script.recorded.size_bytes  # with its text and its arrays, roughly
        return self._scripts[tree]

    async def _diverge(self, session_id: str, replay: Replay, found: Counterpart) -> calls.Replayed:
        """Under `follow` only this request goes live, since it may be one that the record never had."""
        mismatch = found.mismatch or Mismatch(None, "other images", "")
        is_refused = replay.on_divergence == "refuse"
        _report(replay, found, mismatch, "refused" if is_refused else "live")
        replay.live = replay.on_divergence == "live"
        await self._writer.submit(lambda db: scripts.save_progress(db, session_id, replay), hurry=True)
        if is_refused:
            where = "its tools or options" if mismatch.message is None else f"message {mismatch.message}"
            raise Refusal(
                400,
                "replay_diverged",
                f"replay_diverged: This request differs from the recorded turn {found.choices[0].turn.trace_id} "
                f"in {where}. Recorded: {mismatch.recorded} Received: {mismatch.received}",
            )
        return calls.Replayed(is_over=replay.live)

    async def _signals_of(self, session_id: str, script: Script, node: Node) -> bytes | None:
        """With the rows of any base that has not been replayed."""
        turn = node.turn
        if not turn.signals:
            return None
        blob = await self._reader.script_signals(session_id, turn.trace_id)
        if not turn.experts_base_id or turn.experts_base_id in script.copies:
            return blob
        signals, rows = decode_signals(blob), []
        step: Turn | None = turn
        while step:
            own = decode_signals(await self._reader.script_signals(session_id, step.trace_id)).routed_experts
            rows += [] if own is None else [own]
            step = script.history.turns.get(step.experts_base_id or "")
        signals.routed_experts = np.concatenate(rows[::-1])
        return encode_signals(signals)

    async def _record(
        self,
        record: calls.Record,
        replay: Replay,
        tree: Tree,
        script: Script,
        found: Counterpart,
        request: Request,
        conversation: Conversation,
        signals: list[bytes | None],
    ) -> None:
        # Whichever name the harness gave, the recorded model answers.
        request.options["model"] = found.choices[0].turn.model
        conversation = conversation_of(request, conversation.messages, conversation.prefixes)
        rows = []
        for source, blob in zip(script.waiting.pop(found.choices[0].turn.exchange_id), signals, strict=True):
            turn = _copy_of(source.turn, record, replay, script)
            if not found.is_equal:
                turn.notes.append(FOLLOWED)
            node, row = add_copy(tree, turn, source, _choice_of(source, script), request, conversation, blob)
            script.copies[source.turn.trace_id] = node
            tree.stored_bytes += row.size_bytes
            rows.append(row)
        replay.replayed, replay.live = replay.replayed + 1, not script.waiting
        if replay.live:
            del self._scripts[tree]
            tree.size_bytes -= 3 * script.recorded.size_bytes

        def store(db: Connection) -> None:
            for row in rows:
                writing.add_turn(db, row)
            scripts.save_progress(db, record.session_id, replay)

        committed = self._writer.submit(store, hurry=True)
        self._trees.changed(record.session_id, committed)
        await committed


def _report(
    replay: Replay, found: Counterpart, mismatch: Mismatch, outcome: Literal["live", "followed", "refused"]
) -> None:
    replay.difference_count += 1
    if len(replay.differences) < MAX_DIFFERENCES:
        trace_id = found.choices[0].turn.trace_id
        replay.differences.append(
            Difference(turn=replay.replayed, trace_id=trace_id, outcome=outcome, **mismatch._asdict())
        )


def _copy_of(source: Turn, record: calls.Record, replay: Replay, script: Script) -> Turn:
    turn = Turn(
        trace_id=f"{record.exchange_id}-{source.choice}",
        session_id=record.session_id,
        exchange_id=record.exchange_id,
        dialect=record.dialect,
        timestamp=record.timestamp,
        agent=record.agent,
        kind=record.kind,
        marked_by=record.marked_by,
        after_finish=record.after_finish,
        replay_of=source.trace_id,
        trained_in=source.trained_in or (None if replay.train else source.session_id),
        **{name: copy.copy(getattr(source, name)) for name in _KEPT_FACTS},
    )
    if base := script.copies.get(source.experts_base_id or ""):
        turn.experts_base_id, turn.experts_start = base.turn.trace_id, source.experts_start
    return turn


def _choice_of(source: Node, script: Script) -> Choice:
    tokens, text = script.history.tokens(source.turn), source.sequence()
    token_ids = tokens.completion_ids.tolist()
    prompt_end = len(text) - len(id_text.to_text(token_ids))
    return Choice(
        PromptIds(text, 0, max(0, prompt_end - 1)),
        token_ids,
        tokens.logprobs.tolist(),
        message=script.history.text(source.turn).response,
    )


def _reply(record: calls.Record, choices: list[tuple[Turn, dict[str, object]]]) -> bytes:
    """In OpenAI's own terms. A translator is also told how the turn really ended."""
    listed = []
    for turn, message in choices:
        choice = {
            "index": turn.choice,
            "message": message,
            "logprobs": None,
            "finish_reason": turn.finish_reason,
        }
        if record.dialect != "openai":
            choice |= {"stop": turn.stop_reason} | (
                {"finish_reason": "length"} if turn.status == "truncated" else {}
            )
        listed.append(choice)
    first, sampled = choices[0][0], sum(turn.completion_tokens for turn, _ in choices)
    usage = {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": sampled,
        "total_tokens": first.prompt_tokens + sampled,
    }
    head = {"id": f"chatcmpl-{record.exchange_id}", "object": "chat.completion", "created": int(time.time())}
    return msgspec.json.encode(head | {"model": first.answering_model, "choices": listed, "usage": usage})
