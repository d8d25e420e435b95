"""Token ids as text, each followed by a comma: b"1,2,3,".

vLLM writes and reads ids as JSON, and comparing 100k of them as text costs a fiftieth of parsing them.
The last comma keeps such a comparison right: b"1,23," begins with b"1,2", but not with b"1,2,".
"""

from collections.abc import Sequence

import msgspec
import numpy as np

_read_ids = msgspec.json.Decoder(list[int]).decode


def to_text(ids: Sequence[int]) -> bytes:
    return msgspec.json.encode(ids)[1:-1] + b"," if ids else b""


def to_ids(text: bytes) -> list[int]:
    return _read_ids(b"[%s]" % text[:-1])


def shared_bytes(one: bytes, other: bytes) -> int:
    """The length in bytes of the ids that both texts begin with. For b"1,23," and b"1,24," it is 2."""
    if other.startswith(one):
        return len(one)
    length = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, length) != np.frombuffer(other, np.uint8, length)
    first = int(differs.argmax()) if differs.any() else length
    return one.rfind(b",", 0, first) + 1


def ids_around(text: bytes, offset: int, before: int, after: int) -> list[int]:
    """Up to `before` ids that precede a byte offset and `after` ids that follow it. The offset starts an id."""
    max_id_bytes = 12
    earlier = text[max(0, offset - max_id_bytes * (before + 1)) : offset].split(b",")[:-1][-before:]
    later = text[offset : offset + max_id_bytes * (after + 1)].split(b",")[:-1][:after]
    return [int(token) for token in (*earlier, *later)]


def offset_of(text: bytes, count: int) -> int:
    """The length in bytes of the first `count` ids."""
    commas = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(","))
    return int(commas[count - 1]) + 1 if count else 0
