"""Which of a session's turns are trained, and why the others are left out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Literal

import msgspec

from gateway.http.bounds import Natural, Positive
from storage.rows import StoredSession, Turn
from storage.vocabulary import ASIDE, Note, cause_of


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
    exclude_notes: list[str] | str = []  # a URL's query gives them as one string, with commas between

    def __post_init__(self) -> None:
        self.check_notes()

    def check_notes(self) -> None:
        if unknown := self.excluded_notes() - set(Note):
            raise ValueError(f"exclude_notes names {min(unknown)!r}, but the notes are {', '.join(Note)}")

    def excluded_notes(self) -> set[str]:
        names = self.exclude_notes
        return set(filter(None, names.split(",")) if isinstance(names, str) else names)


class LatestVersions(msgspec.Struct):
    """The newest weight versions. The fields are named as in the fleet's saved state, which is read into this."""

    weight_version: int = 0
    model_versions: dict[str, int] = {}

    def of_model(self, turn: Turn) -> int:
        by_request = self.model_versions.get(turn.model, self.weight_version)
        return self.model_versions.get(turn.answering_model, by_request)


def choose(
    session: StoredSession, turns: Mapping[str, Turn], options: SampleOptions, latest: LatestVersions
) -> tuple[list[Turn], Counter[str]]:
    """The turns to train, and how many are left out for which reason."""
    reasons = reasons_left_out(session, turns, options, latest)
    return [turn for turn in turns.values() if turn.trace_id not in reasons], Counter(reasons.values())


def sound_turns(session: StoredSession, turns: Mapping[str, Turn]) -> list[Turn]:
    """The turns of the default samples that have no forced tokens, so that a trainer without masks can use them."""
    chosen, _ = choose(session, turns, SampleOptions(), LatestVersions())
    return [turn for turn in chosen if not turn.forced]


def reasons_left_out(
    session: StoredSession, turns: Mapping[str, Turn], options: SampleOptions, latest: LatestVersions
) -> dict[str, str]:
    """Why each turn that is not trained is left out, by trace id. Only the first reason that applies is given."""
    abandoned = set() if options.include_superseded else superseded(turns.values())
    excluded_notes = options.excluded_notes()
    reasons: dict[str, str] = {}
    for turn in turns.values():
        oldest = options.min_version
        if options.max_staleness is not None:
            oldest = max(oldest, latest.of_model(turn) - options.max_staleness)
        if not session.train:
            reasons[turn.trace_id] = ASIDE
        elif outside := turn.outside_rollout:
            reasons[turn.trace_id] = outside
        elif turn.trained_in:
            reasons[turn.trace_id] = "resumed" if turn.resumed else "replayed"
        elif not (turn.is_exact if options.include_mixed else turn.trainable):
            reasons[turn.trace_id] = "untrainable"
        elif came_after_finish(turn, session):
            reasons[turn.trace_id] = "after_finish"
        elif turn.trace_id in abandoned:
            reasons[turn.trace_id] = "superseded"
        elif turn.oldest_version < oldest:
            reasons[turn.trace_id] = "stale"
        elif options.status not in (None, turn.status):
            reasons[turn.trace_id] = "status"
        elif turn.total_tokens > (options.max_tokens or turn.total_tokens):
            reasons[turn.trace_id] = "max_tokens"
        elif not excluded_notes.isdisjoint(map(cause_of, turn.notes)):
            reasons[turn.trace_id] = "notes"
        elif turn.forced and not count_sampled(turn):
            reasons[turn.trace_id] = "forced"
    return reasons


def came_after_finish(turn: Turn, session: StoredSession) -> bool:
    if turn.after_finish is not None:
        return turn.after_finish
    # Schema version 1 did not store the order of turns and finish, so the clock is all there is to go by.
    return session.finished_at is not None and turn.timestamp > session.finished_at


def count_sampled(turn: Turn) -> int:
    return sum(end - start for start, end in sampled_ranges(turn, 0, turn.completion_tokens))


def sampled_ranges(turn: Turn, first: int, end: int) -> list[tuple[int, int]]:
    """What is left of completion tokens `first` to `end` without those that the engine forced.

    If tokens 2 and 3 were forced, the range (0, 6) gives [(0, 2), (4, 6)].
    """
    if not turn.forced:
        return [(first, end)]
    ranges = []
    for forced_start, forced_end in (*sorted(turn.forced), (end, end)):
        if first < min(forced_start, end):
            ranges.append((first, min(forced_start, end)))
        first = max(first, forced_end)
    return ranges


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
        and turn.kind != ASIDE  # nor does an aside, whichever attempt it looks at
        and not Note.AMBIGUOUS_PARENT.among(turn.notes)
        for trace_id in (turn.parent_id, turn.prefix_break and turn.prefix_break.against)
        if trace_id
    }
    repeats: defaultdict[tuple[int, str | None, str | None], list[Turn]] = defaultdict(list)
    for turn in turns:
        if turn.kind != ASIDE:
            repeats[turn.request_digest, turn.parent_id, turn.agent].append(turn)
    return {
        turn.trace_id
        for attempts in repeats.values()
        if any(attempt.exchange_id in continued for attempt in attempts)
        for turn in attempts
        if turn.exchange_id not in continued
    }
