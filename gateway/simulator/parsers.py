"""Splits raw model output into reasoning, text and hermes tool calls, whole or as it streams."""

import json
import re
from collections.abc import Callable

from gateway.simulator.protocol import Json

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
_ARGUMENTS = re.compile(r'"arguments"\s*:\s*')


def starts_in_thought(text: str) -> bool:
    """Whether the output closes a <think> that the template opened."""
    return "</think>" in text and "<think>" not in text


def split_reasoning(text: str) -> tuple[str | None, str | None]:
    if not text.startswith("<think>") and not starts_in_thought(text):
        return None, text
    reasoning, _, content = text.removeprefix("<think>").partition("</think>")
    return reasoning, content or None


def split_tool_calls(text: str) -> tuple[str | None, list[Json]]:
    """As in vLLM, a call that is cut short or is not JSON leaves the whole text as content."""
    try:
        calls = [json.loads(body) for body in _CALL.findall(text)]
        functions = [
            {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            for call in calls
        ]
    except (ValueError, KeyError, TypeError):
        return text, []
    return (text.partition("<tool_call>")[0] or None, functions) if functions else (text, [])


def _before(tag: str, text: str, final: bool) -> tuple[str, str, bool]:
    """The text that surely precedes `tag`, what is left to read, and whether the tag was there."""
    head, found, rest = text.partition(tag)
    if found or final:
        return head, rest, bool(found)
    start = text.rfind("<")
    if start >= 0 and tag.startswith(text[start:]):
        return text[:start], text[start:], False
    return text, "", False


def _arguments_so_far(body: str) -> str:
    opening = _ARGUMENTS.search(body)
    if opening is None:
        return ""
    try:
        return body[opening.end() : json.JSONDecoder().raw_decode(body, opening.end())[1]]
    except ValueError:
        return body[opening.end() :]


class StreamParser:
    def __init__(
        self,
        call_id: Callable[[int], str] | None,
        in_thought: bool,
        reads_thoughts: bool = True,
        leaks_mark: bool = False,
    ) -> None:
        """With no `call_id`, tool calls are left in the text."""
        self.calls = 0
        self._call_id = call_id
        self._leaks_mark = leaks_mark
        self._state = ("thought" if in_thought else "start") if reads_thoughts else "text"
        self._unread = ""
        self._call_body = ""
        self._named = False
        self._arguments_sent = 0

    def feed(self, text: str, final: bool) -> Json:
        """The delta that this text adds."""
        self._unread += text
        delta: Json = {}
        if self._state == "start":
            if self._unread.startswith("<think>"):
                self._state = "thought"
                if not self._leaks_mark:
                    self._unread = self._unread.removeprefix("<think>")
            elif final or not "<think>".startswith(self._unread):
                self._state = "text"
        if self._state == "thought":
            thought, self._unread, closed = _before("</think>", self._unread, final)
            if thought:
                delta["reasoning"] = thought
            if closed:
                self._state = "text"
        while self._state in ("text", "call"):
            read = self._read_text if self._state == "text" else self._read_call
            if not read(delta, final):
                break
        return delta

    def _read_text(self, delta: Json, final: bool) -> bool:
        if self._call_id is None:
            text, self._unread, opened = self._unread, "", False
        else:
            text, self._unread, opened = _before("<tool_call>", self._unread, final)
        if text and not self.calls:
            delta["content"] = text
        if opened:
            self._state, self._call_body, self._named, self._arguments_sent = "call", "", False, 0
        return opened

    def _read_call(self, delta: Json, final: bool) -> bool:
        assert self._call_id is not None
        text, self._unread, closed = _before("</tool_call>", self._unread, final)
        self._call_body += text
        entry: Json = {}
        if not self._named and (name := _NAME.search(self._call_body)):
            entry = {"id": self._call_id(self.calls), "type": "function", "index": self.calls}
            entry["function"] = {"name": name[1]}
            self._named = True
            self.calls += 1
        if self._named and (arguments := _arguments_so_far(self._call_body)[self._arguments_sent :]):
            self._arguments_sent += len(arguments)
            entry = entry or {"index": self.calls - 1, "function": {}}
            entry["function"]["arguments"] = arguments
        if entry:
            delta.setdefault("content", None)
            delta.setdefault("tool_calls", []).append(entry)
        if closed:
            self._state = "text"
        return closed
