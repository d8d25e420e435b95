"""Joining the pieces of a body without holding the event loop."""

import asyncio
from collections.abc import Sequence

_JOINED_AT_ONCE_BYTES = 2 << 20


async def joined(pieces: Sequence[bytes | memoryview]) -> bytes:
    if sum(map(len, pieces)) <= _JOINED_AT_ONCE_BYTES:
        return b"".join(pieces)
    whole = []  # `join` lets go of the GIL only if every piece is `bytes`
    for piece in pieces:
        whole.append(bytes(piece))
        if isinstance(piece, memoryview):
            await asyncio.sleep(0)
    return await asyncio.to_thread(b"".join, whole)
