"""Chat and text completions, which need no translation."""

import re

from gateway.dialects.call_ids import COUNTED_ID, MAX_REMEMBERED_ID_CHARS, new_suffix
from gateway.dialects.chat import ChatReader
from gateway.dialects.dialect import Dialect

_SEARCHED_BYTES = 2 << 20  # of the request's end; searching more would hold the relay's loop
_ID_KEY = re.compile(rb'"id"\s*:\s*"([^"\\]{1,%d})"' % MAX_REMEMBERED_ID_CHARS)


class _Unchanged:
    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        return chat_events

    def keepalive(self) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, status: int, chat_error: bytes) -> bytes:
        return b"data: %s\n\n" % b" ".join(chat_error.splitlines())

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes:
        return chat_reply


class WithUniqueCallIds(_Unchanged):
    """Passes a chat reply on, but adds a suffix to a call id such as `call_0` if the request already has it."""

    def __init__(self, request: bytes) -> None:
        self._request = request
        self._suffixes: dict[bytes, bytes] = {}

    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        return _ID_KEY.sub(self._unique, chat_events) if b'"tool_calls"' in chat_events else chat_events

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes:
        return self.events(chat_reply, reader)

    def _unique(self, key: re.Match[bytes]) -> bytes:
        made = key[1]
        if made not in self._suffixes:
            is_counted = COUNTED_ID.fullmatch(made.decode(errors="replace"))
            repeated = is_counted and self._request.find(b'"%s"' % made, -_SEARCHED_BYTES) >= 0
            self._suffixes[made] = new_suffix().encode() if repeated else b""
        return key[0][:-1] + self._suffixes[made] + b'"'


_UNCHANGED = _Unchanged()
OPENAI = Dialect("openai", None, lambda _: _UNCHANGED, lambda _, body: body)
