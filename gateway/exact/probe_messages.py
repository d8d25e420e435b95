"""Probe messages: short messages that the engine renders in place of a long history, to show what its template adds.

    real       system, user, ... 200 more messages ..., assistant "It is sunny", user "Thanks"
    rendered   user MARKER, assistant MARKER, user "Thanks"
    ids        <user> MARKER <end> <assistant> MARKER | <end> <user> Thanks <end> <assistant>

A probe message's text is a marker whose ids are known. So the end of the assistant's words, at the bar, can be found
among the ids without a tokenizer, and without looking for the new messages, which may hold anything.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

MARKER = "Pane mark 7 of 3 to 9 in 5 and end"
# The marker's first tokens may merge with the text before them, so searches skip them. This part is always included.
MARKER_END = MARKER.partition("7")[2].encode()
CALLING = "calling"  # the pseudo-role of an assistant message that has tool calls
PROBE_CALL = ("probe0001", "look")  # some templates insist on ids of nine letters and digits
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_CALL[1],
        "description": "Look something up.",
        "parameters": {
            "type": "object",
            "properties": {"note": {"type": "string", "description": "What to look for."}},
            "required": ["note"],
        },
    },
}
OPENING: Message = {"role": "user", "content": MARKER}


def assistant(calls: Sequence[tuple[str, str]], words: str = MARKER) -> Message:
    """An assistant message that ends in `words`: as its text, or as the argument of its last tool call.

    The calls keep their real ids and names, because some templates print those beside the tool results.
    """
    if not calls:
        return {"role": "assistant", "content": words}
    notes = ["first"] * (len(calls) - 1) + [words]
    made = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps({"note": note})},
        }
        for (call_id, name), note in zip(calls, notes, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def roles_of(messages: Sequence[Message]) -> tuple[str, ...]:
    """The messages' roles in order, with consecutive repeats listed once: tool, tool, user gives tool, user."""
    roles = (CALLING if message.get("tool_calls") else str(message.get("role")) for message in messages)
    return tuple(role for role, _ in itertools.groupby(roles))


def marked(role: str) -> Message:
    """A probe message of this role."""
    if role == CALLING:
        return assistant([PROBE_CALL])
    if role == "tool":
        return {"role": role, "tool_call_id": PROBE_CALL[0], "content": MARKER}
    return {"role": role, "content": MARKER}


def histories(with_calls: bool) -> list[list[Message]]:
    """Histories for a self-test to try in order. Later ones use fewer roles, since some templates refuse a role."""
    system = {"role": "system", "content": "Be brief."}
    talk = [{"role": "user", "content": "Hello."}, assistant([], "Hello to you.")]
    call_id = "probe0000"
    result = {"role": "tool", "tool_call_id": call_id, "content": "Fine."}
    work = [talk[0], assistant([(call_id, PROBE_CALL[1])], "weather"), result, talk[1]]
    options = [[system, *work], work] if with_calls else []
    return [*options, [system, *talk], talk]


def marker_ends(ids: list[int], marker: list[int]) -> list[int]:
    """The position after each occurrence of the marker."""
    ends, at = [], 0
    try:
        while True:
            at = ids.index(marker[-1], at) + 1
            if ids[max(0, at - len(marker)) : at] == marker:
                ends.append(at)
    except ValueError:
        return ends


def first_difference(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))
