"""Turns a chat reply into a Messages reply, whole or event by event."""

import uuid

import msgspec

from gateway.dialects.call_ids import ReplyCalls
from gateway.dialects.chat import (
    CUT_MARK,
    UNFINISHED,
    ChatChoice,
    ChatEvent,
    ChatReader,
    ChatUsage,
    Delta,
    Failure,
    read_error,
    read_events,
    read_whole,
)
from gateway.dialects.dialect import ENDING_CODES, frame, is_json_object
from gateway.dialects.message_builder import Json
from gateway.dialects.warm_up import WithoutOutput

_SIGNATURE = "pane"  # harnesses send reasoning back only if it is signed
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%s_delta","%s":%s}}\n\n'
)

_encode = msgspec.json.encode


def error_body(status: int, chat_error: bytes) -> bytes:
    return _encode({"type": "error", "error": _error(status, read_error(chat_error))})


def _error(status: int, failure: Failure) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if failure.code in ENDING_CODES:
        kind = "billing_error"  # after a 400 of another type, Claude Code tries three plainer requests
    if (limit := failure.context_limit) is None:
        return {"type": kind, "message": failure.message}
    # Claude Code compacts on these words.
    counts = (
        f"{failure.prompt_tokens} tokens > {limit} maximum. " if (failure.prompt_tokens or 0) > limit else ""
    )
    return {"type": "invalid_request_error", "message": f"prompt is too long: {counts}{failure.message}"}


def _input(arguments: str) -> str:
    """A tool's input must be an object. Anything else is wrapped in one, which the harness can reject."""
    return arguments if is_json_object(arguments) else _encode({"invalid_arguments": arguments}).decode()


def _is_blank(said: Delta) -> bool:
    return not (said.thought or said.tool_calls or (said.content or "").strip())


def _usage(usage: ChatUsage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _stop(choice: ChatChoice, has_calls: bool) -> Json:
    if choice.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if has_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(choice.stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop}
    return {"stop_reason": "end_turn", "stop_sequence": None}


class MessageWriter:
    """Tool calls wait for the turn's end: only then is it known that they are valid and safe to run."""

    def __init__(self, context: Json) -> None:
        self._model: str | None = context.get("model")
        self._started = self._ended = False
        self._warm_up = bool(context.get("warm_up"))
        # Harnesses leave a blank turn out of their next request, so such a turn gets an empty thinking block.
        self._blank = not self._warm_up
        self._index = -1
        self._open = b""  # the type of the open block
        self._calls = ReplyCalls(context.get("call_ids", ()))
        self._finish = ChatChoice()
        self._usage = ChatUsage()

    def keepalive(self) -> bytes:
        return frame("ping")

    def error_event(self, status: int, chat_error: bytes) -> bytes:
        return b"" if self._ended else self._fail(status, read_error(chat_error))

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes:
        reply, choice = read_whole(chat_reply, self._shown_by(reader))
        said = choice.said
        content: list[Json] = []
        if said.thought or (self._blank and _is_blank(said)):
            content.append({"type": "thinking", "thinking": said.thought or "", "signature": _SIGNATURE})
        if said.content:
            content.append({"type": "text", "text": said.content})
        self._take_calls(said)
        content += [block | {"input": msgspec.Raw(text)} for block, text in self._tool_uses(choice)]
        return _encode(
            self._message(reply) | {"content": content} | _stop(choice, bool(self._calls.by_index))
        )

    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        out: list[bytes] = []
        for event in read_events(chat_events, self._shown_by(reader)):
            if self._ended:
                break
            if event is None:
                out.append(self._end())
            elif failure := event.failure:
                out.append(self._fail(failure.status, failure))
            else:
                self._take(event, out)
        return b"".join(out)

    def _shown_by(self, reader: ChatReader) -> ChatReader:
        return WithoutOutput(reader, "length") if self._warm_up else reader

    def _message(self, reply: ChatEvent) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model or reply.model or "",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(reply.usage or ChatUsage()),
        }

    def _take(self, event: ChatEvent, out: list[bytes]) -> None:
        if not self._started:
            self._started = True
            out.append(frame("message_start", message=self._message(event)))
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            said = choice.said
            self._blank = self._blank and _is_blank(said)
            if thought := said.thought:
                out.append(self._delta(b"thinking", thought))
            if said.content:
                out.append(self._delta(b"text", said.content))
            self._take_calls(said)
            if choice.finish_reason:
                self._finish = choice

    def _take_calls(self, said: Delta) -> None:
        for piece in said.tool_calls or ():
            self._calls.add(piece)

    def _tool_uses(self, finish: ChatChoice) -> list[tuple[Json, str]]:
        """Each call's block with an empty input, and its input as JSON text."""
        calls = self._calls.by_index
        if calls and finish.finish_reason == "length":
            next(reversed(calls.values())).arguments.append(CUT_MARK)
        return [
            (
                {"type": "tool_use", "id": self._calls.harness_id(index), "name": call.name, "input": {}},
                _input("".join(call.arguments) or "{}"),
            )
            for index, call in calls.items()
        ]

    def _delta(self, kind: bytes, text: str) -> bytes:
        opening = b""
        if kind != self._open:
            name = kind.decode()
            opening = self._begin(
                {"type": name, name: ""} | ({"signature": ""} if name == "thinking" else {})
            )
        return opening + _DELTA % (self._index, kind, kind, _encode(text))

    def _begin(self, block: Json) -> bytes:
        closing = self._close()
        self._index += 1
        self._open = block["type"].encode()
        return closing + frame("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        kind, self._open = self._open, b""
        if not kind:
            return b""
        stop = frame("content_block_stop", index=self._index)
        if kind == b"thinking":
            return _DELTA % (self._index, b"signature", b"signature", _encode(_SIGNATURE)) + stop
        return stop

    def _end(self) -> bytes:
        if not self._finish.is_finished:
            return self._fail(UNFINISHED.status, UNFINISHED)
        self._ended = True
        out = [self._delta(b"thinking", "")] if self._blank else []
        for block, text in self._tool_uses(self._finish):
            out.append(self._begin(block))
            out.append(_DELTA % (self._index, b"input_json", b"partial_json", _encode(text)))
        stop = _stop(self._finish, bool(self._calls.by_index))
        out += self._close(), frame("message_delta", delta=stop, usage=_usage(self._usage))
        return b"".join(out) + frame("message_stop")

    def _fail(self, status: int, failure: Failure) -> bytes:
        self._ended = True
        return frame("error", error=_error(status, failure))
