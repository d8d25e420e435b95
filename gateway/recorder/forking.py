"""Beginning a session that is answered from another's record."""

import time
from sqlite3 import Connection

import msgspec

from gateway.http.refusal import Refusal
from gateway.ipc import calls
from gateway.recorder.sessions import SessionService, stored_from
from gateway.recorder.store import facts_of, within_limits
from gateway.recorder.tree_cache import TreeCache
from gateway.sessions.script import replayable
from storage import media, scripts, writing
from storage.async_reading import AsyncReader
from storage.codec import to_json
from storage.rows import Replay, StoredSession, Turn
from storage.writer import Writer


async def begin_replay(
    reader: AsyncReader, writer: Writer, trees: TreeCache, sessions: SessionService, call: calls.BeginReplay
) -> calls.SessionFacts:
    order, session_id = call.order, call.session.session_id
    for name in (session_id, order.session_id):
        await sessions.flush(calls.Flush(name))
    if existing := await reader.find_session(session_id):
        if existing.replay and existing.replay.session_id == order.session_id and not existing.trace_count:
            return facts_of(existing)  # the call is a repeat
        if existing.replay or existing.trace_count or existing.finished_at:
            raise Refusal(
                409, "session_exists", f"The session {session_id!r} has begun, so it cannot replay another."
            )
    source = await reader.find_session(order.session_id)
    if source is None or source.session_id == session_id:
        raise Refusal(
            404, "session_not_found", f"No session that could be replayed has the id {order.session_id!r}."
        )
    tree = await trees.tree(source.session_id)
    # Nothing is awaited from here until it is submitted, so that two sessions cannot both take the same turns.
    chosen = _chosen([node.turn for node in tree.nodes.values()], order)
    turns = [turn for choices in chosen for turn in choices]
    trains = order.train and call.session.train is not False
    taken = _take_over(turns, session_id) if trains else []
    facts = [(turn.trace_id, to_json(turn)) for turn in taken]
    new = _inheriting(stored_from(call.session), source)
    replay = Replay(
        session_id=source.session_id,
        on_divergence=order.on_divergence,
        train=trains,
        turns=len(chosen),
        live=not chosen,
    )
    replayed = {turn.trace_id for turn in turns}
    last_id = next((trace_id for trace_id in reversed(tree.nodes) if trace_id in replayed), "")

    def store(db: Connection) -> None:
        writing.save_session(db, new, call.session.train)
        scripts.copy(db, session_id, source.session_id, last_id, replayed)
        scripts.save_progress(db, session_id, replay)
        media.share(db, source.session_id, session_id)
        if source.worker_id:  # whose cache holds the prefix
            writing.place_session(db, session_id, source.worker_id, time.time())
        for trace_id, changed in facts:
            writing.update_facts(db, trace_id, changed)

    committed = writer.submit(store, hurry=True)
    trees.changed(source.session_id, committed)
    await within_limits(committed)
    return facts_of(await reader.find_session(session_id) or new)


def _chosen(turns: list[Turn], order: calls.ReplayOrder) -> list[list[Turn]]:
    if order.trace_id is not None:
        last = next((turn for turn in turns if turn.trace_id == order.trace_id), None)
        if last is None:
            raise Refusal(
                404, "trace_not_found", f"The session {order.session_id!r} has no turn {order.trace_id!r}."
            )
        end = max(at for at, turn in enumerate(turns) if turn.exchange_id == last.exchange_id)
        chosen = replayable(turns[: end + 1])
        if not any(last in choices for choices in chosen):
            raise Refusal(
                400, "bad_request", f"The turn {last.trace_id!r} has no chat reply that its harness kept."
            )
        return chosen
    chosen = replayable(turns)
    if order.turns is not None and order.turns > len(chosen):
        message = f"The session {order.session_id!r} has {len(chosen)} turns to replay, not {order.turns}."
        raise Refusal(400, "bad_request", message)
    return chosen[: order.turns]


def _take_over(turns: list[Turn], session_id: str) -> list[Turn]:
    """The source stops training these at once, so that no two reads can give them twice."""
    if resumed := next((turn for turn in turns if turn.resumed), None):
        message = f"The session {resumed.trained_in!r} trains these turns already. Resume that one, or turn train off."
        raise Refusal(409, "already_resumed", message)
    taken = [turn for turn in turns if not turn.trained_in]
    for turn in taken:
        turn.trained_in, turn.resumed = session_id, True
    return taken


def _inheriting(new: StoredSession, source: StoredSession) -> StoredSession:
    """It goes on sampling as its source did, unless it is told otherwise."""
    return msgspec.structs.replace(
        new,
        sampling_params=new.sampling_params or source.sampling_params,
        policy=new.policy or source.policy,
        record=source.record if new.record is None else new.record,
    )
