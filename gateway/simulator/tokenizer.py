"""A small byte-level BPE tokenizer: lossless for any text, with atomic special tokens."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import chain, product
from random import Random
from string import ascii_lowercase, digits

PROSE = (
    "the a of to and in is it that for with on as this from will now next then first check read open find "
    "page file test result value list answer step task site code line error search look done good small"
)
WORDS = PROSE.split()
_MARKUP = "user assistant system tool response call name arguments function type string true false True False"
_PUNCTUATION = ('{"', '":', '",', ' "', ' {"', "}}", '"}', "\n\n", "  ", "    ", "</", ".\n")
_PIECE = re.compile(r" ?[A-Za-z]{1,24}| ?[0-9]{1,3}| ?[^\sA-Za-z0-9]{1,8}\n?|\s{1,8}")
_LOOKS_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"]{1,40}>|<[\w/]{1,40}\|>|</?[A-Za-z_][\w:\u2581]{0,40}>|\[/?[A-Z][A-Z_]{2,30}\]|\[gMASK\]"
)
# The parsers read these, so they stay in the text when special tokens are skipped.
_PARSER_TAGS = frozenset({"<tool_call>", "</tool_call>", "<think>", "</think>"})


def special_tokens_in(template: str) -> tuple[str, ...]:
    """The strings in a chat template that look like special tokens, such as <|user|> or [INST]."""
    return tuple(dict.fromkeys(_LOOKS_SPECIAL.findall(template)))


@cache
def _ranks() -> dict[bytes, int]:
    """Every ordinary token. The id is also the merge's rank."""
    words = [space + word for space in (" ", "") for word in (*WORDS, *_MARKUP.split())]
    prefixes = (word[:end] for word in (*words, *_PUNCTUATION) for end in range(2, len(word) + 1))
    pairs = map("".join, chain(product(" " + ascii_lowercase, ascii_lowercase), product(digits, digits)))
    tokens = chain((bytes([byte]) for byte in range(256)), map(str.encode, chain(prefixes, pairs)))
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


@lru_cache(maxsize=65_536)
def _merge(piece: str) -> tuple[int, ...]:
    ranks, raw = _ranks(), piece.encode()
    if raw in ranks:
        return (ranks[raw],)
    parts = [bytes([byte]) for byte in raw]
    while merges := [
        (ranks[pair], at) for at in range(len(parts) - 1) if (pair := parts[at] + parts[at + 1]) in ranks
    ]:
        _, at = min(merges)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return tuple(ranks[part] for part in parts)


class Tokenizer:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        specials = sorted(set(special_tokens) - {""}, key=lambda token: (-len(token), token))
        self.special_ids = {token: len(_ranks()) + at for at, token in enumerate(specials)}
        self.hidden_ids = {id_ for token, id_ in self.special_ids.items() if token not in _PARSER_TAGS}
        self.vocabulary = [*_ranks(), *map(str.encode, specials)]
        self._special = re.compile("(" + "|".join(map(re.escape, specials)) + ")")

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for at, part in enumerate(self._special.split(text)):
            if at % 2:
                ids.append(self.special_ids[part])
            else:
                ids.extend(chain.from_iterable(map(_merge, _PIECE.findall(part))))
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join([self.vocabulary[id_] for id_ in ids]).decode(errors="replace")

    def sample(self, text: str, noncanonical: float, random: Random) -> list[int]:
        """Ids that decode to `text` but, like a model's, need not be the ones that `encode` gives."""
        ids: list[int] = []
        for id_ in self.encode(text):
            ids.extend(self._halves(id_) if random.random() < noncanonical else (id_,))
        return ids

    def _halves(self, id_: int) -> tuple[int, ...]:
        ranks, token = _ranks(), self.vocabulary[id_]
        if id_ < len(ranks):
            for cut in range(1, len(token)):
                if token[:cut] in ranks and token[cut:] in ranks:
                    return ranks[token[:cut]], ranks[token[cut:]]
        return (id_,)
