"""The way that nearly every event takes: from the worker's socket to the harness's, waking no task.

Among hundreds of streams each object that an event touches is a miss in the CPU's cache, so it touches few.
"""

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from gateway.dialects.dialect import Translator
from gateway.engines.vllm.reply_filter import ReplyFilter


class FastPath:
    __slots__ = ("_flow", "_received", "_shown", "_transport", "_writer")

    def __init__(
        self, reply: RequestResponseCycle, shown: ReplyFilter, writer: Translator, received: list[bytes]
    ) -> None:
        """`reply` has begun, in chunks."""
        self._transport, self._flow = reply.transport, reply.flow
        self._shown, self._writer, self._received = shown, writer, received

    def take(self, chunks: list[bytes]) -> bool:
        """Passes them on in one write, unless one needs a closer look, or the harness is behind or gone."""
        if self._flow.write_paused or self._transport.is_closing():
            return False
        events = b""
        for chunk in chunks:
            if (event := self._shown.plain_event(chunk)) is None:
                return False
            events += event
        self._received += chunks
        if events and (events := self._writer.events(events)):
            self._transport.write(b"%x\r\n%s\r\n" % (len(events), events))
        return True
