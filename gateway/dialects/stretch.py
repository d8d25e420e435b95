"""Whole turns that a session's requests repeat, and that are therefore translated only once.

    the harness sends     task  turn 1  turn 2  turn 3  turn 4  turn 5  turn 6
    the stretch                 turn 1  turn 2
    what is translated    task                  turn 3  turn 4  turn 5  turn 6
    the next stretch            turn 1  turn 2  turn 3

A turn is what the assistant said, and all that came before it spoke again. Its chat messages depend on nothing
outside it. Of an earlier turn, the rest of the translation needs only the notes and the ids of its calls.
"""

from typing import NamedTuple

import msgspec

OPEN_TURNS = 3  # the last ones stay out of a stretch, because Claude Code moves its cache markers among them


class Stretch(msgspec.Struct, array_like=True):
    first_item: int  # its position among the request's items
    items: int
    messages: int  # of chat
    notes: list[str]
    call_ids: list[str]


class NextStretch(NamedTuple):
    """With the positions, among what was translated, of the items and the messages that it adds."""

    stretch: Stretch
    new_items: range
    new_messages: range
