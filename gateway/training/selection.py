"""Which of a session's turns are trained, and why the others are left out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Literal

import msgspec

from gateway.http.bounds import Natural, Positive
from storage.rows import StoredSession, Turn
from storage.vocabulary import Note


class SampleOptions(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    layout: Literal["packed", "turns", "tree"] = "packed"
    weights: Literal["uniform", "branch_share", "rollout_mean"] = "uniform"
    max_paths: Positive | None = None
    max_tokens: Positive | None = None
    min_version: Natural = 0
    max_staleness: Natural | None = None
    status: Literal["complete", "truncated"] | None = None
    include_superseded: bool = False
    include_mixed: bool = False


def choose(
    session: StoredSession, turns: Mapping[str, Turn], options: SampleOptions, latest_version: int
) -> tuple[list[Turn], Counter[str]]:
    """The turns to train, and how many are left out for which reason."""
    abandoned = set() if options.include_superseded else superseded(turns.values())
    oldest = options.min_version
    if options.max_staleness is not None:
        oldest = max(oldest, latest_version - options.max_staleness)
    chosen = []
    left_out: Counter[str] = Counter()
    for turn in turns.values():
        if not (turn.is_exact if options.include_mixed else turn.trainable):
            left_out["untrainable"] += 1
        elif turn.timestamp > (session.finished_at or turn.timestamp):
            left_out["after_finish"] += 1
        elif turn.trace_id in abandoned:
            left_out["superseded"] += 1
        elif turn.oldest_version < oldest:
            left_out["stale"] += 1
        elif options.status not in (None, turn.status):
            left_out["status"] += 1
        elif turn.total_tokens > (options.max_tokens or turn.total_tokens):
            left_out["max_tokens"] += 1
        else:
            chosen.append(turn)
    return chosen, left_out


def superseded(turns: Collection[Turn]) -> set[str]:
    """The attempts at a request that the harness discarded in favour of another attempt.

        turn 1   [user]                  -> reply A    superseded
        turn 2   [user]                  -> reply B    the same request again
        turn 3   [user, reply B, tool]   -> reply C    goes on from turn 2

    Before turn 3 arrives nothing is superseded, because either reply may still be used. The choices of one
    call (`n` > 1) count as one attempt: if the harness goes on from any of them, all are kept.
    """
    by_id = {turn.trace_id: turn for turn in turns}
    continued = {
        by_id[trace_id].exchange_id
        for turn in turns
        if turn.prompt_tokens  # a refused request changes nothing
        and not Note.AMBIGUOUS_PARENT.among(turn.notes)
        for trace_id in (turn.parent_id, turn.prefix_break and turn.prefix_break.against)
        if trace_id
    }
    repeats: defaultdict[tuple[int, str | None, str | None], list[Turn]] = defaultdict(list)
    for turn in turns:
        repeats[turn.request_digest, turn.parent_id, turn.agent].append(turn)
    return {
        turn.trace_id
        for attempts in repeats.values()
        if any(attempt.exchange_id in continued for attempt in attempts)
        for turn in attempts
        if turn.exchange_id not in continued
    }
