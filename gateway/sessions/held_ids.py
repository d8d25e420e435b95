"""The ids that a turn adds to its session, as the recorder holds them in memory.

They start as text, which is copied into the next prompt as it is. When memory runs short they are compressed, from
about 6 bytes a token to under 3, and each later prompt pays for unpacking them.
"""

import zstandard

_ENDING_BYTES = 32
_WORTHWHILE_BYTES = 256

_compress = zstandard.ZstdCompressor(
    # These settings make zstd look for few repeats. The result is a little larger, but quicker to make and to unpack.
    compression_params=zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
).compress
_decompress = zstandard.ZstdDecompressor().decompress


class HeldIds:
    __slots__ = ("_data", "_is_compressed", "ending", "text_bytes")

    def __init__(self, text: bytes) -> None:
        self._data, self._is_compressed = text, False
        self.text_bytes = len(text)
        self.ending = text[-_ENDING_BYTES:]  # enough for most comparisons, which then unpack nothing

    def text(self) -> bytes:
        return _decompress(self._data) if self._is_compressed else self._data

    def compress(self) -> int:
        """Returns the bytes that it has freed."""
        if self._is_compressed or self.text_bytes < _WORTHWHILE_BYTES:
            return 0
        # zstandard's result stays in a buffer as large as the input, so it is copied into one of its own size.
        self._data, self._is_compressed = bytes(memoryview(_compress(self._data))), True
        return self.text_bytes - len(self._data)
