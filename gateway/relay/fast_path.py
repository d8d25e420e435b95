"""The way that nearly every event takes: from the worker's socket to the harness's, waking no task.

Among hundreds of streams each object that an event touches is a miss in the CPU's cache, so it touches few.
"""

from gateway.dialects.dialect import Translator
from gateway.engines.protocol import Capture
from gateway.http.connections import ChunkWriter


class FastPath:
    __slots__ = ("_filter", "_reader", "_received", "_socket", "_translator")

    def __init__(
        self, socket: ChunkWriter, capture: Capture, translator: Translator, received: list[bytes]
    ) -> None:
        self._socket, self._translator, self._received = socket, translator, received
        self._filter, self._reader = capture.filter, capture.reader

    def take(self, chunks: list[bytes]) -> bool:
        """Passes them on in one write, unless one needs a closer look, or the harness is behind or gone."""
        if not self._socket.ready():
            return False
        events = b""
        for chunk in chunks:
            if (event := self._filter.plain_event(chunk)) is None:
                return False
            events += event
        self._received += chunks
        if events and (events := self._translator.events(events, self._reader)):
            self._socket.write(events)
        return True
