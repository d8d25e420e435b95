"""Builds chat messages in an order and in roles that any chat template accepts.

A message depends on nothing after the next assistant turn, so it stays the same as the conversation grows.
"""

from dataclasses import dataclass, field
from typing import Any

from gateway.http.refusal import Refusal
from storage.vocabulary import Note

Json = dict[str, Any]
Part = str | Json  # text, or a chat content part such as `image(url)`


def image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(slots=True)
class _Turn:
    """What the assistant said, and all that came before it spoke again."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Json] = field(default_factory=list)
    user: list[Part] = field(default_factory=list)

    def assistant(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.text)}
        if reasoning := "".join(self.reasoning):
            message["reasoning"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class MessageBuilder:
    """Takes a request's items in order. Neighbours of one role become one message."""

    def __init__(self) -> None:
        self._system: list[str] = []
        self._turns = [_Turn()]  # the first has no assistant
        self._callers: set[str] = set()
        self._notes: dict[str, None] = {}
        self._reply_id: str | None = None

    def note(self, note: str) -> None:
        self._notes[note] = None

    def notes(self) -> list[str]:
        return list(self._notes)

    def system(self, text: str) -> None:
        if not text:
            return
        if len(self._turns) == 1 and not self._turns[0].user:
            self._system.append(text)
        else:
            self.note(Note.EDITED.because("a system message in mid-conversation is sent as user text"))
            self.user([text])

    def user(self, parts: list[Part]) -> None:
        self._reply_id = None
        self._turns[-1].user.extend(parts or [""])

    def assistant(self, text: str = "", reasoning: str = "", call: Json | None = None) -> None:
        """Adds to the assistant's turn. Pieces of text are joined with nothing between, as they were sampled."""
        turn = self._turns[-1]
        if len(self._turns) == 1 or turn.results or turn.user:
            self._turns.append(turn := _Turn())
        turn.text.append(text)
        turn.reasoning.append(reasoning)
        if call is not None:
            turn.calls.append(call)
            self._callers.add(call["id"])

    def from_reply(self, reply_id: str) -> None:
        """Says which reply the next item is part of. Two in a row were two turns, with nothing said between."""
        turn = self._turns[-1]
        if (
            self._reply_id not in (None, reply_id)
            and len(self._turns) > 1
            and not (turn.results or turn.user)
        ):
            self._turns.append(_Turn())
        self._reply_id = reply_id

    def tool_result(self, call_id: str, parts: list[Part]) -> None:
        turn = self._turns[-1]  # also if an earlier one made the call: what came before must not change
        if call_id not in self._callers:
            raise Refusal(
                400, "bad_request", f"A tool result answers {call_id!r}, which no earlier call has."
            )
        text = "\n".join(part for part in parts if isinstance(part, str))
        turn.results.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if media := [part for part in parts if not isinstance(part, str)]:
            self.note(Note.EDITED.because("images in a tool result follow it in a user message"))
            turn.user.extend(media)

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        if self._system:
            messages.append({"role": "system", "content": "\n\n".join(self._system)})
        for position, turn in enumerate(self._turns):
            if position:
                messages.append(turn.assistant())
            messages += turn.results
            if turn.user:
                messages.append({"role": "user", "content": _content(turn.user)})
        return messages


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n\n".join(filter(None, texts))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part]
