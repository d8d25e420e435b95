"""Builds chat messages in an order and in roles that any chat template accepts.

A message depends on nothing after the next assistant turn, so it stays the same as the conversation grows.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.dialects.call_ids import ids_to_avoid, worker_id
from gateway.dialects.stretch import OPEN_TURNS, NextStretch, Stretch
from gateway.http.refusal import Refusal
from storage.vocabulary import Note

Json = dict[str, Any]
Part = str | Json  # text, or a chat content part such as `image(url)`


def image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class Call(NamedTuple):
    id: str  # as the harness knows it
    name: str
    arguments: str

    def in_chat(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": worker_id(self.id), "type": "function", "function": function}


class _Result(NamedTuple):
    call_id: str | None
    name: str | None  # the tool's; it finds the call if there is no id
    parts: list[Part]


class _Mark(NamedTuple):
    """A position in the request: how many items, notes and call ids came before it."""

    items: int
    notes: int
    call_ids: int


@dataclass(slots=True)
class _Turn:
    """What the assistant said, and all that came before it spoke again."""

    mark: _Mark | None = None  # of its first item, if a stretch may end there
    first_message: int = 0
    reply_id: str | None = None
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[_Result] = field(default_factory=list)
    user: list[Part] = field(default_factory=list)
    results_at: int = 0  # how many parts of `user` came before the first result

    def assistant(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.text)}
        if reasoning := "".join(self.reasoning):
            message["reasoning"] = reasoning
        if self.calls:
            message["tool_calls"] = [call.in_chat() for call in self.calls]
        return message

    def takes(self, reply_id: str | None, has_text: bool) -> bool:
        """Whether the assistant's next item belongs to this turn. A harness may leave out any item's id."""
        if self.user:
            return False
        if reply_id and self.reply_id:
            return reply_id == self.reply_id  # some harnesses put each result straight after its call
        is_second_message = self.reply_id and has_text and any(self.text)  # a reply has only one
        return not (self.results or is_second_message)

    def answers(self) -> list[Json]:
        """The messages that follow the assistant's."""
        messages: list[Json] = []
        user = self.user[: self.results_at]
        for call_id, _, parts in self._in_call_order():
            if call_id is None:
                user += parts
                continue
            text = "\n".join(part for part in parts if isinstance(part, str))
            messages.append({"role": "tool", "tool_call_id": worker_id(call_id), "content": text})
            user += [part for part in parts if not isinstance(part, str)]
        if user := user + self.user[self.results_at :]:
            messages.append({"role": "user", "content": _content(user)})
        return messages

    def _in_call_order(self) -> list[_Result]:
        """Many templates print no ids, so the model pairs results with calls by position.

            calls     a, b, c
            results   c, (no id), a, z     become     a, b, c, z

        A result without an id takes the first call to its tool that has no result. Those that answer none of
        this turn's calls come last.
        """
        waiting: defaultdict[tuple[str | None, str | None], deque[_Result]] = defaultdict(deque)
        for result in self.results:
            waiting[result.call_id, None if result.call_id else result.name].append(result)
        ordered = []
        for call in self.calls:
            if fitting := waiting[call.id, None] or waiting[None, call.name] or waiting[None, None]:
                ordered.append(fitting.popleft()._replace(call_id=call.id))
        return ordered + [result for rest in waiting.values() for result in rest]


class MessageBuilder:
    """Takes a request's items in order. Neighbours of one role become one message."""

    def __init__(self, left_out: Stretch | None = None) -> None:
        self._left_out = left_out
        self._system: list[str] = []
        self._turns = [_Turn()]  # the first has no assistant
        self._known_call_ids: set[str] = set()
        # These two keep repeats, so that a stretch can take all that its own items added.
        self._call_ids: list[str] = []
        self._notes: list[str] = []
        self._mark: _Mark | None = None
        self._may_stretch = True

    def begin_item(self, position: int) -> None:
        self._mark = _Mark(position, len(self._notes), len(self._call_ids)) if self._may_stretch else None
        if self._left_out and position == self._left_out.first_item:
            self._notes += self._left_out.notes
            self._call_ids += self._left_out.call_ids
            self._known_call_ids.update(self._left_out.call_ids)

    def keep_out_of_stretches(self) -> None:
        """For an item that changes more than the messages, and so must be translated every time.

        Before the first turn there is nothing to do, since no stretch begins that early.
        """
        if len(self._turns) > 1:
            self._may_stretch = False

    def next_stretch(self) -> NextStretch | None:
        """The stretch that the next request may leave out, or None if it has not grown. Call `messages` first."""
        closed = self._turns[2 : len(self._turns) - OPEN_TURNS + 1] if len(self._turns) > OPEN_TURNS else []
        after = next((turn for turn in reversed(closed) if turn.mark), None)
        if not (after and (end := after.mark) and (start := self._turns[1].mark)):
            return None
        items = range(start.items, end.items)
        messages = range(self._turns[1].first_message, after.first_message)
        stretch = Stretch(
            first_item=start.items,
            items=len(items) + (self._left_out.items if self._left_out else 0),
            messages=len(messages) + (self._left_out.messages if self._left_out else 0),
            notes=list(dict.fromkeys(self._notes[start.notes : end.notes])),
            call_ids=self._call_ids[start.call_ids : end.call_ids],
        )
        return NextStretch(stretch, items, messages)

    def note(self, note: str) -> None:
        self._notes.append(note)

    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes))

    def system(self, text: str) -> None:
        if not text:
            return
        if len(self._turns) == 1 and not self._turns[0].user:
            self._system.append(text)
        else:
            self.note(Note.EDITED.because("a system message in mid-conversation is sent as user text"))
            self.user([text])

    def user(self, parts: list[Part]) -> None:
        self._turns[-1].user.extend(parts or [""])

    def assistant(
        self, text: str = "", reasoning: str = "", call: Call | None = None, reply_id: str | None = None
    ) -> None:
        """Adds to the assistant's turn. Pieces of text are joined with nothing between, as they were sampled.

        `reply_id` names the reply that the item came from. Two replies in a row stay two turns.
        """
        turn = self._turns[-1]
        if len(self._turns) == 1 or not turn.takes(reply_id, bool(text)):
            self._turns.append(turn := _Turn(self._mark))
        turn.reply_id = turn.reply_id or reply_id
        turn.text.append(text)
        turn.reasoning.append(reasoning)
        if call is not None:
            turn.calls.append(call)
            self._call_ids.append(call.id)
            self._known_call_ids.add(call.id)

    def tool_result(self, call_id: str | None, parts: list[Part], name: str | None = None) -> None:
        if call_id is None:
            self.note(
                Note.EDITED.because("a result without a call id answers the first open call, or is user text")
            )
        elif call_id not in self._known_call_ids:
            raise Refusal(
                400, "bad_request", f"A tool result answers {call_id!r}, which no earlier call has."
            )
        if not all(isinstance(part, str) for part in parts):
            self.note(Note.EDITED.because("images in a tool result follow it in a user message"))
        # The last turn takes it even if an earlier turn made the call, since earlier messages must not change.
        turn = self._turns[-1]
        if not turn.results:
            turn.results_at = len(turn.user)
        turn.results.append(_Result(call_id, name, parts))

    def used_call_ids(self) -> list[str]:
        return ids_to_avoid(dict.fromkeys(self._call_ids))

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        if self._system:
            messages.append({"role": "system", "content": "\n\n".join(self._system)})
        for position, turn in enumerate(self._turns):
            turn.first_message = len(messages)
            if position:
                messages.append(turn.assistant())
            messages += turn.answers()
        return messages


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n\n".join(filter(None, texts))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts if part]
