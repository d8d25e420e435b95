"""A Bloom filter of stored session ids, so that a new session's first request need not wait for the database."""

import xxhash

_BITS = 1 << 24  # 2 MB; at a million sessions, one new id in 200 is looked up needlessly


class KnownIds:
    def __init__(self, bits: bytes = b"") -> None:
        self.bits = bytearray(bits or _BITS // 8)

    def add(self, session_id: str) -> None:
        for position in _positions(session_id):
            self.bits[position >> 3] |= 1 << (position & 7)

    def may_hold(self, session_id: str) -> bool:
        return all(self.bits[position >> 3] & 1 << (position & 7) for position in _positions(session_id))


def _positions(session_id: str) -> tuple[int, int, int]:
    digest = xxhash.xxh3_128_intdigest(session_id.encode())
    return digest % _BITS, (digest >> 32) % _BITS, (digest >> 64) % _BITS
