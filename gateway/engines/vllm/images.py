"""Images on vLLM's token route. It takes one id for each image, and expands that itself:

    the prompt that the model must see   a b <start> <image> <image> <image> <end> c
    what is sent, with the image         a b <image> c

Ids that are sent expanded are expanded again, without an error. So Pane checks that the engine
echoes the first line.
"""

import base64
import struct
import zlib
from collections.abc import Sequence

import msgspec
import numpy as np

from gateway.engines.protocol import Unfit


class _Range(msgspec.Struct):
    offset: int
    length: int


class _Features(msgspec.Struct):
    mm_placeholders: dict[str, list[_Range]] = {}


def image_ranges(features: msgspec.Raw | None) -> list[tuple[int, int]]:
    """From render's answer."""
    found = msgspec.json.decode(features or b"null", type=_Features | None) or _Features()
    if any(ranges for kind, ranges in found.mm_placeholders.items() if kind != "image"):
        raise Unfit("the prompt holds other media than images")
    return sorted((each.offset, each.length) for each in found.mm_placeholders.get("image", ()))


def collapsed(prompt: bytes, ranges: Sequence[tuple[int, int]], token: int) -> bytes:
    """The prompt, as "1,2,3", with the one id `token` in place of each image's range."""
    commas = np.flatnonzero(np.frombuffer(prompt, np.uint8) == ord(","))
    pieces: list[bytes] = []
    position = 0
    for offset, length in ranges:
        pieces += (prompt[position : commas[offset - 1] + 1 if offset else 0], b"%d" % token)
        position = int(commas[offset + length - 1]) if offset + length <= len(commas) else len(prompt)
    return b"".join([*pieces, prompt[position:]])


def probe_image_url() -> str:
    """A grey square, large enough for any processor."""
    side = 64

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), (b"\0" + b"\x80" * 3 * side) * side
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return "data:image/png;base64," + base64.b64encode(png).decode()
