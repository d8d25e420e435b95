"""A made-up language with the statistics of a real one: 150k Zipf-distributed tokens of about 4 bytes."""

import re
from collections.abc import Iterable

import numpy as np

SIZE = 150_000
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
_MARKERS = [TURN_START, TURN_END, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_TEMPLATE_WORDS = ["system", "user", "assistant", "name", "arguments", "command", "run"]
_PIECE = re.compile("|".join([*map(re.escape, _MARKERS), " ?[a-z]+", "."]), re.DOTALL)
# Frequent words are short. The counts make the mean 4 bytes a token, the leading space included.
_WORDS_OF_LENGTH = {2: 30, 3: 3_000, 4: 37_000, 5: 110_000}
# As in real tool output, some frequent tokens need escaping in JSON.
_PUNCTUATION_AT_RANK = {2: "\n", 5: ".", 12: '"'}


def _words_by_rank(rng: np.random.Generator) -> list[str]:
    words: list[str] = []
    for length, count in _WORDS_OF_LENGTH.items():
        numbers = rng.choice(26**length, count, replace=False)
        letters = np.full((count, length + 1), ord(" "), np.uint8)
        letters[:, 1:] = numbers[:, None] // 26 ** np.arange(length) % 26 + ord("a")
        words += letters.view(f"S{length + 1}").ravel().astype(str).tolist()
    return words


class Vocabulary:
    """Ids below 256 are bytes, so any text survives encoding. Every process builds the same one."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        fixed = [*map(chr, range(256)), *_MARKERS, *_TEMPLATE_WORDS]
        words = _words_by_rank(rng)[: SIZE - len(fixed)]
        ranks = rng.permutation(len(words))
        self.pieces: list[str] = fixed + [words[rank] for rank in ranks.tolist()]
        self._ids = {piece: i for i, piece in enumerate(self.pieces) if piece.isascii()}
        self._id_at_rank = np.argsort(ranks) + len(fixed)
        for rank, piece in _PUNCTUATION_AT_RANK.items():
            self._id_at_rank[rank] = ord(piece)
        weights = np.cumsum(1 / np.arange(1, len(words) + 1))
        self._cumulative = weights / weights[-1]

    def draw(self, rng: np.random.Generator, count: int) -> list[int]:
        """Random tokens, whose text encodes to the same ids again."""
        ids: list[int] = self._id_at_rank[np.searchsorted(self._cumulative, rng.random(count))].tolist()
        return ids

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in _PIECE.findall(text):
            known = self._ids.get(piece)
            if known is None:
                ids.extend(piece.encode())
            else:
                ids.append(known)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join([self.pieces[i] for i in ids]).encode("latin-1").decode(errors="replace")
