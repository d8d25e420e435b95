"""A request repeats the one before it, up to the end of that one's messages. Hashing those bytes costs a tenth of
parsing them again, so a parser is given the body with a placeholder where they stood.
"""

import os
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest as digest_of

PLACEHOLDER = b'"%s"' % os.urandom(8).hex().encode()  # no client can send it
WORTHWHILE_BYTES = 16 << 10

_SAMPLE_BYTES = 256


class Seen(NamedTuple):
    """Where a body's messages lay. The digest covers all bytes up to their end."""

    start: int
    end: int
    digest: int
    messages: int  # how many

    def abridge(self, body: bytes) -> bytes | None:
        """The caller must check that the placeholder comes out as the first message."""
        view = memoryview(body)
        if digest_of(view[: self.end]) != self.digest:
            return None
        return b"".join((view[: self.start], PLACEHOLDER, view[self.end :]))


def seen_in(body: bytes, start: int, end: int, messages: int) -> Seen:
    return Seen(start, end, digest_of(memoryview(body)[:end]), messages)


def position_of(raw: msgspec.Raw, body: bytes) -> int | None:
    view = memoryview(raw)
    start = body.find(view[:_SAMPLE_BYTES])
    return start if body.startswith(view, start) else None
