"""Each session's stretch of translated turns, which the relay cuts out of a request and puts into its translation.

`gateway/dialects/stretch.py` shows an example. The recorder keeps nothing, so it may restart at any time.
"""

import time
from collections import OrderedDict
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest as digest_of

from gateway.engines.limits import LIGHT_BYTES
from gateway.ipc.calls import BodyRead, ReadBody

MAX_KEPT_BYTES = (
    256 << 20
)  # some 600 sessions of 100k tokens; the requests of any others are translated whole
IDLE_S = 300.0


class Kept(NamedTuple):
    route: str
    start: int  # where the stretch lies in the harness's body
    end: int
    proof_end: int
    digest: int  # of all of that body up to `proof_end`
    stretch: bytes
    messages: memoryview  # in chat, each with a comma after it
    size_bytes: int
    kept_at: float

    def abridged(self, call: ReadBody) -> ReadBody | None:
        """The call without the stretch, if its body repeats it."""
        view = memoryview(call.body)
        if call.route != self.route or call.encoding or len(view) > LIGHT_BYTES:
            return None
        if digest_of(view[: self.proof_end]) != self.digest:
            return None
        return ReadBody(
            call.route, "", b"".join((view[: self.start], view[self.end :])), self.stretch, self.start
        )

    def completed(self, read: BodyRead) -> BodyRead:
        """The answer to the abridged call, as it would have been for the whole one."""
        view, new = memoryview(read.new_body), read.next_stretch_bytes
        if new:
            cut = self.end - self.start
            new = msgspec.structs.replace(
                new,
                end=new.end + cut,
                proof_end=new.proof_end + cut,
                chat_end=new.chat_end + len(self.messages),
            )
        body = b"".join((view[: read.gap_at], self.messages, view[read.gap_at :]))
        return msgspec.structs.replace(read, new_body=body, gap_at=0, next_stretch_bytes=new)


class Translations:
    def __init__(self, max_bytes: int = MAX_KEPT_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._kept: OrderedDict[str, Kept] = OrderedDict()  # the oldest first

    def of(self, session_id: str) -> Kept | None:
        return self._kept.get(session_id)

    def keep(self, session_id: str, call: ReadBody, read: BodyRead) -> None:
        """Sessions take turns, so pushing out the oldest to make room would push each out just before its turn."""
        if not (session_id and (new := read.next_stretch_bytes)):
            return
        now, size = time.monotonic(), len(read.new_body) + len(read.next_stretch)
        self.forget(session_id)
        while self._kept and next(iter(self._kept.values())).kept_at < now - IDLE_S:
            self.forget(next(iter(self._kept)))
        if self._bytes + size > self._max_bytes:
            return
        self._bytes += size
        self._kept[session_id] = Kept(
            route=call.route,
            start=new.start,
            end=new.end,
            proof_end=new.proof_end,
            digest=digest_of(memoryview(call.body)[: new.proof_end]),
            stretch=read.next_stretch,
            messages=memoryview(read.new_body)[new.chat_start : new.chat_end],
            size_bytes=size,
            kept_at=now,
        )

    def forget(self, session_id: str) -> None:
        if kept := self._kept.pop(session_id, None):
            self._bytes -= kept.size_bytes
