"""Turns a string of bytes into a test's inputs, so that a seeded generator and a fuzzer can drive the same test."""

import json

# Text that a parser which searches bytes could mistake for structure.
TRICKY = (
    *'" \\ { } [ ] , : \n \n\n \r\n é 👋 \u2028 \x00 null assistant [DONE]'.split(" "),
    " ",
    "data: ",
    "data: [DONE]\n\n",
    '"token_ids":[1]',
    '"prompt_token_ids":[',
    '"logprobs":{',
    '"finish_reason":"abort"',
    '},"finish_reason":',
    '"delta":{}',
    '"choices":[]',
    '{"error"',
    "error",
    "messages",
    "finish_reason",
    "prompt_token_ids",
)


class Inputs:
    """Once its bytes are used up, every choice is the first."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def take(self, count):
        self._at += count
        return self._data[self._at - count : self._at]

    def below(self, limit):
        return int.from_bytes(self.take((limit.bit_length() + 7) // 8)) % limit

    def flag(self):
        return bool(self.below(2))

    def one_of(self, *options):
        return options[self.below(len(options))]

    def some(self, make, most):
        return [make() for _ in range(self.below(most + 1))]

    def blob(self, most=40):
        return self.take(self.below(most + 1))

    def text(self):
        def piece():
            return self.one_of(*TRICKY) if self.flag() else self.blob(4).decode(errors="ignore")

        return "".join(self.some(piece, 3))

    def value(self, depth=2):
        kind = self.below(5 if depth else 3)
        if kind == 0:
            return self.one_of(None, True, False, 0, 1, -1, 2, 0.5, 1e300, 1 << 70, "true", "3")
        if kind <= 2:
            return self.text()
        items = self.some(lambda: self.value(depth - 1), 3)
        return items if kind == 3 else {self.text(): item for item in items}

    def spelling(self):
        """One of the ways to write JSON."""
        options = self.one_of({"separators": (",", ":")}, {}, {"indent": 1}) | {"ensure_ascii": self.flag()}
        return lambda value: json.dumps(value, **options).encode()

    def damaged(self, data):
        for _ in range(1 + self.below(3)):
            at = self.below(len(data) + 1)
            added = self.one_of(*TRICKY).encode() if self.flag() else self.blob(4)
            data = data[:at] + added + data[at + self.one_of(0, 1, 2, 9, len(data)) :]
        return data

    def pieces(self, data):
        """The bytes as a socket might deliver them."""
        cuts = set(self.some(lambda: self.below(len(data) + 1), 8))
        start = self.below(len(data) + 1)
        cuts.update(range(start, min(start + self.below(40), len(data))))  # a stretch that comes byte by byte
        ends = sorted((cuts | {len(data)}) - {0})
        return [data[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
