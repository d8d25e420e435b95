"""JSON replies, for a handler that sets its own status or headers, or streams its answer."""

import itertools
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from gateway.http.json import encode

_CHUNK_BYTES = 256 << 10


def json_reply(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def json_list(items: Iterator[Any]) -> Response:
    """Streams, so that a large answer is never whole in memory."""
    # The first item is made before the reply begins, so that a failure can still get an error status.
    first = list(itertools.islice(items, 1))

    def chunks() -> Iterator[bytes]:
        chunk = bytearray(b"[")
        for count, item in enumerate(itertools.chain(first, items)):
            chunk += b"," if count else b""
            chunk += encode(item)
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk + b"]")

    return StreamingResponse(chunks(), media_type="application/json")
