"""The prompt ids that a reply echoes. They are most of its bytes, and nearly all of them are known already."""

from functools import cached_property

from xxhash import xxh3_128


class PromptIds:
    """Reads as the text "1,2,3,", but stays where it lies in the reply, to be hashed rather than copied or parsed."""

    def __init__(self, reply: bytes = b"", start: int = 0, end: int = 0) -> None:
        self._listed = memoryview(reply)[start:end]  # without the last comma
        if reply.find(b" ", start, end) >= 0 or reply.find(b"\n", start, end) >= 0:
            self._listed = memoryview(reply[start:end].translate(None, b" \t\r\n"))
        self._hasher, self._hashed = xxh3_128(), 0

    def __reduce__(self) -> tuple[object, ...]:
        return PromptIds, (bytes(self._listed), 0, len(self._listed))

    def __len__(self) -> int:
        return len(self._listed) + 1 if self._listed else 0

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(len(self))
        return b"".join((self._listed[start:end], b"," if start < end == len(self) else b""))

    @cached_property
    def text(self) -> bytes:
        return self[:]

    def count(self) -> int:
        return self.text.count(b",")

    def digest(self, end: int | None = None, more: bytes = b"") -> bytes:
        """Of the text up to `end` and then `more`, less the last comma. Asked in order, no byte is hashed twice."""
        end = max(0, (len(self) if end is None else end) - 1)
        if end < self._hashed:
            self._hasher, self._hashed = xxh3_128(), 0
        self._hasher.update(self._listed[self._hashed : end])
        self._hashed, hasher = end, self._hasher.copy()
        if more:
            hasher.update(b"," + more[:-1] if end else more[:-1])
        return hasher.digest()
