"""Chat and text completions, which need no translation."""

from gateway.dialects.chat import ChatReader
from gateway.dialects.dialect import Dialect


class _Unchanged:
    def events(self, chat_events: bytes, reader: ChatReader) -> bytes:
        return chat_events

    def keepalive(self) -> bytes:
        return b": keep-alive\n\n"

    def error_event(self, status: int, chat_error: bytes) -> bytes:
        return b"data: %s\n\n" % b" ".join(chat_error.splitlines())

    def whole(self, chat_reply: bytes, reader: ChatReader) -> bytes:
        return chat_reply


_UNCHANGED = _Unchanged()
OPENAI = Dialect("openai", None, lambda _: _UNCHANGED, lambda _, body: body)
