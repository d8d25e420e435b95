"""Which turns count."""

from collections import defaultdict
from collections.abc import Collection

from storage.rows import Turn


def superseded(turns: Collection[Turn]) -> set[str]:
    """Attempts at a request that the harness sent again, and then went on from another attempt.

    Choices of one call stand or fall together. Nothing is superseded while no attempt has been continued.
    """
    by_id = {turn.trace_id: turn for turn in turns}
    continued = {
        by_id[trace_id].exchange_id
        for turn in turns
        if turn.prompt_tokens  # a refused request changes nothing
        and "ambiguous_parent" not in turn.notes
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
