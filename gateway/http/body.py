"""Bodies that take real work to read: compressed, huge, or JSON as only Python accepts it.

The engines read requests with the standard library, which takes a byte-order mark, UTF-16, NaN and half an emoji.
"""

import gzip
import io
import json
import re
import zlib
from typing import Any

import msgspec
import zstandard

from gateway.http.refusal import Refusal

MAX_ENCODINGS = 4

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CHECKED_BYTES = 1 << 20  # stepping over more than this would hold the relay's loop

_step_over = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
canonical = msgspec.json.Encoder(order="sorted").encode  # equal values give equal bytes


def decompress(body: bytes, encoding: str, max_bytes: int) -> bytes:
    layers = encoding.lower().replace(",", " ").split()
    if len(layers) > MAX_ENCODINGS:
        raise Refusal(415, "bad_encoding", f"Content-Encoding names more than {MAX_ENCODINGS} encodings.")
    for layer in reversed(layers):
        try:
            body = _inflate(body, layer, max_bytes + 1)
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise Refusal(400, "bad_encoding", f"The body is not valid {layer}: {error}") from error
        if len(body) > max_bytes:
            message = f"The decompressed body is over the limit of {max_bytes} bytes (max_body_bytes)."
            raise Refusal(413, "body_too_large", message)
    return body


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    match encoding:
        case "identity":
            return body
        case "gzip" | "x-gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit)
        case "deflate":
            return zlib.decompressobj().decompress(body, limit)
        case "zstd":
            return zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit)
    message = f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or zstd."
    raise Refusal(415, "bad_encoding", message)


def as_utf8(body: bytes) -> bytes:
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        return body
    try:
        return body.decode(encoding).encode()
    except UnicodeError as error:
        raise Refusal(400, "bad_json", f"The body is not valid {encoding}: {error}") from error


def as_strict_json(body: bytes) -> bytes:
    """The same document for a strict parser: NaN becomes null, and broken text U+FFFD."""
    try:
        document: Any = json.loads(body.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
        return msgspec.json.encode(_mended(document))
    except RecursionError as error:
        raise Refusal(400, "bad_json", "The body is nested too deeply.") from error
    except ValueError as error:
        raise Refusal(400, "bad_json", f"The body is not valid JSON: {error}") from error


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return _LONE_SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_mended(item) for item in value]
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    return value


def is_whole_object(body: bytes) -> bool:
    """Whether a body is a JSON object that was not cut short. A large one is judged by its end."""
    if len(body) > _CHECKED_BYTES:
        return body[-64:].rstrip().endswith(b"}")
    try:
        _step_over(body)
    except (ValueError, RecursionError):
        return False
    return True
