"""A chat reply as a response, whole or event by event.

A turn has at most one reasoning item and one message. No item is done before the turn is: Codex keeps the finished
items of a failed stream, and would run the calls of half a turn.
"""

import time
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

import msgspec

from gateway.dialects.call_ids import ReplyCalls
from gateway.dialects.chat import (
    CUT_MARK,
    UNFINISHED,
    ChatChoice,
    ChatReader,
    ChatUsage,
    Failure,
    read_error,
    read_events,
    read_whole,
)
from gateway.dialects.dialect import frame
from gateway.dialects.message_builder import Json
from gateway.dialects.responses.tools import custom_input
from gateway.dialects.warm_up import WithoutOutput

_encode = msgspec.json.encode
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def error_body(status: int, chat_error: bytes) -> bytes:
    failure = read_error(chat_error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = failure.code if isinstance(failure.code, str) else None
    param = None
    if failure.context_limit:
        code, param = "context_length_exceeded", "input"
    return _encode({"error": {"message": failure.message, "type": kind, "param": param, "code": code}})


@dataclass(slots=True)
class _Item:
    kind: str
    head: Json  # what is known from its start
    place: Json  # how events refer to it
    pieces: list[str] = field(default_factory=list)
    withheld: bool = False

    def part(self) -> Json:
        part = {"type": _PART_TYPES[self.kind], "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": []} if self.kind == "message" else part

    def shown(self, status: str) -> Json:
        rest: Json
        if self.kind == "function_call":
            rest = {"arguments": "".join(self.pieces)}
        elif self.kind == "custom_tool_call":
            rest = {"input": custom_input("".join(self.pieces))}
        else:
            rest = {"content": [] if status == "in_progress" else [self.part()]}
        return self.head | rest | {"status": status}


class ResponseWriter:
    def __init__(self, context: Json) -> None:
        self._id = token_hex(12)
        self._aliases: dict[str, Json] = context["aliases"]
        self._head = context["echo"] | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
        }
        self._items: dict[str | int, _Item] = {}  # calls by their index, the others by their kind
        self._calls = ReplyCalls(context["call_ids"])
        self._warm_up: bool = context["warm_up"]
        self._finish = ChatChoice()
        self._usage: ChatUsage | None = None
        self._sequence = 0
        self._pending: list[bytes] = []
        self._ended = False

    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        self._begin()
        for event in read_events(chat_events, self._shown_by(reader)):
            if self._ended:
                break
            if event is None:
                self._end()
            elif failure := event.failure:
                self._fail(failure.status, failure)
            else:
                self._usage = event.usage or self._usage
                for choice in event.choices or ():
                    self._take(choice)
        return self._flush()

    def keepalive(self) -> bytes:
        # Codex does not count comments, and the SDK's stream helper takes nothing before response.created.
        if not self._sequence:
            self._begin()
        elif not self._ended:
            self._emit("response.in_progress", response=self._response("in_progress"))
        return self._flush()

    def error_event(self, status: int, chat_error: bytes) -> bytes:
        if not self._ended:
            self._begin()
            self._fail(status, read_error(chat_error))
        return self._flush()

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes:
        reply, choice = read_whole(chat_reply, self._shown_by(reader))
        self._usage = reply.usage
        self._take(choice)
        return _encode(self._finished())

    def _shown_by(self, reader: ChatReader) -> ChatReader:
        return WithoutOutput(reader, "stop") if self._warm_up else reader

    def _begin(self) -> None:
        if not self._sequence:
            self._emit("response.created", response=self._response("in_progress"))
            self._emit("response.in_progress", response=self._response("in_progress"))

    def _take(self, choice: ChatChoice) -> None:
        said = choice.said
        if thought := said.thought:
            item = self._text_item("reasoning")
            item.pieces.append(thought)
            self._emit("response.reasoning_text.delta", **item.place, delta=thought)
        if said.content:
            item = self._text_item("message")
            item.pieces.append(said.content)
            self._emit("response.output_text.delta", **item.place, delta=said.content, logprobs=[])
        for piece in said.tool_calls or ():
            self._calls.add(piece)
            if piece.function and piece.function.arguments:
                self._show_arguments(piece.index or 0, piece.function.arguments)
        if choice.finish_reason:
            self._finish = choice

    def _show_arguments(self, index: int, arguments: str) -> None:
        if index not in self._items:
            self._show_calls()  # no sooner, since a name may come in pieces
        item = self._items[index]
        item.pieces.append(arguments)
        if item.kind == "function_call":
            self._emit("response.function_call_arguments.delta", **item.place, delta=arguments)

    def _text_item(self, kind: str) -> _Item:
        item = self._items.get(kind)
        if item is None:
            item = self._open(kind, kind, {"role": "assistant"} if kind == "message" else {"summary": []})
            item.place["content_index"] = 0
            self._emit("response.content_part.added", **item.place, part=item.part())
        return item

    def _show_calls(self) -> None:
        for index, call in self._calls.by_index.items():
            head = {"type": "function_call", "call_id": self._calls.harness_id(index), "name": call.name}
            head |= self._aliases.get(call.name, {})
            item = self._items.get(index) or self._open(index, head["type"], head)
            item.kind, item.head = head["type"], item.head | head

    def _spoil_last_call(self) -> None:
        index = next(reversed(self._calls.by_index))
        if self._items[index].kind == "function_call":
            self._show_arguments(index, CUT_MARK)
        else:  # any text is valid input to a custom tool, so the call is never finished
            self._items[index].withheld = True

    def _open(self, key: str | int, kind: str, head: Json) -> _Item:
        index = len(self._items)
        item_id = f"{_PREFIXES[kind]}_{self._id}_{index}"
        place = {"item_id": item_id, "output_index": index}
        item = self._items[key] = _Item(kind, {"type": kind, "id": item_id} | head, place)
        self._emit("response.output_item.added", output_index=index, item=item.shown("in_progress"))
        return item

    def _end(self) -> None:
        if not self._finish.is_finished:
            self._fail(UNFINISHED.status, UNFINISHED)
            return
        response = self._finished()
        for item, shown in zip(self._output(), response["output"], strict=True):
            self._close(item, shown)
        self._emit(f"response.{response['status']}", response=response)
        self._ended = True

    def _close(self, item: _Item, shown: Json) -> None:
        if item.kind == "function_call":
            done = {"name": shown["name"], "arguments": shown["arguments"]}
            self._emit("response.function_call_arguments.done", **item.place, **done)
        elif item.kind == "custom_tool_call":
            # Only whole arguments tell whether they hold the input or are malformed.
            self._emit("response.custom_tool_call_input.delta", **item.place, delta=shown["input"])
            self._emit("response.custom_tool_call_input.done", **item.place, input=shown["input"])
        else:
            part = shown["content"][0]
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit(f"response.{part['type']}.done", **item.place, **done)
            self._emit("response.content_part.done", **item.place, part=part)
        self._emit("response.output_item.done", output_index=item.place["output_index"], item=shown)

    def _output(self) -> list[_Item]:
        return [item for item in self._items.values() if not item.withheld]

    def _finished(self) -> Json:
        self._show_calls()
        if self._calls.by_index and self._finish.finish_reason == "length":
            self._spoil_last_call()
        if not self._warm_up and all(item.kind == "reasoning" for item in self._output()):
            self._text_item("message")  # or the turn would be missing from the next request
        reason = _INCOMPLETE.get(self._finish.finish_reason or "")
        status = "incomplete" if reason else "completed"
        return self._response(status) | {
            "output": [item.shown(status) for item in self._output()],
            "incomplete_details": reason and {"reason": reason},
            "usage": self._usage and _usage(self._usage),
        }

    def _fail(self, status: int, failure: Failure) -> None:
        response = self._failed(status, failure)
        self._emit("response.failed", response=response)
        # Codex reads the event above. The SDK raises only on one that has the key "error".
        self._emit("error", **response["error"], param=None, error=response["error"])
        self._ended = True

    def _failed(self, status: int, failure: Failure) -> Json:
        is_temporary = status >= 500 or status == 429
        code = "server_error" if is_temporary else "invalid_prompt"  # Codex retries the first
        if failure.context_limit:
            code = "context_length_exceeded"
        return self._response("failed") | {"error": {"code": code, "message": failure.message}}

    def _response(self, status: str) -> Json:
        return {**self._head, "status": status, "output": [], "usage": None}

    def _emit(self, kind: str, **fields: Any) -> None:
        self._pending.append(frame(kind, sequence_number=self._sequence, **fields))
        self._sequence += 1

    def _flush(self) -> bytes:
        events = b"".join(self._pending)
        self._pending.clear()
        return events


def _usage(usage: ChatUsage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
