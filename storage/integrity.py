"""Checking that a database is whole and that every turn in it can be read."""

import sqlite3
from collections.abc import Iterator

from storage import media, reading
from storage.history import History
from storage.rows import Turn


def problems(db: sqlite3.Connection) -> Iterator[str]:
    yield from (line for (line,) in db.execute("PRAGMA integrity_check").fetchall() if line != "ok")
    orphans = "SELECT session_id FROM turns EXCEPT SELECT session_id FROM sessions"
    for (session_id,) in db.execute(orphans).fetchall():
        yield f"session {session_id!r} is missing, but has turns"
    for session_id in reading.session_ids(db):  # one short read each, so that the WAL can start over
        try:
            with reading.transaction(db):
                history = History.read(db, session_id)
                history.read_signals(db)
        except (ValueError, TypeError, sqlite3.DatabaseError) as error:
            yield f"session {session_id!r} cannot be read: {error}"
            continue
        message_counts: dict[str, int] = {}  # by trace id, for the turns checked so far
        for turn in history.turns.values():
            try:
                problem = _problem_of(turn, history, message_counts) or _problem_of_signals(turn, history)
            except Exception as error:  # damaged bytes can fail in any of the decoders
                problem = f"cannot be decoded: {error}"
                # Its message count is unknown. A huge count keeps the turns based on it from being reported too.
                message_counts[turn.trace_id] = 1 << 62
            if problem:
                yield f"trace {turn.trace_id} of session {session_id!r} {problem}"
            for image in turn.new_media:
                # A running gateway may have deleted the session since it was read.
                is_lost = image.sha256 and not media.is_held(db, session_id, image.sha256)
                if is_lost and reading.session_of_trace(db, turn.trace_id):
                    yield f"trace {turn.trace_id} of session {session_id!r} lacks its image {image.sha256}"


def _problem_of(turn: Turn, history: History, message_counts: dict[str, int]) -> str | None:
    tokens, text = history.tokens(turn), history.text(turn)
    bases = (
        turn.token_base_id,
        turn.message_base_id,
        turn.preamble_base_id,
        turn.experts_base_id,
        turn.media_base_id,
    )
    missing = [base for base in bases if base and base != turn.trace_id and base not in message_counts]
    message_counts[turn.trace_id] = turn.shared_messages + len(text.new_messages)
    if missing:
        return f"lacks its base {missing[0]}"
    base_tokens = history.turns[turn.token_base_id].total_tokens if turn.token_base_id else 0
    base_messages = message_counts[turn.message_base_id] if turn.message_base_id else 0
    if turn.shared_tokens > base_tokens or turn.shared_messages > base_messages:
        return "shares more than its base holds"
    stored = (turn.shared_tokens + len(tokens.new_prompt_ids), len(tokens.completion_ids))
    if stored != (turn.prompt_tokens, turn.completion_tokens):
        return "holds another number of tokens than it states"
    return None


def _problem_of_signals(turn: Turn, history: History) -> str | None:
    if not turn.signals:
        return None
    signals, count = history.signals(turn), turn.completion_tokens
    if "routed_experts" in turn.signals:
        rows = signals.routed_experts
        held = history.turns[turn.experts_base_id].expert_rows if turn.experts_base_id else 0
        if (
            rows is None
            or rows.ndim != 3
            or (held, held + len(rows)) != (turn.experts_start, turn.expert_rows)
        ):
            return "has routed experts that do not line up with its tokens"
    if "sampling_mask" in turn.signals:
        ids, sizes = signals.mask_ids, signals.mask_sizes
        if ids is None or sizes is None or (len(sizes), sizes.sum()) != (count, len(ids)):
            return "has sampling masks that do not line up with its tokens"
    if "top_logprobs" in turn.signals:
        ids, logprobs = signals.top_token_ids, signals.top_logprobs
        if ids is None or logprobs is None or ids.shape != logprobs.shape or len(ids) != count:
            return "has top logprobs that do not line up with its tokens"
    return None
