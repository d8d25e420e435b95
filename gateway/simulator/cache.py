"""A finite LRU prefix cache of token blocks. Running requests pin theirs."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from xxhash import xxh3_64


class PrefixCache:
    def __init__(self, block_size: int, capacity_blocks: int) -> None:
        self.block_size = block_size
        self.capacity_blocks = capacity_blocks
        self._weights: dict[int, str] = {}  # each block, and the weights that computed it
        self._pins: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def usage(self) -> float:
        return min(len(self._pins) / self.capacity_blocks, 1.0)

    def blocks(self, ids: list[int], salt: str | None) -> list[int]:
        """A key for each full block, which depends on everything before it."""
        tokens = array("I", ids)
        raw, width = tokens.tobytes(), self.block_size * tokens.itemsize
        prefix = xxh3_64(ascii(salt).encode())
        keys = []
        for end in range(width, len(raw) + 1, width):
            prefix.update(raw[end - width : end])
            keys.append(prefix.intdigest())
        return keys

    def hits(self, blocks: list[int]) -> list[str]:
        """The weights behind each leading block that is cached."""
        return [self._weights[block] for block in takewhile(self._weights.__contains__, blocks)]

    def has_room_for(self, blocks: Iterable[int]) -> bool:
        # An empty engine takes any prompt, so that a small cache cannot hang a request.
        return (
            not self._pins or len(self._pins) + len(set(blocks) - self._pins.keys()) <= self.capacity_blocks
        )

    def pin(self, blocks: list[int], weights: str) -> None:
        self._pins.update(blocks)
        for block in blocks:
            self._weights.setdefault(block, weights)
            self._evictable.pop(block, None)
        self._evict()

    def unpin(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # tails are evicted before the prefixes that they need
            self._pins[block] -= 1
            if not self._pins[block]:
                del self._pins[block]
                if block in self._weights:
                    self._evictable[block] = None
        self._evict()

    def clear(self) -> None:
        self._weights.clear()
        self._evictable.clear()

    def _evict(self) -> None:
        while self._evictable and len(self._weights) > self.capacity_blocks:
            del self._weights[self._evictable.popitem(last=False)[0]]
