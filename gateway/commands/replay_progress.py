"""How far a replay has come, and where its requests differed from the record."""

from collections.abc import Iterator
from typing import Any

_OUTCOMES = {"followed": "followed", "live": "went live", "refused": "refused"}


def replay_lines(replay: dict[str, Any], title: str) -> Iterator[str]:
    role = "resumed" if replay["train"] else "forked"
    counts = "{replayed} of {turns} turns {role} from {session_id}; differences: {difference_count}"
    yield title + counts.format(role=role, **replay)
    for difference in replay["differences"]:
        position = difference["message"]
        where = "its tools or options" if position is None else f"message {position}"
        yield f"  request {difference['turn'] + 1} differs in {where} ({_OUTCOMES[difference['outcome']]})"
        yield from (f"    {side} | {difference[side]}" for side in ("recorded", "received"))
    if more := replay["difference_count"] - len(replay["differences"]):
        yield f"  and {more} more"
